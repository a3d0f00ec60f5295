"""Where `normkit`'s functions send tensors."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling

from normkit._calls.operation import Gradients, Operation, Saved, prepare, validating
from normkit._core.plan import MASK, Norm
from normkit._dispatch import check_backend, program_of
from normkit._math.moments import Moments
from normkit._native.memo import Memo
from normkit._native.program import Compiled
from normkit.torch import _eager, _traced
from normkit.torch._context import direct, needs_graph, watched
from normkit.torch._dropout import draw_seed
from normkit.torch._operators import differentiates
from normkit.torch._running import unpack
from normkit.torch._tensors import ARRAYS, misaligned, number

_READ_BY_BACKWARD = "x", "weight", "mask", "mean", "var"


def route(
    norm: Norm, out: Any, backend: Any, keep: bool, inputs: tuple[Any, ...], seed: Any
) -> Any:
    if is_dynamo_compiling() or watched():
        return _watched(_checked(norm, backend, inputs[0]), inputs, out, seed, keep)
    return CALLS.call(norm, out, backend, keep, is_grad_enabled(), inputs, seed)


def _checked(norm: Norm, backend: Any, x: Any) -> Norm:
    if backend is not None:
        check_backend(backend, x.device.type)
    return norm if type(norm[3]) is float else (*norm[:3], number(norm[3]), norm[4])


def _unwatched(*arguments: Any) -> Any:
    """Builds the program for a call that `CALLS` does not know, and runs it."""
    norm, out, backend, keep, _, inputs, seed = arguments
    norm = _checked(norm, backend, inputs[0])
    if is_dynamo_compiling() or not direct(inputs) or (arrays := ARRAYS[inputs[0].device]) is None:
        return _watched(norm, inputs, out, seed, keep)
    operation, accepted = prepare(arrays, norm, inputs)
    graph = needs_graph(*inputs)
    if graph and not differentiates(norm[0], inputs):
        return _watched(norm, inputs, out, seed, keep)

    draws = seed is None and operation.plan.problem.dropout > 0
    if out is None:
        program = program_of(operation, norm, draws or seed is not None, keep or graph)
        if graph:
            program = partial(_eager.differentiable, program, keep)
        if accepted[MASK] is not inputs[MASK]:
            program = validating(arrays, program)
    else:
        _traced.refuse_graph(out, inputs)
        # Kernels read such a tensor, but their streaming stores would fault on it.
        if misaligned(out):
            operation.target(out, accepted, keep)
            return _watched(norm, inputs, out, seed, keep)
        program = partial(_into, operation, accepted, out, keep)
    if keep:
        program = partial(_keeping, program, norm)
    if draws:
        program = partial(_drawing, program, norm, out, keep)
    if out is None:
        CALLS.teach(program, *arguments)
    return program(inputs, seed)


# Its key has whether each tensor requires grad.
CALLS = Memo(_unwatched)


def _into(operation: Operation, accepted: Any, out: Any, keep: bool, _: Any, seed: Any) -> Any:
    result = operation.forward(accepted, out, seed, keep)
    torch.autograd.graph.increment_version(out)
    return result


def _keeping(program: Compiled, norm: Norm, inputs: tuple[Any, ...], seed: Any) -> Any:
    result, saved = program(inputs, seed)
    total = None if inputs[4] is None else saved.x
    return result, SavedTensors(norm, inputs, total, saved.stats, saved.fields, seed, saved)


def _drawing(program: Compiled, norm: Norm, out: Any, keep: bool, inputs: Any, _: None) -> Any:
    if inputs[0].is_cuda and torch.cuda.is_current_stream_capturing():
        return _watched(norm, inputs, out, None, keep)
    return program(inputs, int(draw_seed("cpu")))


def _watched(norm: Norm, inputs: tuple[Any, ...], out: Any, seed: Any, keep: bool) -> Any:
    if keep and out is not None and any(out is value for value in inputs):
        raise ValueError("out overlaps an input, which backward needs: expected separate memory")
    y, total, stats, fields, drawn = _tracer().forward(norm, inputs, out, seed, keep)
    if norm[0] == "moments":
        return unpack(fields)
    y = y if out is None else out
    result = y if total is None else (y, total)
    if not keep:
        return result
    seed = seed if drawn is None else drawn
    return result, SavedTensors(norm, inputs, total, stats, fields, seed, None)


def _tracer() -> Any:
    if is_dynamo_compiling():
        import normkit.torch._in_graph as in_graph

        return in_graph
    return _traced


class SavedTensors:
    """What a `_forward` function returns for `backward`. `direct` is there if the kernels ran."""

    def __init__(
        self,
        norm: Norm,
        inputs: tuple[Any, ...],
        total: Any,
        stats: Any,
        fields: Any,
        seed: Any,
        direct: Saved | None,
    ) -> None:
        self.norm, self.inputs, self.total, self.seed = norm, inputs, total, seed
        self.stats, self.fields, self.direct = stats, fields, direct
        self.versions = None if is_dynamo_compiling() else self._versions()

    def __getstate__(self) -> dict[str, Any]:
        self._check_unchanged()
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.versions = self._versions()  # a tensor's copy counts anew

    def _versions(self) -> list[int | None]:
        """Autograd's counts of changes in place. Inference tensors have none."""
        x, weight, _, mask, _, mean, var, _ = self.inputs
        read = x if self.total is None else self.total, weight, mask, mean, var
        return [None if t is None or t.is_inference() else t._version for t in read]

    def _check_unchanged(self) -> None:
        if self.versions is None or is_dynamo_compiling():
            return
        if (versions := self._versions()) == self.versions:
            return
        for name, old, new in zip(_READ_BY_BACKWARD, self.versions, versions, strict=True):
            if old != new:
                name = "total" if name == "x" and self.total is not None else name
                raise RuntimeError(
                    f"{name} has been modified by an inplace operation since the forward call: "
                    "expected it unchanged, as `saved` refers to it. Change a copy."
                )

    def backward(self, dy: Any, dtotal: Any) -> Gradients:
        self._check_unchanged()
        if (
            self.direct is not None
            and not is_dynamo_compiling()
            and _eager.kernels_take(dy, dtotal)
            and not needs_graph(dy, dtotal, *self.inputs)
        ):
            return self.direct.backward(dy, dtotal)
        kept = self.norm, self.inputs, self.total, self.stats, self.seed
        return Gradients(*_tracer().backward(*kept, dy, dtotal))

    @property
    def moments(self) -> Moments:
        if self.fields is not None:
            return unpack(self.fields)
        self._check_unchanged()
        if self.direct is not None and not is_dynamo_compiling() and direct(self.inputs):
            return self.direct.moments
        return unpack(_tracer().moments(self.norm, self.inputs, self.total))
