"""A stand-in for the CUDA driver, which hands each launch to the PTX interpreter.

Everything above the driver is the product's own: scheduling, compiling, contexts and parameters.
"""

import ctypes
import re
import threading
from collections import Counter
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pytest
from cuda.bindings import driver as bindings

from normkit._cuda.runtime import compile, driver, launch
from normkit._cuda.schedule import SMALL_CHIP
from tests.cuda import ptx

OK = bindings.CUresult.CUDA_SUCCESS
MOST_SHARED = 99 * 1024  # the least of any supported GPU


STATIC_SHARED = 16  # as if each kernel declared some

COMPILED = {}


def compiling_for(capability):
    """Numba asks the current device for its capability when it compiles a device function."""
    device = SimpleNamespace(compute_capability=capability)
    return mock.patch("numba.cuda.dispatcher.get_current_device", lambda: device)


def ir_of(variant, arguments):
    """Compiled without a device, and kept on disk for the other test processes."""
    if variant not in COMPILED:
        entry = compile.cache_entry(variant, "LTO IR")
        if (ir := entry.load()) is None:
            with compiling_for(compile.OLDEST):
                entry.save(ir := compile.to_ir(variant, arguments))
        COMPILED[variant] = ir
    return COMPILED[variant]


def ptx_of(variant, arguments, capability=(9, 0)):
    """The PTX that the linker hands to the assembler."""
    return _linked(ir_of(variant, arguments), capability)


@cache
def _linked(ir, capability):
    return compile.link(ir, capability, "ptx")[0]


class Launched(NamedTuple):
    name: str
    context: int
    stream: int
    blocks: int
    executed: Counter


class Driver:
    """Two GPUs. It has no call that synchronizes, so the product cannot make one."""

    CUresult = bindings.CUresult
    CUdevice_attribute = bindings.CUdevice_attribute
    CUfunction_attribute = bindings.CUfunction_attribute
    CUpointer_attribute = bindings.CUpointer_attribute

    def __init__(self):
        self.memory = ptx.Memory()
        self.launches = []
        self.checks = []  # the launches that only look for faults
        self.capability = (9, 0)
        self.blocks = slice(None)  # those of each grid that run
        self._threads = threading.local()
        self._lock = threading.RLock()

    @property
    def contexts(self):
        """This thread's stack. A GPU's context is its ordinal plus 100."""
        return vars(self._threads).setdefault("contexts", [0])

    def cuInit(self, flags):
        return (OK,)

    def cuDeviceGet(self, ordinal):
        return (OK, ordinal) if ordinal < 2 else (self.CUresult.CUDA_ERROR_INVALID_DEVICE, None)

    def cuDeviceGetAttribute(self, key, device):
        return OK, {
            "COMPUTE_CAPABILITY_MAJOR": self.capability[0],
            "COMPUTE_CAPABILITY_MINOR": self.capability[1],
            "MULTIPROCESSOR_COUNT": 2,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": MOST_SHARED,
        }[key.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDevicePrimaryCtxRetain(self, device):
        return OK, 100 + device

    def cuCtxGetCurrent(self):
        return OK, self.contexts[-1]

    def cuCtxGetDevice(self):
        if not self.contexts[-1]:
            return self.CUresult.CUDA_ERROR_INVALID_CONTEXT, None
        return OK, self.contexts[-1] - 100

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self.contexts.pop()

    def cuModuleLoadData(self, code):
        return OK, code

    def cuModuleGetFunction(self, module, name):
        assert b".entry %s(" % name in module
        kernel, context = ptx.Kernel(module.decode()), self.contexts[-1]
        short = re.match(rb"_ZN\d+(\w+?)6kernel", name)[1].decode()
        return OK, SimpleNamespace(name=short, kernel=kernel, context=context, shared=48 << 10)

    def cuFuncGetAttribute(self, key, function):
        assert key.name == "CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES"
        return OK, STATIC_SHARED

    def cuFuncSetAttribute(self, function, key, value):
        if value + STATIC_SHARED > MOST_SHARED:
            return (self.CUresult.CUDA_ERROR_INVALID_VALUE,)
        function.shared = value
        return (OK,)

    def cuLaunchKernel(self, function, *arguments):
        blocks, _, _, threads, _, _, shared, stream, pointers, extra = arguments
        if function.context != self.contexts[-1]:
            return (self.CUresult.CUDA_ERROR_INVALID_HANDLE,)
        if shared > function.shared or pointers:
            return (self.CUresult.CUDA_ERROR_INVALID_VALUE,)
        words = (ctypes.c_uint64 * 5).from_address(extra)
        assert words[0] == bindings.CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT
        assert words[2] == bindings.CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT
        assert words[4] == bindings.CU_LAUNCH_PARAM_END_AS_INT
        with self._lock:
            parameters = ctypes.string_at(words[1], ctypes.c_size_t.from_address(words[3]).value)
            executed = function.kernel.launch(
                self.memory, range(blocks)[self.blocks], threads, shared, parameters
            )
        is_check = function.name.startswith(("normkit_begin_tally", "normkit_expose_"))
        (self.checks if is_check else self.launches).append(
            Launched(function.name, function.context, stream, blocks, executed)
        )
        return (OK,)

    def cuPointerGetAttribute(self, key, address):
        return OK, 0

    def cuMemAlloc(self, size):
        with self._lock:
            return OK, self.memory.allocate(size)

    def cuMemFree(self, address):
        with self._lock:
            self.memory.free(address)
        return (OK,)

    def cuMemcpy(self, target, source, size):
        def host(address):
            offset = address - self.memory.BASE
            return self.memory.bytes.ctypes.data + offset if offset in self.ours else address

        ctypes.memmove(host(target), host(source), size)
        return (OK,)

    @property
    def ours(self):
        return range(self.memory.end + 1)


DRIVER = Driver()


@cache
def _gpu(ordinal, small):
    gpu = driver.Gpu(ordinal)
    if small:
        gpu.chip = SMALL_CHIP
    gpu._free = DRIVER.cuMemFree  # an array may outlive the test that made it
    return gpu


@contextmanager
def installed(small=True):
    """Run normkit on the stand-in. `small` shrinks the blocks, so that small shapes need many."""
    DRIVER.launches.clear()
    DRIVER.checks.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "driver", DRIVER)
        patch.setattr(driver, "_initialize", driver._initialize.__wrapped__)
        patch.setattr(launch, "_device", lambda ordinal: _gpu(ordinal, small))
        patch.setattr(compile, "machine_code", ptx_of)
        yield DRIVER
