"""Statistics on their own."""

from __future__ import annotations

from normkit._backend import Array
from normkit._dispatch import ROUTES
from normkit._moments import Moments
from normkit.functional import Axis, Backend


def moments(x: Array, axis: Axis, *, mask: Array | None = None, backend: Backend = None) -> Moments:
    """The count, mean and biased variance of x over `axis`.

    Args:
        x: An array or a list.
        axis: The axis, or tuple of axes, to average over.
        mask: True or 1 where x is valid. It has x's rank and broadcasts, or x's sizes on `axis`,
            or x's shape without the feature axes where that is unambiguous.
        backend: `"cuda"` copies NumPy input to the GPU and the result back.
    """
    inputs = x, None, None, mask, None, None, None, None
    return ROUTES[type(x)](("moments", axis, 1, 0.0, 0.0), inputs, None, backend, None, False)
