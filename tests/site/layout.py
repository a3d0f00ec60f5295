"""Where the site's pages are."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SUB_PATH = "normkit"
SITE_URL = f"https://example.github.io/{SUB_PATH}/"  # written into the pages, and never asked
FOLDERS = {"en": "", "de": "de/", "zh": "zh/"}
PAGES = sorted(
    f"{page.relative_to(ROOT / 'docs/en').with_suffix('').as_posix()}/".removesuffix("index/")
    for page in (ROOT / "docs/en").rglob("*.md")
)

each_language = pytest.mark.parametrize("language", FOLDERS)
