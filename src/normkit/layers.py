"""The norms as objects that hold their parameters, gradients and running statistics."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from normkit import _dispatch
from normkit._arrays.gpu import arrays_of
from normkit._arrays.host import HOST
from normkit._calls import state as _state
from normkit._calls.operation import exposed, prepare
from normkit._calls.running import advanced_in_place, tracking
from normkit._calls.saved import Saved
from normkit._core import checks
from normkit._core.backend import FLOAT32, FLOAT_NAMES, Array, float_dtype
from normkit._core.libraries import is_lazy, library_of
from normkit._core.operands import PLACES
from normkit._core.options import Activation, Axis, checked_activation, with_epilogue
from normkit._core.plan import promoted
from normkit._dispatch import route
from normkit._math import running
from normkit._math.namespace import NAMESPACES
from normkit.functional import Backend

ROUTES = _dispatch.ROUTES  # as in `functional`
_PARAMETERS = ("weight", "bias")
_STATISTICS = ("running_mean", "running_var", _state.COUNTER)


class Layer(ABC):
    """What all the layers share. They take NumPy and Dask arrays, or CuPy arrays after `to`.

    Attributes:
        weight: The scale, at first 1; or None.
        bias: The shift, at first 0; or None.
        weight_grad: The weight's gradient from the latest `backward`.
        bias_grad: The bias's gradient from the latest `backward`.
        skip_grad: The skip's gradient from the latest `backward`; or None.
        training: Whether the layer is in training mode, as it is at first.
    """

    _name: str  # of the function
    # Pickles of format 1 lack these.
    activation: Activation = None
    negative_slope = 0.01
    skip_grad: Array | None = None

    def __init__(
        self,
        shape: tuple[int, ...],
        eps: float,
        affine: bool,
        bias: bool,
        activation: tuple[Activation, float],
        dtype: Any,
        backend: Any,
    ) -> None:
        self.activation, self.negative_slope = checked_activation(*activation)
        dtype = float_dtype(dtype) if isinstance(dtype, str) else np.dtype(dtype)
        if dtype.name not in FLOAT_NAMES:
            raise TypeError(f"dtype must be float64, float32, float16 or bfloat16, got {dtype}")
        self.eps, self.backend = checks.real("eps", eps), backend
        self.weight: Array | None = np.ones(shape, dtype) if affine else None
        self.bias: Array | None = np.zeros(shape, dtype) if affine and bias else None
        self.weight_grad: Array | None = None
        self.bias_grad: Array | None = None
        self.training = True
        self._saved: Saved | None = None
        self._checked: Any = None

    def __call__(self, x: Array, mask: Array | None = None, *, skip: Array | None = None) -> Array:
        """Normalize x. The layer refers to its arguments until `backward` or its next call."""
        try:
            y, self._saved = self._forward(x, mask, skip)
        except TypeError as error:
            if hasattr(x, "__cuda_array_interface__"):
                error.add_note("layer.to(cupy.asarray) moves a layer to the GPU.")
            elif any(map(is_lazy, self._present(_STATISTICS).values())):
                error.add_note(
                    "layer.load_state_dict(layer.state_dict()) computes lazy running statistics."
                )
            raise
        return y

    @abstractmethod
    def _forward(self, x: Array, mask: Array | None, skip: Array | None) -> tuple[Array, Saved]: ...

    def backward(self, dy: Array) -> Array:
        """The latest call's dx. It also sets `weight_grad`, `bias_grad` and `skip_grad`."""
        if self._saved is None:
            raise RuntimeError(
                "backward needs a call of the layer before it, and a layer remembers only its "
                "latest. To share parameters among calls, use the _forward functions."
            )
        gradients = self._saved.backward(dy, None)
        self.weight_grad, self.bias_grad, self._saved = gradients.weight, gradients.bias, None
        self.skip_grad = gradients.skip
        return gradients.x

    def parameters(self) -> dict[str, Array]:
        """The weight and bias that the layer has, by name. Update them in place."""
        return self._present(_PARAMETERS)

    def gradients(self) -> dict[str, Array]:
        """The gradients from the latest `backward`, by their parameters' names."""
        found = self._present(("weight_grad", "bias_grad"))
        return {name.removesuffix("_grad"): gradient for name, gradient in found.items()}

    def train(self, mode: bool = True) -> Self:
        """Switch to training mode, in which running statistics are updated."""
        self.training = bool(mode)
        return self

    def eval(self) -> Self:
        """Switch to inference mode, in which running statistics are used."""
        return self.train(False)

    def to(self, convert: Callable[[Array], Array]) -> Self:
        """Pass each of the layer's arrays through `convert`: `cupy.asarray` or `cupy.asnumpy`."""
        if isinstance(convert, type) or not callable(convert):
            raise TypeError(f"convert must be a function such as cupy.asarray, got {convert!r}")
        gradients = "weight_grad", "bias_grad", "skip_grad"
        arrays = self._present((*_PARAMETERS, *_STATISTICS, "_missed", *gradients))
        vars(self).update({name: convert(array) for name, array in arrays.items()}, _saved=None)
        return self

    def state_dict(self, prefix: str = "") -> dict[str, np.ndarray]:
        """NumPy copies of the parameters and running statistics, under PyTorch's keys."""
        own = _state.computed(self._present(_PARAMETERS + _STATISTICS))
        return {prefix + name: _state.stored(name, array) for name, array in own.items()}

    def load_state_dict(self, state: Mapping[str, Any], prefix: str = "") -> None:
        """Copy values into the layer's arrays, which keep their dtype and device.

        Args:
            state: Arrays or PyTorch tensors, under the keys that `state_dict` gives.
            prefix: Read only the keys that start with this, such as `"encoder.norm1."`.

        Raises:
            ValueError: For a missing or unexpected key or a wrong shape. The layer is unchanged.
        """
        own = self._present(_PARAMETERS + _STATISTICS)
        for name, value in _state.checked(state, prefix, own).items():
            self._assign(name, value)

    def _assign(self, name: str, value: Any) -> None:
        """In place, unless that would take computing a Dask array."""
        own = getattr(self, name)
        if is_lazy(value):
            setattr(self, name, value)
        elif is_lazy(own):
            setattr(self, name, np.full(own.shape, value, own.dtype))
        else:
            own[...] = NAMESPACES[type(own)].xp.asarray(value)

    def _with_epilogue(self, options: Any, inputs: Any, skip: Array | None) -> tuple[Any, Any]:
        return with_epilogue(options, inputs, self.activation, self.negative_slope, skip)

    def _present(self, names: tuple[str, ...]) -> dict[str, Array]:
        return {name: array for name in names if (array := vars(self).get(name)) is not None}

    def _check_features(self, x: Array, axis: Axis, expected: tuple[int, ...]) -> None:
        """For a layer without a weight, whose shape would have checked x's."""
        shape = x.shape if hasattr(x, "shape") else HOST.accept("x", x).shape
        if tuple(shape[a] for a in checks.axes("axis", axis, shape)) != expected:
            raise ValueError(f"x has shape {shape}: {self!r} expects {expected} on axis {axis}")
        self._checked = shape, axis

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_saved": None, "skip_grad": None}

    def __repr__(self) -> str:
        """The call that builds such a layer, less its defaults."""
        own = next(kind for kind in type(self).__mro__ if kind.__module__ == __name__)
        arrays = self._present(_PARAMETERS + _STATISTICS)
        options = vars(self) | {
            "activation": self.activation,
            "negative_slope": self.negative_slope,
            "affine": "weight" in arrays,
            "bias": "bias" in arrays,
            "dtype": next((a.dtype.name for a in arrays.values()), "float32"),
            "momentum": vars(self).get("_momentum"),
            "track_running_stats": "running_mean" in arrays,
        }
        words = [
            repr(options[name]) if option.default is option.empty else f"{name}={options[name]!r}"
            for name, option in inspect.signature(own).parameters.items()
            if options[name] != option.default and (name != "bias" or options["affine"])
        ]
        return f"{type(self).__name__}({', '.join(words)})" + ".eval()" * (not self.training)


