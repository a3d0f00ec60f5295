"""The site's pages in headless Chromium."""

import pytest
from playwright.sync_api import expect

import normkit
import normkit.torch

from .layout import FOLDERS, PAGES, each_language

PHONE = {"width": 360, "height": 740}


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
