"""The dropout generator: a pure function of seed, row and column, so no mask is ever stored.

Both back ends compile these functions as they stand. They use operators only, so they also run on
vectors and on NumPy's unsigned arrays.
"""

from typing import Any

from numpy import uint32, uint64


def threshold(dropout: float) -> int:
    """An element is kept when its random bits are at least this."""
    return min(round(dropout * 2**32), 2**32 - 1)


def gain(dropout: float) -> float:
    """What a kept element is multiplied by."""
    return 1 / (1 - dropout) if dropout < 1 else 0.0


def row_key(seed: Any, row: Any) -> Any:
    """All three are uint64."""
    return scramble(scramble(seed) + row)


def scramble(key: Any) -> Any:
    """SplitMix64's output function."""
    key = key * uint64(0x9E3779B97F4A7C15) + uint64(0x9E3779B97F4A7C15)
    key = (key ^ (key >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    key = (key ^ (key >> uint64(27))) * uint64(0x94D049BB133111EB)
    return key ^ (key >> uint64(31))


def random_bits(column: Any, key_low: Any, key_high: Any) -> Any:
    """32 bits for one element, from its column and the two uint32 halves of its row's key."""
    word = uint32(0xFFFFFFFF)  # Numba widens scalars to 64 bits
    bits = (column * uint32(0x9E3779B1) + key_low) & word
    bits = ((bits ^ (bits >> uint32(16))) * uint32(0x21F0AAAD) + key_high) & word
    return ((bits ^ (bits >> uint32(15))) * uint32(0x735A2D97)) & word
