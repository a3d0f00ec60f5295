"""The norms as functions. Each `_forward` twin also returns what `backward` needs."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Literal, TypeAlias

from normkit import _dispatch
from normkit._calls.saved import Gradients, Saved
from normkit._core.backend import Array
from normkit._core.options import Activation, Axis, with_epilogue
from normkit._dispatch import across, route

Backend: TypeAlias = Literal["cpu", "cuda"] | None
ROUTES = _dispatch.ROUTES  # Python calls the methods of an imported name more slowly


def layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-5,
    mask: Array | None = None,
    skip: Array | None = None,
    activation: Activation = None,
    negative_slope: float = 0.01,
    out: Array | None = None,
    backend: Backend = None,
) -> Array:
    """Normalize x to mean 0 and variance 1 over `axis`, then scale and shift it.

    `y = activation((x - mean) / sqrt(var + eps) * weight + bias + skip)`

    Args:
        x: A NumPy, CuPy, Numba, PyTorch, JAX or Dask array, or a list. Integers become float64.
        weight: The scale, with x's sizes on `axis`, in ascending axis order. It may also have x's
            rank and vary along leading axes too: `(B, 1, D)` or `(B, T, D)` for x of `(B, T, D)`.
        bias: The shift, in any shape that `weight` may have.
        axis: The axis, or tuple of axes, that each statistic covers.
        eps: Added to the variance.
        mask: True or 1 where x is valid. It has x's rank and broadcasts, or x's shape without
            the feature axes. Other elements enter no statistic and give 0.
        skip: An array of x's shape, added after the shift.
        activation: Applied last: `"relu"`, `"relu6"`, `"leaky_relu"`, `"silu"`, `"gelu"`,
            `"gelu_tanh"` or `"hardswish"`, as PyTorch defines them.
        negative_slope: Of `"leaky_relu"`.
        out: An array of the result's shape and dtype to write to. It may be x.
        backend: `"cuda"` copies NumPy input to the GPU and the result back.

    Returns:
        An array of x's library, device, shape and memory layout. Its dtype is x's, or with a
        skip the wider of the two.
    """
    options: Any = "layer_norm", axis, eps
    inputs: Any = x, weight, bias, mask
    if activation is not None or skip is not None:
        options, inputs = with_epilogue(options, inputs, activation, negative_slope, skip)
    return ROUTES.get(type(x), route)(options, out, backend, False, inputs, None)


def layer_norm_forward(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-5,
    mask: Array | None = None,
    skip: Array | None = None,
    activation: Activation = None,
    negative_slope: float = 0.01,
    out: Array | None = None,
    backend: Backend = None,
) -> tuple[Array, Saved]:
    """`layer_norm`, returning `(y, saved)` for `backward`."""
    options: Any = "layer_norm", axis, eps
    inputs: Any = x, weight, bias, mask
    if activation is not None or skip is not None:
        options, inputs = with_epilogue(options, inputs, activation, negative_slope, skip)
    return ROUTES.get(type(x), route)(options, out, backend, True, inputs, None)


def rms_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-5,
    mask: Array | None = None,
    skip: Array | None = None,
    activation: Activation = None,
    negative_slope: float = 0.01,
    out: Array | None = None,
    backend: Backend = None,
) -> Array:
    """Divide x by its root mean square over `axis`, then scale and shift it.

    `y = activation(x / sqrt(mean(x**2) + eps) * weight + bias + skip)`

    The arguments and the result are those of `layer_norm`.
    """
    options: Any = "rms_norm", axis, eps
    inputs: Any = x, weight, bias, mask
    if activation is not None or skip is not None:
        options, inputs = with_epilogue(options, inputs, activation, negative_slope, skip)
    return ROUTES.get(type(x), route)(options, out, backend, False, inputs, None)


def rms_norm_forward(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-5,
    mask: Array | None = None,
    skip: Array | None = None,
    activation: Activation = None,
    negative_slope: float = 0.01,
    out: Array | None = None,
    backend: Backend = None,
) -> tuple[Array, Saved]:
    """`rms_norm`, returning `(y, saved)` for `backward`."""
    options: Any = "rms_norm", axis, eps
    inputs: Any = x, weight, bias, mask
    if activation is not None or skip is not None:
        options, inputs = with_epilogue(options, inputs, activation, negative_slope, skip)
    return ROUTES.get(type(x), route)(options, out, backend, True, inputs, None)


def batch_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    channel_axis: int = 1,
    mean: Array | None = None,
    var: Array | None = None,
    eps: float = 1e-5,
    mask: Array | None = None,
    axis_name: Hashable | None = None,
    skip: Array | None = None,
    activation: Activation = None,
    negative_slope: float = 0.01,
    out: Array | None = None,
    backend: Backend = None,
) -> Array:
    """Normalize each channel over all other axes.

    It uses the batch's own statistics, or `mean` and `var` if both are given. `backward` treats
    given ones as constants. These, `weight` and `bias` have one value for each channel along
    `channel_axis`. At x's rank, `weight` and `bias` may also vary along axis 0. The other arguments
    and the result are those of `layer_norm`.

    For JAX arrays, `axis_name` names an axis of `vmap`, `pmap` or `shard_map`, or a tuple of them.
    The batch's statistics then cover those axes too, and x may be one example's channels alone.
    """
    # Without variables for the tuples, a plain call is as quick as if it had no axis_name.
    if activation is None and skip is None and axis_name is None:
        return ROUTES.get(type(x), route)(
            ("batch_norm", channel_axis, eps), out, backend, False,
            (x, weight, bias, mask, None, mean, var), None,
        )  # fmt: skip
    options, inputs = with_epilogue(
        ("batch_norm", channel_axis, eps), (x, weight, bias, mask, None, mean, var),
        activation, negative_slope, skip,
    )  # fmt: skip
    if axis_name is None:
        return ROUTES.get(type(x), route)(options, out, backend, False, inputs, None)
    return across(axis_name, options, out, backend, False, inputs)


def batch_norm_forward(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    channel_axis: int = 1,
    mean: Array | None = None,
    var: Array | None = None,
    eps: float = 1e-5,
    mask: Array | None = None,
    axis_name: Hashable | None = None,
    skip: Array | None = None,
    activation: Activation = None,
    negative_slope: float = 0.01,
    out: Array | None = None,
    backend: Backend = None,
) -> tuple[Array, Saved]:
    """`batch_norm`, returning `(y, saved)` for `backward`."""
    if activation is None and skip is None and axis_name is None:
        return ROUTES.get(type(x), route)(
            ("batch_norm", channel_axis, eps), out, backend, True,
            (x, weight, bias, mask, None, mean, var), None,
        )  # fmt: skip
    options, inputs = with_epilogue(
        ("batch_norm", channel_axis, eps), (x, weight, bias, mask, None, mean, var),
        activation, negative_slope, skip,
    )  # fmt: skip
    if axis_name is None:
        return ROUTES.get(type(x), route)(options, out, backend, True, inputs, None)
    return across(axis_name, options, out, backend, True, inputs)


def group_norm(
    x: Array,
    groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    channel_axis: int = 1,
    eps: float = 1e-5,
    mask: Array | None = None,
    skip: Array | None = None,
    activation: Activation = None,
    negative_slope: float = 0.01,
    out: Array | None = None,
    backend: Backend = None,
) -> Array:
    """Normalize each example's groups of channels over those channels and the spatial axes.

    Axis 0 is the batch. `groups` must divide the number of channels along `channel_axis`, and
    `weight` and `bias` have one value for each channel, or for each example and channel, as in
    `(N, C, 1, 1)`. The other arguments and the result are those of `layer_norm`.
    """
    options: Any = "group_norm", channel_axis, eps, groups
    inputs: Any = x, weight, bias, mask
    if activation is not None or skip is not None:
        options, inputs = with_epilogue(options, inputs, activation, negative_slope, skip)
    return ROUTES.get(type(x), route)(options, out, backend, False, inputs, None)


def group_norm_forward(
    x: Array,
    groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    channel_axis: int = 1,
    eps: float = 1e-5,
    mask: Array | None = None,
    skip: Array | None = None,
    activation: Activation = None,
    negative_slope: float = 0.01,
    out: Array | None = None,
    backend: Backend = None,
) -> tuple[Array, Saved]:
    """`group_norm`, returning `(y, saved)` for `backward`."""
    options: Any = "group_norm", channel_axis, eps, groups
    inputs: Any = x, weight, bias, mask
    if activation is not None or skip is not None:
        options, inputs = with_epilogue(options, inputs, activation, negative_slope, skip)
    return ROUTES.get(type(x), route)(options, out, backend, True, inputs, None)


def instance_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    channel_axis: int = 1,
    eps: float = 1e-5,
    mask: Array | None = None,
    skip: Array | None = None,
    activation: Activation = None,
    negative_slope: float = 0.01,
    out: Array | None = None,
    backend: Backend = None,
) -> Array:
    """Normalize each channel of each example over the spatial axes.

    This is `group_norm` with one channel in each group.
    """
    options: Any = "instance_norm", channel_axis, eps
    inputs: Any = x, weight, bias, mask
    if activation is not None or skip is not None:
        options, inputs = with_epilogue(options, inputs, activation, negative_slope, skip)
    return ROUTES.get(type(x), route)(options, out, backend, False, inputs, None)


def instance_norm_forward(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    channel_axis: int = 1,
    eps: float = 1e-5,
    mask: Array | None = None,
    skip: Array | None = None,
    activation: Activation = None,
    negative_slope: float = 0.01,
    out: Array | None = None,
    backend: Backend = None,
) -> tuple[Array, Saved]:
    """`instance_norm`, returning `(y, saved)` for `backward`."""
    options: Any = "instance_norm", channel_axis, eps
    inputs: Any = x, weight, bias, mask
    if activation is not None or skip is not None:
        options, inputs = with_epilogue(options, inputs, activation, negative_slope, skip)
    return ROUTES.get(type(x), route)(options, out, backend, True, inputs, None)


def add_layer_norm(
    x: Array,
    residual: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    dropout: float = 0.0,
    seed: int | None = None,
    axis: Axis = -1,
    eps: float = 1e-5,
    mask: Array | None = None,
    skip: Array | None = None,
    activation: Activation = None,
    negative_slope: float = 0.01,
    out: Array | None = None,
    backend: Backend = None,
) -> tuple[Array, Array]:
    """Add x to the residual and normalize the sum, in one pass over memory.

    `total = residual + dropout(x)` and `y = layer_norm(total)`

    A post-norm block goes on with y, and a pre-norm block carries the total as well. `dropout` is
    the probability of zeroing an element; the others are scaled by `1 / (1 - dropout)`. One `seed`
    drops the same elements on any thread count, layout and back end, and None draws a fresh one.
    The other arguments are those of `layer_norm`.

    Returns:
        `(y, total)`. y has the wider of x's and the skip's dtypes, and the total the wider of x's
        and the residual's.
    """
    options: Any = "add_layer_norm", axis, eps, 1, dropout
    inputs: Any = x, weight, bias, mask, residual
    if activation is not None or skip is not None:
        options, inputs = with_epilogue(options, inputs, activation, negative_slope, skip)
    return ROUTES.get(type(x), route)(options, out, backend, False, inputs, seed)


def add_layer_norm_forward(
    x: Array,
    residual: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    dropout: float = 0.0,
    seed: int | None = None,
    axis: Axis = -1,
    eps: float = 1e-5,
    mask: Array | None = None,
    skip: Array | None = None,
    activation: Activation = None,
    negative_slope: float = 0.01,
    out: Array | None = None,
    backend: Backend = None,
) -> tuple[tuple[Array, Array], Saved]:
    """`add_layer_norm`, returning `((y, total), saved)` for `backward`."""
    options: Any = "add_layer_norm", axis, eps, 1, dropout
    inputs: Any = x, weight, bias, mask, residual
    if activation is not None or skip is not None:
        options, inputs = with_epilogue(options, inputs, activation, negative_slope, skip)
    return ROUTES.get(type(x), route)(options, out, backend, True, inputs, seed)


def add_rms_norm(
    x: Array,
    residual: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    dropout: float = 0.0,
    seed: int | None = None,
    axis: Axis = -1,
    eps: float = 1e-5,
    mask: Array | None = None,
    skip: Array | None = None,
    activation: Activation = None,
    negative_slope: float = 0.01,
    out: Array | None = None,
    backend: Backend = None,
) -> tuple[Array, Array]:
    """`add_layer_norm`, with `rms_norm` as the norm."""
    options: Any = "add_rms_norm", axis, eps, 1, dropout
    inputs: Any = x, weight, bias, mask, residual
    if activation is not None or skip is not None:
        options, inputs = with_epilogue(options, inputs, activation, negative_slope, skip)
    return ROUTES.get(type(x), route)(options, out, backend, False, inputs, seed)


def add_rms_norm_forward(
    x: Array,
    residual: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    dropout: float = 0.0,
    seed: int | None = None,
    axis: Axis = -1,
    eps: float = 1e-5,
    mask: Array | None = None,
    skip: Array | None = None,
    activation: Activation = None,
    negative_slope: float = 0.01,
    out: Array | None = None,
    backend: Backend = None,
) -> tuple[tuple[Array, Array], Saved]:
    """`add_rms_norm`, returning `((y, total), saved)` for `backward`."""
    options: Any = "add_rms_norm", axis, eps, 1, dropout
    inputs: Any = x, weight, bias, mask, residual
    if activation is not None or skip is not None:
        options, inputs = with_epilogue(options, inputs, activation, negative_slope, skip)
    return ROUTES.get(type(x), route)(options, out, backend, True, inputs, seed)


def backward(dy: Array, saved: Saved, dtotal: Array | None = None) -> Gradients:
    """The gradients of a `_forward` call's inputs.

    Args:
        dy: The gradient of y.
        saved: What the `_forward` call returned beside its result.
        dtotal: After a fused add, the gradient that reaches the total by other ways than y.

    Returns:
        `g.x`, `g.weight`, `g.bias`, `g.residual` and `g.skip`, each with its input's shape and
        dtype, or None where that input was not given.
    """
    if type(saved) is not Saved and (not hasattr(saved, "backward") or hasattr(saved, "shape")):
        raise TypeError(
            f"saved is a {type(saved).__name__}: expected the second result of a _forward function"
        )
    return saved.backward(dy, dtotal)
