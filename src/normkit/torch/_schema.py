"""The operators' signatures, which exported programs hold, and their arguments by name."""

from __future__ import annotations

from ast import literal_eval
from operator import itemgetter
from typing import Any

from normkit._core.operands import GRADIENTS, INPUTS, RESULTS, Inputs, names
from normkit._core.options import NORMS, Options

# Stored programs pass these, so none may change or move. Whatever is added needs a default.
_STORED = (
    *("Tensor x", "Tensor? weight", "Tensor? bias", "Tensor? mask", "Tensor? residual"),
    *("Tensor? mean", "Tensor? var", "Tensor? seed"),
    *("str name", "int[] axes", "int groups", "float eps", "float dropout"),
    *("Tensor? skip=None", "str? activation=None", "float negative_slope=0.01"),
)
_UNEXPOSED = ("mean_rest",)  # only SyncBatchNorm has it, which does without the operators


def _name(argument: str) -> str:
    return argument.partition(" ")[2].partition("=")[0]


# Inputs that came later follow the stored arguments, wherever they are in the table.
_LATER = [name for name in names(INPUTS) if name not in (*map(_name, _STORED), *_UNEXPOSED)]
_ARGUMENTS = *_STORED, *(f"Tensor? {name}=None" for name in _LATER)
NAMES = tuple(map(_name, _ARGUMENTS))


def _schema(name: str, arguments: tuple[str, ...], results: tuple[Any, ...]) -> str:
    return f"{name}({', '.join(arguments)}) -> ({', '.join('Tensor' for _ in results)})"


_UPSTREAM = "Tensor dy", "Tensor? dtotal", "Tensor stats", "int[] order"  # of forward's plan
SCHEMAS = (
    _schema("norm", _ARGUMENTS, RESULTS),
    _schema("norm_backward", _UPSTREAM + _ARGUMENTS, GRADIENTS),
)

_PLACES = {name: place for place, name in enumerate(NAMES + _UNEXPOSED)}
# PyTorch leaves out the last arguments if they have their default values.
_DEFAULTS = tuple(literal_eval(a.partition("=")[2] or "None") for a in _ARGUMENTS + _UNEXPOSED)
_inputs_of = itemgetter(*map(_PLACES.get, names(INPUTS)))
_others_of = itemgetter(*map(_PLACES.get, ("seed", "name", "axes", *Options._fields[2:])))


def packed(options: Options, inputs: Any, seed: Any) -> tuple[Any, ...]:
    """The arguments for a plan's options."""
    axes = (options.axis,) if options.norm.over_channels else options.axis
    named = inputs._asdict() | options._asdict() | {"seed": seed, "axes": axes}
    return tuple([named[name] for name in NAMES])


def tensors_in(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """In the order of `Inputs`."""
    return _inputs_of(arguments + _DEFAULTS[len(arguments) :])


def unpacked(arguments: tuple[Any, ...]) -> tuple[Options, Any, Any]:
    """The options, the `Inputs` and the seed."""
    arguments += _DEFAULTS[len(arguments) :]
    seed, name, axes, *others = _others_of(arguments)
    axis = axes[0] if NORMS[name].over_channels else tuple(axes)
    return Options(name, axis, *others), Inputs._make(_inputs_of(arguments)), seed