class _OverFeatures(Layer):
    def __init__(self, shape: int | tuple[int, ...], axis: Axis | None, *options: Any) -> None:
        sizes = shape if isinstance(shape, tuple | list) else (shape,)
        self.shape = tuple(_size("shape", size) for size in sizes)
        if not self.shape:
            raise ValueError("shape must have at least one size, got ()")
        self.axis = tuple(axis) if isinstance(axis, list) else axis
        if axis is not None and np.size(axis) != len(self.shape):
            raise ValueError(f"axis={axis!r}: expected one axis for each size in shape {shape}")
        self._trailing = -1 if len(self.shape) == 1 else tuple(range(-len(self.shape), 0))
        super().__init__(self.shape, *options)

    def _forward(self, x: Array, mask: Array | None, skip: Array | None) -> tuple[Array, Saved]:
        axis = self._trailing if self.axis is None else self.axis
        if self.weight is None and (getattr(x, "shape", None), axis) != self._checked:
            self._check_features(x, axis, self.shape)
        options: Any = self._name, axis, self.eps
        inputs: Any = x, self.weight, self.bias, mask
        if self.activation is not None or skip is not None:
            options, inputs = self._with_epilogue(options, inputs, skip)
        return ROUTES.get(type(x), route)(options, None, self.backend, True, inputs, None)


