"""Folds a norm's fixed scale and shift into the Linear layer or convolution beside it."""

from __future__ import annotations

from typing import Any

import numpy as np

from normkit._core import checks
from normkit._core.backend import Array
from normkit._math.namespace import common


def fold_batch_norm(
    weight: Array,
    bias: Array | None,
    *,
    mean: Array,
    var: Array,
    norm_weight: Array | None = None,
    norm_bias: Array | None = None,
    eps: float = 1e-5,
    norm_first: bool = False,
) -> tuple[Array, Array]:
    """One layer's weight and bias that do the work of that layer and an inference batch norm.

    Nothing may stand between the two. A norm's activation and skip are not folded: apply them to
    the new layer's result. With `norm_first`, the norm must have neither.

    Args:
        weight: Of a Linear layer, `(out, in)`, or of a convolution, `(out, in, ...)`.
        bias: Of that layer, `(out,)`; or None.
        mean: The norm's running mean.
        var: The norm's running variance.
        norm_weight: The norm's scale.
        norm_bias: The norm's shift.
        eps: The norm's eps.
        norm_first: The norm comes before the layer, which must then be a Linear one.

    Returns:
        A new `(weight, bias)`, worked out in float64 and rounded once to the arguments' dtypes.

    Raises:
        ValueError: If the fold would not be exact, or its result not finite.
    """
    eps = checks.real("eps", eps)
    if mean is None or var is None:
        raise ValueError(
            "mean and var are needed: a norm that uses each batch's own statistics is not a fixed "
            "scale and shift, so it cannot be folded"
        )
    with np.errstate(all="ignore"):
        fold = _Fold(weight, bias, norm_weight, norm_bias, norm_first, mean=mean, var=var)
        mean, var = fold.arrays["mean"], fold.arrays["var"]
        if (var < 0).any():
            raise ValueError(f"var holds {float(var.min())}: expected no negative variance")
        rstd = fold.space.xp.where(var + eps == 0, 0, (var + eps) ** -0.5)  # as in the kernels
        return fold.before(rstd, mean) if norm_first else fold.after(rstd, mean)


def fold_affine(
    weight: Array, bias: Array | None, *, norm_weight: Array | None, norm_bias: Array | None = None
) -> tuple[Array, Array | None]:
    """Move a layer norm's or RMS norm's scale and shift into the Linear layer after it.

    The norm itself stays, and is then called without a weight and a bias. It must have neither an
    activation nor a skip, as those would stand between the two.

    Args:
        weight: Of the Linear layer, `(out, in)`.
        bias: Of that layer, `(out,)`; or None.
        norm_weight: The norm's scale, `(in,)`.
        norm_bias: The norm's shift, `(in,)`.

    Returns:
        A new `(weight, bias)`. The bias is None if `bias` and `norm_bias` both are.

    Raises:
        ValueError: If the fold would not be exact, or its result not finite.
    """
    with np.errstate(all="ignore"):
        weight, shifted = _Fold(weight, bias, norm_weight, norm_bias, True).before(1.0, 0.0)
    return weight, None if bias is None and norm_bias is None else shifted


