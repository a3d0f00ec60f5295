"""Gives one layer other methods and leaves its class alone, which PyTorch's tools look at."""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

STATE = "_normkit"  # every converted layer has this attribute


def override(layer: nn.Module, methods: dict[str, Callable[..., Any]], state: Any) -> None:
    own = vars(layer)
    own[STATE] = state
    for name, function in methods.items():
        own[place_of_forward(layer) if name == "forward" else name] = MethodType(function, layer)  # type: ignore[index]


def place_of_forward(layer: nn.Module) -> str | None:
    """The attribute through which a call reaches the class's `forward`.

    A wrapper on the instance, as for offloading, keeps that under another name.
    """
    if "forward" not in vars(layer):
        return "forward"
    names = [name for name, function in _bound(layer).items() if function is type(layer).forward]
    return "forward" if "forward" in names else next(iter(names), None)


def _bound(layer: nn.Module) -> dict[str, Any]:
    methods = {name: value for name, value in vars(layer).items() if type(value) is MethodType}
    return {name: method.__func__ for name, method in methods.items() if method.__self__ is layer}


def overridden(layer: nn.Module) -> dict[str, Any]:
    """normkit's functions among a layer's own attributes."""
    found = _bound(layer).items()
    return {
        name: f for name, f in found if str(getattr(f, "__module__", None)).startswith("normkit.")
    }


def added(layer: nn.Module) -> set[str]:
    """The attributes that only normkit needs. A wrapper's name for `forward` is not one."""
    kind = type(layer)
    return {STATE, *(n for n in overridden(layer) if hasattr(kind, n) or n.startswith("__"))}


def restore(layer: nn.Module) -> None:
    own = vars(layer)
    for name in added(layer):
        own.pop(name, None)
    for name in overridden(layer):
        own[name] = MethodType(type(layer).forward, layer)
