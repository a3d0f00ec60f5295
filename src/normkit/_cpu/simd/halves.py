"""float16 and bfloat16, as 16 raw bits, to and from wider floats. Rounding is to nearest even."""

import numpy as np

from normkit._core.backend import FLOAT16
from normkit._cpu.simd.machine import CONVERTS_FLOAT16
from normkit._cpu.simd.vector import F16, F32, F64, I16, I32, Value, where

_BIAS_GAP = (127 - 15) << 23  # between the exponents of float32 and float16


def widen(bits: Value, dtype: np.dtype) -> Value:
    if dtype != FLOAT16:
        return (bits.to(I32) << 16).view(F32)
    if CONVERTS_FLOAT16:
        return bits.view(F16).to(F32)
    word = bits.to(I32)
    size = word & 0x7FFF
    normal = (size << 13) + where(size < 0x7C00, _BIAS_GAP, 2 * _BIAS_GAP).to(I32)
    subnormal = (size.to(F32) * 2.0**-24).view(I32)
    return (where(size < 0x400, subnormal, normal) | ((word ^ size) << 16)).view(F32)


def narrow(value: Value, dtype: np.dtype) -> Value:
    if value.kind == F64:
        value = _round_to_odd(value)
    word = value.view(I32)
    if dtype != FLOAT16:
        return (where(value != value, word, _rounded(word, 16)) >> 16).to(I16)
    if CONVERTS_FLOAT16:
        return value.to(F16).view(I16)
    size = abs(value)
    normal = _rounded(size.view(I32) - _BIAS_GAP, 13) >> 13
    subnormal = (size + 0.5).view(I32) & 0x7FF  # at 0.5, float32's last place is 2**-24
    finite = where(size < 2.0**-14, subnormal, where(size < 2.0**16, normal, 0x7C00))
    return (where(value != value, 0x7E00, finite) | ((word >> 16) & 0x8000)).to(I16)


def _rounded(word: Value, count: int) -> Value:
    """Such that dropping the last `count` bits rounds to nearest even."""
    half = word + ((1 << count - 1) - 1)
    return where((word & 1 << count) != 0, half + 1, half)


def _round_to_odd(value: Value) -> Value:
    """To float32, such that rounding on to a half gives what rounding once would."""
    near = value.to(F32)
    back = near.to(F64)
    toward_zero = near.view(I32) - (abs(back) > abs(value)).to(I32)
    return (toward_zero | (back != value).to(I32)).view(F32)
