"""Checks a stored state dict against a layer's own arrays."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np

from normkit._arrays.host import HOST
from normkit._core import checks
from normkit._core.backend import FLOAT32, Array
from normkit._core.libraries import is_lazy
from normkit._math.namespace import NAMESPACES, NUMPY

COUNTER = "num_batches_tracked"


def on_host(name: str, value: Any) -> np.ndarray:
    space = NAMESPACES[type(value)]
    return HOST.accept(name, value) if space is NUMPY else space.to_numpy(value)


def computed(own: dict[str, Array]) -> dict[str, Array]:
    """A layer's arrays. Those that are lazy come from the same batches, so they share a pass."""
    return import_module("dask").compute(own)[0] if any(map(is_lazy, own.values())) else own


def stored(name: str, value: Array) -> np.ndarray:
    """A copy to store. `np.savez` loses bfloat16's dtype, so that is widened, which is exact."""
    array = on_host(name, value)
    return array.astype(FLOAT32 if array.dtype.name == "bfloat16" else array.dtype, order="C")


def check_targets(own: Mapping[str, Array]) -> None:
    """Run before the first of a layer's arrays is written to, so that all change or none does."""
    for name, array in own.items():
        space = NAMESPACES[type(array)]
        if not space.writable(array):
            raise ValueError(f"the layer's {name} is read-only: expected a writable array")
        if name != COUNTER and not space.is_float(array):
            raise TypeError(f"the layer's {name} has dtype {array.dtype}: expected floats")


def checked(state: Mapping[str, Any], prefix: str, own: dict[str, Array]) -> dict[str, np.ndarray]:
    """The entries under `prefix`, as new NumPy arrays of the shapes and dtypes of `own`."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state is a {type(state).__name__}: expected a mapping of names to arrays")
    keys = {prefix + name: name for name in own}
    # Like PyTorch, take checkpoints from before it counted batches.
    missing = [key for key, name in keys.items() if key not in state and name != COUNTER]
    unexpected = [key for key in state if str(key).startswith(prefix) and key not in keys]
    faults = [
        f"{fault} {', '.join(map(repr, names))}"
        for fault, names in (("lacks", missing), ("has unexpected", unexpected))
        if names
    ]
    if faults:
        raise ValueError(f"state {' and '.join(faults)}: expected the keys {list(keys)}")
    given = {name: key for key, name in keys.items() if key in state}
    check_targets({name: own[name] for name in given})
    entries = {name: _entry(key, state[key], own[name]) for name, key in given.items()}
    if "running_var" in entries and (negative := entries["running_var"] < 0).any():
        first = entries["running_var"][negative][0]
        raise ValueError(f"{given['running_var']} holds {first}: expected no negative variance")
    return entries


def _entry(key: str, value: Any, own: Array) -> np.ndarray:
    array = on_host(key, value)
    form = HOST.form(array)
    checks.floating(key, form.dtype)
    checks.shape(key, form, own.shape, "as in this layer")
    with np.errstate(all="ignore"):
        cast = array.astype(own.dtype)
        if cast.dtype.kind == "i" and not 0 <= cast == array:
            raise ValueError(f"{key} is {array}: expected a whole number that is not negative")
        if (np.isfinite(cast) != np.isfinite(array)).any():
            raise ValueError(f"{key} overflows this layer's {own.dtype}: give it a wider dtype")
    return cast