class LayerNorm(_OverFeatures):
    """`layer_norm` as a layer.

    Args:
        shape: x's size, or sizes, on the normalized axes.
        axis: Those axes. By default they are the last ones.
        eps: Added to the variance.
        affine: Whether the layer has parameters.
        bias: Whether those include a bias.
        activation: Follows the norm and the skip; see `layer_norm`.
        negative_slope: Of `"leaky_relu"`.
        dtype: Of the parameters. x may have any other.
        backend: `"cuda"` copies NumPy input to the GPU and the result back.
    """

    _name = "layer_norm"

    def __init__(
        self,
        shape: int | tuple[int, ...],
        *,
        axis: Axis | None = None,
        eps: float = 1e-5,
        affine: bool = True,
        bias: bool = True,
        activation: Activation = None,
        negative_slope: float = 0.01,
        dtype: DTypeLike = "float32",
        backend: Backend = None,
    ) -> None:
        super().__init__(
            shape, axis, eps, affine, bias, (activation, negative_slope), dtype, backend
        )


class RMSNorm(_OverFeatures):
    """`rms_norm` as a layer. It takes the arguments of `LayerNorm`, but has no bias by default."""

    _name = "rms_norm"

    def __init__(
        self,
        shape: int | tuple[int, ...],
        *,
        axis: Axis | None = None,
        eps: float = 1e-5,
        affine: bool = True,
        bias: bool = False,
        activation: Activation = None,
        negative_slope: float = 0.01,
        dtype: DTypeLike = "float32",
        backend: Backend = None,
    ) -> None:
        super().__init__(
            shape, axis, eps, affine, bias, (activation, negative_slope), dtype, backend
        )


class _OverChannels(Layer):
    def __init__(self, channels: int, channel_axis: int, *options: Any) -> None:
        self.channels = _size("channels", channels)
        self.channel_axis = checks.integer("channel_axis", channel_axis)
        super().__init__((self.channels,), *options)

    def _normalize(
        self,
        name: str,
        groups: int,
        x: Array,
        mask: Any,
        skip: Any,
        mean: Any = None,
        var: Any = None,
    ) -> tuple[Array, Saved]:
        axis = self.channel_axis
        if self.weight is None and (getattr(x, "shape", None), axis) != self._checked:
            self._check_features(x, axis, (self.channels,))
        options: Any = name, axis, self.eps, groups
        inputs: Any = x, self.weight, self.bias, mask, None, mean, var
        if self.activation is not None or skip is not None:
            options, inputs = self._with_epilogue(options, inputs, skip)
        return ROUTES.get(type(x), route)(options, None, self.backend, True, inputs, None)


class GroupNorm(_OverChannels):
    """`group_norm` as a layer.

    Args:
        groups: How many groups the channels form.
        channels: x's size on `channel_axis`.

    The other arguments are those of `LayerNorm`.
    """

    def __init__(
        self,
        groups: int,
        channels: int,
        *,
        channel_axis: int = 1,
        eps: float = 1e-5,
        affine: bool = True,
        bias: bool = True,
        activation: Activation = None,
        negative_slope: float = 0.01,
        dtype: DTypeLike = "float32",
        backend: Backend = None,
    ) -> None:
        super().__init__(
            channels, channel_axis, eps, affine, bias, (activation, negative_slope), dtype, backend
        )
        self.groups = checks.groups(groups, self.channels)

    def _forward(self, x: Array, mask: Array | None, skip: Array | None) -> tuple[Array, Saved]:
        return self._normalize("group_norm", self.groups, x, mask, skip)


