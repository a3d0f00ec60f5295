"""Statistics on their own."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from normkit import _dispatch
from normkit._core import checks
from normkit._core.backend import Array
from normkit._core.options import Axis
from normkit._dispatch import across, route
from normkit._math.moments import Moments, unpack
from normkit._math.namespace import NAMESPACES, NUMPY, common
from normkit._math.running import advance, untouched
from normkit.functional import Backend

ROUTES = _dispatch.ROUTES  # as in `functional`


def moments(
    x: Array,
    axis: Axis,
    *,
    mask: Array | None = None,
    axis_name: Hashable | None = None,
    backend: Backend = None,
) -> Moments:
    """The count, mean and biased variance of x over `axis`.

    Args:
        x: An array or a list.
        axis: The axis, or tuple of axes, to average over.
        mask: True or 1 where x is valid. It has x's rank and broadcasts, or x's sizes on `axis`,
            or x's shape without the feature axes where that is unambiguous.
        axis_name: For JAX arrays, also average over this axis of `vmap`, `pmap` or `shard_map`,
            or over a tuple of them.
        backend: `"cuda"` copies NumPy input to the GPU and the result back.
    """
    inputs = x, None, None, mask
    options = "moments", axis
    if axis_name is None:
        return ROUTES.get(type(x), route)(options, None, backend, False, inputs, None)
    return across(axis_name, options, None, backend, False, inputs)


def update_running(
    mean: Array,
    var: Array,
    m: Moments,
    *,
    momentum: float | None = 0.1,
    unbiased: bool = True,
    batches: int | Array | None = None,
) -> tuple[Array, Array]:
    """The running mean and variance after one more batch. No argument is changed.

    `running = (1 - momentum) * running + momentum * batch`

    A channel keeps both of its values if the batch has no valid element in it, has only one while
    `unbiased` is set, or would make either value infinite or NaN.

    Args:
        mean: The running mean, shaped like the moments.
        var: The running variance.
        m: The batch's moments, from `moments` or `saved.moments`.
        momentum: The weight of the new batch, as in PyTorch. ONNX, Flax and Keras call
            `1 - momentum` by this name. None weights all batches equally, and needs `batches`.
        unbiased: Scale the batch's variance by `count / (count - 1)`, as PyTorch does. ONNX, Flax
            and Keras do not.
        batches: With `momentum=None`, how many batches came before this one: a number, or one
            for each channel. A channel that has had none is told by its mean, which becomes -0.

    Returns:
        `(mean, var)`, each in its argument's dtype and library, and on its device.
    """
    if momentum is not None:
        if batches is not None:
            raise ValueError(f"got batches and momentum={momentum!r}: expected momentum=None")
        momentum = checks.real("momentum", momentum, most=1)
    elif batches is None:
        raise TypeError("momentum=None needs batches, the number of batches before this one")
    elif NAMESPACES[type(batches)] is NUMPY:
        for count in np.ravel(batches) if np.ndim(batches) else [batches]:
            if (earlier := checks.integer("batches", count)) < 0:
                raise ValueError(f"batches must not be negative, got {earlier}")
    for name, array in (("mean", mean), ("var", var)):
        if array is None:
            raise TypeError(f"{name} is None: expected an array")
    if momentum is None:
        return _average(mean, var, batches, m, bool(unbiased))
    return advance(mean, var, None, m, momentum, bool(unbiased))[:2]


def _average(mean: Array, var: Array, batches: Any, m: Moments, unbiased: bool) -> Any:
    """One count cannot tell which channels have had no batch yet, so these get a mean of -0."""
    space, (mean, var, _) = common(mean=mean, var=var, m=unpack("m", m)[1].mean)
    if NAMESPACES[type(batches)] is NUMPY and not np.ndim(batches):  # it suits any library
        batches = space.xp.full_like(space.wide(mean), int(batches))
    space, (mean, var, batches) = common(mean=mean, var=var, batches=batches)
    if batches.shape not in ((), mean.shape):
        shape = tuple(batches.shape)
        raise ValueError(f"batches has shape {shape}: expected a number, or the shape of mean")
    xp = space.xp
    if mean.shape != var.shape:
        return advance(mean, var, batches, m, None, unbiased)[:2]  # which names the fault
    fresh = untouched(mean, var) & (xp.signbit(space.wide(mean)) | (batches == 0))
    earlier = xp.where(fresh, 0, batches)
    # A channel's first batch replaces whatever it held, unless it is skipped.
    shifted = advance(mean, var + 1, earlier, m, None, unbiased)[1]
    mean, var, *_ = advance(mean, var, earlier, m, None, unbiased)
    return xp.where(fresh & (shifted != var), -abs(mean), mean)[()], var
