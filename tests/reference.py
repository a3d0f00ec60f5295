"""Every norm and its gradients in extended precision, with the error bounds that normkit promises.

    expected = reference("group_norm", x, weight, bias, groups=4, dy=dy)
    expected["y"].error(y)                        # as a multiple of the bound: at most 1 is right
    assert_within_bounds(expected, y=y, dx=g.x, dweight=g.weight, dbias=g.bias)

Float64 problems are worked in `Wide` numbers, and narrower ones in float64.
"""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from normkit._math import dropout as _dropout
from tests.reference_epilogue import Activated
from tests.wide import Wide

NORMS = ("layer_norm", "rms_norm", "batch_norm", "group_norm", "instance_norm")
FUSED_NORMS = ("add_layer_norm", "add_rms_norm")
CHANNEL_NORMS = ("batch_norm", "group_norm", "instance_norm")


@dataclass(frozen=True)
class Exact:
    """A result's exact value. It may be off by `factor` ε `scale`, or by ε `scale` in a half."""

    value: np.ndarray | Wide
    scale: np.ndarray | Wide
    factor: int

    def errors(self, actual, precision=None):
        """Each element's error as a multiple of its bound. ε is that of `precision`, if given."""
        actual = np.asarray(actual)
        assert actual.shape == self.value.shape, f"shape {actual.shape}, not {self.value.shape}"
        dtype = np.dtype(precision or actual.dtype)
        limits = ml_dtypes.finfo(dtype)
        bound = (1 if dtype.itemsize == 2 else self.factor) * float(limits.eps) * self.scale
        size = np.abs(self.value)
        with np.errstate(all="ignore"):
            # Results that underflow have no promise. Float16 does so early, so it gets no slack.
            slack = limits.smallest_subnormal if dtype == np.float16 else limits.smallest_normal
            underflows = (size < float(limits.smallest_normal)) & (self.scale > 0)
            bound = np.where(underflows, np.maximum(bound, float(slack)), bound)
            error = np.abs(actual.astype(np.float64) - self.value)
            ratio = np.where(error == 0, 0, np.asarray(error / bound))
            if dtype.itemsize == 2:
                # A gradient can be over twice its scale, where even the nearest half is too far.
                nearest = actual == self.value.astype(np.float64).astype(dtype)
                ratio = np.where(nearest, np.minimum(ratio, 1), ratio)
            ratio = np.where(np.isnan(ratio), np.inf, ratio)
            ratio = np.where(size + bound > float(limits.max), 0, ratio)
            hidden = np.where(np.isfinite(actual), np.inf, 0)
            return np.where(np.isfinite(self.value), ratio, hidden).astype(np.float64)

    def error(self, actual, precision=None):
        """The largest error as a multiple of its bound."""
        return float(self.errors(actual, precision).max(initial=0))


def assert_within_bounds(expected, precision=None, **actual):
    """Check each named result. It must be None exactly where `expected` has no such result."""
    failures = []
    for name, array in actual.items():
        assert (array is None) == (name not in expected), f"{name} is {array!r}"
        if array is None:
            continue
        errors = expected[name].errors(array, precision)
        if (errors > 1).any():
            worst = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
            failures.append(
                f"{name} is {errors[worst]:.3g} times its bound at {worst}: "
                f"{np.asarray(array)[worst]!s}, not {expected[name].value[worst]!s} "
                f"({(errors > 1).sum()} of {errors.size} elements fail)"
            )
    assert not failures, "\n".join(failures)


def feature_axes(norm, ndim, axis=-1, channel_axis=1):
    """The axes along which the parameters vary, ascending."""
    return tuple(
        sorted(normalize_axis_tuple(channel_axis if norm in CHANNEL_NORMS else axis, ndim))
    )


def at_rank(parameter, ndim, features):
    """A parameter in either of its forms, with as many axes as x."""
    others = [a for a in range(ndim) if a not in features]
    return parameter if parameter.ndim == ndim else np.expand_dims(parameter, others)


def valid_elements(mask, shape, features):
    """A mask in either of its forms, or None, as booleans of x's shape."""
    if mask is None:
        return np.broadcast_to(True, shape)
    mask = np.asarray(mask).astype(bool)
    return np.broadcast_to(
        mask if mask.ndim == len(shape) else np.expand_dims(mask, features), shape
    )


