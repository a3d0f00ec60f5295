"""The time of a call on the GPU and on the host, each without the other."""

import time
from collections import deque
from statistics import median

import torch

ROUNDS = 7
_CYCLES = 2e9  # a second, on a fast GPU
_LONGEST_PAUSE = 0.5


def seconds(calls, least):
    """A call's median time on the device and on the host, in rounds of at least `least` calls.

    A round is queued behind a pause of the GPU, so that neither side ever waits for the other.
    """
    queue = calls * -(-least // len(calls))
    # Results live for a whole turn, or the allocator would hand out memory that L2 still holds.
    results = deque(maxlen=len(calls))

    def one_round(pause):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(int(pause * _CYCLES))
        start.record()
        began = time.perf_counter()
        for call in queue:
            results.append(call())
        host = time.perf_counter() - began
        end.record()
        ran_dry = start.query()
        end.synchronize()
        return start.elapsed_time(end) / 1e3, host, ran_dry

    one_round(0), one_round(0)  # these compile, tune and grow the allocator's pool
    pause, rounds = min(2 * one_round(0)[1] + 1e-3, _LONGEST_PAUSE), []
    while len(rounds) < ROUNDS:
        *times, ran_dry = one_round(pause)
        if not ran_dry:
            rounds.append(times)
        elif (pause := 2 * pause) > _LONGEST_PAUSE:
            raise RuntimeError("the call waits for the GPU, so their times cannot be told apart")
    return tuple(median(side) / len(queue) for side in zip(*rounds, strict=True))
