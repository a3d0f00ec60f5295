"""The job and the rescue follow the table of operands, so that a new operand cannot be left out."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest

from normkit._arrays.host import HOST
from normkit._core import operands
from normkit._core.backend import FLOAT32, Layout, Problem
from normkit._core.operands import BACKWARD, GRADIENTS, UPSTREAM, Role
from normkit._cpu.kernels.job import HEAD
from normkit._cpu.kernels.passes import TINY
from normkit._cpu.runtime.kernels import CpuKernels, Pass
from tests.cpu.test_host import python

PROBLEM = Problem(Layout(2, 1, 1, 37, 1), FLOAT32, FLOAT32, FLOAT32, FLOAT32, True, 0.0)


@pytest.mark.parametrize("count", [len(operands.FORWARD) - 1, len(operands.FORWARD) + 1, 5000])
def test_a_wrong_number_of_buffers_is_refused(count):
    with pytest.raises(TypeError, match=f"got {count} buffers: expected x, weight"):
        CpuKernels(PROBLEM).forward(HOST, (np.ones(74, "f4"),) * count, 0)


def test_the_job_grows_with_the_table(tmp_path):
    """The new operands come first, so that the kernel needs the words past today's last."""
    code = """
import sys
from importlib.util import find_spec, module_from_spec

sys.modules["normkit"] = module_from_spec(find_spec("normkit"))  # __init__ would read the table
import normkit._core.operands as table

table.FORWARD = *(table.INPUTS[0]._replace(name=f"new{n}") for n in range(30)), *table.FORWARD

import numpy as np
from normkit._arrays.host import HOST
from normkit._core.backend import FLOAT32, Layout, Problem
from normkit._cpu.runtime.kernels import CpuKernels

x, y = np.float32([1, 3] * 10), np.zeros(20, "f4")
problem = Problem(Layout(1, 1, 1, 20, 1), FLOAT32, FLOAT32, None, None, True, 0.0)
CpuKernels(problem).forward(HOST, table.named_tuple("More", table.FORWARD)(x=x, y=y), 0)
print(y[-2:])
"""
    assert python("-c", code, NUMBA_CACHE_DIR=str(tmp_path)) == "[-1.  1.]"


@pytest.mark.parametrize("source", UPSTREAM, ids=lambda each: each.name)
@pytest.mark.parametrize("gradient", GRADIENTS, ids=lambda each: each.name)
def test_the_rescue_scales_every_upstream_array_and_unscales_every_gradient(source, gradient):
    arrays = {
        each.name: np.zeros(each.size(PROBLEM), each.dtype(PROBLEM))
        for each in BACKWARD
        if each.role != Role.MASK
    }
    arrays[source.name][:] = 2.0**-100

    @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.POINTER(ctypes.c_uint64)] * 3)
    def kernel(result, exception, job):
        """A stand-in, whose gradient is 3 times its source unless that is too small."""

        def view(operand):
            kind = np.ctypeslib.as_ctypes_type(operand.dtype(PROBLEM)) * operand.size(PROBLEM)
            return np.ctypeslib.as_array(
                kind.from_address(job[len(HEAD) + BACKWARD.index(operand)])
            )

        value = view(source)[-1]
        view(gradient)[:] = 3 * value if value > 2.0**-50 else 0
        result[0] = 0
        return 0

    own = Pass(PROBLEM, forward=False)
    own.kernel = ctypes.cast(kernel, ctypes.c_void_p).value
    own.run(own.setup(1), HOST.addresses([arrays.get(each.name) for each in BACKWARD]), 0, TINY)
    np.testing.assert_array_equal(arrays[gradient.name], 3 * 2.0**-100)


def test_a_rescue_without_memory_is_an_error():
    """Its copies of these buffers would fit no address space."""
    own, arrays = Pass(PROBLEM, forward=False), [np.ones(74, "f4")] * len(BACKWARD)
    setup = own.setup(1)
    own.problem = replace(PROBLEM, layout=Layout(2**52, 1, 1, 37, 1))
    with pytest.raises(MemoryError, match="repeat a backward pass"):
        own.run(setup, HOST.addresses(arrays), 0, TINY)
