"""What the kernels compile to, for a full-size GPU but without one."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from normkit._core.arrays import Form
from normkit._core.backend import Layout, Rule
from normkit._cuda import schedule
from normkit._cuda.runtime import compile
from tests.contract.backends import Ptx
from tests.cuda import standin, variants
from tests.cuda.paths import PATHS
from tests.cuda.standin import ptx_of

H100 = schedule.Chip(132)
AMPERE, HOPPER = (8, 0), (9, 0)
LAYOUTS = {
    "rows": Layout(8192, 1, 1, 4096, 1),
    "runs": Layout(1, 64, 256, 1, 3136),
    "columns": Layout(64, 4096, 32, 8, 1),
}


def launches(layout, dtype, aligned=True, **options):
    problem = variants.problem(LAYOUTS[layout], dtype, **options)
    directions = schedule.forward, schedule.backward
    return [each for plan in directions for each in plan(problem, H100, aligned).launches]


def assembled(launch, capability):
    code, report = compile.link(standin.ir_of(launch.variant, launch.arguments), capability)
    assert code.startswith(b"\x7fELF")
    assert compile.entry_name(launch.variant).encode() in compile.symbol(code)
    assert f"entry function '{compile.symbol(code).decode()}' for 'sm_{capability[0]}0'" in report


@pytest.mark.parametrize(
    ("layout", "dtype"), [("rows", "bfloat16"), ("runs", "bfloat16"), ("columns", "float32")]
)
def test_hot_kernels_move_128_bits(layout, dtype):
    for launch in launches(layout, dtype):
        ptx = ptx_of(launch.variant, launch.arguments).decode()
        name = compile.entry_name(launch.variant)
        assert not re.search(r"\.local|\bcall\b|\batom\.|\bred\.", ptx), name
        if "merge" not in name:
            assert set(re.findall(r"ld\.global\.L1::no_allocate(\S+)", ptx)) == {".v4.u32"}, name
        if re.search("rows|apply|dx", name):
            assert ptx.count("st.global.v4.u32") >= launch.variant.chunks, name


@pytest.mark.parametrize(
    "path", ["fused rows", "a middle axis", "columns in groups", "long rows", "given statistics"]
)
@pytest.mark.thorough
def test_every_kernel_assembles_for_ampere(driver, path):
    """The common ones are left to `python -m tests.cuda compile`."""
    PATHS[path][0]().check(Ptx())
    launched = {each.name for each in driver.launches}
    for variant, ir in standin.COMPILED.items():
        if (name := compile.entry_name(variant)) in launched:
            assert compile.link(ir, AMPERE)[0].startswith(b"\x7fELF")
            launched.remove(name)
    assert not launched


@pytest.mark.parametrize("capability", [AMPERE, HOPPER, (12, 0)])
def test_the_helper_kernels_assemble(capability):
    source, target = Form((5,), (8,), np.dtype(np.int64)), Form((5,), (2,), np.dtype(np.float16))
    assembled(schedule.copy(target, source, False, H100), capability)
    assembled(schedule.running(Rule(target.dtype, False, True), 5, H100), capability)


@pytest.mark.parametrize("path", ["several rows a warp", "runs", "columns"])
def test_only_merges_execute_float64(driver, path):
    PATHS[path][0]().check(Ptx())
    for launch in driver.launches:
        doubles = {name for name, count in launch.executed.items() if count and "f64" in name}
        assert bool(doubles - {"ld.param.f64", "mov.f64"}) == ("merge" in launch.name), launch.name


def test_the_spill_check_sees_a_spill(monkeypatch, capsys):
    problems = {"rows": variants.problem(LAYOUTS["rows"], "bfloat16")}
    monkeypatch.setattr(variants, "TARGETS", {"sm_80": variants.TARGETS["sm_80"]})
    assert variants.check(problems) == []

    def starved(problem, chip):
        launch = schedule.forward(problem, chip, True).launches[0]
        return [launch._replace(variant=replace(launch.variant, bounds=(1024, 2)))]

    monkeypatch.setattr(variants, "launches", starved)
    assert variants.check(problems) == ["rows rows_forward"]
    assert "bytes spill" in capsys.readouterr().out


def test_a_linker_error_has_the_linkers_words():
    launch = launches("rows", "bfloat16")[0]
    ir = standin.ir_of(launch.variant, launch.arguments)
    with pytest.raises(
        RuntimeError, match=r"(?s)nvJitLink 1\d\.\d.*sm_75: \w.*arch.*as new as NVVM"
    ):
        compile.link(ir, (7, 5))


def test_the_disk_cache(monkeypatch, tmp_path):
    """It serves a second process, tells variants and GPUs apart, and survives damage."""
    compiled, original_to_ir = [], compile.to_ir

    def to_ir(*arguments):
        compiled.append(arguments)
        return original_to_ir(*arguments)

    first, second = (
        schedule.running(Rule(np.dtype(d), False, True), 5, H100) for d in ("f2", "f4")
    )
    monkeypatch.setattr(compile, "to_ir", to_ir)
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
    assert (code().startswith(b"\x7fELF"), len(compiled)) == (True, 4)
