"""normkit on NumPy arrays."""

from functools import partial

import normkit as nk

from ..worker import Way
from ..workloads import differentiable


def axis_option(workload):
    return {"channel_axis" if workload.over_channels else "axis": workload.axis}


def _activation_option(workload):
    """asv also runs commits that lack it."""
    return {"activation": workload.activation} if workload.activation else {}


def function_of(workload, suffix=""):
    """The public function with the workload's options. It takes the arrays by name."""
    options = axis_option(workload) | _activation_option(workload)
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


def layers(workload, inputs, dy, backward):
    """A training BatchNorm also updates its running statistics, which the peers are spared."""
    if workload.add or workload.modulated:
        return
    kind = getattr(nk, "RMSNorm" if workload.norm == "rms" else f"{workload.norm.title()}Norm")
    sizes = (workload.groups, workload.features) if workload.groups else (workload.features,)
    options = axis_option(workload) | _activation_option(workload)
    layer = kind(*sizes, **options, affine=workload.parameters, dtype=workload.dtype)
    state = layer.state_dict()
    values = {key: inputs.get(key.removeprefix("running_"), state[key]) for key in state}
    layer.load_state_dict(values)
    layer.train(not workload.given)
    forward = partial(layer, inputs["x"], inputs.get("mask"))
    if workload.skip:
        forward = partial(forward, skip=inputs["skip"])

    def unpack(results):
        gradients = {f"d{name}": gradient for name, gradient in layer.gradients().items()}
        if workload.skip:
            gradients["dskip"] = layer.skip_grad
        return {"y": results[0], "dx": results[1], **gradients}

    if backward:
        yield Way(lambda: (forward(), layer.backward(dy)), unpack)
    else:
        yield Way(forward, partial(named, workload))