class _Tracking(_OverChannels):
    """A layer that may keep running statistics."""

    _missed: Array = None  # as in `RUNNING`. State dicts have no key for it.

    def _start(self, track: bool, momentum: float | None, unbiased: bool, dtype: Any) -> None:
        self.momentum, self.unbiased = momentum, bool(unbiased)
        dtype = promoted(np.dtype(dtype), FLOAT32)  # a half would round most updates away
        self.running_mean: Array = np.zeros(self.channels, dtype) if track else None
        self.running_var: Array = np.ones(self.channels, dtype) if track else None
        self.num_batches_tracked: Array = np.zeros((), np.int64) if track else None
        self._missed = np.zeros(self.channels, np.int64) if track and momentum is None else None

    @property
    def momentum(self) -> float | None:
        return self._momentum

    @momentum.setter
    def momentum(self, value: float | None) -> None:
        self._momentum = None if value is None else checks.real("momentum", value, most=1)

    def reset_running_stats(self) -> None:
        """Forget all batches, for example to measure the statistics of new data."""
        if self.running_mean is not None:
            _state.check_targets(self._present(_STATISTICS))
            for name, value in zip(_STATISTICS, (0, 1, 0), strict=True):
                self._assign(name, value)
            self._missed = None

    def load_state_dict(self, state: Mapping[str, Any], prefix: str = "") -> None:
        super().load_state_dict(state, prefix)
        self._missed = None

    def _running(self) -> tuple[Array, ...]:
        """The `RUNNING` arrays."""
        mean, var, batches = self.running_mean, self.running_var, self.num_batches_tracked
        if self._momentum is not None:
            return mean, var, batches, None
        if type(self._missed) is not type(mean) or self._missed.shape != mean.shape:
            self._missed = running.untouched(mean, var) * batches
        return mean, var, batches, self._missed

    def _forward(self, x: Array, mask: Array | None, skip: Array | None) -> tuple[Array, Saved]:
        mean, var = self.running_mean, self.running_var
        if mean is not None and not self.training:
            return self._normalize("batch_norm", 1, x, mask, skip, mean, var)
        if type(x) is not np.ndarray and (result := self._tracked_on_gpu(x, mask, skip)):
            return result
        _, saved = result = self._normalize(self._name, 1, x, mask, skip)
        if mean is not None and not advanced_in_place(
            saved, self._running(), self._momentum, self.unbiased
        ):
            self._track(saved)
        return result

    def _tracked_on_gpu(self, x: Array, mask: Array | None, skip: Array | None) -> Any:
        if (
            library_of(type(x)) != "CUDA"
            or self.running_mean is None
            or self.backend not in (None, "cuda")
        ):
            return None
        options: Any = self._name, self.channel_axis, self.eps
        inputs: Any = x, self.weight, self.bias, mask
        if self.activation is not None or skip is not None:
            options, inputs = self._with_epilogue(options, inputs, skip)
        (operation, inputs), state = prepare(arrays_of(x), options, inputs), self._running()
        program = tracking(operation, state, self._momentum is None, self.unbiased)
        result = program and program(inputs, (*state, self._momentum))
        if result is None or inputs[PLACES.mask] is mask:
            return result
        return exposed(operation.arrays, mask, result, True)

    def _track(self, saved: Saved) -> None:
        mean, var, batches, missed = self._running()
        _state.check_targets(self._present(_STATISTICS))
        moments, unbiased = saved.moments, self.unbiased
        if moments.mean.ndim > 1:  # instance norm's
            moments, unbiased = running.over_examples(moments, unbiased), False
        updated = running.advance(mean, var, batches, moments, self._momentum, unbiased, missed)
        if any(NAMESPACES[type(value)].traced(value) for value in updated):
            raise TypeError(
                f"{self!r} cannot update its running statistics inside a JAX transformation such "
                "as jit: use the _forward function and update_running, or call eval() first"
            )
        for name, value in zip((*_STATISTICS, "_missed"), updated, strict=True):
            if value is not None:
                self._assign(name, value)


class BatchNorm(_Tracking):
    """`batch_norm` as a layer. Training updates the running statistics that inference uses.

    Args:
        channels: x's size on `channel_axis`.
        momentum: The weight of each new batch; see `update_running`. None averages all equally.
        unbiased: Whether the running variance averages unbiased variances.
        track_running_stats: If false, inference too uses the batch's own statistics.

    The other arguments are those of `LayerNorm`.

    Attributes:
        running_mean: In `dtype`, but at least float32.
        running_var: Likewise.
        num_batches_tracked: How many batches have updated them, as an int64 array of no axes.
    """

    _name = "batch_norm"

    def __init__(
        self,
        channels: int,
        *,
        channel_axis: int = 1,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        unbiased: bool = True,
        track_running_stats: bool = True,
        affine: bool = True,
        bias: bool = True,
        activation: Activation = None,
        negative_slope: float = 0.01,
        dtype: DTypeLike = "float32",
        backend: Backend = None,
    ) -> None:
        super().__init__(
            channels, channel_axis, eps, affine, bias, (activation, negative_slope), dtype, backend
        )
        self._start(track_running_stats, momentum, unbiased, dtype)


class InstanceNorm(_Tracking):
    """`instance_norm` as a layer. It takes the arguments of `BatchNorm`.

    As in PyTorch, it has neither parameters nor running statistics by default.
    """

    _name = "instance_norm"

    def __init__(
        self,
        channels: int,
        *,
        channel_axis: int = 1,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        unbiased: bool = True,
        track_running_stats: bool = False,
        affine: bool = False,
        bias: bool = True,
        activation: Activation = None,
        negative_slope: float = 0.01,
        dtype: DTypeLike = "float32",
        backend: Backend = None,
    ) -> None:
        super().__init__(
            channels, channel_axis, eps, affine, bias, (activation, negative_slope), dtype, backend
        )
        self._start(track_running_stats, momentum, unbiased, dtype)


def _size(name: str, value: Any) -> int:
    size = checks.integer(name, value)
    if size < 1:
        raise ValueError(f"{name} must be positive, got {size}")
    return size
