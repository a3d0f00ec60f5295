"""The benchmark history: its trend on the performance page, and asv's pages."""

import re

import pytest
from playwright.sync_api import expect

from .layout import FOLDERS, ROOT, each_language

RESULTS = ROOT / "tests/benchmarks/results"
# A dry run leaves a folder for its machine, without results.
MACHINES = sorted({file.parent.name for file in RESULTS.glob("*/*-*.json")})
COMMITS = {file.name[:7] for file in RESULTS.glob("*/*-*.json")}
PLOT = "$('#main-graph').data('plot')"


def luminance(colour):
    """As WCAG defines it."""
    parts = [float(part) / 255 for part in re.findall(r"[\d.]+", colour)[:3]]
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in parts]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


def open_graph(page, norm):
    page.locator("#introduction").get_by_role("link", name=norm).click()
    page.wait_for_function(f"{PLOT}?.getData().some(series => series.data.length > 1)")


@each_language
def test_the_performance_page_has_the_trend_and_leads_to_the_graphs(page, site, language):
    page.goto(f"{FOLDERS[language]}performance/")
    charts = page.locator(".panels").last.locator("svg").all()
    assert len(charts) == 2
    for chart in charts:
        assert {*MACHINES, *COMMITS} <= set(chart.locator("text").all_text_contents())
    page.locator("a.md-button").click()
    expect(page).to_have_url(f"{site}history/")
    for machine in MACHINES:
        expect(page.locator("#introduction")).to_contain_text(machine)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_its_button_can_be_read(page, scheme):
    page.emulate_media(color_scheme=scheme)
    page.goto("performance/")
    page.wait_for_function("!document.getAnimations().length")
    text = page.locator("a.md-button").evaluate("a => getComputedStyle(a).color")
    ground = page.evaluate("getComputedStyle(document.body).backgroundColor")
    dark, light = sorted(map(luminance, (text, ground)))
    assert (light + 0.05) / (dark + 0.05) >= 4.5


@pytest.mark.parametrize("width", [390, 800, 1280])
def test_the_introduction_and_a_graph_can_be_read_at_any_width(page, width):
    page.set_viewport_size({"width": width, "height": 740})
    page.goto("history/")
    expect(page.locator("a.benchmark-container").first).to_be_visible()
    menu, text = (page.locator(part).bounding_box() for part in ("#nav", "#introduction"))
    assert menu["y"] + menu["height"] <= text["y"]
    open_graph(page, "layer norm")
    assert page.evaluate(f"{PLOT}.width()") >= 500


def test_no_tile_or_row_is_empty(page):
    page.set_viewport_size({"width": 1280, "height": 2000})  # a tile is drawn once it is in view
    page.goto("history/")
    tiles = page.locator("a.benchmark-container")
    expect(tiles.first).to_contain_text("Layer, RMS, batch and group norm")
    expect(tiles.filter(has_not=page.locator("canvas"))).to_have_count(0)
    page.get_by_role("link", name="Benchmark list").click()
    values = page.locator("#summarylist-body td.value")
    expect(values.first).to_be_visible()
    assert all(re.search(r"\d", value) for value in values.all_inner_texts())


@pytest.mark.parametrize("norm", ["layer", "batch"])
def test_each_norm_has_a_link_to_its_graph(page, norm):
    page.goto("history/")
    open_graph(page, f"{norm} norm")
    labels = page.evaluate(f"{PLOT}.getData().map(series => series.label)")
    assert all(f"case-{norm} " in label for label in labels)


def test_a_point_leads_to_its_commit(page, site):
    page.goto("history/")
    open_graph(page, "RMS norm")
    point = page.evaluate(f"""() => {{
        const [x, y] = {PLOT}.getData()[0].data.findLast(point => point[1]);
        const {{left, top}} = {PLOT}.pointOffset({{x, y}});
        return {{position: {{x: left, y: top}}, commit: $.asv.get_commit_hash(x)}};
    }}""")
    with page.expect_popup() as opened:
        page.locator("#main-graph").click(position=point["position"])
    expect(opened.value).to_have_url(f"{site}timings/#commit-{point['commit']}")
    expect(opened.value.locator(":target")).to_have_text(point["commit"])
    expect(opened.value.locator(":target")).to_be_in_viewport()
