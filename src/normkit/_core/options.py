"""What tells the norms apart, and the numbers that a call may choose."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from normkit._core import checks
from normkit._core.operands import PLACES

Axis: TypeAlias = int | tuple[int, ...]


class Norm(NamedTuple):
    centers: bool = True  # it subtracts the mean
    adds: bool = False  # it normalizes residual + dropout(x)
    # Its `axis` is the channel axis, which parameters vary along. Otherwise that names the axes
    # that each statistic covers.
    over_channels: bool = False
    per_example: bool = False  # over channels, with statistics for each index of axis 0
    grouped: bool = False  # several channels share a statistic
    has_moments: bool = False  # forward gives them at no cost, unless statistics are given
    normalizes: bool = True  # False if the moments are all that it gives

    @property
    def over_batch(self) -> bool:
        return self.over_channels and not self.per_example


# By their public functions' names, which exported programs hold.
NORMS = {
    "layer_norm": Norm(),
    "rms_norm": Norm(centers=False),
    "add_layer_norm": Norm(adds=True),
    "add_rms_norm": Norm(centers=False, adds=True),
    "batch_norm": Norm(over_channels=True, has_moments=True),
    "group_norm": Norm(over_channels=True, per_example=True, grouped=True),
    "instance_norm": Norm(over_channels=True, per_example=True, has_moments=True),
    "moments": Norm(has_moments=True, normalizes=False),
}


Activation: TypeAlias = Literal[
    None, "relu", "relu6", "leaky_relu", "silu", "gelu", "gelu_tanh", "hardswish"
]
ACTIVATIONS = get_args(Activation)


class Options(NamedTuple):
    """Like its `Inputs`, a call's options start out as a bare tuple without the last defaults."""

    name: str
    axis: Any
    eps: Any = 0.0
    groups: Any = 1
    dropout: Any = 0.0
    activation: Any = None
    negative_slope: Any = 0.01

    @property
    def norm(self) -> Norm:
        return NORMS[self.name]

    def plain(self) -> Options:
        """Checked, and as Python's own numbers and tuples."""
        axis: Axis
        if self.norm.over_channels:
            axis = checks.integer("channel_axis", self.axis)
        elif isinstance(self.axis, tuple | list | range):
            axis = tuple([checks.integer("axis", each) for each in self.axis])
        else:
            axis = checks.integer("axis", self.axis)
        groups, eps = checks.integer("groups", self.groups), checks.real("eps", self.eps)
        dropout = checks.real("dropout", self.dropout, most=1)
        activation, slope = checked_activation(self.activation, self.negative_slope)
        return Options(self.name, axis, eps, groups, dropout, activation, slope)


def checked_activation(activation: Any, negative_slope: Any) -> tuple[Any, float]:
    return (
        checks.one_of("activation", activation, ACTIVATIONS),
        checks.real("negative_slope", negative_slope, least=-math.inf),
    )


_BEFORE_ACTIVATION = tuple(Options("", None))[: Options._fields.index("activation")]
_BEFORE_SKIP = (None,) * PLACES.skip


def with_epilogue(
    options: tuple[Any, ...], inputs: tuple[Any, ...], activation: Any, slope: Any, skip: Any
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """A call's bare options and inputs, with what follows its norm."""
    return (
        (*options, *_BEFORE_ACTIVATION[len(options) :], activation, slope),
        (*inputs, *_BEFORE_SKIP[len(inputs) :], skip),
    )
