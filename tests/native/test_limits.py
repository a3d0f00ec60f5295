"""The shortcut keeps its values on the stack. What would not fit there takes the plain route."""

import operator

import numpy as np
import pytest

from normkit._native.memo import key_function
from normkit._native.program import Program


@pytest.mark.parametrize("steps", [62, 63, 5000])
def test_a_program_of_any_length(steps):
    p = Program(1)
    (total,) = p.arrays
    for _ in range(steps):
        total = p.call(operator.add, total, p.extra)
    assert p.returning(total)((1,), 3) == 1 + 3 * steps


def test_a_step_with_many_arguments():
    p = Program(1)
    assert p.returning((*p.arrays, *range(5000)))((), None) == (None, *range(5000))


@pytest.mark.parametrize("array", [None, np.ones(3)], ids=["absent", "present"])
def test_too_many_arrays_have_no_key(array):
    assert key_function()((array,) * 20, None) is not None
    assert key_function()((array,) * 50_000, None) is None
