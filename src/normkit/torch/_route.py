"""Where `normkit`'s functions send tensors."""

from __future__ import annotations

from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import is_grad_enabled
from torch._prims_common import clone_preserve_strides
from torch.autograd import profiler
from torch.compiler import is_dynamo_compiling
from torch.utils import _pytree as pytree

from normkit._calls.any_sizes import AnySizes, for_any_sizes
from normkit._calls.operation import Operation, prepare, validating
from normkit._calls.saved import Gradients, Saved
from normkit._core import checks
from normkit._core.operands import FOR_ACTIVATION, INPUTS, MARKED, TAPED, Inputs, names
from normkit._core.options import Options
from normkit._math.moments import Moments
from normkit._native.memo import SizesMemo
from normkit._native.program import Compiled, Program
from normkit.torch import _eager, _traced
from normkit.torch._context import direct, needs_graph, unwrapped, watched
from normkit.torch._dropout import draw_seed
from normkit.torch._operators import differentiates
from normkit.torch._tensors import ARRAYS, misaligned, number, unpack

_ALWAYS_READ = tuple(name for name in names(TAPED) if name not in ("x", *FOR_ACTIVATION))
_always_read, _read_by_activation = attrgetter(*_ALWAYS_READ), attrgetter(*FOR_ACTIVATION)

pytree.register_pytree_node(
    Gradients,
    lambda gradients: ([*gradients._asdict().values()], None),
    lambda leaves, _: Gradients(*leaves),
    serialized_type_name="normkit.Gradients",
    flatten_with_keys_fn=lambda gradients: (
        [(pytree.GetAttrKey(name), each) for name, each in gradients._asdict().items()],
        None,
    ),
)


# As `keep`, where only `fields` will be read of what is saved, which then needs no safeguards.
FIELDS_ONLY = "fields"


def route(
    options: tuple[Any, ...], out: Any, backend: Any, keep: Any, inputs: tuple[Any, ...], seed: Any
) -> Any:
    if is_dynamo_compiling() or watched():
        return _watched(*_named(options, backend, inputs), out, seed, bool(keep))
    if profiler._is_profiler_enabled:
        with profiler.record_function(f"normkit::{options[0]}"):
            return CALLS.call(options, out, backend, keep, is_grad_enabled(), inputs, seed)
    return CALLS.call(options, out, backend, keep, is_grad_enabled(), inputs, seed)


def _named(options: Any, backend: Any, inputs: Any) -> tuple[Options, Any]:
    options, inputs = Options(*options), Inputs(*inputs)
    if backend is not None:
        checks.backend(backend, inputs.x.device.type)
    if type(options.eps) is not float:
        options = options._replace(eps=number(options.eps))
    if type(options.negative_slope) is not float:
        options = options._replace(negative_slope=number(options.negative_slope))
    return options, inputs


def _unwatched(*arguments: Any) -> Any:
    """Builds the program for a call that `CALLS` does not know, and runs it."""
    options, out, backend, keep, _, inputs, seed = arguments
    options, inputs = _named(options, backend, inputs)
    keep, guards = bool(keep), bool(keep) and keep != FIELDS_ONLY
    if is_dynamo_compiling() or not direct(inputs) or (arrays := ARRAYS[inputs.x.device]) is None:
        return _watched(options, inputs, out, seed, keep)
    inputs = Inputs(*map(unwrapped, inputs))
    operation, accepted = prepare(arrays, options, inputs)
    draws = seed is None and operation.plan.problem.dropout > 0

    def finished(program: Compiled) -> Compiled:
        if guards:
            program = partial(_keeping, program, options)
        return partial(_drawing, program, options, out, keep) if draws else program

    if out is not None:
        _traced.refuse_graph(out, inputs)
        # Kernels read such a tensor, but their streaming stores would fault on it.
        if misaligned(out):
            operation.outs.target(out, accepted, keep)
            return _watched(options, inputs, out, seed, keep)
        return finished(partial(_into, operation, accepted, out, keep))(inputs, seed)
    graph = needs_graph(*inputs)
    if graph and not differentiates(options.norm, inputs):
        return _watched(options, inputs, out, seed, keep)

    def written(operation: Operation | AnySizes) -> Compiled:
        # Inference tensors count no changes. They cannot be in a graph, and no key tells them.
        marked = guards and not graph and arrays.gpu is None
        program = operation.program(keep or graph, draws or seed is not None, marked=marked)
        if graph:
            program = _eager.differentiable(program, keep, inputs.skip is not None)
        if accepted.mask is not inputs.mask:
            program = validating(arrays, program)
        return _naming(finished(program)) if guards or draws else program

    CALLS.teach(program := written(operation), *arguments)
    if CALLS.sizes_vary(*arguments) and (general := for_any_sizes(operation, accepted)):
        CALLS.teach_any_sizes(written(general), *arguments)
    return program(inputs, seed)


# Its key has whether each tensor requires grad.
CALLS = SizesMemo(_unwatched)


def _naming(program: Compiled) -> Compiled:
    """A program that reads its inputs by name, for a bare tuple."""
    p = Program(len(INPUTS))
    return p.returning(p.call(program, Inputs(*p.arrays), p.extra))


def _into(operation: Operation, accepted: Any, out: Any, keep: bool, _: Any, seed: Any) -> Any:
    result = operation.forward(accepted, out, seed, keep, operation.arrays.gpu is None)
    torch.autograd.graph.increment_version(out)
    return result


