"""Stand-ins for all that is no tensor: the layer, Python modules, functions and their globals."""

from __future__ import annotations

import builtins
import enum
import math
import sys
from collections.abc import Callable
from functools import cache, partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from normkit.torch._reading.conditions import Conditions, refuse
from normkit.torch._reading.tensors import Recorder, Sizes, Traced, is_constant

_PURE_BUILTINS = frozenset(
    "abs all any bool dict divmod enumerate float int len list max min pow range reversed "  # noqa: SIM905
    "round slice sorted str sum tuple zip getattr hasattr".split()
)
_HOOKS = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
_CACHED = type(cache(len))
_ABSENT = object()


@cache
def _operators() -> set[Any]:
    """PyTorch's functions on tensors, and those that make one."""
    overridable = torch.overrides.get_overridable_functions()
    found = {each for space in (torch, nn.functional) for each in overridable[space]}
    factories = "tensor", "ones", "zeros", "full", "arange"
    return found | {getattr(torch, name) for name in factories} | {nn.functional.hardswish}


class Spy:
    """Any other object. It has no attribute of its own, so that all lookups are seen."""

    def __init__(self, reader: Reader, name: str, real: Any) -> None:
        object.__setattr__(self, "parts", (reader, name, real))

    def __getattribute__(self, attribute: str) -> Any:
        reader, name, real = _parts(self)
        return reader.attribute(name, real, attribute)

    def __setattr__(self, attribute: str, value: Any = None) -> None:
        refuse(f"it sets the attribute `{attribute}`")

    __delattr__ = __setattr__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _parts(self)[0].call(self, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        reader, name, real = _parts(self)
        if not (isinstance(real, dict) and is_constant(key) and key in real):
            refuse(f"it indexes a {type(real).__name__}")
        return reader.stand_in(f"{name}[{reader.conditions.constant(key)}]", real[key])

    def __bool__(self) -> bool:
        reader, name, real = _parts(self)
        return reader.stand_in(f"bool({name})", bool(real))

    def __eq__(self, other: object) -> bool:
        if type(real := _parts(self)[2]).__eq__ is not object.__eq__:
            refuse(f"it compares a {type(real).__name__}")
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return refuse(f"it makes text of a {type(_parts(self)[2]).__name__}")


def _parts(spy: Any) -> tuple[Reader, str, Any]:
    return object.__getattribute__(spy, "parts")


def _real(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_real, value))
    return _parts(value)[2] if type(value) is Spy else value


def _isinstance(value: Any, kinds: Any) -> bool:
    kinds = _real(kinds)
    if type(value) is Traced:
        if value.node.op == "placeholder" and issubclass(nn.Parameter, kinds):
            return issubclass(Tensor, kinds) or refuse("it asks whether a tensor is a parameter")
        return issubclass(Tensor, kinds)
    return (
        issubclass(torch.Size, kinds) if type(value) is Sizes else isinstance(_real(value), kinds)
    )


class _Globals(dict[str, Any]):
    def __init__(self, reader: Reader, real: dict[str, Any]) -> None:
        super().__init__(__builtins__={})  # without `__import__`
        self._reader, self._real = reader, real

    def __missing__(self, name: str) -> Any:
        reader = self._reader
        if name in self._real:
            scope = reader.conditions.constant(self._real)
            return reader.stand_in(f"{scope}[{name!r}]", self._real[name])
        value = getattr(builtins, name, None)
        if name in _PURE_BUILTINS or (isinstance(value, type) and issubclass(value, Exception)):
            return value
        return {"isinstance": _isinstance, "super": reader.super}.get(name) or refuse(
            f"it uses `{name}`"
        )


