"""Argument checks. Each error names the argument, what came and what was expected."""

from __future__ import annotations

import math
import numbers
import operator
from functools import lru_cache
from typing import Any

import numpy as np

from normkit._core.arrays import Form
from normkit._core.backend import FLOAT64, FLOAT_NAMES, DeviceSeed


def _scalar(value: Any) -> Any:
    """The number in an array without axes, of any library. Anything else stays as it is."""
    if getattr(value, "ndim", None) != 0 or not hasattr(value, "item"):
        return value
    is_time = getattr(getattr(value, "dtype", None), "kind", None) in ("m", "M")
    if is_time or getattr(value, "requires_grad", False) or getattr(value, "mask", False):
        return value
    return value if isinstance(number := value.item(), bool) else number


def integer(name: str, value: Any) -> int:
    if type(value) is int:
        return value
    number = _scalar(value)
    if isinstance(number, bool) or not hasattr(number, "__index__") or hasattr(number, "ndim"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    return operator.index(number)


def real(name: str, value: Any, most: float = math.inf, least: float = 0) -> float:
    """A finite number from `least` to `most`."""
    if type(value) is float and least <= value < most and value > -math.inf:
        return value
    number = _scalar(value)
    if not isinstance(number, numbers.Real):
        raise TypeError(f"{name} must be a real number, got {value!r}")
    if not (least <= float(number) <= most and math.isfinite(number)):
        expected = "finite and not negative" if most == math.inf else f"from 0 to {most:g}"
        expected = "finite" if least < 0 else expected
        raise ValueError(f"{name} must be {expected}, got {value!r}")
    return float(number)


def one_of(name: str, value: Any, accepted: tuple[str | None, ...]) -> str | None:
    if not (value is None or isinstance(value, str)) or value not in accepted:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, accepted))}; got {value!r}")
    return accepted[accepted.index(value)]


def seed(value: Any) -> Any:
    if type(value) is DeviceSeed:
        return value
    number = integer("seed", value)
    if not 0 <= number < 2**64:
        raise ValueError(f"seed must be from 0 to 2**64 - 1, got {number}")
    return number


def axes(name: str, value: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """One axis or a tuple of them, as ascending non-negative numbers."""
    listed = [integer(name, axis) for axis in (value if isinstance(value, tuple) else (value,))]
    if not listed:
        raise ValueError(f"{name} must name at least one axis, got ()")
    rank = len(shape)
    if not all(-rank <= axis < rank for axis in listed):
        expected = f"expected {-rank} to {rank - 1}" if rank else "x needs at least one axis"
        raise ValueError(f"{name}={value!r} is out of range for x of shape {shape}: {expected}")
    unique = sorted({axis % rank for axis in listed})
    if len(unique) < len(listed):
        raise ValueError(f"{name}={value!r} names an axis twice: expected distinct axes")
    return tuple(unique)


def groups(value: Any, channels: int) -> int:
    count = integer("groups", value)
    if count < 1 or channels % count:
        raise ValueError(f"groups must be a positive divisor of {channels} channels, got {count}")
    return count


@lru_cache(maxsize=256)  # a dtype takes microseconds to tell it
def name_of(dtype: np.dtype) -> str:
    return dtype.name


def floating(name: str, dtype: np.dtype) -> np.dtype:
    """The float dtype that an array counts as."""
    if name_of(dtype) in FLOAT_NAMES:
        return dtype
    if dtype.kind in "biu":
        return FLOAT64
    raise TypeError(
        f"{name} has dtype {dtype}: expected float64, float32, float16, bfloat16, "
        "integers or booleans"
    )


def shape(name: str, form: Form, expected: tuple[int, ...], reason: str) -> None:
    if form.shape != expected:
        raise ValueError(f"{name} has shape {form.shape}: expected {expected}, {reason}")


def mask_shape(
    mask: tuple[int, ...], x: tuple[int, ...], absent: list[tuple[int, ...]]
) -> tuple[int, ...]:
    """A mask's shape at x's rank. `absent` lists the sets of axes that it may leave out."""
    if len(mask) == len(x) and all(size in (1, full) for size, full in zip(mask, x, strict=True)):
        return mask
    shapes = {axes: tuple(n for axis, n in enumerate(x) if axis not in axes) for axes in absent}
    readings = []  # a set would tell equal sizes of a trace apart
    for axes, short in shapes.items():
        reading = tuple(1 if axis in axes else size for axis, size in enumerate(x))
        if short == mask and reading not in readings:
            readings.append(reading)
    if len(readings) > 1:
        options = " or ".join(map(str, sorted(readings)))
        raise ValueError(f"mask of shape {mask} is ambiguous for x of shape {x}: give {options}")
    if not readings:
        options = " or ".join(map(str, dict.fromkeys(shapes.values())))
        raise ValueError(
            f"mask has shape {mask}: expected {options}, or {len(x)} axes that broadcast to {x}"
        )
    return readings.pop()


def out(form: Form, result: Form) -> None:
    shape("out", form, result.shape, "the shape of x")
    if form.dtype != result.dtype:
        raise TypeError(f"out has dtype {form.dtype}: expected {result.dtype}, the result's dtype")
    reach = form.dtype.itemsize
    for stride, size in sorted(zip(map(abs, form.strides), form.shape, strict=True)):
        if size > 1 and stride < reach and 0 not in form.shape:
            raise ValueError(f"out has strides {form.strides}: expected elements that lie apart")
        reach += stride * (size - 1)


def backend(value: Any, device: str) -> None:
    """Refuse a `backend` other than that of the device that x is on."""
    if value not in (None, "cpu", "cuda"):
        raise ValueError(f"backend must be 'cpu', 'cuda' or None, got {value!r}")
    if value not in (None, device):
        raise ValueError(
            f"backend={value!r}, but x is on {device!r}: move x there, or leave backend out"
        )
