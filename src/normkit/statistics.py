"""Statistics on their own."""

from __future__ import annotations

from normkit._core import checks
from normkit._core.backend import Array
from normkit._core.options import Axis
from normkit._dispatch import ROUTES, route
from normkit._math.moments import Moments
from normkit._math.namespace import NAMESPACES, NUMPY
from normkit._math.running import advance
from normkit.functional import Backend


def moments(x: Array, axis: Axis, *, mask: Array | None = None, backend: Backend = None) -> Moments:
    """The count, mean and biased variance of x over `axis`.

    Args:
        x: An array or a list.
        axis: The axis, or tuple of axes, to average over.
        mask: True or 1 where x is valid. It has x's rank and broadcasts, or x's sizes on `axis`,
            or x's shape without the feature axes where that is unambiguous.
        backend: `"cuda"` copies NumPy input to the GPU and the result back.
    """
    inputs = x, None, None, mask
    options = "moments", axis
    return ROUTES.get(type(x), route)(options, None, backend, False, inputs, None)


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
        batches: With `momentum=None`, how many batches came before this one.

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
        earlier = checks.integer("batches", batches)
        if earlier < 0:
            raise ValueError(f"batches must not be negative, got {earlier}")
        momentum, batches = 1 / (earlier + 1), None
    for name, array in (("mean", mean), ("var", var)):
        if array is None:
            raise TypeError(f"{name} is None: expected an array")
    return advance(mean, var, batches, m, momentum, bool(unbiased))[:2]
