"""A GPU, through the CUDA driver: its context, its memory, and launches that cost a microsecond."""

from __future__ import annotations

import ctypes
import struct
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from cuda.bindings import driver

from normkit._cuda.kernels.arguments import SCALARS, Specialization
from normkit._cuda.runtime import compile
from normkit._cuda.schedule import Chip, Launch

_MOST_PARAMETER_BYTES = 4096
_CODES = {int: "q", float: "d", np.float64: "d", np.float32: "f"}


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"the CUDA driver reports {driver.CUresult(result[0]).name}")
    return result[1] if len(result) > 1 else None


@cache
def _initialize() -> None:
    try:
        _checked(driver.cuInit(0))
    except RuntimeError as error:
        raise RuntimeError(
            f"normkit cannot use a GPU here ({str(error).splitlines()[0]}). Check that nvidia-smi "
            "lists one, and that this process was not forked from one that uses CUDA. Without a "
            "GPU, pass NumPy arrays and leave backend out."
        ) from error


def current_ordinal() -> int:
    _initialize()
    status, device = driver.cuCtxGetDevice()
    return 0 if status else int(device)  # a thread without a context has no device yet


def ordinal_of(address: int) -> int:
    ordinal = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(_checked(driver.cuPointerGetAttribute(ordinal, address)))


def _scalars(arguments: Any) -> list[Any]:
    if not isinstance(arguments, tuple):
        return [arguments]
    return [scalar for argument in arguments for scalar in _scalars(argument)]


class _Parameters(threading.local):
    """A thread's `extra` argument of cuLaunchKernel: five words, a size, and the parameters."""

    SIZE_AT = 40

    def __init__(self) -> None:
        memory = ctypes.create_string_buffer(self.SIZE_AT + 8 + _MOST_PARAMETER_BYTES)
        address = ctypes.addressof(memory)
        pointer_follows, size_follows, end = 1, 2, 0
        size = address + self.SIZE_AT
        struct.pack_into("5Q", memory, 0, pointer_follows, size + 8, size_follows, size, end)
        self.extra = memory, address


_PARAMETERS = _Parameters()


class Memory:
    def __init__(self, address: int) -> None:
        self.address = address


class Gpu:
    def __init__(self, ordinal: int) -> None:
        _initialize()
        device = _checked(driver.cuDeviceGet(ordinal))

        def attribute(name: str) -> int:
            key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(_checked(driver.cuDeviceGetAttribute(key, device)))

        self.capability = (
            attribute("COMPUTE_CAPABILITY_MAJOR"),
            attribute("COMPUTE_CAPABILITY_MINOR"),
        )
        if self.capability < compile.OLDEST:
            raise RuntimeError(
                "GPU {} has compute capability {}.{}: normkit needs {}.{} (Ampere) or later".format(
                    ordinal, *self.capability, *compile.OLDEST
                )
            )
        self.ordinal = ordinal
        self.chip = Chip(
            attribute("MULTIPROCESSOR_COUNT"), attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        )
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(device))
        self._functions: dict[Specialization, Any] = {}
        self._loading = threading.Lock()

    @contextmanager
    def _current(self) -> Iterator[None]:
        _checked(driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            _checked(driver.cuCtxPopCurrent())

    def _function(self, launch: Launch) -> Any:
        variant = launch.variant
        with self._loading:
            if variant not in self._functions:
                with self._current():
                    self._functions[variant] = self._load(launch)
            return self._functions[variant]

    def _load(self, launch: Launch) -> Any:
        code = compile.machine_code(launch.variant, launch.arguments, self.capability)
        module = _checked(driver.cuModuleLoadData(code))
        function = _checked(driver.cuModuleGetFunction(module, compile.symbol(code)))
        # The GPU's limit covers the shared memory that the code itself declares, too.
        keys = driver.CUfunction_attribute
        static = _checked(
            driver.cuFuncGetAttribute(keys.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
        )
        most = keys.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, self.chip.shared - static
        _checked(driver.cuFuncSetAttribute(function, *most))
        return function

    def program(self, launches: Sequence[Launch]) -> Callable[[tuple[int, ...], int], None]:
        """A function of the buffers and a stream that queues these launches."""
        steps = []
        for launch in launches:
            scalars = _scalars(launch.arguments)
            fixed = struct.pack("".join(_CODES[type(scalar)] for scalar in scalars), *scalars)
            words = [
                "d" if SCALARS.get(n) == "float64" else "Q" for n in launch.variant.buffers._fields
            ]
            layout = struct.Struct(f"Q{''.join(words)}{len(fixed)}s")
            grid = self._function(launch), launch.blocks, launch.threads, launch.shared
            steps.append((layout.pack_into, layout.size - 8, fixed, *grid))
        context, get_context, queue = self._context, driver.cuCtxGetCurrent, driver.cuLaunchKernel

        def run(buffers: tuple[int, ...], stream: int) -> None:
            if get_context()[1] != context:
                with self._current():
                    return run(buffers, stream)
            memory, extra = _PARAMETERS.extra
            for pack, size, fixed, function, blocks, threads, shared in steps:
                pack(memory, _Parameters.SIZE_AT, size, *buffers, fixed)
                result = queue(function, blocks, 1, 1, threads, 1, 1, shared, stream, 0, extra)
                if result[0]:
                    _checked(result)
            return None

        return run

    def allocate(self, size: int) -> Memory:
        with self._current():
            memory = Memory(int(_checked(driver.cuMemAlloc(size))))
        weakref.finalize(memory, self._free, memory.address).atexit = False
        return memory

    def _free(self, address: int) -> None:
        with self._current():
            _checked(driver.cuMemFree(address))

    def transfer(self, target: int, source: int, size: int) -> None:
        """Copy between host and device, in order with the default stream."""
        with self._current():
            _checked(driver.cuMemcpy(target, source, size))
