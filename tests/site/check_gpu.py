"""The site says that the kernels have not run on hardware until there are GPU measurements."""

import json
import re
from importlib import import_module

import pytest

from .layout import FOLDERS, ROOT

each_language = pytest.mark.parametrize("code", FOLDERS)

# Made up, and never part of the site.
ROW = {"pass": "forward", "least_bytes": 3e7, "in_l2": False, "host": {"normkit-torch": 12e-6}}
TIMES = {"normkit-cupy": 21e-6, "normkit-torch": 20e-6, "torch": 50e-6, "torch-compile": 30e-6}
REPORT = {
    "commit": "abc1234",
    "gpu": "Imaginary",
    "cpu": "Some",
    "cores": 16,
    "python": "3.12.3",
    "versions": {"NVVM": "13.0.88"},
    "copy_bytes_per_second": 2e12,
    "cases": 28,
    "rows": [
        ROW | {"case": "whole", "size": "model", "device": TIMES},
        ROW | {"case": "failed", "size": "model", "device": {"torch": 50e-6}, "pass": "backward"},
        ROW
        | {"case": "cached", "size": "tiny", "device": TIMES, "in_l2": True, "pass": "inference"},
        ROW | {"case": "alone", "size": "huge", "device": {"normkit-torch": 20e-6}},
    ],
}


@pytest.fixture
def tools(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs/_tools")
    return import_module


@each_language
def test_each_built_page_that_mentions_the_gpu_has_the_notice(tools, built, code):
    gpu = tools("gpu")
    notice = tools("language").Language(code)(gpu.NOTICE)
    assert (notice == gpu.NOTICE) == (code == "en")
    marked = set()
    for source in (ROOT / "docs/en").rglob("*.md"):
        page = source.relative_to(ROOT / "docs/en").with_suffix("").as_posix()
        file = built / FOLDERS[code] / page.removesuffix("index") / "index.html"
        article = re.search("(?s)<article.*</article>", file.read_text("utf-8"))[0]
        text = re.sub("<[^>]*>", "", article)
        mentions = bool(re.search("(?i)gpu|cuda|cupy", text.replace(notice, "")))
        assert text.count(notice) == (mentions and not gpu.MEASUREMENTS.exists()), page
        marked |= {page} if mentions else set()
    assert marked >= {"index", "guides/gpu", "api/functions"} and "concepts/axes" not in marked


@each_language
def test_measurements_replace_the_notice(tools, code, tmp_path, monkeypatch, caplog):
    gpu, language = tools("gpu"), tools("language").Language(code)
    monkeypatch.setattr(gpu, "MEASUREMENTS", tmp_path / "gpu.json")
    guide = tools("hooks").MACROS.from_string((ROOT / f"docs/{code}/guides/gpu.md").read_text())
    assert "normkit-cupy" not in guide.render(gpu=gpu.Gpu(language))
    assert language(gpu.NOTICE) in gpu.with_notice("<h1>CuPy</h1>", language)

    gpu.MEASUREMENTS.write_text(json.dumps(REPORT))
    assert gpu.with_notice("<h1>CuPy</h1>", language) == "<h1>CuPy</h1>"
    page = guide.render(gpu=gpu.Gpu(language))
    rows = re.sub(r"(?<=\d),(?=\d)", ".", page).replace("&ndash;", "-")
    assert "| 21.0 | 20.0 | 50.0 | 30.0 | 75% | 2.50 | 1.50 |" in rows
    assert "| 21.0 | 20.0 | 50.0 | 30.0 | L2 | 2.50 | 1.50 |" in rows
    assert "| - | - | 50.0 | - | - | - | - |" in rows
    assert "| - | 20.0 | - | - | 75% | - | - |" in rows
    assert "| - | 12.0 | - | - |" in rows
    assert all(fact in page for fact in ("abc1234", "Imaginary", "NVVM 13.0.88"))
    assert not caplog.records, "a label has no translation"
