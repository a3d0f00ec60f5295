"""Times forward + backward on NumPy arrays with and without the check for changed inputs.

    python -m tests.benchmarks.changed

"Repeated" calls take the same arrays each time. "As in a model", the forward calls of many layers
come before their backward calls, so that x has left the caches by then. Both ways take turns.
"""

import time
from statistics import geometric_mean, median

from .contenders.ours import function_of
from .workloads import COMMON

ROUNDS, MODEL_BYTES, MOST_LAYERS = 31, 2**27, 100


def step(forward, layers, dy):
    kept = [forward(inputs, None) for inputs in layers]
    while kept:
        kept.pop()[1].backward(dy, None)


def cost(forwards, layers, dy, steps):
    """The first program's time over the second's."""

    def seconds(forward):
        step(forward, layers, dy)
        start = time.perf_counter()
        for _ in range(steps):
            step(forward, layers, dy)
        return time.perf_counter() - start

    return median(seconds(forwards[0]) / seconds(forwards[1]) for _ in range(ROUNDS))


def costs(workload):
    # asv imports this module for commits that lack these.
    from normkit._arrays.host import HOST, HostArrays
    from normkit._calls.operation import Operation
    from normkit._core.operands import Inputs

    class Unchecked(HostArrays):
        needs_marks = False

    arrays, dy = workload.arrays()
    plan = function_of(workload, "_forward")(**arrays)[1].operation.plan
    forwards = [Operation(each, plan).program(True, False) for each in (HOST, Unchecked())]
    inputs, count = Inputs(**arrays), min(max(MODEL_BYTES // dy.nbytes, 1), MOST_LAYERS)
    layers = [inputs._replace(x=inputs.x.copy()) for _ in range(count)]
    return cost(forwards, [inputs], dy, count), cost(forwards, layers, dy, 1)


def main():
    print(f"{'':42}{'repeated':>10}{'as in a model':>15}")
    rows = []
    for workload in COMMON:
        rows.append(costs(workload))
        print("{!s:42}{:10.3f}{:15.3f}".format(workload, *rows[-1]), flush=True)
    means = map(geometric_mean, zip(*rows, strict=True))
    print("{:42}{:10.3f}{:15.3f}".format("geometric mean", *means))


if __name__ == "__main__":
    main()
