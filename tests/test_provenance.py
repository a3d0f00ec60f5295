"""A measurement names the commit that was measured, and no other."""

import shutil
import subprocess

import pytest

from .benchmarks.provenance import commit

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


@pytest.fixture
def clone(tmp_path):
    root = tmp_path / "clone"
    for name in ("src/normkit/a.py", "tests/benchmarks/b.py", "docs/measurements/c.json"):
        (root / name).parent.mkdir(parents=True)
        (root / name).write_text("old")
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org"]
    for command in ("init", "add .", "commit --no-gpg-sign -m first", "rev-parse --short HEAD"):
        printed = subprocess.check_output([*git, *command.split()], cwd=root, text=True)
    return root, printed.strip()


@pytest.mark.parametrize(
    ("edited", "mark"),
    [
        ("docs/measurements/c.json", ""),
        ("src/normkit/a.py", "-dirty"),
        ("src/normkit/new.py", "-dirty"),
        ("tests/benchmarks/b.py", "-dirty"),
    ],
)
def test_only_edited_code_marks_the_commit(clone, edited, mark):
    root, head = clone
    (root / edited).write_text("new")
    assert commit(root / "src/normkit", root) == head + mark


def test_an_installed_copy_counts_only_while_it_matches(clone, tmp_path):
    root, head = clone
    installed = shutil.copytree(root / "src/normkit", tmp_path / "installed")
    assert commit(installed, root) == head
    (installed / "a.py").write_text("older")
    assert commit(installed, root) is None
