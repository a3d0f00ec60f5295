"""Runs a kernel on a call's arrays: fills in its job, and takes threads if that should pay."""

from __future__ import annotations

from typing import Any, NamedTuple

from numba.core import cgutils

from normkit._cpu.kernels.job import CALL, SETTINGS, STACK_SCRATCH
from normkit._cpu.runtime.threads import ThreadState, account, claim
from normkit._cpu.simd.vector import (
    F64,
    I32,
    I64,
    Cell,
    Value,
    builder,
    constant,
    either,
    loop,
    minimum,
    when,
    where,
)
from normkit._native.library import builtin
from normkit._native.objects import (
    OBJECT,
    VOID,
    Objects,
    PythonObject,
    Record,
    api,
    clock,
    integer,
    known,
    leave,
    read,
    stack,
    word,
    write,
)
from normkit._native.views import View, data_of

_NAMES = *SETTINGS, *CALL  # the words of a job that come before its buffers
_MOST_BUFFERS = 16


class Team(NamedTuple):
    """One way to run a kernel."""

    job: bytes  # up to the buffers
    new_scratch: Any  # None if STACK_SCRATCH is enough


@builtin(
    kernel=int,
    serial=object,  # a Team
    teams=object,  # one for each cap, or None if the call is too small for threads
    threads=int,  # the address of a ThreadState
    limit=object,  # returns the most threads that the arrays' library allows; or None
    serial_seconds=float,
    releases_gil=int,
    on_alarm=object,  # takes the arguments and what the kernel returned, if that is not 0
    addresses=object,  # takes the arrays and buffers, if one of these has no `View`
)
def launcher(self: Any, arguments: Objects) -> PythonObject:
    """Takes the arguments of `Kernels.forward`. A buffer may also be an address."""
    job, buffers = stack(len(_NAMES) + _MOST_BUFFERS), arguments[1].items
    for index in loop(0, buffers.length):
        address = Cell(address_of(buffers[index]))
        with when(address.value == -1):
            addresses = self.addresses(arguments[0], arguments[1]).or_raise()
            address.value = addresses.items[index].to_integer()
            addresses.release()
        write(job, len(_NAMES) + index, address.value)

    threads, timed = Record(ThreadState, self.threads), ~self.teams.is_(None)
    chosen, start = Cell(self.serial.address), Cell(constant(0.0, F64))
    with when(timed):
        cap = _cap(self, threads)
        with when(cap > 1), when(claim(threads, _now(), self.serial_seconds)):
            key = integer(cap).or_raise()
            team = api("PyObject_GetItem", OBJECT, self.teams, key).or_raise(key)
            chosen.value = team.address
            key.release()
            team.release()  # `teams` keeps it
    template, new_scratch = (PythonObject(chosen.value).items[field] for field in range(2))
    cgutils.raw_memcpy(builder(), word(job, 0), word(template.contents, 0), I64(len(_NAMES)), 8)
    write(job, _NAMES.index("seed"), arguments[2].to_integer())
    scratch = _add_scratch(job, new_scratch)

    with when(timed):
        start.value = _now(scratch)
    alarm = _run(self.kernel, job, self.releases_gil != 0)
    scratch.release()
    with when(timed):
        end, used = _now(), read(job, _NAMES.index("threads"))
        seconds = end - start.value
        for alone in either(chosen.value == self.serial.address):
            if alone:
                threads.last_call, self.serial_seconds = end, seconds
            else:
                self.serial_seconds = minimum(self.serial_seconds, seconds * used.to(F64))
                account(threads, end, seconds, self.serial_seconds)

    with when(alarm != 0):
        code = integer(alarm).or_raise()
        result = self.on_alarm(*(arguments[index] for index in range(3)), code)
        code.release()
        leave(result)
    return known(None).owned()


def address_of(buffer: PythonObject) -> Value:
    """0 for None, and -1 for what only its `Arrays` can tell."""
    address = Cell(0)
    with when(~buffer.is_(None)):
        for is_number in either(buffer.is_exactly(int)):
            if is_number:
                address.value = buffer.to_integer()
            else:
                view = View(buffer)
                address.value = where(view.found, view.data, -1)
    return address.value


def _cap(self: Any, threads: Any) -> Value:
    cap = Cell(threads.cap)
    with when(~self.limit.is_(None)):
        limit = self.limit().or_raise()
        cap.value = minimum(cap.value, limit.to_integer())
        limit.release()
    return cap.value


def _add_scratch(job: Value, new_scratch: PythonObject) -> PythonObject:
    """The array to release after the kernel, or null."""
    array, address = Cell(0), Cell(stack(STACK_SCRATCH // 8))
    with when(~new_scratch.is_(None)):
        made = new_scratch().or_raise()
        array.value, address.value = made.address, data_of(made)
    write(job, _NAMES.index("scratch"), address.value)
    return PythonObject(array.value)


def _now(*owned: PythonObject) -> Value:
    time = clock()().or_raise(*owned)
    seconds = time.to_float()
    time.release()
    return seconds


def _run(kernel: Value, job: Value, releases_gil: Value) -> Value:
    result, state = stack(2), Cell(0)
    with when(releases_gil):
        state.value = api("PyEval_SaveThread", I64)
    api(kernel, I32, result, result + 8, job)  # Numba's convention: result, exception, arguments
    with when(releases_gil):
        api("PyEval_RestoreThread", VOID, state.value)
    return read(result, 0)
