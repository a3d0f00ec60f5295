"""`Kernels` for a device: picks the schedule that fits a call's buffers, and runs it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cache, lru_cache
from typing import Any, Protocol

import numpy as np

from normkit._core.arrays import Arrays, Form
from normkit._core.backend import Array, Problem
from normkit._cuda import schedule
from normkit._cuda.language import SIMULATED
from normkit._cuda.schedule import WIDEST_ACCESS, Chip, Launch


class Device(Hashable, Protocol):
    ordinal: int
    chip: Chip

    def program(self, launches: Sequence[Launch]) -> Callable[[tuple[int, ...], int], None]: ...

    def allocate(self, size: int) -> Any: ...

    def transfer(self, target: int, source: int, size: int) -> Any: ...


@cache
def _device(ordinal: int) -> Device:
    if SIMULATED:
        from normkit._cuda.runtime.simulator import Simulator

        return Simulator()
    from normkit._cuda.runtime.driver import Gpu

    return Gpu(ordinal)


def open_device(ordinal: int | None) -> Device:
    """The device with this ordinal, or else this thread's current one."""
    if ordinal is None and not SIMULATED:
        from normkit._cuda.runtime.driver import current_ordinal

        ordinal = current_ordinal()
    return _device(ordinal or 0)


@lru_cache(maxsize=256)
def _updater(device: Device, *update: Any) -> Any:
    return device.program([schedule.running(*update, chip=device.chip)])


def update_running(
    device: Device,
    dtype: np.dtype,
    addresses: tuple[int, ...],
    channels: int,
    momentum: float | None,
    unbiased: bool,
    stream: int,
) -> None:
    _updater(device, dtype, channels, momentum, unbiased)((*addresses, 0), stream)


class CudaKernels:
    def __init__(self, problem: Problem, device: Device) -> None:
        self._problem, self._device = problem, device
        self._programs: dict[Hashable, Any] = {}

    def forward(self, arrays: Arrays, buffers: tuple[Array, ...], seed: int) -> None:
        addresses = arrays.addresses(buffers)
        x, weight, bias, _, residual, _, _, _, y, total, stats, _ = addresses
        aligned = not (x | weight | bias | residual | y | total | stats) % WIDEST_ACCESS
        self._run((schedule.forward, arrays, aligned, not y), addresses, seed)

    def backward(self, arrays: Arrays, buffers: tuple[Array, ...], seed: int) -> None:
        addresses = arrays.addresses(buffers)
        dy, dtotal, means, x, weight, _, stats, dx, dweight, dbias, dresidual = addresses
        aligned = not (dy | x | weight | stats | dtotal | dx | dresidual) % WIDEST_ACCESS
        key = schedule.backward, arrays, aligned, not means, not (dweight or dbias)
        self._run(key, addresses, seed)

    def _run(self, key: tuple[Any, ...], addresses: tuple[int, ...], seed: int) -> None:
        """The key is the scheduler, its caller, the alignment, and whatever decides `needs`."""
        arrays = key[1]
        try:
            run, new_scratch = self._programs[key]
        except KeyError:
            run, new_scratch = self._programs[key] = self._prepare(addresses, *key[:3])
        if new_scratch is None:
            run((*addresses, 0, seed), arrays.stream())
        else:
            # Allocators order reuse by stream, so scratch may be dropped once the work is queued.
            scratch = (new_scratch(),)
            run((*addresses, *arrays.addresses(scratch), seed), arrays.stream())

    def _prepare(self, addresses: tuple[int, ...], plan: Any, arrays: Arrays, aligned: bool) -> Any:
        launches, scratch = plan(self._problem, self._device.chip, aligned)
        named = dict(zip(launches[0].variant.buffers._fields, addresses, strict=False))
        needed = [each for each in launches if not each.needs or any(map(named.get, each.needs))]
        compute = self._problem.compute
        form = Form((scratch,), (compute.itemsize,), compute)
        return self._device.program(needed), arrays.allocator(form) if scratch else None
