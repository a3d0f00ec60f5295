"""Imported while `torch.compile` reads a converted layer, and no sooner: this loads the compiler.

Dynamo cannot follow a reading. So that is done beside it, and it follows only the result, whose
conditions become its guards.
"""

from __future__ import annotations

import threading
from types import SimpleNamespace
from typing import Any

import torch
from torch._dynamo.comptime import comptime

from normkit.torch._custom import read

_READINGS = SimpleNamespace()  # Dynamo would not see later additions to a dict
_latest = threading.local()


def reading_for(layer: Any, args: Any, kwargs: Any) -> Any:
    comptime(_read_locals)
    return getattr(_READINGS, _latest_name())


@torch.compiler.assume_constant_result
def _latest_name() -> str:
    return _latest.name


def _read_locals(context: Any) -> None:
    layer, args, kwargs = (
        context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
        for name in ("layer", "args", "kwargs")
    )
    given = [_value(each) for each in args.items]
    named = {key: _value(each) for key, each in kwargs.keys_as_python_constant().items()}
    reading = read(layer.value, given, named)
    _latest.name = f"reading{id(reading)}"
    setattr(_READINGS, _latest.name, reading)


def _value(variable: Any) -> Any:
    """Anything but a tensor or a constant is None here, which then fails the conditions."""
    variable = variable.realize()
    if isinstance(variable, torch._dynamo.variables.TensorVariable):
        return variable.as_proxy().node.meta["example_value"]
    return variable.as_python_constant() if variable.is_python_constant() else None
