"""Times one contender in a process of its own, so that no two share a heap or a thread pool."""

import importlib
import math
import multiprocessing
import statistics
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from resource import RUSAGE_SELF, getrusage
from typing import NamedTuple

import numpy as np

from .workloads import FORWARD

# A contender is a generator in contenders/: given a workload, its arrays and whether to run
# backward too, it yields a `Way` for each way that its users would write it, or none if it cannot.
# That folder has no __init__.py, or asv would import every framework to look for benchmarks.
CONTENDERS = {
    "normkit": "ours.functions",
    "normkit-layers": "ours.layers",
    "normkit-torch": "pytorch.through_normkit",
    "normkit-jax": "xla.through_normkit",
    "torch": "pytorch.eager",
    "torch-compile": "pytorch.compiled",
    "jax": "xla.jitted",
    "onnxruntime": "ort.sessions",
    "floor": "floor.copies",
}


class Way(NamedTuple):
    run: object  # takes no arguments and returns when the results are ready
    unpack: object  # turns what `run` returns into NumPy arrays, by name
    repeats: float = 1  # how many runs the workload stands for


def ways(contender, workload, direction, inputs, dy):
    module, function = CONTENDERS[contender].split(".")
    prepare = getattr(importlib.import_module(f".contenders.{module}", __package__), function)
    return prepare(workload, inputs, dy, backward=direction != FORWARD)


def start():
    """A fresh process. Submit `measure` to it."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _settle_heap)


def measure(contender, workload, direction, duration):
    """For each of the contender's ways: seconds for a call, and a sample of each result."""
    inputs, dy = workload.arrays()
    measured = []
    for way in ways(contender, workload, direction, inputs, dy):
        samples = {name: _sample(array) for name, array in way.unpack(way.run()).items()}
        if workload.mask and "total" in samples:  # peers need not clear the total's padding
            samples["total"] *= _sample(np.broadcast_to(inputs["mask"], workload.shape))
        measured.append((way.repeats * _unstalled_seconds(way.run, duration), samples))
    return measured


def _unstalled_seconds(run, duration):
    """Two spinning threads can land on one core, where each call then waits out a time slice.

    That says nothing about the kernel, so a slow call that keeps being preempted is timed again.
    """
    times = []
    for _ in range(4):
        preemptions, start = getrusage(RUSAGE_SELF).ru_nivcsw, time.perf_counter()
        times.append(_median_seconds(run, duration))
        calls = (time.perf_counter() - start) / times[-1]
        if not 1e-3 < times[-1] < 0.1 or getrusage(RUSAGE_SELF).ru_nivcsw - preemptions < calls:
            break
        time.sleep(0.05)  # the threads go to sleep, and are placed afresh
    return min(times)


def _median_seconds(run, duration):
    timer = timeit.Timer(run)
    # The warm-up also lets the threads of the contender before this one stop spinning.
    calls = spent = 0
    while spent < duration / 4:
        calls, spent = calls + 1, spent + timer.timeit(1)
    rounds = min(max(3 * calls, 3), 15)
    number = math.ceil(3 * calls / rounds)
    return statistics.median(timer.repeat(rounds, number)) / number


def _sample(array):
    places = np.random.default_rng(0).integers(array.size, size=512)
    return array[np.unravel_index(places, array.shape)].astype(np.float64)


def _settle_heap():
    """glibc keeps freed blocks up to the largest size it has seen freed, at most 32 MiB.

    Reaching that state first, as a long-running program does, frees a peer's time from depending
    on which workloads ran before.
    """
    np.empty(2**25 - 2**16, np.uint8)
