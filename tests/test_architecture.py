"""Imports run one way. Those inside functions and under TYPE_CHECKING count too."""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import normkit

PACKAGE = Path(normkit.__file__).parent
# A part imports only those in its own row or an earlier one. The longest name that fits counts.
ORDER = (
    ("_core",),
    ("_math",),
    ("_cache",),
    ("_cpu.simd",),
    ("_native",),
    ("_cpu", "_cuda"),
    ("_arrays",),
    ("_calls",),
    ("torch", "_jax", "_dask"),
    ("_dispatch",),
    ("functional", "statistics", "layers", "folding"),
    ("_njit", "_moments", "_operation"),  # they refer to public functions and classes
    ("__init__",),
    ("__main__",),
)
ROWS = {part: row for row, parts in enumerate(ORDER) for part in parts}
APART = ({"_cpu", "_cuda"}, {"torch", "_jax"}, {"torch", "_dask"}, {"_jax", "_dask"})
ADAPTERS = {"torch": "torch", "jax": "_jax", "jaxlib": "_jax", "dask": "_dask"}  # by the framework


def read(package):
    """Each module's source by its name in the package, such as `_cpu.__init__`."""
    files = package.rglob("*.py")
    return {
        ".".join(f.relative_to(package).with_suffix("").parts): f.read_text("utf-8") for f in files
    }


def imported(module, source):
    """The full name of everything that the source imports."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = ["normkit", *module.split(".")][: -node.level] if node.level else []
            origin = above + (node.module.split(".") if node.module else [])
            yield from ([*origin, alias.name] for alias in node.names)


def defining_module(path, sources):
    prefixes = (path[:length] for length in range(len(path), -1, -1))
    names = (".".join(prefix + end) for prefix in prefixes for end in ([], ["__init__"]))
    return next(name for name in names if name in sources)


def folder(module):
    """A module at the top is a folder of its own."""
    return module.rpartition(".")[0] or module


def part(module):
    return max(
        (name for name in ROWS if f"{module}.".startswith(f"{name}.")), key=len, default=None
    )


def circles(edges):
    sorter = TopologicalSorter()
    for start, end in edges:
        if start != end:
            sorter.add(end, start)
    try:
        sorter.prepare()
    except CycleError as error:
        yield " -> ".join(error.args[1])


def faults(sources):
    edges = set()
    for module, source in sources.items():
        if part(module) is None:
            yield f"{module} has no place in the order"
            continue
        for top, *path in imported(module, source):
            if top == "normkit":
                edges.add((module, defining_module(path, sources)))
            elif top in ADAPTERS and part(module) != ADAPTERS[top]:
                yield f"{module} imports the framework {top}"
    for module, other in sorted(edges):
        if ROWS.get(part(other), 0) > ROWS[part(module)]:
            yield f"{module} imports the later {other}"
        if {name.partition(".")[0] for name in (module, other)} in APART:
            yield f"{module} imports its peer {other}"
    for circle in circles(sorted(edges)):
        yield f"modules in a circle: {circle}"
    for circle in circles(sorted((folder(start), folder(end)) for start, end in edges)):
        yield f"folders in a circle: {circle}"


def test_imports_run_one_way():
    assert list(faults(read(PACKAGE))) == []


SOUND = {
    "__init__": "",
    "_core.plan": "from normkit._core import checks",
    "_core.checks": "",
    "_cpu.kernels.rows": "import normkit._cpu.schedule.cuts",
    "_cpu.kernels.job": "",
    "_cpu.schedule.cuts": "",
    "_cpu.schedule.choose": "",
    "_cuda.__init__": "",
}


@pytest.mark.parametrize(
    ("module", "source", "fault"),
    [
        (
            "_core.checks",
            "def f():\n    from normkit._core.plan import Plan",
            "modules in a circle",
        ),
        ("_core.checks", "if TYPE_CHECKING:\n    from . import plan", "modules in a circle"),
        ("_cpu.schedule.choose", "from ..kernels.job import Job", "folders in a circle"),
        ("_core.checks", "from normkit._cuda import kernels", "imports the later _cuda"),
        ("_core.checks", "import normkit", "imports the later __init__"),
        ("_cuda.__init__", "import normkit._cpu.kernels.job", "imports its peer"),
        ("_core.checks", "from jax.numpy import where", "imports the framework jax"),
        ("_loose", "", "has no place"),
    ],
)
def test_a_planted_fault_is_found(module, source, fault):
    (found,) = faults(SOUND | {module: source})
    assert fault in found
