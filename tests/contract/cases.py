"""Seeded inputs for any norm, and the check of all its results against the reference."""

from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

from normkit._calls.saved import Saved
from tests.reference import (
    FUSED_NORMS,
    arithmetic_dtype,
    assert_within_bounds,
    at_rank,
    feature_axes,
    fused_reference,
    reference,
    valid_elements,
)

DTYPES = {
    "float32": np.float32,
    "float64": np.float64,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
}


def _inside(array, steps, margin):
    """`array` as a view into a larger one, whose other elements would spoil any sum."""
    shape = [abs(step) * size + margin for step, size in zip(steps, array.shape, strict=True)]
    view = np.full(shape, np.nan, array.dtype)[tuple(slice(margin, None) for _ in steps)]
    view = view[tuple(slice(None, None, step) for step in steps)]
    view[...] = array
    return view


def in_order(array, order):
    """`array` stored with its axes in this order, outermost first."""
    return array.transpose(order).copy().transpose(np.argsort(order))


def with_gaps(array):
    return np.concatenate([array, np.full_like(array, np.nan)], -1)[..., : array.shape[-1]]


LAYOUTS = {
    "C": np.ascontiguousarray,
    "fortran": np.asfortranarray,
    "channels-last": lambda a: in_order(a, [0, *range(2, a.ndim), 1][: a.ndim]),
    "batch-second": lambda a: in_order(a, [1, 0, *range(2, a.ndim)] if a.ndim > 1 else [0]),
    "offset": lambda a: _inside(a.ravel(), [1], 1).reshape(a.shape),
    "gaps": lambda a: _inside(a, [2] * a.ndim, 0),
    "cropped": lambda a: _inside(a, [1] * a.ndim, 2),
    "reversed": lambda a: _inside(a, [-1] * a.ndim, 0),
}


class Call(NamedTuple):
    """A norm, the shape of its input, and its options. `given` draws a mean and a variance."""

    norm: str
    shape: tuple
    options: dict

    def __str__(self):
        options = [f"{name}={value}".replace(" ", "") for name, value in self.options.items()]
        return "-".join([self.norm.removesuffix("_norm"), "x".join(map(str, self.shape)), *options])


def call(norm, *shape, **options):
    return Call(f"{norm}_norm", shape, options)


# Each norm with its statistics laid out in each way. Odd sizes leave a remainder after vectors.
CALLS = [
    call("layer", 3, 5, 83),
    call("layer", 3, 21, 5, 7, axis=1),
    call("layer", 4, 3, 5, 7, axis=(1, 2, 3)),
    call("layer", 5, 4, 3, 7, axis=(3, 1)),
    call("rms", 3, 5, 83),
    call("rms", 3, 21, 35, axis=1),
    call("batch", 45, 37),
    call("batch", 5, 6, 7, 9),
    call("batch", 5, 7, 9, 6, channel_axis=-1),
    call("batch", 5, 6, 7, 9, given=True),
    call("batch", 45, 37, given=True),
    call("group", 3, 12, 5, 7, groups=4),
    call("group", 3, 5, 7, 12, groups=4, channel_axis=-1),
    call("group", 7, 36, groups=3),
    call("instance", 3, 6, 7, 9),
    call("instance", 3, 7, 9, 6, channel_axis=-1),
    call("layer", 9, 5, 7),
    call("layer", 29, 7, 3, axis=1),
    call("group", 29, 24, 3, 3, groups=8),
]
# The same kinds of work, with statistics long enough to be sampled or summed in blocks.
LONG_CALLS = [
    call("layer", 3, 5003),
    call("layer", 1, 3001, 5, axis=1),
    call("rms", 3, 5003),
    call("batch", 5003, 3),
    call("batch", 6, 3, 1021),
    call("group", 2, 4, 2047, groups=2),
    call("group", 2, 2047, 4, groups=2, channel_axis=-1),
]

every_dtype = pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)


def every(calls):
    return pytest.mark.parametrize("call", calls, ids=str)


