"""Tells a checkpoint's second forward pass from a first call, which may also come in backward.

PyTorch keeps no flag for that, so the call stack is read, but only where autograd is at work.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch._C import _current_graph_task_id, _has_storage, _is_fwd_grad_enabled

_saved_tensors_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_APPLY = torch.autograd.Function.apply.__code__
_ENGINE = torch.autograd.graph._engine_run_backward.__code__
# For a running mean: the `backward` of each autograd Function whose `forward` updated it, and how
# many backward passes lay in between. With a weak reference, a tensor could not be swapped.
_UPDATED_IN: WeakKeyDictionary[UntypedStorage, set[tuple[CodeType, int]]] = WeakKeyDictionary()


def is_repeat(running_mean: Tensor) -> bool:
    """Whether this update has been made before. Each update must ask, as it may be noted."""
    if not _is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
        _note(running_mean)  # autograd turns that mode off around a Function's `forward`
    if _current_graph_task_id() == -1 and _saved_tensors_hooks(True) is None:
        return False
    noted = _notes(running_mean)
    return any(
        (frame.f_code, passes) in noted or _is_checkpoint(frame, passes)
        for frame, passes in _callers()
    )


def _is_checkpoint(frame: FrameType, passes: int) -> bool:
    """The reentrant kind also runs a backward pass, whose hooks repeat nothing."""
    name = frame.f_code.co_name
    repeats = name == "recompute_fn" or (name == "backward" and not passes)
    return repeats and frame.f_globals.get("__name__") == "torch.utils.checkpoint"


def _note(running_mean: Tensor) -> None:
    """Other libraries' checkpoints are Functions that run the same layers in both directions."""
    for frame, passes in _callers():
        if frame.f_code is _APPLY:
            backward = inspect.unwrap(frame.f_locals["cls"].backward)
            if inspect.isfunction(backward):
                _notes(running_mean).add((backward.__code__, passes))


def _notes(running_mean: Tensor) -> set[tuple[CodeType, int]]:
    if not isinstance(running_mean, Tensor) or not _has_storage(running_mean):
        return set()
    return _UPDATED_IN.setdefault(running_mean.untyped_storage(), set())


def _callers() -> Iterator[tuple[FrameType, int]]:
    """Each frame, and the number of backward passes that have started since."""
    frame: FrameType | None = sys._getframe(1)
    passes = 0
    while frame is not None:
        passes += frame.f_code is _ENGINE
        yield frame, passes
        frame = frame.f_back
