"""The PTX interpreter must catch what it claims to: faults are planted in real kernels."""

import re

import pytest

from normkit._cuda.runtime import compile, driver, launch
from normkit._cuda.schedule import SMALL_CHIP
from tests.contract.backends import Ptx
from tests.cuda.paths import PATHS
from tests.cuda.ptx import Fault
from tests.cuda.standin import ptx_of


@pytest.mark.usefixtures("driver")
@pytest.mark.parametrize(
    ("pattern", "replacement", "error", "message"),
    [
        (r"bar\.sync\s+0;", "", Fault, "race on shared memory"),
        (r"barrier\.sync[^;]*;", "", Fault, "race on shared memory"),
        (r"st\.shared[^;]*;", "", Fault, "read before it is written"),
        (r"(no_allocate[^;]*)\+0\]", r"\1+2]", Fault, "misaligned"),
        (r"(st\.global\.v4[^;]*)\+0\]", r"\1+16]", Fault, "out of bounds"),
        (r"(bf16x2\.f32 %r\d+), (%f\d+), (%f\d+)", r"\1, \3, \2", AssertionError, "its bound"),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, pattern, replacement, error, message):
    gpu = driver.Gpu(0)
    gpu.chip = SMALL_CHIP
    monkeypatch.setattr(gpu, "_free", driver.driver.cuMemFree)
    monkeypatch.setattr(launch, "_device", lambda _: gpu)
    monkeypatch.setattr(
        compile,
        "machine_code",
        lambda *a: re.sub(pattern, replacement, ptx_of(*a).decode()).encode(),
    )
    with pytest.raises(error, match=message):
        PATHS["several warps a row"][0]().check(Ptx())
