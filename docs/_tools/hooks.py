"""MkDocs hooks: fill in measured figures, and make the plugins work in three languages."""

import logging
import re
from pathlib import Path
from urllib.parse import urlsplit

import gpu
import history
import jinja2
import models
import not_found
import pictures
import results
import search
import speed
import translations
import vendor
from language import Language
from mkdocs.exceptions import PluginError
from mkdocs.plugins import CombinedEvent, event_priority
from mkdocs.utils import get_relative_url

log = logging.getLogger("mkdocs.hooks")

# Pages call macros as `{{ name() }}`. Jinja's other delimiters would catch LaTeX and heading ids.
MACROS = jinja2.Environment(
    variable_start_string="{{ ",
    comment_start_string="\0",
    undefined=jinja2.StrictUndefined,
)
MATHS = """<link rel="stylesheet" href="{0}/katex/katex.min.css">
<script defer src="{0}/katex/katex.min.js"></script>
<script defer src="{0}/math.js"></script>
</head>"""

_indexes, _not_found = {}, {}  # by each language's folder


def locale(config):
    return config.plugins["i18n"].current_language or "en"


@event_priority(50)  # before mkdocstrings, which would otherwise keep the previous language
def on_config(config):
    mkdocstrings = config.plugins["mkdocstrings"].config
    mkdocstrings.locale = code = locale(config)
    extension = {f"{translations.__file__}:Translate": {"language": code}}
    mkdocstrings.handlers["python"]["options"]["extensions"] = [extension] * (code != "en")
    # Lunr's Chinese segmenter does not run in a browser, so jieba cuts the words beforehand.
    config.plugins["material/search"].config.lang = ["de" if code == "de" else "en"]


def on_pre_build(config):
    if locale(config) == "en" and (faults := "\n".join(translations.faults())):
        if config.strict:
            raise PluginError(faults)
        log.warning(faults)


def on_page_markdown(markdown, page, config, files):
    language = Language(locale(config))
    macros = {
        "accuracy": results.Accuracy(language),
        "axes_picture": lambda: pictures.axes(language),
        "experiment": lambda name: results.Experiment(name, language),
        "gpu": gpu.Gpu(language),
        "history": history.History(language, get_relative_url("history/", page.url)),
        "models": models.Models(language),
        "runs": speed.Runs(language),
        "speed": lambda name: speed.Run(name, language),
    }
    try:
        return MACROS.from_string(markdown).render(macros)
    except FileNotFoundError as error:
        log.warning("%s needs %s", page.file.src_uri, error.filename)


def on_page_content(html, page, config, files):
    return search.prose_only(gpu.with_notice(html, Language(locale(config))))


def on_post_page(html, page, config):
    if 'class="arithmatex"' in html:
        html = html.replace("</head>", MATHS.format(get_relative_url("assets", page.url)), 1)
    return _start_at(html, get_relative_url(f"{_folder(config)}.", page.url))


def on_post_template(html, template_name, config):
    if template_name == "404.html":
        root, folder = urlsplit(config.site_url).path, _folder(config)
        page = not_found.translate(html, Language(locale(config)), root, folder)
        _not_found[folder] = _start_at(page, root + folder)


@event_priority(-50)  # after the search plugin, and before the next language overwrites its index
def _keep_index(config):
    _indexes[_folder(config)] = search.read_index(Path(config.site_dir), _folder(config))


@event_priority(-200)  # after i18n, which builds the other languages and merges their indexes
def _finish(config):
    if config.plugins["i18n"].building:
        return
    site = Path(config.site_dir)
    search.write(site, _indexes)
    page = not_found.combine(_not_found, Language("en"), urlsplit(config.site_url).path)
    (site / "404.html").write_text(page, "utf-8")
    vendor.add_scripts_and_history(site)


on_post_build = CombinedEvent(_keep_index, _finish)


def _folder(config):
    return "" if locale(config) == "en" else f"{locale(config)}/"


def _start_at(html, home):
    """Makes a page search its own language's index."""
    # Material takes each of these for a site's root, and asks it for a sitemap. The real sitemap
    # lists the translations.
    html = re.sub(r'<link rel="alternate" [^>]*hreflang[^>]*>', "", html)
    return re.sub(r'"base": "[^"]*"', f'"base": "{home}"', html, count=1)
