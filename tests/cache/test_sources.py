"""A key covers every source that its code can depend on: all that is imported, at any depth.

If a test here names a module, add it to the list of sources in the back end's `compile.py`.
"""

import ast
import shutil
from functools import cache
from pathlib import Path

import pytest

import normkit
from normkit._cache import sources
from normkit._cpu.simd.compile import sources_of

PACKAGE = Path(normkit.__file__).parent
FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


@cache
def imported_names(module):
    names = set()
    for node in ast.walk(ast.parse(FILES[module].read_bytes())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return {name for name in names if name.partition(".")[0] == "normkit"}


def importers_of(name):
    return [module for module in FILES if name in imported_names(module)]


def uncovered(roots, places):
    reached = list(roots)
    for module in reached:
        imported = {n if n in FILES else n.rpartition(".")[0] for n in imported_names(module)}
        reached += imported - set(reached)
    prefixes = tuple(f"normkit.{place}." for place in places)
    return sorted(module for module in reached if not f"{module}.".startswith(prefixes))


@pytest.mark.parametrize(
    "module", ["normkit._cpu.kernels.passes", *importers_of("normkit._cpu.simd.compile.compiled")]
)
def test_cpu_code(module):
    assert uncovered([module], sources_of(module)) == []


def test_the_builtins_that_other_modules_declare():
    modules = importers_of("normkit._native.library.builtin")
    assert modules
    assert uncovered(modules, sources_of("normkit._native.library")) == []


def test_cuda_code():
    compile = pytest.importorskip("normkit._cuda.runtime.compile")
    kernels = [module for module in FILES if module.startswith("normkit._cuda.kernels.")]
    assert uncovered([compile.__name__, *kernels], compile.SOURCES) == []


def test_a_digest_follows_the_content_and_not_the_path(tmp_path, monkeypatch):
    def digests():
        return [sources._digest.__wrapped__(place) for place in ("_cpu", "_math.dropout", "_core")]

    before = digests()
    copy = shutil.copytree(PACKAGE, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(sources, "files", lambda name: copy)
    assert digests() == before
    for name in ("_cpu/simd/vector.py", "_math/dropout.py"):
        (copy / name).write_bytes((copy / name).read_bytes() + b"\n")
    assert [a == b for a, b in zip(digests(), before, strict=True)] == [False, False, True]