def kept_by_dropout(shape, axis, dropout, seed):
    """Which elements dropout keeps. Rows and columns count in C order over their own axes."""
    columns = feature_axes("layer_norm", len(shape), axis)
    rows = tuple(a for a in range(len(shape)) if a not in columns)

    def index(axes, dtype):
        sizes = [size if a in axes else 1 for a, size in enumerate(shape)]
        return np.arange(np.prod(sizes), dtype=dtype).reshape(sizes)

    seed_key = _dropout.scramble(np.array([seed], np.uint64))
    key = _dropout.scramble(seed_key + index(rows, np.uint64))
    low, high = key.astype(np.uint32), (key >> np.uint64(32)).astype(np.uint32)
    return _dropout.random_bits(index(columns, np.uint32), low, high) >= _dropout.threshold(dropout)


def reference(
    norm,
    x,
    weight=None,
    bias=None,
    *,
    dy=None,
    groups=None,
    axis=-1,
    channel_axis=1,
    mean=None,
    var=None,
    eps=1e-5,
    mask=None,
    skip=None,
    activation=None,
    negative_slope=0.01,
    y=None,
):
    """`Exact` results by name: y, and with `dy` also the gradient of each input that is given.

    `y` is the one under test. It shows which side of a kink the gradients must take where z is
    within rounding of one. Without it, they may take either.
    """
    work = _working_dtype(x, weight, bias, skip)
    shape = np.shape(x)
    features = feature_axes(norm, len(shape), axis, channel_axis)
    others = tuple(a for a in range(len(shape)) if a not in features)
    valid = valid_elements(mask, shape, features)
    center = norm != "rms_norm"

    def per_feature(parameter, default=None):
        if parameter is None:
            return work(default)
        return at_rank(_widen(parameter, work), len(shape), features)

    def gradient(parameter, terms, scales):
        own = per_feature(parameter).shape
        axes = tuple(a for a in others if own[a] != shape[a])
        return Exact(
            *(_sum(each, axes).reshape(np.shape(parameter)) for each in (terms, scales)), 16
        )

    statistics = _Statistics(norm, valid, features, groups)
    scale, shift = per_feature(weight, 1), per_feature(bias, 0)
    with np.errstate(all="ignore"):
        x = _widen(x, work, valid)
        if mean is None:
            deviation = statistics.deviation(x) if center else x
            variance = statistics.mean(deviation**2)
        else:
            deviation, variance = x - per_feature(mean), per_feature(var)
        rstd = np.where(variance + eps == 0, 0, 1 / np.sqrt(variance + eps))
        h = np.where(valid, deviation * rstd, 0)
        reach = np.where(valid, np.maximum(1, np.abs(h)), 0)
        z, size = h * scale + shift, np.abs(scale) * reach + np.abs(shift)
        if skip is not None:
            skip = _widen(skip, work, valid)
            z, size = z + skip, size + np.abs(skip)
        if activation is not None:
            activated = Activated(activation, negative_slope, z, size, y)
            z, size = activated.y, activated.scale
        results = {"y": Exact(np.where(valid, z, 0), np.where(valid, size, 0), 8)}
        if dy is None:
            return results

        dy = _widen(dy, work, valid)
        size = np.abs(dy)
        if activation is not None:
            dy, size = (np.where(valid, each, 0) for each in activated.pull_back(dy))
        if skip is not None:
            results["dskip"] = Exact(dy, size, 8)
        g = dy * scale
        projected = g
        if mean is None:
            projected = g - center * statistics.mean(g) - h * statistics.mean(g * h)
        dx = np.where(valid, rstd * projected, 0)
        largest = statistics.max(size * np.abs(scale))
        results["dx"] = Exact(dx, np.where(valid, rstd * reach * largest, 0), 16)
        if weight is not None:
            results["dweight"] = gradient(weight, dy * h, size * reach)
        if bias is not None:
            results["dbias"] = gradient(bias, dy, size)
        return results