def _keeping(program: Compiled, options: Options, inputs: Any, seed: Any) -> Any:
    result, saved = program(inputs, seed)
    kept = saved.arrays
    total = None if inputs.residual is None else kept.x
    return result, SavedTensors(options, inputs, total, kept.stats, saved.fields, seed, saved)


def _drawing(
    program: Compiled, options: Options, out: Any, keep: bool, inputs: Any, _: None
) -> Any:
    if inputs.x.is_cuda and torch.cuda.is_current_stream_capturing():
        return _watched(options, inputs, out, None, keep)
    return program(inputs, int(draw_seed("cpu")))


def _watched(options: Options, inputs: Any, out: Any, seed: Any, keep: bool) -> Any:
    if keep and out is not None and any(out is value for value in inputs):
        raise ValueError("out overlaps an input, which backward needs: expected separate memory")
    call = tuple(options), tuple(inputs)
    y, total, stats, fields, drawn = _tracer().forward(*call, out, seed, keep)
    if not options.norm.normalizes:
        return unpack(fields)
    y = y if out is None else out
    result = y if total is None else (y, total)
    if not keep:
        return result
    seed = seed if drawn is None else drawn
    return result, SavedTensors(options, inputs, total, stats, fields, seed, None)


def _tracer() -> Any:
    if is_dynamo_compiling():
        import normkit.torch._in_graph as in_graph

        return in_graph
    return _traced


def _own(tensor: Any) -> Any:
    if tensor is None:
        return None
    if is_dynamo_compiling():
        return tensor.clone()
    return clone_preserve_strides(tensor) if tensor.is_inference() else tensor


class SavedTensors:
    """What a `_forward` function returns for `backward`. `direct` is there if the kernels ran."""

    def __init__(
        self,
        options: Options,
        inputs: Any,
        total: Any,
        stats: Any,
        fields: Any,
        seed: Any,
        direct: Saved | None,
    ) -> None:
        self.options, self.inputs, self.total, self.seed = options, inputs, total, seed
        self.stats, self.fields, self.direct = stats, fields, direct
        if is_dynamo_compiling() or direct is None or inputs.x.is_cuda:
            self._copy_uncounted()
        self.versions = None if is_dynamo_compiling() else self._versions()

    def _copy_uncounted(self) -> None:
        """Those whose changes nothing would notice. A compiler drops copies that prove needless."""
        if self.total is not None:
            self.total = _own(self.total)
        read = _ALWAYS_READ if self.total is not None else ("x", *_ALWAYS_READ)
        if self.options.activation is not None:
            read += FOR_ACTIVATION
        before = self.inputs
        self.inputs = before._replace(**{name: _own(getattr(before, name)) for name in read})
        if not is_dynamo_compiling() and self.direct is not None:
            arrays = self.direct.arrays
            saved = {name: getattr(self.inputs, name) for name in names(MARKED)}
            # A numeric mask was copied when it was made boolean.
            saved = {n: t for n, t in saved.items() if getattr(arrays, n) is getattr(before, n)}
            self.direct.arrays = arrays._replace(**saved)
            if self.total is not None:
                self.direct.arrays = self.direct.arrays._replace(x=self.total)

    def __getstate__(self) -> dict[str, Any]:
        self._check_unchanged()
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.versions = self._versions()  # a tensor's copy counts anew

    def _versions(self) -> list[int | None]:
        """Autograd's counts of changes in place. Inference tensors have none."""
        read = self.inputs.x if self.total is None else self.total, *_always_read(self.inputs)
        if self.options.activation is not None:
            read += _read_by_activation(self.inputs)
        return [None if t is None or t.is_inference() else t._version for t in read]

    def _check_unchanged(self) -> None:
        if self.versions is None or is_dynamo_compiling():
            return
        if (versions := self._versions()) == self.versions:
            return
        titles = "x" if self.total is None else "total", *_ALWAYS_READ, *FOR_ACTIVATION
        for name, old, new in zip(titles, self.versions, versions, strict=False):
            if old != new:
                raise RuntimeError(
                    f"{name} has been modified by an inplace operation since the forward call: "
                    "expected it unchanged, as `saved` refers to it. Change a copy."
                )

    def _check_marks(self) -> None:
        if self.direct is not None and not is_dynamo_compiling() and direct(self.inputs):
            self.direct.operation.check_unchanged(self.direct)

    def backward(self, dy: Any, dtotal: Any) -> Gradients:
        # An eager call made no copies, and a graph can read neither versions nor marks.
        if is_dynamo_compiling() and self.versions is not None:
            return _tracer().outside(self.backward, dy, dtotal)
        self._check_unchanged()
        if (
            self.direct is not None
            and not is_dynamo_compiling()
            and _eager.kernels_take(dy, dtotal)
            and not needs_graph(dy, dtotal, *self.inputs)
        ):
            return self.direct.backward(dy, dtotal)
        self._check_marks()
        kept = tuple(self.options), tuple(self.inputs), self.total, self.stats, self.seed
        return Gradients(*_tracer().backward(*kept, dy, dtotal))

    @property
    def moments(self) -> Moments:
        if self.fields is not None:
            return unpack(self.fields)
        # Dynamo skips a frame that names no `torch`, and would then read the kernels' launch.
        if torch.compiler.is_dynamo_compiling() and self.versions is not None:
            return _tracer().outside(getattr, self, "moments")
        self._check_unchanged()
        if self.direct is not None and not is_dynamo_compiling() and direct(self.inputs):
            return self.direct.moments
        return unpack(_tracer().moments(tuple(self.options), tuple(self.inputs), self.total))
