"""The shortcut's twin of `kernels._Launcher`, to which it leaves whatever it cannot read."""

from __future__ import annotations

from typing import Any, NamedTuple

from normkit._cpu.kernels.job import HEAD, MOST_BUFFERS
from normkit._cpu.runtime.launch import launch
from normkit._cpu.runtime.threads import ThreadState, claim, learn
from normkit._cpu.schedule.cuts import units_and_slots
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
    """Takes the arguments of `Kernels.forward`, and maybe another number of rows."""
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
    chosen, start = Cell(self.serial.address), Cell(constant(0.0, F64))
    with when(timed):
        cap = _cap(self, threads)
        with when(cap > 1), when(claim(threads, _now(), self.serial_seconds)):
            key = integer(cap).or_raise()
            setup = api("PyObject_GetItem", OBJECT, self.threaded, key).or_raise(key)
            chosen.value = setup.address
            key.release()
            setup.release()  # `threaded` keeps it
    fields = PythonObject(chosen.value).items
    head, seed = fields[Setup._fields.index("head")].contents, arguments[2].to_integer()
    sizes = _sizes(head, arguments)
    array, scratch = _scratch(fields[Setup._fields.index("new_scratch")])

    with when(timed):
        start.value = _now(array)
    state, releases_gil = Cell(0), self.releases_gil != 0
    with when(releases_gil):
        state.value = api("PyEval_SaveThread", I64)
    alarm = launch(self.kernel, head, addresses, seed=seed, scratch=scratch, **sizes)
    with when(releases_gil):
        api("PyEval_RestoreThread", VOID, state.value)
    array.release()
    with when(timed):
        end, used = _now(), read(head, HEAD["threads"]).to(F64)
        for alone in either(chosen.value == self.serial.address):
            self.serial_seconds = learn(
                threads, self.serial_seconds, start.value, end, None if alone else used
            )

    with when(alarm != 0):
        code = integer(alarm).or_raise()
        result = self.on_alarm(*(arguments[index] for index in range(3)), code)
        code.release()
        leave(result)
    return known(None).owned()


def _sizes(head: Value, arguments: Objects) -> dict[str, Value]:
    sizes = {name: Cell(read(head, HEAD[name])) for name in ("batch", "units", "slots")}
    with when(arguments.length > 3):
        sizes["batch"].value = rows = arguments[3].to_integer()
        cut = (read(head, HEAD[name]) for name in ("examples", "slot_units"))
        sizes["units"].value, sizes["slots"].value = units_and_slots(rows, *cut)
    return {name: cell.value for name, cell in sizes.items()}


def _cap(self: Any, threads: Any) -> Value:
    cap = Cell(threads.cap)
    with when(~self.limit.is_(None)):
        limit = self.limit().or_raise()
        cap.value = minimum(cap.value, limit.to_integer())
        limit.release()
    return cap.value


def _scratch(new_scratch: PythonObject) -> tuple[PythonObject, Value]:
    """The array to release after the kernel, or null; and the address."""
    array, address = Cell(0), Cell(stack(STACK_SCRATCH // 8))
    with when(~new_scratch.is_(None)):
        made = new_scratch().or_raise()
        array.value, address.value = made.address, data_of(made)
    return PythonObject(array.value), address.value


def _now(*owned: PythonObject) -> Value:
    time = clock()().or_raise(*owned)
    seconds = time.to_float()
    time.release()
    return seconds
