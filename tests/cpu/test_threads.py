"""When a call may take the threads. The rules run on made-up times, as Python and compiled."""

import ctypes

import numba
import pytest
from numba.extending import intrinsic

from normkit._cpu.runtime import threads as policy
from normkit._cpu.simd.vector import Value, emitting
from normkit._cpu.simd.words import Record


@intrinsic(prefer_literal=True)
def _follow(typing_context, rule, address, times):
    def generate(context, emit, signature, values):
        with emitting(emit):
            state = Record(policy.ThreadState, Value(values[1]))
            numbers = [Value(emit.extract_value(values[2], n)) for n in range(len(times))]
            answer = getattr(policy, rule.literal_value)(state, *numbers)
        return context.get_constant(numba.boolean, True) if answer is None else answer.ir

    return numba.boolean(rule, address, times), generate


_claim = numba.njit(lambda address, times: _follow("claim", address, times))
_account = numba.njit(lambda address, times: _follow("account", address, times))


class Threads(policy._Threads):
    def __init__(self, compiled):
        super().__init__()
        self.usable, self._compiled = True, compiled

    def claim(self, *times):
        return self._follow(_claim, policy.claim, times)

    def account(self, *times):
        self._follow(_account, policy.account, times)

    def _follow(self, compiled, plain, times):
        if self._compiled:
            return compiled(ctypes.addressof(self), tuple(map(float, times)))
        return plain(self, *times)


@pytest.fixture(params=[False, True], ids=["plain", "compiled"])
def threads(request):
    return Threads(request.param)


def test_threads_rest_longer_as_stalls_go_on(threads):
    work, stall = 2e-4, 8e-3
    threads.account(100, stall, work)
    assert threads.claim(100.001, work)
    threads.account(100.01, stall, work)
    assert not threads.claim(100.011, work)
    assert threads.claim(100.02, work)
    for now in (100.03, 100.1, 100.2):
        threads.account(now, stall, work)
    assert not threads.claim(100.4, work)
    assert threads.claim(101, work)


def test_a_claim_that_an_interrupt_left_standing_expires(threads):
    assert threads.claim(100, 0.01)
    assert not threads.claim(100.001, 0.01)
    assert threads.claim(101, 0.01)


def test_stalls_are_found_behind_a_slow_first_call():
    threads, seconds, now = Threads(compiled=False), 0.015, 100.0
    for _ in range(8):
        seconds, now = policy.learn(threads, seconds, now, now + 0.016, 2), now + 0.016
    assert not threads.claim(now, seconds)
