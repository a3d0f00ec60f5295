"""The pages of figures can be read on a phone and on a laptop, and say what was measured."""

import json
import re

import pytest
from playwright.sync_api import expect

from .layout import FOLDERS, ROOT, each_language

PHONE, LAPTOP = {"width": 390, "height": 740}, {"width": 1280, "height": 720}
FIGURES = '.md-typeset__scrollwrap:has(th[style*="right"])'
REPORTS = {
    file.stem: json.loads(file.read_text()) for file in (ROOT / "docs/measurements").glob("*.json")
}
# Of each table on show: how many columns it has, and how many lie wholly within its frame.
COLUMNS = """frames => frames.filter(frame => frame.checkVisibility()).map(frame => {
    const edge = Math.min(frame.getBoundingClientRect().right, innerWidth) + 1;
    const all = [...frame.querySelectorAll("th")];
    const seen = all.filter(th => th.checkVisibility() && th.getBoundingClientRect().right <= edge);
    return [all.length, seen.length];
})"""
UNCOVERED = """cell => {
    const box = cell.getBoundingClientRect();
    const parts = [0.1, 0.3, 0.5, 0.7, 0.9];
    return parts.every(x => parts.every(y => cell.contains(
        document.elementFromPoint(box.left + x * box.width, box.top + y * box.height))));
}"""


def columns(page):
    """In both tabs."""
    found = page.locator(FIGURES).evaluate_all(COLUMNS)
    page.locator(".tabbed-labels > label").nth(1).click()  # tabs of one name switch together
    return found + page.locator(FIGURES).evaluate_all(COLUMNS)


@each_language
@pytest.mark.parametrize("path", ["performance/", "timings/"])
def test_a_phone_shows_four_columns_and_a_laptop_all(page, language, path):
    for size, most in ((PHONE, 4), (LAPTOP, 99)):
        page.set_viewport_size(size)
        page.goto(FOLDERS[language] + path)
        page.locator(".tabbed-labels > label").first.click()
        found = columns(page)
        assert found and all(seen >= min(count, most) for count, seen in found), (size, found)


@pytest.mark.parametrize("path", ["performance/", "timings/"])
def test_those_are_case_speedup_normkit_and_fastest_peer(page, path):
    page.goto(path)
    rows = [row for row in REPORTS["common"]["rows"] if row["pass"] == "forward"]
    table = page.locator(".tabbed-set table", has_text=rows[0]["case"]).first
    headings = table.locator("th").all_inner_texts()
    assert headings[:4] == ["case", "speedup", "normkit", "fastest peer"] and "floor" in headings
    shown = table.locator("tbody tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.innerText))"
    )
    for row, (case, speedup, ours, theirs, *_) in zip(rows, shown, strict=True):
        seconds = row["seconds"]
        peer = min(
            seconds.keys() & {"torch", "torch-compile", "jax", "onnxruntime"}, key=seconds.get
        )
        assert (case, theirs.split()[1]) == (row["case"], peer)
        numbers = [float(re.sub(r"[^\d.]", "", cell)) for cell in (speedup, ours, theirs)]
        wanted = seconds[peer] / seconds["normkit"], seconds["normkit"] * 1e6, seconds[peer] * 1e6
        assert numbers == pytest.approx(wanted, rel=0.01)


@each_language
def test_a_full_table_keeps_its_headings_and_cases_in_view(page, language):
    page.set_viewport_size(PHONE)
    page.goto(f"{FOLDERS[language]}timings/")
    frame = page.locator(FIGURES).first
    frame.evaluate("frame => frame.scrollIntoView({block: 'end'})")
    for left in (150, 9999):
        frame.evaluate(f"frame => frame.scrollTo({left}, 9999)")
        assert frame.evaluate("frame => frame.scrollLeft > 0 && frame.scrollTop > 0")
        assert frame.locator("th").first.evaluate(UNCOVERED)
        assert frame.locator("td:first-child").last.evaluate(UNCOVERED)
    assert frame.locator("th").last.evaluate(UNCOVERED)


@each_language
def test_the_headline_says_what_it_was_measured_on(page, language):
    cpu, cores = REPORTS["common"]["cpu"], REPORTS["common"]["cores"]
    for path in ("", "performance/"):
        page.goto(FOLDERS[language] + path)
        texts = page.locator("article > p", has_text="\N{MULTIPLICATION SIGN}").all_inner_texts()
        first, of_norms = texts[0], next(text for text in texts if "NumPy" in text)
        assert all(re.search(rf"{re.escape(cpu)}\W+{cores} ", text) for text in (first, of_norms))
        assert "GPU" in first or "gpu" in REPORTS


@each_language
def test_the_words_of_the_tables_are_explained(page, language):
    page.goto(f"{FOLDERS[language]}performance/")
    terms = page.locator("table:not(:has(th[style*=right])) td:first-child").all_inner_texts()
    assert {"normkit-layers", "normkit-torch", "normkit-jax", "given", "masked"} <= set(terms)
    options = {"en": '"Options" ', "de": "„Optionen“ ", "zh": "“可选功能”"}[language]
    expect(page.locator("article > p", has_text=options)).to_have_count(1)


@each_language
def test_a_measurement_names_its_commit(page, language):
    for name, path in {
        "common": "performance/",
        "options": "timings/",
        "accuracy": "accuracy/",
    }.items():
        page.goto(FOLDERS[language] + path)
        expect(page.locator("p > code", has_text=REPORTS[name]["commit"]).first).to_be_visible()


@each_language
def test_the_transformer_chart_marks_divergence(page, language):
    page.goto(f"{FOLDERS[language]}experiments/transformer/")
    word = {"en": "diverged", "de": "divergiert", "zh": "发散"}[language]
    expect(page.locator(".panels text", has_text=word)).to_be_visible()


def test_no_chart_of_an_experiment_cuts_off_a_value():
    for file in (ROOT / "docs/experiments/results").glob("*.json"):
        for name, chart in json.loads(file.read_text())["charts"].items():
            low, high = chart["axes"].get("ylim", (None, None))
            values = [v for seeds in chart["series"].values() for s in seeds for v in s if v]
            assert low is None or low <= min(values), (file.name, name)
            assert high is None or max(values) <= high, (file.name, name)