class _Fold:
    """A layer and a norm's parameters: checked, in one library, and widened."""

    def __init__(
        self, weight: Any, bias: Any, scale: Any, shift: Any, norm_first: bool, **statistics: Any
    ) -> None:
        if weight is None:
            raise TypeError("weight is None: expected an array of shape (out, in, ...)")
        named = {"weight": weight, "bias": bias, "norm_weight": scale, "norm_bias": shift}
        given = {name: value for name, value in (named | statistics).items() if value is not None}
        self.space, arrays = common(**given)
        if self.space.lazy:
            raise TypeError(
                "got a Dask array, but a fold has to look at its values: call .compute() on it"
            )
        given = dict(zip(given, arrays, strict=True))
        _check_shapes({name: tuple(array.shape) for name, array in given.items()}, norm_first)
        self.dtypes = {name: self.space.result_dtype(name, array) for name, array in given.items()}
        self.arrays = {name: self.space.wide(array) for name, array in given.items()}
        for name, array in self.arrays.items():
            finite = self.space.xp.isfinite(array).all()
            if self.space.traced(finite):
                raise TypeError(
                    f"{name} is traced, but a fold has to look at its values: expected a call "
                    "outside jax.jit and jax.vmap"
                )
            if not finite:
                raise ValueError(f"{name} holds inf or NaN: expected finite values to fold")
        self.weight, self.bias = self.arrays["weight"], self.arrays.get("bias", 0.0)
        self.scale = self.arrays.get("norm_weight", 1.0)
        self.shift = self.arrays.get("norm_bias", 0.0)
        self.spread = abs(self.arrays.get("var", 1.0)) ** 0.5  # of the norm's input

    def after(self, rstd: Array, mean: Array) -> tuple[Array, Array]:
        """(weight @ x + bias - mean) * rstd * scale + shift"""
        gain = rstd * self.scale
        weight = self.weight * gain.reshape(gain.shape[0], *[1] * (self.weight.ndim - 1))
        bias = (self.bias - mean) * gain + self.shift
        rounded = self._rounded("weight", weight)
        self._check_underflow(weight, rounded, gain * self.spread)
        return rounded, self._rounded("bias", bias)

    def before(self, rstd: Array, mean: Array) -> tuple[Array, Array]:
        """weight @ ((x - mean) * rstd * scale + shift) + bias"""
        exact = self.weight * (rstd * self.scale)
        weight = self._rounded("weight", exact)
        self._check_underflow(exact.T, weight.T, (exact * self.spread).T)
        # With the weight as rounded, its rounding error multiplies x - mean rather than x.
        bias = self.bias + (self.weight * self.shift - self.space.wide(weight) * mean).sum(1)
        return weight, self._rounded("bias", bias)

    def _rounded(self, name: str, array: Array) -> Array:
        dtype = self.dtypes.get(name, self.dtypes["weight"])
        if not (abs(array) <= self.space.largest(dtype)).all():
            raise ValueError(f"the folded {name} overflows {dtype}: pass {name} in a wider dtype")
        return self.space.cast(array, dtype)

    def _check_underflow(self, exact: Array, rounded: Array, signal: Array) -> None:
        """Each has the norm's channels first. `signal` is what they add to the layer's output.

        Trained models have tiny weights and dead channels. Those may vanish, as they carry less
        than the rounding error of the strongest channel.
        """
        if 0 in exact.shape:
            return
        error, size, signal = (
            self.space.xp.amax(abs(array).reshape(len(array), -1), 1)
            for array in (self.space.wide(rounded) - exact, exact, signal)
        )
        dtype = self.dtypes["weight"]
        if (error / size * signal > self.space.epsilon(dtype) * signal.max()).any():
            raise ValueError(f"the folded weight underflows {dtype}: pass weight in a wider dtype")


def _check_shapes(shapes: dict[str, tuple[int, ...]], norm_first: bool) -> None:
    weight = shapes.pop("weight")
    if len(weight) < 2:
        raise ValueError(f"weight has shape {weight}: expected (out, in) or (out, in, ...)")
    if norm_first and len(weight) > 2:
        raise ValueError(
            f"weight has shape {weight}, so is a convolution's, and a norm before it cannot be "
            "folded exactly: its padding would not get the norm's shift. Expected (out, in); "
            "reshape the weight of a 1x1 convolution without padding to that."
        )
    for name, shape in shapes.items():
        axis = int(norm_first and name != "bias")
        if shape != (weight[axis],):
            raise ValueError(
                f"{name} has shape {shape}: expected {(weight[axis],)}, one value for each "
                f"{('output', 'input')[axis]} of weight {weight}, which is (out, in, ...)"
            )
