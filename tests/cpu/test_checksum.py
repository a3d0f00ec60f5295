"""The checksum is the same on every processor, and seldom agrees for arrays that differ."""

from itertools import permutations, product

import numpy as np
import pytest

from normkit._cpu.runtime.marks import checksum


def dot(left, right):
    products = left.view(np.int16).astype(np.int32) * right.view(np.int16)
    return products[::2] + products[1::2]


@pytest.mark.parametrize("size", [1, 17, 1000, 70_001])
def test_the_checksum_follows_its_formula(size):
    words = np.random.default_rng(0).integers(2**32, size=size, dtype=np.uint32)
    salted = words + np.arange(size, dtype=np.uint32) * 0x61C88647 + 0x2545F491
    terms = dot(dot(salted, salted), salted).view(np.uint32)
    assert checksum(words) == np.bitwise_xor.reduce(terms)


def every(choices, count):
    return np.array([*product(choices, repeat=count)])


VALUES = np.random.default_rng(0).standard_normal(14, np.float32)
HALVES = np.arange(2**16, dtype=np.uint32)[:, None]
ALIKE = {
    "one-hot rows": lambda: np.eye(10, dtype=np.float32)[every(range(10), 4)],
    "zeros and ones": lambda: every([0, 1], 14).astype(np.float32),
    "paddings": lambda: np.arange(32) < every(range(0, 33, 4), 4)[..., None],
    "signs": lambda: VALUES * every([-1, 1], 14).astype(np.float32),
    "orders": lambda: VALUES[np.array([*permutations(range(7))])],
    "one bfloat16": lambda: HALVES << 16,
    "last bits": lambda: VALUES[:1].view(np.uint32) ^ HALVES,
}


@pytest.mark.parametrize("kind", ALIKE)
def test_fewer_than_one_in_a_million_pairs_agree(kind):
    arrays = ALIKE[kind]()
    counts = np.unique([*map(checksum, arrays)], return_counts=True)[1]
    assert (counts * (counts - 1)).sum() < 1e-6 * len(arrays) * (len(arrays) - 1)


@pytest.mark.parametrize("size", [2**15, 2**16, 2**18])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_constant_arrays_have_checksums_of_their_own(dtype, size):
    values = np.arange(-20, 21) / 2
    assert len({checksum(np.full(size, each, dtype)) for each in values}) == len(values)
