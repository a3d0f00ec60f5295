"""Links, the sitemap and the 404 page, under a sub-path."""

import html
import re
from urllib.parse import unquote, urljoin, urlsplit

import pytest
from playwright.sync_api import expect

from .layout import FOLDERS, PAGES, SITE_URL, each_language

ADDRESSES = [folder + path for folder in FOLDERS.values() for path in PAGES]


def test_each_page_knows_its_address(built):
    listed = re.findall("<loc>(.*?)</loc>", (built / "sitemap.xml").read_text("utf-8"))
    assert sorted(listed) == sorted(SITE_URL + address for address in ADDRESSES)
    for address in ADDRESSES:
        text = (built / address / "index.html").read_text("utf-8")
        assert f'<link rel="canonical" href="{SITE_URL}{address}">' in text


def test_each_link_stays_under_the_sub_path_and_leads_to_a_file(built):
    for address in [*ADDRESSES, "history/"]:
        text = (built / address / "index.html").read_text("utf-8")
        for link in set(re.findall(r'<\w+ [^>]*\b(?:href|src)="([^"#]+)', text)):
            target = urljoin(SITE_URL + address, html.unescape(link))
            if urlsplit(target).netloc == urlsplit(SITE_URL).netloc:
                assert target.startswith(SITE_URL), (address, link)
                assert (built / unquote(target.removeprefix(SITE_URL))).exists(), (address, link)


@each_language
def test_a_wrong_address_is_answered_in_its_language(page, site, language):
    home, wrong = site + FOLDERS[language], f"{site}{FOLDERS[language]}no-such/page/"
    title = {"en": "Page not found", "de": "Seite nicht gefunden", "zh": "找不到页面"}[language]
    assert page.goto(wrong).status == 404
    expect(page.locator("h1")).to_have_text(title)
    expect(page.locator("html")).to_have_attribute("lang", language)
    assert page.url == wrong and page.evaluate("document.compatMode") == "CSS1Compat"

    def links(selector):
        return page.locator(selector).evaluate_all("all => all.map(link => link.href)")

    assert links("article a") == [home]
    assert links(".md-select__link") == [site + folder for folder in FOLDERS.values()]
    assert set(links("a.md-nav__link")) == {home + path for path in PAGES}
    page.locator(".md-search__input").press_sequentially("fold_affine")
    expect(page.locator(f'.md-search-result__link[href^="{home}api/"]').first).to_be_visible()


@pytest.mark.parametrize("path", ["no-such/de/", "design/no-such/"])
def test_only_a_languages_folder_chooses_it(page, path):
    page.goto(path)
    expect(page.locator("h1")).to_have_text("Page not found")
