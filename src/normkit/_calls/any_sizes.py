"""One operation for arrays of any sizes on the CPU, as a plan for each would cost more than a call.

The checks, the plan and the programs are those of `Operation`, traced on the arrays' shapes and
strides. A call that passes no trace's guards is planned on its own, and so gets the same errors.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from functools import partial
from operator import getitem
from types import MethodType
from typing import Any, NamedTuple

from normkit._calls.operation import Operation, prepare
from normkit._calls.saved import Gradients
from normkit._calls.steps import Steps
from normkit._core.arrays import Arrays, Form, Marker
from normkit._core.backend import Array
from normkit._core.operands import INPUTS, BackwardInputs, Inputs
from normkit._core.plan import Plan, make_plan
from normkit._cpu.runtime.any_sizes import launcher_for
from normkit._math.moments import Moments
from normkit._native.memo import Cache, remember, sizeless_key
from normkit._native.program import Compiled, Program
from normkit._native.sizes import Size, Trace, UntraceableError
from normkit._native.traces import Traces, number_reader, picker


def for_any_sizes(operation: Operation, inputs: tuple[Array, ...]) -> AnySizes | None:
    """For inputs like these, which are accepted and have a `sizeless_key`."""
    arrays, options = operation.arrays, operation.plan.options
    if arrays.gpu is not None:
        return None
    return AnySizes(arrays, options, Inputs(*_forms(arrays, inputs)))


def _forms(arrays: Arrays, given: tuple[Array, ...]) -> list[Form | None]:
    return [each if each is None else arrays.form(each) for each in given]


class AnySizes:
    """Of the `examples` among the forms, only the ranks and the dtypes count."""

    def __init__(self, arrays: Arrays, options: Any, examples: Any) -> None:
        self.arrays, self._options, self._examples = arrays, options, examples
        self._read, self._key = number_reader(), sizeless_key()
        self._backward = Cache(lambda key: Traces())

    def program(self, keep: bool, seeded: bool, marked: bool = False) -> Compiled:
        """As `Operation.program`."""
        traces, p = Traces(), Program(len(INPUTS))
        run = traces.runner(partial(self._learn, traces, (keep, seeded, None, None, marked)))
        inputs = p.instance(Inputs, **Inputs(*p.arrays)._asdict())
        return p.returning(p.call(run, p.call(self._read, inputs), inputs, p.extra))

    def _learn(self, traces: Traces, way: Any, numbers: Any, inputs: Any, extra: Any) -> Any:
        operation, _ = prepare(self.arrays, self._options, inputs)
        if numbers and not traces.find(numbers):
            traces.learn(numbers, partial(self._trace_forward, way))
        return operation.program(*way)(inputs, extra)

    def _trace_forward(self, way: Any, trace: Trace) -> Compiled:
        arguments: Any = *way, partial(_TracedSteps, self, trace)
        return self._traced(iter(trace.inputs)).write(*arguments)

    def backward(self, numbers: bytes, *arguments: Any) -> Gradients:
        """`Backward.memo.call`, after a forward call with these numbers."""
        key, given, extra = self._key(*arguments), arguments[-2], arguments[-1]
        own = self._read(given) if key else None
        if own:
            found = self._backward[key].find(numbers + own)
            if found and (program := found[0]):
                return program(given, (found[1], numbers, extra))
        gradients = self.exact(numbers).gradients.call(*arguments)
        if own and not found:
            trace = partial(self._trace_backward, arguments[:-2], _forms(self.arrays, given))
            self._backward[key].learn(numbers + own, trace)
        return gradients

    def _trace_backward(self, way: Any, examples: Any, trace: Trace) -> Compiled:
        sizes = iter(trace.inputs)
        backward = self._traced(sizes).backward_pass
        forms = BackwardInputs(*self._with_sizes(examples, sizes))
        arguments: Any = *way, forms, partial(_TracedSteps, self, trace)
        return backward.program(*arguments)

    def _traced(self, sizes: Iterator[Size]) -> Operation:
        forms = Inputs(*self._with_sizes(self._examples, sizes))
        plan = make_plan(self._options, forms, on_cpu=True)
        if plan.problem.sets > plan.problem.layout.batch:  # it takes several kernels
            raise UntraceableError
        return Operation(self.arrays, plan)

    def exact(self, numbers: bytes) -> Operation:
        """The operation for just these sizes."""
        forms = Inputs(*self._with_sizes(self._examples, iter(array("q", numbers))))
        if (operation := self.arrays.prepared.get(key := (self._options, forms))) is None:
            operation = Operation(self.arrays, make_plan(*key, on_cpu=True))
            remember(self.arrays.prepared, key, operation)
        return operation

    def _with_sizes(self, examples: Any, sizes: Iterator[Any]) -> Iterator[Form | None]:
        for form in examples:
            if form is not None:
                unit = self.arrays.stride_unit(form.dtype)
                shape = tuple([next(sizes) for _ in form.shape])
                form = form._replace(
                    shape=shape, strides=tuple([next(sizes) * unit for _ in shape])
                )
            yield form


class _Gradients(NamedTuple):
    """Stands in for `Backward.memo`."""

    call: Any


class _Sized:
    """Stands in for one call's `Operation`, which is made only for what no trace can do."""

    __slots__ = ("general", "gradients", "numbers", "traced")
    general: AnySizes
    gradients: _Gradients
    numbers: bytes
    traced: Operation

    def unpack_moments(self, fields: Array) -> Moments:
        return self.traced.unpack_moments(fields)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.general.exact(self.numbers), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.general.exact(self.numbers).__reduce__()