def in_turn(names, calls, *choices, always=lambda *options: False):
    """Each call with one combination of options in turn, as each may compile two kernels.

    `--huge` runs all combinations. Those that `always` names run for every call.
    """
    combinations = list(product(*choices))
    others = [each for each in combinations if not always(*each)]
    parameters = [
        pytest.param(
            call,
            *each,
            id="-".join(map(str, (call, *each))),
            marks=()
            if always(*each) or each == others[turn % len(others)]
            else pytest.mark.exhaustive,
        )
        for turn, call in enumerate(calls)
        for each in combinations
    ]
    return pytest.mark.parametrize(names, parameters)


@dataclass
class Case:
    norm: str
    x: np.ndarray
    weight: np.ndarray | None = None
    bias: np.ndarray | None = None
    dy: np.ndarray | None = None
    residual: np.ndarray | None = None
    dtotal: np.ndarray | None = None
    options: dict = field(default_factory=dict)
    skip: np.ndarray | None = None

    @property
    def features(self):
        axes = {k: v for k, v in self.options.items() if k in ("axis", "channel_axis")}
        return feature_axes(self.norm, self.x.ndim, **axes)

    @property
    def valid(self):
        return valid_elements(self.options.get("mask"), self.x.shape, self.features)

    def spread(self, parameter):
        """A parameter, repeated to x's shape."""
        return np.broadcast_to(at_rank(parameter, self.x.ndim, self.features), self.x.shape)

    def inputs(self):
        """The forward call's arguments, by name."""
        named = {"x": self.x, "weight": self.weight, "bias": self.bias, **self.options}
        added = {"residual": self.residual, "skip": self.skip}
        return named | {name: array for name, array in added.items() if array is not None}

    def arguments(self, backend):
        return {
            name: backend.put(value) if isinstance(value, np.ndarray) else value
            for name, value in self.inputs().items()
        }

    def forward(self, backend):
        """The plain function's results, by name."""
        return self._named(backend, backend.call(self.norm, **self.arguments(backend)))

    def run(self, backend):
        """The results of the `_forward` twin and of `backward`, by name."""
        result, saved = backend.call(f"{self.norm}_forward", **self.arguments(backend))
        results = self._named(backend, result) | self.backward(backend, saved)
        if type(saved) is Saved and saved.operation.arrays.gpu is None:
            saved.operation.check_unchanged(saved)  # a pass of its own agrees with the kernels
        return results

    def backward(self, backend, saved):
        dtotal = None if self.dtotal is None else backend.put(self.dtotal)
        g = backend.backward(backend.put(self.dy), saved, dtotal=dtotal)
        gradients = {"dx": g.x, "dweight": g.weight, "dbias": g.bias, "dresidual": g.residual}
        if self.skip is not None:
            gradients["dskip"] = g.skip
        return {k: None if v is None else backend.get(v) for k, v in gradients.items()}

    def expected(self, total=None, y=None):
        if self.norm in FUSED_NORMS:
            extra = {"total": total, "dtotal": self.dtotal, "y": y}
            return fused_reference(self.norm, **self.inputs(), dy=self.dy, **extra)
        return reference(self.norm, **self.inputs(), dy=self.dy, y=y)

    def check(self, backend):
        """Assert what holds for every call, and return the results."""
        given = [*self.inputs().values(), self.dy, self.dtotal]
        arrays = [array for array in given if isinstance(array, np.ndarray)]
        before = [array.tobytes() for array in arrays]
        results = self.run(backend)
        assert_within_bounds(self.expected(results.get("total"), results["y"]), **results)
        for name, array in self.forward(backend).items():
            assert_same_bits(array, results[name])
        for name, result in results.items():
            likes = {"dweight": self.weight, "dbias": self.bias, "dresidual": self.residual}
            like = (likes | {"dskip": self.skip}).get(name, self.x)
            if name == "y" and self.skip is not None and self.skip.dtype != like.dtype:
                like = np.empty(0, arithmetic_dtype(like, self.skip))
            if name == "total" and self.residual.itemsize > like.itemsize:
                like = self.residual
            assert result is None or result.dtype == like.dtype, name
        assert before == [array.tobytes() for array in arrays], "an input was changed"
        return results

    def _named(self, backend, result):
        if self.norm in FUSED_NORMS:
            return {"y": backend.get(result[0]), "total": backend.get(result[1])}
        return {"y": backend.get(result)}


