"""The shortcut's twin of `kernels.PlainLauncher`, to which it leaves whatever it cannot read."""

from __future__ import annotations

from typing import Any, NamedTuple

from normkit._cpu.kernels.job import HEAD, MOST_BUFFERS
from normkit._cpu.runtime.launch import launch
from normkit._cpu.runtime.threads import ThreadState, claim, learn
from normkit._cpu.simd.vector import (
    F64,
    I64,
    VOID,
    Cell,
    Value,
    constant,
    either,
    loop,
    minimum,
    when,
    where,
)
from normkit._cpu.simd.words import Record, read, stack, write
from normkit._native.library import builtin
from normkit._native.objects import OBJECT, Objects, PythonObject, api, clock, integer, known, leave
from normkit._native.views import View, data_of

STACK_SCRATCH = 32 * 1024


class Setup(NamedTuple):
    """One way to run a kernel."""

    head: bytes
    scratch_bytes: int
    new_scratch: Any  # None if STACK_SCRATCH is enough


@builtin(
    kernel=int,
    operands=int,  # their number
    serial=object,  # a Setup
    threaded=object,  # one for each cap, or None if the call is too small for threads
    threads=int,  # the address of a ThreadState
    limit=object,  # returns the most threads that the arrays' library allows; or None
    serial_seconds=float,
    releases_gil=int,
    on_alarm=object,  # takes the arguments and what the kernel returned, if that is not 0
    otherwise=object,  # takes the arguments
)
def launcher(self: Any, arguments: Objects) -> PythonObject:
    """Takes the arguments of `Kernels.forward`.

    For a problem of any sizes, its serial `Setup` and its sizes follow. `threaded` is then a
    function of the cap and the sizes, `serial_seconds` are for each unit of `Settings.work`, and
    `on_alarm` gets the sizes last.
    """
    addresses, buffers = stack(MOST_BUFFERS), arguments[1].items
    with when(buffers.length != self.operands):
        leave(self.otherwise.apply(arguments))
    for index in loop(0, buffers.length):
        write(addresses, index, 0)
        with when(~buffers[index].is_(None)):
            view = View(buffers[index])
            with when(~view.found):
                leave(self.otherwise.apply(arguments))
            write(addresses, index, view.data)

    threads, timed = Record(ThreadState, self.threads), ~self.threaded.is_(None)
    any_sizes, serial = arguments.length > 3, Cell(self.serial.address)
    work, start, parallel = Cell(constant(1.0, F64)), Cell(constant(0.0, F64)), Cell(0)
    with when(any_sizes):
        serial.value = arguments[3].address
        work.value = read(_field(serial.value, "head").contents, HEAD["work"]).to(F64)
    with when(timed):
        cap = _cap(self, threads)
        with when(cap > 1), when(claim(threads, _now(), self.serial_seconds * work.value)):
            key = integer(cap).or_raise()
            for sized in either(any_sizes):
                if sized:
                    made = self.threaded(key, arguments[4])
                else:
                    made = api("PyObject_GetItem", OBJECT, self.threaded, key)
                parallel.value = made.or_raise(key).address
            key.release()
    owned, alone = PythonObject(parallel.value), parallel.value == 0
    chosen = where(alone, serial.value, parallel.value)
    head, (seed, tally) = _field(chosen, "head").contents, _seed_and_tally(arguments[2])
    array, scratch = _scratch(_field(chosen, "new_scratch"), owned)

    with when(timed):
        start.value = _now(array, owned)
    state, releases_gil = Cell(0), self.releases_gil != 0
    with when(releases_gil):
        state.value = api("PyEval_SaveThread", I64)
    alarm = launch(self.kernel, head, addresses, seed=seed, scratch=scratch, tally=tally)
    with when(releases_gil):
        api("PyEval_RestoreThread", VOID, state.value)
    used = read(head, HEAD["threads"]).to(F64)
    array.release()
    owned.release()
    with when(timed):
        before, end = self.serial_seconds * work.value, _now()
        for was_alone in either(alone):
            seconds = learn(threads, before, start.value, end, None if was_alone else used)
            self.serial_seconds = seconds / work.value

    with when(alarm != 0):
        code, result = integer(alarm).or_raise(), Cell(0)
        for sized in either(any_sizes):
            given = *(arguments[index] for index in range(3)), code
            result.value = self.on_alarm(*given, *([arguments[4]] if sized else [])).address
        code.release()
        leave(PythonObject(result.value))
    return known(None).owned()


def _field(setup: Value, name: str) -> PythonObject:
    return PythonObject(setup).items[Setup._fields.index(name)]


def _seed_and_tally(given: PythonObject) -> tuple[Value, Value]:
    seed, tally = Cell(given.address), Cell(0)
    with when(given.is_exactly(tuple)):
        seed.value, tally.value = given.items[0].address, given.items[1].contents
    return PythonObject(seed.value).to_integer(), tally.value


def _cap(self: Any, threads: Any) -> Value:
    cap = Cell(threads.cap)
    with when(~self.limit.is_(None)):
        limit = self.limit().or_raise()
        cap.value = minimum(cap.value, limit.to_integer())
        limit.release()
    return cap.value


def _scratch(new_scratch: PythonObject, owned: PythonObject) -> tuple[PythonObject, Value]:
    """The array to release after the kernel, or null; and the address."""
    array, address = Cell(0), Cell(stack(STACK_SCRATCH // 8))
    with when(~new_scratch.is_(None)):
        made = new_scratch().or_raise(owned)
        array.value, address.value = made.address, data_of(made)
    return PythonObject(array.value), address.value


def _now(*owned: PythonObject) -> Value:
    time = clock()().or_raise(*owned)
    seconds = time.to_float()
    time.release()
    return seconds