class _TracedSteps(Steps):
    """The plan has the trace's sizes. The program's `extra` is as in `Traces.runner`."""

    def __init__(
        self, general: AnySizes, trace: Trace, library: Arrays, plan: Plan, arrays: int
    ) -> None:
        super().__init__(library, plan, arrays)
        self._general, self._trace, self._given = general, trace, self.extra
        self._picked: dict[tuple[Any, ...], Any] = {}
        self._registers, self.extra = (self.call(getitem, self.extra, place) for place in (0, 2))

    def stand_in(self, operation: Any) -> Any:
        general, numbers = self._general, self.call(getitem, self._given, 1)
        gradients = _Gradients(self.call(MethodType, general.backward, numbers))
        return self.instance(
            _Sized, general=general, gradients=gradients, numbers=numbers, traced=operation
        )

    def new(self, form: Form | None) -> Any:
        if form is None:
            return None
        strides = [stride // self._library.stride_unit(form.dtype) for stride in form.strides]
        new, dtype = self._library.any_form(form.dtype)
        return self.call(new, self._pick(form.shape), self._pick(strides), dtype)

    def launch(self, kernels: Any, direction: str, buffers: Any, seed: Any) -> None:
        launch, numbers = launcher_for(self._trace, kernels, direction)
        self.call(launch, self.call(numbers, self._registers), (self._library, buffers, seed), None)

    def summed(self, name: str, gradient: Any) -> Any:
        raise UntraceableError

    def new_marker(self, forms: dict[str, Form], gaps: tuple[int, int]) -> Marker:
        if Size not in map(type, gaps):
            return super().new_marker(forms, gaps)
        marker = self.call(partial(self._library.marker, forms, self._plan.problem.compute), gaps)
        return Marker(*(self.call(getitem, marker, place) for place in range(3)))

    def _argument(self, value: Any) -> Any:
        if type(value) is tuple and Size in map(type, value):
            return self._pick(value)
        return super()._argument(value)

    def _pick(self, sizes: Any) -> Any:
        places = tuple(map(self._trace.register, sizes))
        if places not in self._picked:
            self._picked[places] = self.call(picker(self._trace, sizes), self._registers)
        return self._picked[places]