def draw(call, dtype=np.float32, *, layout="C", mean=0.5, sd=2.0, rng=0, **options):
    """Normal data for `call`. Parameters are float32, or float64 beside a float64 x.

    `skip=True` draws a skip. With `leading`, the parameters vary along so many leading axes too.
    """
    rng = np.random.default_rng(rng)
    arrange = LAYOUTS.get(layout, layout)

    def activations(mean, sd):
        return arrange(rng.normal(mean, sd, call.shape).astype(dtype))

    options = call.options | options
    given, skips = options.pop("given", False), options.pop("skip", False)
    leading = options.pop("leading", None)
    case = Case(call.norm, activations(mean, sd), dy=activations(0.3, 1), options=options)
    sizes = [call.shape[a] for a in case.features]
    parameters = arithmetic_dtype(case.x)
    case.weight = rng.normal(0.5, 1, sizes).astype(parameters)
    case.bias = rng.normal(0, 1, sizes).astype(parameters)
    if given:
        options["mean"] = rng.normal(mean, sd, sizes).astype(parameters)
        options["var"] = (sd**2 * rng.uniform(0.5, 2, sizes)).astype(parameters)
    if call.norm in FUSED_NORMS:
        case.residual, case.dtotal = activations(0, sd), activations(0, 1)
    if skips:
        case.skip = activations(0, 1.5)
    return case if leading is None else with_parameters(case, leading, leading)


def with_residual_in(case, own, residual):
    """x and dy in one dtype, the residual in another, and dtotal in the wider."""
    case.x, case.dy = (array.astype(DTYPES[own]) for array in (case.x, case.dy))
    case.residual = case.residual.astype(DTYPES[residual])
    case.dtotal = case.dtotal.astype(
        max(case.x.dtype, case.residual.dtype, key=lambda d: d.itemsize)
    )
    return case


def with_parameters(case, weight, bias, dtype=None, rng=0):
    """New parameters of x's rank, which also vary along so many leading axes.

    None leaves one out, and "plain" gives it the feature axes alone.
    """
    rng, shape = np.random.default_rng(rng), case.x.shape
    others = [a for a in range(len(shape)) if a not in case.features]

    def drawn(leading, like):
        if leading is None:
            return None
        fixed = others if leading == "plain" else others[leading:]
        values = rng.normal(0.5, 1, [1 if a in fixed else n for a, n in enumerate(shape)])
        values = values.squeeze(tuple(others)) if leading == "plain" else values
        return values.astype(dtype or like.dtype)

    case.weight, case.bias = drawn(weight, case.weight), drawn(bias, case.bias)
    return case


MASKS = ("positions", "lengths", "elements", "samples", "features", "last-axis", "all", "none")


def add_mask(case, kind, rng=0):
    """Mask `case`, and put NaN and inf in every input wherever it is masked."""
    rng = np.random.default_rng(rng)
    shape, axes = case.x.shape, range(case.x.ndim)
    positions = [shape[a] for a in axes if a not in case.features]

    def varying(along):
        return rng.random([shape[a] if a in along else 1 for a in axes]) < 0.7

    case.options["mask"] = {
        "positions": lambda: np.asarray(rng.random(positions) < 0.7),
        "lengths": lambda: (
            np.arange(positions[-1]) < rng.integers(0, positions[-1] + 1, (*positions[:-1], 1))
        ),
        "elements": lambda: varying(axes),
        "samples": lambda: varying([0]),
        "features": lambda: varying(case.features),
        "last-axis": lambda: varying([axes[-1]]),
        "all": lambda: np.ones(shape, bool),
        "none": lambda: np.zeros(positions, bool),
    }[kind]()
    masked = ~case.valid
    for array in (case.x, case.dy, case.residual, case.dtotal, case.skip):
        if array is not None:
            array[masked] = rng.choice([np.nan, np.inf, -np.inf, 6e4], masked.sum())
    return case


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    unsigned = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(unsigned), expected.view(unsigned))


def memory_order(array):
    """The axes longer than 1, outermost first."""
    axes = [a for a in range(array.ndim) if array.shape[a] > 1]
    return sorted(axes, key=lambda a: -abs(array.strides[a]))