class Reader:
    def __init__(self, kinds: Any, probing: bool) -> None:
        self.conditions = Conditions()
        self.recorder = Recorder(self.conditions, kinds, probing)
        self._known: dict[int, tuple[str, Any, Any]] = {}  # variable, object and stand-in, by id
        self._tensors: dict[str, Traced] = {}  # by variable
        self._copies: list[tuple[Callable[[], list[Any]], list[Any]]] = []

    def run(self, layer: nn.Module, args: Any, kwargs: Any) -> Any:
        """The result of its class's `forward`."""
        self.conditions.require(f"type(layer) is {self.conditions.constant(type(layer))}")
        self.conditions.require(f"len(args) == {len(args)} and len(kwargs) == {len(kwargs)}")
        args = [self.stand_in(f"args[{i}]", value, True) for i, value in enumerate(args)]
        kwargs = {k: self.stand_in(f"kwargs[{k!r}]", value, True) for k, value in kwargs.items()}
        forward = self.stand_in("type(layer).forward", type(layer).forward)
        result = forward(self.stand_in("layer", layer), *args, **kwargs)
        for now, before in self._copies:
            if list(map(id, now())) != list(map(id, before)):
                refuse("it changes a list or a variable outside itself")
        return result

    def stand_in(self, expression: str, value: Any, is_argument: bool = False) -> Any:
        name = self.conditions.variable(expression)
        if name in self._tensors:  # a property makes a new one each time, and is fetched once
            return self._tensors[name]
        constant, require, kind = self.conditions.constant, self.conditions.require, type(value)
        if value is None or isinstance(value, bool | enum.Enum | torch.dtype):
            require(f"{name} is {constant(value)}")
            return value
        if is_constant(value):
            require(f"type({name}) is {constant(kind)} and {name} == {constant(value)}")
            return value
        if kind is MethodType:
            owner = self.stand_in(f"{name}.__self__", value.__self__)
            return partial(self.stand_in(f"{name}.__func__", value.__func__), owner)
        if id(value) in self._known:
            first, _, known = self._known[id(value)]
            if first != name:
                require(f"{name} is {first}")
            return known
        stand_in: Any
        if isinstance(value, Tensor):
            stand_in = self._tensors[name] = self.recorder.admit(name, value, is_argument)
        elif kind in (tuple, list):
            require(f"type({name}) is {kind.__name__} and len({name}) == {len(value)}")
            stand_in = kind(self.stand_in(f"{name}[{i}]", each) for i, each in enumerate(value))
            self._watch(lambda: list(stand_in))
        else:
            code = isinstance(value, ModuleType | type | FunctionType | _CACHED | type(len))
            require(f"{name} is {constant(value)}" if code else f"type({name}) is {constant(kind)}")
            stand_in = Spy(self, name, value)
        self._known[id(value)] = name, value, stand_in
        return stand_in

    def _watch(self, contents: Callable[[], list[Any]]) -> None:
        """Of a copy, which the code may change where it means to change the original."""
        self._copies.append((contents, contents()))

    def attribute(self, name: str, real: Any, attribute: str) -> Any:
        if not attribute.isidentifier():
            refuse(f"it reads the attribute {attribute!r}")
        if (value := getattr(real, attribute, _ABSENT)) is _ABSENT:
            self.conditions.require(f"not hasattr({name}, {attribute!r})")
            raise AttributeError(attribute)
        return self.stand_in(f"{name}.{attribute}", value)

    def super(self, *given: Any) -> Any:
        frame = sys._getframe(1)
        names = "__class__", frame.f_code.co_varnames[0]
        kind, spy = given or [frame.f_locals[name] for name in names]
        _, name, real = _parts(spy)
        expression = f"super({self.conditions.constant(_real(kind))}, {name})"
        return Spy(self, expression, super(_real(kind), real))

    def call(self, spy: Any, args: Any, kwargs: Any) -> Any:
        _, name, real = _parts(spy)
        if isinstance(real, nn.Module):
            return self._call_layer(name, real, spy, args, kwargs)
        title, home = (
            getattr(real, "__name__", type(real).__name__),
            getattr(real, "__module__", ""),
        )
        if real is torch._assert:
            return real(bool(args[0]), *args[1:], **kwargs)
        if real in (torch.finfo, torch.Size) or home == math.__name__:
            return real(*args, **kwargs)
        # Questions about PyTorch's state are put again before each call.
        asks = str(home).partition(".")[0] == "torch" and title.startswith(("is_", "get_"))
        if (asks or type(real) is _CACHED) and is_constant(args) and not kwargs:
            listed = ", ".join(map(self.conditions.constant, args))
            return self.stand_in(f"{name}({listed})", real(*args))
        if real in _operators():
            return self.recorder.call(real, *args, **kwargs)
        if type(real) is not FunctionType:
            refuse(f"it calls {title}")
        return self._copy_of(name, real)(*args, **kwargs)

    def _call_layer(self, name: str, layer: nn.Module, spy: Any, args: Any, kwargs: Any) -> Any:
        everywhere = nn.modules.module
        hooks = {f"{name}._{kind}": getattr(layer, f"_{kind}") for kind in _HOOKS}
        for kind in _HOOKS:
            shared = getattr(everywhere, f"_global_{kind}")
            hooks[self.conditions.constant(shared)] = shared
        if self.stand_in(f"bool({' or '.join(hooks)})", any(hooks.values())):
            refuse(f"its {type(layer).__name__} has a hook")
        if type(layer).__call__ is not nn.Module.__call__:
            refuse(f"its {type(layer).__name__} has its own __call__")
        return spy.forward(*args, **kwargs)

    def _copy_of(self, name: str, function: FunctionType) -> Any:
        """The same code, among stand-ins."""
        code, cells = function.__code__, []
        for place, cell in enumerate(function.__closure__ or ()):
            if code.co_freevars[place] != "__class__":
                contents = f"{name}.__closure__[{place}].cell_contents"
                cell = CellType(self.stand_in(contents, cell.cell_contents))
            cells.append(cell)
        scope, defaults = _Globals(self, function.__globals__), function.__defaults__
        self._watch(lambda: [*scope, *(cell.cell_contents for cell in cells)])
        if not is_constant(defaults):
            defaults = self.stand_in(f"{name}.__defaults__", defaults)
        copy = FunctionType(code.replace(), scope, function.__name__, defaults, tuple(cells))
        copy.__kwdefaults__ = {
            key: self.stand_in(f"{name}.__kwdefaults__[{key!r}]", value)
            for key, value in (function.__kwdefaults__ or {}).items()
        }
        return copy
