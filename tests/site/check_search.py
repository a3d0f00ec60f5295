"""The search, as typed into its box."""

import json
import re

import pytest
from playwright.sync_api import expect

from .layout import FOLDERS, PAGES, each_language

NAMES = [
    ("layer_norm", "api/functions/#normkit.layer_norm"),
    ("convert", "api/torch/#normkit.torch.convert"),
]


def search(page, home, query):
    page.goto(f"{home}concepts/axes/")
    # In one piece, so that no result is that of a shorter query.
    page.locator(".md-search__input").fill(query)
    page.keyboard.press("End")
    results = page.locator(".md-search-result__link")
    expect(results.first).to_be_visible()
    return results


@pytest.mark.parametrize(
    ("language", "query", "path"),
    [
        ("en", "padded", "guides/padding/"),
        ("en", "fold_affine", "api/statistics/"),
        ("de", "Schichtnormalisierung", "concepts/choosing/"),
        ("de", "Maske", "guides/padding/"),
        ("zh", "层归一化", "concepts/choosing/"),
        ("zh", "批归一化", "experiments/batch-size/"),
        ("zh", "掩码", "guides/padding/"),
    ],
)
def test_it_finds_pages_of_its_own_language(page, site, language, query, path):
    home = site + FOLDERS[language]
    results = search(page, home, query)
    expect(results.and_(page.locator(f'[href^="{home}{path}"]')).first).to_be_attached()
    for link in results.evaluate_all("links => links.map(link => link.origin + link.pathname)"):
        assert link.removeprefix(home) in PAGES


@pytest.mark.parametrize(
    ("language", "query", "address"),
    [
        *((language, *name) for language in FOLDERS for name in NAMES),
        ("en", "nk.layer_norm", "api/functions/#normkit.layer_norm"),
        ("en", "layer_norm()", "api/functions/#normkit.layer_norm"),
        ("en", "normkit.torch.LayerNorm", "api/torch/#normkit.torch.LayerNorm"),
        ("en", "moments", "api/statistics/#normkit.moments"),
        ("en", "nk.Moments", "api/statistics/#normkit.Moments"),
        ("de", "Layer-Norm", "api/functions/#normkit.layer_norm"),
        ("zh", "layer norm", "api/functions/#normkit.layer_norm"),
        ("en", "torch.compile", "guides/pytorch/"),
        ("en", "layer norm", "concepts/axes/"),
        ("de", "Schichtnormalisierung", "concepts/axes/"),
        ("de", "Batch-Normalisierung", "concepts/batches/"),
        ("zh", "层归一化", "concepts/axes/"),
        ("zh", "RMS归一化", "concepts/axes/"),
        ("zh", "批归一化", "concepts/batches/"),
        ("zh", "批量归一化", "concepts/batches/"),
        ("zh", "滑动统计量", "guides/training/#滑动统计量"),
    ],
)
def test_a_name_finds_its_own_entry_first(page, site, language, query, address):
    home = site + FOLDERS[language]
    search(page, home, query)
    # A section is shown below the title of its page.
    first = page.locator(".md-search-result__item").first.locator("> a").nth(address.count("#"))
    found = first.evaluate("link => decodeURI(link.origin + link.pathname + link.hash)")
    assert found == home + address
    expect(first.locator(".md-search-result__terms")).to_have_count(0)  # no word is "missing"


@each_language
def test_results_hold_neither_latex_nor_scripts(built, language):
    index = json.loads((built / FOLDERS[language] / "search/search_index.json").read_text("utf-8"))
    texts = {entry["location"]: entry["title"] + entry["text"] for entry in index["docs"]}
    assert not [place for place, text in texts.items() if re.search(r"\\|<pre>|import numpy", text)]
    assert "ε" in "".join(text for place, text in texts.items() if place.startswith("accuracy/"))
