"""What the kernels compile to, for a full-size GPU but without one."""

import re
from pathlib import Path

import numpy as np
import pytest

from normkit._core.arrays import Form
from normkit._core.backend import Layout, Problem
from normkit._cuda import schedule
from normkit._cuda.runtime import compile
from tests.contract.backends import Ptx
from tests.contract.cases import DTYPES, call, draw
from tests.cuda import standin
from tests.cuda.standin import ptx_of

H100 = schedule.Chip(132)
AMPERE, HOPPER = (8, 0), (9, 0)
LAYOUTS = {
    "rows": Layout(8192, 1, 1, 4096, 1),
    "rows of channels": Layout(64, 1, 32, 4, 1024),
    "middle axis": Layout(64, 96, 3136, 1, 1, True),
    "runs": Layout(1, 64, 256, 1, 3136),
    "columns": Layout(64, 4096, 32, 8, 1),
    "long rows": Layout(16, 1, 1, 1 << 20, 1),
}


def launches(layout, dtype, aligned=True, **options):
    dtype = np.dtype(DTYPES[dtype])
    compute = np.dtype(dtype if dtype == np.float64 else np.float32)
    problem = Problem(LAYOUTS[layout], dtype, compute, dtype, dtype, True, 1e-5, **options)
    directions = schedule.forward, schedule.backward
    return [each for plan in directions for each in plan(problem, H100, aligned).launches]


def assembled(launch, capability):
    ptx = ptx_of(launch.variant, launch.arguments, capability)
    code, report = compile.assemble(ptx, capability)
    assert code.startswith(b"\x7fELF")
    assert launch.shared <= standin.MOST_SHARED
    return ptx, report


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [
        ("rows", "float32"),
        ("rows", "bfloat16"),
        ("rows of channels", "float16"),
        ("runs", "bfloat16"),
        ("columns", "float32"),
        ("columns", "bfloat16"),
    ],
)
def test_hot_kernels_move_128_bits_and_never_spill(layout, dtype):
    for launch in launches(layout, dtype):
        ptx, report = assembled(launch, HOPPER)
        name = compile.entry_name(launch.variant)
        assert re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill", report) == [("0", "0")], (
            name
        )
        assert not re.search(r"\.local|\bcall\b|\batom\.|\bred\.", ptx), name
        if "merge" not in name:
            assert set(re.findall(r"ld\.global\.L1::no_allocate(\S+)", ptx)) == {".v4.u32"}, name
        if re.search("rows|apply|dx", name):
            assert ptx.count("st.global.v4.u32") >= launch.variant.chunks, name


@pytest.mark.parametrize(
    "problem",
    [
        ("rows", "bfloat16", {"add": True, "mask": (1, 0, 0, 0, 0)}),
        ("rows of channels", "float64", {}),
        ("middle axis", "float16", {"aligned": False}),
        ("runs", "float32", {"given": np.dtype(float), "mask": (0, 3136, 0, 0, 1)}),
        ("columns", "float16", {}),
        ("long rows", "float32", {"add": True}),
    ],
    ids=lambda problem: problem[0],
)
def test_every_kernel_assembles_for_ampere(problem):
    layout, dtype, options = problem
    for launch in launches(layout, dtype, **options):
        assert ".target sm_80" in assembled(launch, AMPERE)[0]


@pytest.mark.parametrize("capability", [AMPERE, HOPPER])
def test_the_helper_kernels_assemble(capability):
    source, target = Form((5,), (8,), np.dtype(np.int64)), Form((5,), (2,), np.dtype(np.float16))
    assembled(schedule.copy(target, source, False, H100), capability)
    assembled(schedule.running(target.dtype, 5, 0.1, True, chip=H100), capability)


@pytest.mark.parametrize(
    "each",
    [call("layer", 70, 16), call("batch", 5, 1, 900), call("batch", 201, 40)],
    ids=str,
)
def test_only_merges_execute_float64(driver, each):
    draw(each, mean=100).check(Ptx())
    for launch in driver.launches:
        doubles = {name for name, count in launch.executed.items() if count and "f64" in name}
        assert bool(doubles - {"ld.param.f64", "mov.f64"}) == ("merge" in launch.name), launch.name


def test_the_disk_cache(monkeypatch, tmp_path):
    """It serves a second process, tells variants and GPUs apart, and survives damage."""
    compiled, original_to_ptx = [], compile.to_ptx

    def to_ptx(*arguments):
        compiled.append(arguments)
        return original_to_ptx(*arguments)

    first, second = (schedule.running(np.dtype(d), 5, 0.1, True, chip=H100) for d in ("f2", "f4"))
    monkeypatch.setattr(compile, "to_ptx", to_ptx)
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))

    def code(launch=first, capability=HOPPER):
        with standin.compiling_for(capability):
            return compile.machine_code(launch.variant, launch.arguments, capability)

    original = code()
    assert (code(), len(compiled)) == (original, 1)
    (file,) = Path(tmp_path).glob("*/*")
    assert len({original, code(second), code(capability=AMPERE)}) == 3

    file.write_bytes(file.read_bytes()[:-100])
    assert code().startswith(b"\x7fELF")
    assert len(compiled) == 4

    monkeypatch.setattr("numba.config.CACHE_DIR", str(file))  # not a folder, so not writable
    assert code().startswith(b"\x7fELF")
