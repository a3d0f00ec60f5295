"""The check that fails the site's build finds each kind of fault in a translation."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def clone(tmp_path):
    for folder in ("docs", "src"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    return tmp_path


def faults(clone, *stamped):
    command = [sys.executable, "docs/_tools/translations.py", *stamped]
    done = subprocess.run(command, cwd=clone, capture_output=True, text=True)
    assert bool(done.returncode) == bool(done.stderr)
    return [line.partition(": update")[0] for line in done.stderr.splitlines()]


def replace(path, old, new):
    text = path.read_text("utf-8")
    assert old in text
    path.write_text(text.replace(old, new, 1), "utf-8")


def test_an_edit_is_stale_until_it_is_stamped(clone):
    replace(clone / "docs/en/index.md", "Python 3.11", "Python 3.12")
    replace(clone / "src/normkit/functional.py", "Added to the variance.", "Added to it.")
    assert faults(clone, "docs/de/index.md", "docs/zh/docstrings.toml") == [
        "docs/de/docstrings.toml: normkit.layer_norm is stale",
        "docs/zh/index.md is stale",
    ]
    assert faults(clone, "docs/zh/index.md", "docs/de/docstrings.toml") == []


def test_missing_orphaned_and_incomplete_pages(clone):
    (clone / "docs/de/glossary.md").rename(clone / "docs/de/old.md")
    replace(clone / "docs/zh/index.md", '--8<-- "start.txt"', "[1 2 3]")
    assert faults(clone) == [
        "docs/de/glossary.md is missing",
        "docs/de/old.md has no English source",
        "docs/zh/index.md has other examples than its source",
    ]


def test_the_build_fails_on_a_missing_translation(clone):
    for name in ("mkdocs.yml", "asv.conf.json"):
        shutil.copy(ROOT / name, clone)
    (clone / "docs/de/glossary.md").unlink()
    command = [sys.executable, "-m", "mkdocs", "build"]
    done = subprocess.run(command, cwd=clone, capture_output=True, text=True)
    assert done.returncode
    assert re.search("ERROR +- +docs/de/glossary.md is missing", done.stderr)
