"""The arithmetic that both families of kernels share.

A statistic is (pivot, rest, rstd, scale), with h = (x * scale - pivot - rest) * rstd. The scale is
a power of two, and 1 for all but extreme input. `stats` holds these four and 1 / count.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from normkit._cuda.kernels.arguments import Backward, Forward, Numbers
from normkit._cuda.language import (
    Tile,
    as_stored,
    cast,
    constant,
    device,
    load,
    maximum,
    present,
    reciprocal,
    rsqrt,
    store,
    unit_scale,
    where,
)
from normkit._math import dropout

DOUBLE = constant(0, np.float64)
_WORD = constant(0, np.uint32)
_KEY = constant(0, np.uint64)
_FIRST = constant(0, np.int64)
SHRINK = 2.0**-64
device(dropout.scramble)  # which row_key calls
_row_key = device(dropout.row_key)
_random_bits = device(dropout.random_bits)


@device
def normalized(x: Tile, statistic: Any) -> Tile:
    pivot, rest, rstd, scale = statistic
    return ((x * scale - pivot) - rest) * rstd


@device
def normalized_inside(x: Tile, statistic: Any, inside: Tile) -> Tile:
    """Also finite for the zeros that were loaded outside, at one choice a chunk."""
    pivot, rest, rstd, scale = statistic
    return normalized(x, (where(inside, pivot, 0), rest, rstd, scale))


@device
def input_gradient(g: Tile, h: Tile, means: Any, statistic: Any) -> Tile:
    """`means` is mean(g), mean(g * h), and the factor that they and g are shrunk by."""
    mean_g, mean_gh, shrink = means
    _, _, rstd, scale = statistic
    return ((g - mean_g) - h * mean_gh) * rstd * (scale * unit_scale(shrink))


@device
def shifted(count: Tile, first: Tile, second: Tile, by: Tile) -> tuple[Tile, Tile]:
    """The sums of d + by and of its square, from those of d."""
    moved = first + count * by
    return moved, second + by * (first + moved)


@device
def recentered(count: Tile, pivot: Tile, first: Tile, second: Tile) -> tuple[Tile, Tile, Tile]:
    """Move the pivot to the mean. For almost constant input this is exact, and nothing cancels."""
    nearest = pivot + first * reciprocal(maximum(count, 1))
    first, second = shifted(count, first, second, pivot - nearest)
    return nearest, first, second


@device
def not_negative(tile: Tile) -> Tile:
    return where(tile < 0, 0, tile)  # keeps NaN, as `maximum` would not


@device
def scale_for(peak: Tile, numbers: Numbers) -> Tile:
    """A scale at which values up to `peak` have squares that neither overflow nor lose bits."""
    extreme = (peak > numbers.most_peak) | ((peak < numbers.least_peak) & (peak > 0))
    return where(extreme, unit_scale(peak), 1)


@device
def shrink_for(peak: Tile, numbers: Numbers) -> Tile:
    """The factor for gradients up to `peak`. For the faintest ones it is above 1."""
    faint = where((peak * numbers.steep < 1) & (peak > 0), cast(DOUBLE + 1 / SHRINK, peak), 1)
    return where(peak > numbers.steep, SHRINK, faint)


@device
def _root(tile: Tile) -> Tile:
    faint = tile < 2.0**-900
    lifted = where(faint, tile * 2.0**200, tile)
    inverse = rsqrt(lifted)
    root = lifted * inverse
    root = root + (lifted - root * root) * (0.5 * inverse)
    return where((tile == 0) | (tile == np.inf), tile, where(faint, root * 2.0**-100, root))


@device
def settle(moments: Any, root_eps: float, numbers: Numbers, like: Tile) -> Any:
    """A statistic in `like`'s dtype, from float64 (pivot, rest, variance, scale) of any size."""
    pivot, rest, variance, scale = moments
    inverse = unit_scale(scale)
    deviation = _root(variance)
    spread, size = maximum(deviation * inverse, root_eps), abs(pivot * inverse)
    # A quarter keeps x - mean finite. Any more would overflow dx before the scale is applied.
    kept = where(maximum(spread, size) > numbers.wide, DOUBLE + 0.25, 1)
    kept = where((spread * numbers.wide < 1) & (size < 1), 2.0**96, kept)
    pivot, rest = pivot * kept * inverse, rest * kept * inverse
    deviation, floor = deviation * kept * inverse, kept * root_eps
    unit = unit_scale(maximum(deviation, floor))
    deviation, floor = deviation * unit, floor * unit
    square = deviation * deviation + floor * floor
    rstd = where((square == 0) | (square == np.inf), 0, rsqrt(square) * unit)
    rstd = where(rstd > numbers.largest, numbers.largest, rstd)
    nearest = cast(pivot + rest, like)
    rest = (pivot - cast(nearest, DOUBLE)) + rest
    return nearest, cast(rest, like), cast(rstd, like), cast(kept, like)


@device
def load_statistic(table: Any, stride: int, at: Tile, valid: Tile, zero: Tile) -> Any:
    return (
        load(table, at, valid, zero),
        load(table + stride, at, valid, zero),
        load(table + 2 * stride, at, valid, zero),
        load(table + 3 * stride, at, valid, zero),
    )


@device
def store_statistic(
    table: Any, stride: int, at: Tile, valid: Tile, statistic: Any, per_element: Tile
) -> None:
    pivot, rest, rstd, scale = statistic
    store(table, at, valid, pivot)
    store(table + stride, at, valid, rest)
    store(table + 2 * stride, at, valid, rstd)
    store(table + 3 * stride, at, valid, scale)
    store(table + 4 * stride, at, valid, per_element)


@device
def store_moments(
    io: Forward, stride: int, at: Tile, valid: Tile, count: Tile, moments: Any
) -> None:
    pivot, rest, variance, scale = moments
    inverse, mean = unit_scale(scale), pivot + rest
    store(io.moments, at, valid, count)
    store(io.moments + stride, at, valid, mean * inverse)
    store(io.moments + 2 * stride, at, valid, ((pivot - mean) + rest) * inverse)
    store(io.moments + 3 * stride, at, valid, variance * inverse * inverse)


@device
def _dropped(tile: Tile, row: Tile, column: Tile, io: Any, numbers: Numbers) -> Tile:
    """The tile with 0 for dropped elements, still to be multiplied by the gain."""
    if numbers.threshold != 0:
        seed = load(io.seed_at, _FIRST, present(io.seed_at), _KEY) + io.seed
        key = _row_key(seed, cast(row, _KEY) + io.first_row)
        bits = _random_bits(cast(column, _WORD), cast(key, _WORD), cast(key >> 32, _WORD))
        tile = where(bits >= numbers.threshold, tile, 0)
    return tile


@device
def added(io: Forward, x: Tile, residual: Tile, row: Tile, column: Tile, numbers: Numbers) -> Tile:
    """residual + dropout(x), rounded as the total will be."""
    return as_stored(io.total, _dropped(x, row, column, io, numbers) * numbers.gain + residual)


@device
def store_add_gradients(
    io: Backward, place: Any, dtotal: Tile, row: Tile, column: Tile, numbers: Numbers
) -> None:
    start, at, inside = place
    store(io.dresidual + start, at, inside & present(io.dresidual), dtotal)
    store(io.dx + start, at, inside, _dropped(dtotal, row, column, io, numbers) * numbers.gain)
