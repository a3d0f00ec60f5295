"""The built site in headless Chromium: mkdocs build && pytest tests/site/check_*.py

The file's name keeps it out of a plain `pytest`, which needs no browser.
"""

import re
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

import normkit
import normkit.torch

ROOT = Path(__file__).parents[2]
FOLDERS = {"en": "", "de": "de/", "zh": "zh/"}
PAGES = sorted(
    f"{page.relative_to(ROOT / 'docs/en').with_suffix('').as_posix()}/".removesuffix("index/")
    for page in (ROOT / "docs/en").rglob("*.md")
)
PHONE = {"width": 360, "height": 740}

each_language = pytest.mark.parametrize("language", FOLDERS)
expect.set_options(timeout=30_000)


class Handler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site():
    assert (ROOT / "site/index.html").exists(), "run `mkdocs build` first"
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=ROOT / "site")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, site):
    """Any outside request is blocked and fails the test, as a missing file or script error does."""
    faults = []

    def block(route):
        faults.append(f"outside request to {route.request.url}")
        route.abort()

    def check(response):
        # asv also asks for the graphs of benchmarks that have no results, such as the GPU's.
        if response.status >= 400 and "/history/graphs/" not in response.url:
            faults.append(f"{response.status} {response.url}")

    with browser.new_context(base_url=site) as context:
        context.route(re.compile(f"^(?!{re.escape(site)})"), block)
        context.on("response", check)
        context.on("weberror", lambda error: faults.append(str(error.error)))
        yield context.new_page()
    assert not faults


@each_language
def test_every_page_fits_a_phone_and_renders(page, language):
    page.set_viewport_size(PHONE)
    for path in PAGES:
        page.goto(FOLDERS[language] + path)
        found = page.evaluate("""() => {
            const article = document.querySelector("article").cloneNode(true);
            article.querySelectorAll("code, .katex").forEach(element => element.remove());
            return {
                language: document.documentElement.lang,
                width: document.documentElement.scrollWidth,
                brokenMaths: document.querySelectorAll(".arithmatex:not(:has(.katex))").length,
                markup: article.textContent.match(/\\$|\\*\\*|\\{\\{|--8<--|\\]\\(|\\|-|`/g),
            };
        }""")
        expected = {"language": language, "width": PHONE["width"], "brokenMaths": 0, "markup": None}
        assert found == expected, path


@each_language
def test_maths_is_typeset_in_its_fonts(page, language):
    page.goto(f"{FOLDERS[language]}concepts/gradient/")
    expect(page.locator(".katex-display .mfrac").first).to_be_visible()
    page.wait_for_function(
        "[...document.fonts].some(font => font.family == 'KaTeX_Math' && font.status == 'loaded')"
    )


@pytest.mark.parametrize("path", ["", "guides/padding/"])
def test_switching_language_stays_on_the_page(page, site, path):
    page.goto(path)
    for language in ("de", "zh", "en"):
        page.locator(".md-select button").hover()
        page.locator(f".md-select__link[hreflang={language}]").click()
        expect(page).to_have_url(site + FOLDERS[language] + path)
        expect(page.locator("html")).to_have_attribute("lang", language)
        page.mouse.move(0, 0)


@pytest.mark.parametrize(
    ("language", "query", "path"),
    [
        ("en", "padded", "guides/padding/"),
        ("en", "fold_affine", "api/statistics/"),
        ("de", "Schichtnormalisierung", "concepts/choosing/"),
        ("de", "Batch-Normalisierung", "concepts/batches/"),
        ("de", "Maske", "guides/padding/"),
        ("zh", "层归一化", "concepts/choosing/"),
        ("zh", "批量归一化", "concepts/batches/"),
        ("zh", "掩码", "guides/padding/"),
    ],
)
def test_search_finds_pages_of_its_own_language(page, site, language, query, path):
    home = site + FOLDERS[language]
    page.goto(f"{home}concepts/axes/")
    page.locator(".md-search__input").press_sequentially(query)
    results = page.locator(".md-search-result__link")
    expect(results.and_(page.locator(f'[href^="{home}{path}"]')).first).to_be_attached()
    for link in results.evaluate_all("links => links.map(link => link.pathname)"):
        assert link[1:].removeprefix(FOLDERS[language]) in PAGES
        assert link[1:].startswith(FOLDERS[language])


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_figures_take_the_themes_text_colour(page, scheme):
    page.emulate_media(color_scheme=scheme)
    page.goto("experiments/transformer/")
    theme = {"light": "default", "dark": "slate"}[scheme]
    expect(page.locator("body")).to_have_attribute("data-md-color-scheme", theme)
    text = page.locator("article p").first.evaluate("p => getComputedStyle(p).color")
    expect(page.locator(".panels text").first).to_have_css("fill", text)


@pytest.mark.parametrize(
    ("language", "label", "words"),
    [("en", "Returns:", "variance"), ("de", "Rückgabe:", "Varianz"), ("zh", "返回", "方差")],
)
def test_reference_is_complete_and_translated(page, language, label, words):
    page.goto(f"{FOLDERS[language]}api/functions/")
    expect(page.locator(".doc-function").first).to_contain_text(label)
    expect(page.locator(".doc-function .doc-contents > p").first).to_contain_text(words)

    documented = set()
    for path in (path for path in PAGES if path.startswith("api/")):
        page.goto(FOLDERS[language] + path)
        documented |= set(page.locator(".doc-heading").evaluate_all("all => all.map(h => h.id)"))
    public = {f"{m.__name__}.{name}" for m in (normkit, normkit.torch) for name in m.__all__}
    assert public <= documented


@pytest.mark.parametrize("language", ["en", "zh"])
def test_history_draws_its_graphs(page, site, language):
    page.goto(f"{FOLDERS[language]}performance/")
    page.locator("a.md-button").click()
    page.locator("a.benchmark-container:has(canvas)", has_text="Functions.time_call").click()
    expect(page.locator("#main-graph canvas.flot-base")).to_be_visible()
    page.wait_for_function("$('#main-graph').data('plot').getData().some(s => s.data.length > 1)")
    assert page.url.startswith(f"{site}history/")
