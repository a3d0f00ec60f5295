"""`Kernels` for a device: picks the schedule that fits a call's buffers, and runs it."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from operator import itemgetter, not_
from typing import Any, Protocol

from normkit._core.arrays import Arrays, Form
from normkit._core.backend import Array, DeviceSeed, Problem, Rule
from normkit._core.operands import BACKWARD, FORWARD, RUNNING, Operand, names
from normkit._cuda import schedule
from normkit._cuda.kernels.arguments import STREAMED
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


def updater(device: Device, rule: Rule, channels: int) -> Callable[[tuple[Any, ...], int], None]:
    """It takes the addresses of the moments and of `RUNNING` with the momentum, and a stream."""
    return device.program([schedule.running(rule, channels, device.chip)])


# The buffers that kernels may access 16 bytes at a time.
_IN_CHUNKS = {"weight", "bias", "stats", *STREAMED}


class _Launcher:
    """One way to run a problem. Its programs differ in alignment and in the buffers present."""

    def __init__(
        self,
        problem: Problem,
        device: Device,
        operands: tuple[Operand, ...],
        rule: Rule | None = None,
    ) -> None:
        self._problem, self._device, self._names, self._rule = (
            problem,
            device,
            names(operands),
            rule,
        )
        self._in_chunks = itemgetter(
            *(i for i, name in enumerate(self._names) if name in _IN_CHUNKS)
        )
        self._backward = operands is BACKWARD
        self._absent = (0,) * len(RUNNING) if operands is FORWARD else ()
        self._programs: dict[Hashable, Any] = {}

    def __call__(
        self, arrays: Arrays, buffers: tuple[Array, ...], seed: Any, momentum: float = 0.0
    ) -> None:
        addresses = arrays.addresses(buffers)
        aligned = math.gcd(WIDEST_ACCESS, *self._in_chunks(addresses)) == WIDEST_ACCESS
        key = arrays, aligned, *map(not_, addresses)
        try:
            run, new_scratch = self._programs[key]
        except KeyError:
            run, new_scratch = self._programs[key] = self._prepare(arrays, aligned, addresses)
        tally = 0
        if type(seed) is tuple:
            seed, (tally,) = seed[0], arrays.addresses(seed[1:])
        seeds = (*arrays.addresses(seed), 0, 0, 0) if type(seed) is DeviceSeed else (0, 0, 0, seed)
        # Allocators order reuse by stream, so scratch may be dropped once the work is queued.
        scratch = new_scratch and (new_scratch(),)
        own = arrays.addresses(scratch) if scratch else (0,)
        run((*addresses, *self._absent, *own, tally, *seeds, momentum), arrays.stream())

    def _prepare(self, arrays: Arrays, aligned: bool, addresses: tuple[int, ...]) -> Any:
        problem, chip = self._problem, self._device.chip
        present = {name for name, at in zip(self._names, addresses, strict=True) if at}
        if self._backward:
            parameters = bool(present & {"dweight", "dbias"})
            launches, scratch = schedule.backward(problem, chip, aligned, parameters)
        elif self._rule is None:
            launches, scratch = schedule.forward(problem, chip, aligned)
        else:
            launches, scratch = schedule.tracking(problem, chip, aligned, self._rule)
        needed = [each for each in launches if present.issuperset(each.needs)]
        form = Form((scratch,), (problem.compute.itemsize,), problem.compute)
        return self._device.program(needed), arrays.allocator(form) if scratch else None


class CudaKernels:
    def __init__(self, problem: Problem, device: Device) -> None:
        self._problem, self._device = problem, device
        self.forward: Any = _Launcher(problem, device, FORWARD)
        self.backward: Any = _Launcher(problem, device, BACKWARD)

    def tracking(self, rule: Rule) -> Callable[..., None]:
        """Batch norm's `forward`. After the seed it takes a tuple of `RUNNING` and the momentum."""
        launch = _Launcher(self._problem, self._device, FORWARD + RUNNING, rule)

        def track(arrays: Arrays, buffers: tuple[Array, ...], seed: Any, running: Any) -> None:
            launch(arrays, buffers + running[:-1], seed, running[-1] or 0.0)

        return track