def fused_reference(
    norm,
    x,
    residual,
    weight=None,
    bias=None,
    *,
    total,
    dy=None,
    dtotal=None,
    dropout=0.0,
    seed=None,
    axis=-1,
    eps=1e-5,
    mask=None,
    **epilogue,
):
    """`reference` for add + norm, with total and dresidual too.

    `total` is the one under test: y is defined by the sum as it was rounded.
    """
    work = _working_dtype(x, weight, bias, epilogue.get("skip"))
    shape = np.shape(x)
    valid = valid_elements(mask, shape, feature_axes(norm, len(shape), axis))
    gain = work(1)
    if dropout:
        kept = kept_by_dropout(shape, axis, dropout, seed)
        gain = kept * (1 / (1 - work(dropout)) if dropout < 1 else work(0))
    x, residual = gain * _widen(x, work, valid & (gain != 0)), _widen(residual, work, valid)

    options = {"dy": dy, "axis": axis, "eps": eps, "mask": mask, **epilogue}
    results = reference(norm.removeprefix("add_"), total, weight, bias, **options)
    results["total"] = Exact(residual + x, np.abs(residual) + np.abs(x), 2)
    if dy is not None:
        direct = 0 if dtotal is None else _widen(dtotal, work, valid)
        value, scale = results["dx"].value + direct, results["dx"].scale + np.abs(direct)
        results["dresidual"] = Exact(value, scale, 16)
        results["dx"] = Exact(gain * value, gain * scale, 16)
    return results


def moments_reference(x, axis, mask=None):
    """count, mean and var. Check them with the precision of the arithmetic, not of the results.

    The bounds are those that keep y inside its own: the mean within 8 ε standard deviations (and
    its rounding to float64), the variance within 16 ε of itself.
    """
    work = _working_dtype(x)
    axes = feature_axes("layer_norm", np.ndim(x), axis)
    valid = np.broadcast_to(True if mask is None else np.asarray(mask).astype(bool), np.shape(x))
    count = _sum(valid, axes)
    divisor = np.maximum(count, 1)
    rounding = np.finfo(np.float64).eps / np.finfo(arithmetic_dtype(x)).eps / 8
    x = _widen(x, work, valid)
    deviation = _Statistics("layer_norm", valid, axes).deviation(x)
    mean, var = _sum(x, axes) / divisor, _sum(deviation**2, axes) / divisor
    return {
        "count": count,
        "mean": Exact(mean, np.sqrt(var) + rounding * np.abs(mean), 8),
        "var": Exact(var, var, 16),
    }


def arithmetic_dtype(*arrays):
    """The dtype that normkit computes in. Integers count as float64."""
    dtypes = [np.asarray(array).dtype for array in arrays if array is not None]
    narrow = all(dtype.name in ("float32", "float16", "bfloat16") for dtype in dtypes)
    return np.float32 if narrow else np.float64


def _working_dtype(*arrays):
    return Wide if arithmetic_dtype(*arrays) is np.float64 else np.float64


def _widen(array, work, valid=True):
    array = np.where(valid, np.asarray(array).astype(np.float64), 0)
    return Wide(array) if work is Wide else array


def _sum(array, axes):
    """NumPy sums pairwise only along a contiguous last axis."""
    if isinstance(array, Wide):
        return array.sum(axes)
    moved = np.ascontiguousarray(np.moveaxis(array, axes, range(-len(axes), 0)))
    kept = moved.shape[: moved.ndim - len(axes)]
    return moved.reshape(*kept, int(np.prod(moved.shape[len(kept) :]))).sum(axis=-1)


class _Statistics:
    """Reductions over each statistic's valid elements, spread back over x's shape."""

    def __init__(self, norm, valid, features, groups=None):
        self.valid = valid
        self.split = valid.shape
        self.axes = features
        if norm == "batch_norm":
            self.axes = tuple(a for a in range(valid.ndim) if a not in features)
        elif norm in CHANNEL_NORMS:
            (channel,) = features
            channels = valid.shape[channel]
            groups = channels if norm == "instance_norm" else groups
            before, after = valid.shape[:channel], valid.shape[channel + 1 :]
            self.split = (*before, groups, channels // groups, *after)
            self.axes = tuple(a for a in range(1, valid.ndim + 1) if a != channel)
        self.count = np.maximum(_sum(valid.reshape(self.split), self.axes), 1)

    def mean(self, array):
        return self._spread(_sum(array.reshape(self.split), self.axes) / self.count)

    def max(self, array):
        return self._spread(array.reshape(self.split).max(self.axes, initial=0))

    def deviation(self, x):
        """x - mean. The first mean is only a pivot: its rounding can exceed a tiny spread."""
        for _ in range(2):
            x = np.where(self.valid, x - self.mean(x), 0)
        return x

    def _spread(self, reduced):
        spread = np.broadcast_to(np.expand_dims(reduced, self.axes), self.split)
        return spread.reshape(self.valid.shape)
