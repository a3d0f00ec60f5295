"""Gives each language its own search index, with prose only."""

import html
import json
import re
from pathlib import Path

from pylatexenc.latex2text import LatexNodes2Text

INDEX = "search/search_index.json"
# A script or a table of figures would be shown whole as a result.
NOT_PROSE = re.compile(
    r'<pre(?=>)|<div(?= class="arithmatex")|<table(?=>(?:(?!</thead>).)*text-align: right)',
    re.DOTALL,
)


def prose_only(content):
    return NOT_PROSE.sub(r'\g<0> data-search-exclude="true"', content)


def read_index(site, folder):
    """Of the language that was just built, with locations from that language's folder."""
    index = json.loads((site / INDEX).read_text("utf-8"))
    for entry in index["docs"]:
        entry["location"] = entry["location"].removeprefix(folder)
        for field in ("title", "text"):
            entry[field] = re.sub(r"\\\((.*?)\\\)", _as_text, entry[field])
    return index


def write(site, indexes):
    for folder, index in indexes.items():
        path = site / folder / INDEX
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(index, ensure_ascii=False), "utf-8")
    (worker,) = site.glob("assets/javascripts/workers/search.*.min.js")
    ours = Path(__file__).with_suffix(".js").read_text("utf-8")
    worker.write_text(ours + worker.read_text("utf-8"), "utf-8")


def _as_text(formula):
    # The converter drops the operators that it does not know.
    latex = re.sub(r"\\(max|min)\b", r"\1 ", html.unescape(formula[1]))
    return html.escape(LatexNodes2Text().latex_to_text(latex), quote=False)
