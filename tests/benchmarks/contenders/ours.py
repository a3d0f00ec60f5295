"""normkit on NumPy arrays."""

from functools import partial

import normkit as nk

from ..worker import Way
from ..workloads import differentiable


def function_of(workload, suffix=""):
    """The public function with the workload's options. It takes the arrays by name."""
    options = {"channel_axis" if workload.over_channels else "axis": workload.axis}
    if workload.groups:
        options["groups"] = workload.groups
    if workload.dropout:
        options |= {"dropout": workload.dropout, "seed": 1}
    return partial(getattr(nk, f"{'add_' * workload.add}{workload.norm}_norm{suffix}"), **options)


def named(workload, result):
    return dict(zip(("y", "total"), result, strict=True)) if workload.add else {"y": result}


def functions(workload, inputs, dy, backward):
    if not backward:
        yield Way(partial(function_of(workload), **inputs), partial(named, workload))
        return
    forward = partial(function_of(workload, "_forward"), **inputs)

    def run():
        result, saved = forward()
        return result, nk.backward(dy, saved)

    def unpack(results):
        gradients = {f"d{name}": getattr(results[1], name) for name in differentiable(inputs)}
        return named(workload, results[0]) | gradients

    yield Way(run, unpack)
