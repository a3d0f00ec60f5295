"""Swaps a model's norm layers by changing their class, which keeps all else about them."""

from __future__ import annotations

import inspect
from functools import cache
from typing import Any, TypeVar

from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.lazy import LazyModuleMixin

from normkit.torch import _modules
from normkit.torch._modules import NormkitLayer, named_layers
from normkit.torch._sync import SyncBatchNorm

Model = TypeVar("Model", bound=nn.Module)

_OURS: dict[type, type] = {
    nn.LayerNorm: _modules.LayerNorm,
    nn.RMSNorm: _modules.RMSNorm,
    nn.GroupNorm: _modules.GroupNorm,
    nn.BatchNorm1d: _modules.BatchNorm1d,
    nn.BatchNorm2d: _modules.BatchNorm2d,
    nn.BatchNorm3d: _modules.BatchNorm3d,
    nn.InstanceNorm1d: _modules.InstanceNorm1d,
    nn.InstanceNorm2d: _modules.InstanceNorm2d,
    nn.InstanceNorm3d: _modules.InstanceNorm3d,
    nn.SyncBatchNorm: SyncBatchNorm,
}
# PyTorch's `forward` works through these methods, and normkit's does not.
_BYPASSED = ("forward", "_apply_instance_norm", "_handle_no_batch_input")
SWAPPED = "swapped"


def convert(model: Model) -> Model:
    """Make a model's norm layers run on normkit, in place, and return the model.

    Each layer stays the same object, so its parameters, buffers, hooks, mode and sharing are kept,
    and so are optimizers and checkpoints. A subclass with its own `forward` is left alone: `report`
    tells which layers were.
    """
    if isinstance(model, _Blank):  # `copy.copy` passes it on as it is
        model = object.__new__(model.kind)
    is_blank = isinstance(model, nn.Module) and not vars(model)
    for layer in [model] if is_blank else _layers(model).values():
        if not isinstance(layer, NormkitLayer) and _obstacle(layer) is None:
            kind: type = type(layer)
            layer.__class__ = _converted(kind)
    return model


def report(model: nn.Module) -> dict[str, str]:
    """For each norm layer in a model, by name: `"swapped"`, or why it does not run on normkit."""
    return {
        name: SWAPPED if isinstance(layer, NormkitLayer) else _obstacle(layer) or "not converted"
        for name, layer in _layers(model).items()
    }


def _layers(model: nn.Module) -> dict[str, nn.Module]:
    """PyTorch's norm layers, and layers that only their name shows to be norms."""
    return {
        name: layer
        for name, layer in named_layers(model).items()
        if isinstance(layer, (*_OURS, _NormBase))
        or ("Norm" in _name(layer) and next(layer.children(), None) is None)
    }


def _name(layer: nn.Module) -> str:
    return getattr(layer, "original_name", type(layer).__name__)  # TorchScript hides the class


def _original(kind: type) -> type | None:
    return next((base for base in kind.__mro__ if base in _OURS), None)


def _obstacle(layer: nn.Module) -> str | None:
    kind, original = type(layer), _original(type(layer))
    if isinstance(layer, LazyModuleMixin):
        return f"{kind.__name__} is lazy: run the model once, then convert it"
    if original is None:
        return f"{kind.__name__} is not one of the layers that normkit replaces"
    for method in _BYPASSED:
        own = inspect.getattr_static(layer, method, None)
        if own is not inspect.getattr_static(original, method, None):
            return f"{kind.__name__} has its own {method}"
    # Parametrizations and FSDP make such classes, and later take them apart by their bases.
    if kind is not original and kind.__module__.startswith("torch."):
        return f"{kind.__name__} is a class that PyTorch manages: convert before it is made"
    return None


@cache
def _converted(kind: type) -> type:
    """normkit's layer, or for a subclass of PyTorch's, that subclass with normkit's `forward`."""
    if kind in _OURS:
        return _OURS[kind]
    ours = _OURS[_original(kind)]  # type: ignore[index]

    def reduce(layer: nn.Module, protocol: int) -> tuple[Any, ...]:
        return convert, (_Blank(kind),), layer.__getstate__()

    members = {"forward": ours.forward, "__reduce_ex__": reduce, "__module__": kind.__module__}  # type: ignore[attr-defined]
    return type(kind.__name__, (kind, ours), members)


class _Blank:
    """Unpickles as an instance without state, which `convert` then gives its class.

    Pickle cannot find a converted subclass by name, and this way needs no private one.
    """

    def __init__(self, kind: type) -> None:
        self.kind = kind

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (self.kind,)


def _blank(kind: type) -> Any:
    """Pickles of format 1 name this function."""
    return object.__new__(_converted(kind))
