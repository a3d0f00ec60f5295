"""Decides which layers of a model run on normkit. Each keeps its class and all else about it."""

from __future__ import annotations

import inspect
import warnings
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.modules.lazy import LazyModuleMixin

from normkit.torch import _modules
from normkit.torch._converted import FORWARDS, methods_for
from normkit.torch._custom import NO_NORM, Readings, obstacle_of
from normkit.torch._layers import MISSED
from normkit.torch._modules import NormkitLayer, named_layers
from normkit.torch._overrides import STATE, added, override, place_of_forward, restore

Model = TypeVar("Model", bound=nn.Module)

SWAPPED = "swapped"
_PYTORCHS = nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, _NormBase
# PyTorch's `forward` works through these methods, and normkit's does not.
_BYPASSED = "_apply_instance_norm", "_handle_no_batch_input"


def convert(model: Model) -> Model:
    """Make a model's norm layers run on normkit, in place, and return the model.

    A layer counts as a norm by what its `forward` computes, whatever its class. It stays the same
    object of the same class, so its parameters, buffers, hooks, mode and sharing are kept, and so
    are optimizers and checkpoints. `report` tells which layers were left alone, and why.
    """
    if isinstance(model, nn.Module) and "_parameters" not in vars(model):
        return _convert_blank(model)
    layers, obstacles = named_layers(model), _obstacles(model)
    for name, obstacle in obstacles.items():
        if obstacle is None and not _is_converted(layers[name]):
            _install(layers[name])
    if None not in obstacles.values():
        advice = "normkit.torch.report(model) tells why" if obstacles else "it has no norm layer"
        warnings.warn(f"convert changed nothing in this model: {advice}", stacklevel=2)
    return model


def revert(model: Model) -> Model:
    """Undo `convert`, in place, and return the model.

    normkit's own layers become PyTorch's too, unless they have an activation or an `axis`.
    """
    for layer in named_layers(model).values():
        restore(layer)
        if (plain := _modules.counterpart(layer)) is not None:
            layer.__class__ = plain
        if not isinstance(layer, NormkitLayer):
            vars(layer).pop(MISSED, None)
    return model


def report(model: nn.Module) -> dict[str, str]:
    """For each norm layer in a model, by name: `"swapped"`, or why it does not run on normkit.

    Where the answer depends on the input or on an attribute, it is that for the latest call.
    """
    layers, found = named_layers(model), {}
    for name, obstacle in _obstacles(model).items():
        layer = layers[name]
        if STATE in vars(layer) and vars(layer)[STATE].recent:
            obstacle = vars(layer)[STATE].recent[0].obstacle
        status = SWAPPED if _is_converted(layer) else "not converted"
        found[name] = status if obstacle is None else f"{_name(layer)}: {obstacle}"
    return found


def _is_converted(layer: nn.Module) -> bool:
    return isinstance(layer, NormkitLayer) or STATE in vars(layer)


def _obstacles(model: nn.Module) -> dict[str, str | None]:
    """For the norms, and for what its class, its name or its formula makes look like one."""
    found: dict[str, str | None] = {}
    holders: set[nn.Module] = set()  # of a norm or of weights, which are looked at by themselves
    norms: set[nn.Module] = set()
    layers = named_layers(model)
    for name, layer in reversed(layers.items()):
        is_container = any(child in holders for child in layer.children())
        if isinstance(layer, _PYTORCHS) or _is_converted(layer):
            found[name] = _obstacle(layer)
        elif not is_container and not _is_pytorchs(layer):
            obstacle = _obstacle(layer)
            if obstacle is None or _is_named_norm(layer):
                found[name] = obstacle
        elif is_container and _is_named_norm(layer) and norms.isdisjoint(layer.modules()):
            found[name] = "it holds layers with weights, and only the back end looks into those"
        if name in found:
            norms.add(layer)
        if is_container or name in found or layer._parameters:
            holders.add(layer)
    return {name: found[name] for name in layers if name in found}


def _is_pytorchs(layer: nn.Module) -> bool:
    """Those of its classes that are no norm layers need no reading."""
    forward = inspect.getattr_static(type(layer), "forward")
    home = str(getattr(forward, "__module__", None))
    return home.startswith("torch.nn.") and not _is_named_norm(layer)


def _is_named_norm(layer: nn.Module) -> bool:
    return "norm" in _name(layer).lower()


def _name(layer: nn.Module) -> str:
    return getattr(layer, "original_name", type(layer).__name__)  # TorchScript hides the class


def _obstacle(layer: nn.Module) -> str | None:
    if _is_converted(layer):
        return None
    if isinstance(layer, torch.jit.ScriptModule):
        return "it is TorchScript"
    if isinstance(layer, LazyModuleMixin):
        return "it is lazy: run the model once, then convert it"
    if place_of_forward(layer) is None:
        return "its forward was replaced on the instance"
    if not inspect.isfunction(forward := inspect.getattr_static(type(layer), "forward")):
        return NO_NORM
    if forward not in FORWARDS:
        return obstacle_of(layer)
    for method in _BYPASSED * isinstance(layer, _InstanceNorm):
        if inspect.getattr_static(layer, method) is not getattr(_InstanceNorm, method):
            return f"it has its own {method}"
    return None


def _install(layer: nn.Module) -> None:
    override(layer, {**methods_for(type(layer)), "__reduce_ex__": _reduce}, Readings())


def _reduce(layer: nn.Module, protocol: int) -> tuple[Any, ...]:
    """Copies and pickles get methods of their own from `convert`, and name nothing private."""
    dropped = added(layer)
    state: Any = layer.__getstate__()
    kept = {name: value for name, value in state.items() if name not in dropped}
    return convert, (object.__new__(type(layer)),), kept


def _convert_blank(layer: Model) -> Model:
    _install(layer)
    return layer


def _blank(kind: type) -> Any:
    """Pickles of format 1 name this function."""
    return _convert_blank(object.__new__(kind))
