"""The methods that `convert` gives a layer."""

from __future__ import annotations

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from normkit.torch import _context, _layers, _sync, functional
from normkit.torch._opacus import check_arguments
from normkit.torch._overrides import overridden


def _for_another_tool() -> bool:
    """Whether a program is being recorded that has to run without normkit."""
    if is_dynamo_compiling():
        return is_exporting()
    return _context.watched() and (
        is_exporting() or torch.jit.is_tracing() or _context.making_graph()
    )


def _layer_norm(layer: Any, input: Tensor, mask: Any = None, *, skip: Any = None) -> Tensor:
    if mask is not None:
        check_arguments(layer, mask)
    shape, eps = layer.normalized_shape, layer.eps
    return functional.layer_norm(input, shape, layer.weight, layer.bias, eps, mask=mask, skip=skip)


def _rms_norm(layer: Any, x: Tensor, mask: Any = None, *, skip: Any = None) -> Tensor:
    if mask is not None:
        check_arguments(layer, mask)
    shape = layer.normalized_shape
    return functional.rms_norm(x, shape, layer.weight, layer.eps, mask=mask, skip=skip)


def _group_norm(layer: Any, input: Tensor, mask: Any = None, *, skip: Any = None) -> Tensor:
    if mask is not None:
        check_arguments(layer, mask)
    groups, eps = layer.num_groups, layer.eps
    return functional.group_norm(input, groups, layer.weight, layer.bias, eps, mask=mask, skip=skip)


def _batch_norm(layer: Any, input: Tensor, mask: Any = None, *, skip: Any = None) -> Tensor:
    return _layers.batch_norm(layer, input, mask, None if skip is None else (None, 0.01, skip))


def _sync_batch_norm(layer: Any, input: Tensor, mask: Any = None, *, skip: Any = None) -> Tensor:
    return _sync.batch_norm(layer, input, mask, None if skip is None else (None, 0.01, skip))


def _instance_norm(layer: Any, input: Tensor, mask: Any = None, *, skip: Any = None) -> Tensor:
    if mask is not None:
        check_arguments(layer, mask)
    return _layers.instance_norm(layer, input, mask, skip)


# By the function that they stand for, which a subclass may inherit.
FORWARDS = {
    nn.LayerNorm.forward: _layer_norm,
    nn.RMSNorm.forward: _rms_norm,
    nn.GroupNorm.forward: _group_norm,
    _BatchNorm.forward: _batch_norm,
    nn.SyncBatchNorm.forward: _sync_batch_norm,
    _InstanceNorm.forward: _instance_norm,
}


def _custom(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """A layer that takes a mask of its own gets it."""
    mask = kwargs.pop("mask", None) if kwargs and not _has_mask(type(layer).forward) else None
    if mask is not None:
        check_arguments(layer, mask)
    elif _for_another_tool() or _left_alone(args):
        return type(layer).forward(layer, *args, **kwargs)
    if is_dynamo_compiling():
        import normkit.torch._custom_in_graph as in_graph

        reading = in_graph.reading_for(layer, args, kwargs)
        tensors = reading.fetch(layer, args, kwargs)
    else:
        reading, tensors = layer._normkit.find(layer, args, kwargs)
    if mask is not None and not (reading.takes_mask and tensors is not None):
        raise TypeError(
            f"this {type(layer).__name__} takes no mask, as "
            f"{reading.obstacle or 'it is more than one norm of its input'}: expected none"
        )
    if reading.run is None or tensors is None:
        return type(layer).forward(layer, *args, **kwargs)
    return reading.run(None, mask, *tensors)


def _has_mask(function: Any) -> bool:
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    code = function.__code__
    return "mask" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _left_alone(args: Any) -> bool:
    """Under `torch.func`, PyTorch's operators take fewer passes. `torch.fx` passes proxies."""
    if args and isinstance(args[0], torch.fx.Proxy):
        return True
    return not is_dynamo_compiling() and _context.transformed()


def _replicate_for_data_parallel(layer: Any) -> Any:
    """A replica starts with the same attributes, whose methods are bound to the original."""
    replica = type(layer)._replicate_for_data_parallel(layer)
    vars(replica).update({name: MethodType(f, replica) for name, f in overridden(layer).items()})
    return replica


def _prepare_scriptable(layer: Any) -> Any:
    raise TypeError(
        f"TorchScript cannot read a converted {type(layer).__name__}: call "
        "normkit.torch.revert(model) first"
    )


def _recounting(name: str, forget: bool) -> Any:
    def method(layer: Any, *arguments: Any, **options: Any) -> Any:
        result = getattr(type(layer), name)(layer, *arguments, **options)
        _layers.recount(layer, forget)
        return result

    return method


_COUNTING = {
    "reset_running_stats": _recounting("reset_running_stats", True),
    "_load_from_state_dict": _recounting("_load_from_state_dict", True),
    "_apply": _recounting("_apply", False),
}
_SHARED = {
    "_replicate_for_data_parallel": _replicate_for_data_parallel,
    "__prepare_scriptable__": _prepare_scriptable,
}
# Pickle stores a bound method by its function's name.
for _function in (*FORWARDS.values(), _custom):
    _function.__name__ = "forward"


def methods_for(kind: Any) -> dict[str, Any]:
    forward = FORWARDS.get(kind.forward, _custom)
    counts = forward in (_batch_norm, _sync_batch_norm)
    return {"forward": forward, **_SHARED, **(_COUNTING if counts else {})}
