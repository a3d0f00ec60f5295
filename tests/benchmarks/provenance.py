"""Which commit a measurement belongs to."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def commit(package, root=ROOT):
    """The commit of the normkit in the folder `package`, or None if it is not the clone's.

    "-dirty" marks uncommitted edits to the sources or the benchmarks. Results that were just
    written do not count, so that one run can follow another.
    """
    if not (root / ".git").exists() or _sources(package) != _sources(root / "src/normkit"):
        return None

    def git(*arguments):
        return subprocess.check_output(["git", *arguments], cwd=root, text=True).strip()

    edits = git("status", "--porcelain", "--", "src", "tests/benchmarks/*.py")
    return git("rev-parse", "--short", "HEAD") + "-dirty" * bool(edits)


def _sources(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*.py")}
