"""When a call may take the threads. The rules are vector code, and run on made-up times here."""

import ctypes

import numba
from numba.extending import intrinsic

from normkit._cpu.runtime import threads as policy
from normkit._cpu.simd.vector import Value, emitting
from normkit._native.objects import Record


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
    def __init__(self):
        super().__init__()
        self.usable = True

    def claim(self, *times):
        return _claim(ctypes.addressof(self), tuple(map(float, times)))

    def account(self, *times):
        _account(ctypes.addressof(self), tuple(map(float, times)))


def test_threads_rest_longer_as_stalls_go_on():
    threads, work, stall = Threads(), 2e-4, 8e-3
    threads.account(100, stall, work)
    assert threads.claim(100.001, work)
    threads.account(100.01, stall, work)
    assert not threads.claim(100.011, work)
    assert threads.claim(100.02, work)
    for now in (100.03, 100.1, 100.2):
        threads.account(now, stall, work)
    assert not threads.claim(100.4, work)
    assert threads.claim(101, work)


def test_a_claim_that_an_interrupt_left_standing_expires():
    threads = Threads()
    assert threads.claim(100, 0.01)
    assert not threads.claim(100.001, 0.01)
    assert threads.claim(101, 0.01)
