"""No thread's floating-point mode changes a bit, and each thread keeps its mode."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from normkit._cpu.runtime import choice, kernels
from normkit._cpu.runtime.pool import own_team
from normkit._cpu.runtime.threads import _Threads
from tests.contract.backends import Cpu
from tests.contract.cases import assert_same_bits, call, draw

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("team", ["chosen", "own"])
@pytest.mark.parametrize("cap", [1, 2])
def test_flushing_subnormals_changes_nothing(team, cap, monkeypatch, fresh_plans):
    threads = _Threads()
    threads.cap = cap
    if team == "own":
        threads.chosen = choice.Team("own", own_team().address, lambda: cap, is_final=True)
    monkeypatch.setattr(kernels, "THREADS", threads)
    monkeypatch.setattr(kernels, "SLOWEST", 1.0)  # so a plan's first call takes the threads
    case = draw(call("layer", 700, 768), sd=1, eps=0)
    case.x, case.dy = case.x * np.float32(1e-39), case.dy * np.float32(1e-39)
    expected = case.check(Cpu())

    def flushing():
        """On a new thread, whose OpenMP threads are new too, and so inherit its mode."""
        if not torch.set_flush_denormal(True):
            pytest.skip("this processor cannot flush")
        torch.ones(2**20).sum()
        fresh_plans()
        results = case.run(Cpu())
        assert case.x[0, 0] * np.float32(1) == 0
        return results

    with ThreadPoolExecutor(1) as thread:
        for name, result in thread.submit(flushing).result().items():
            if result is not None:
                assert_same_bits(result, expected[name])
