"""Stand-ins for tensors, which record what is done with them in a graph."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map

from normkit.torch._graphs.nodes import EXAMPLE, cast_source, example_size, long_axes
from normkit.torch._reading.conditions import Conditions, refuse

_FIXED = "dtype", "device", "ndim", "is_cuda", "is_cpu", "layout", "is_nested"
_FIXED_METHODS = "dim", "ndimension", "is_floating_point", "is_complex", "element_size"
_BY_SIZES = "numel", "nelement", "stride", "is_contiguous"
_READ_VALUES = "item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__index__"


class Argument(NamedTuple):
    """A tensor of the call, whose sizes may vary, unlike those of the layer's own."""

    name: str
    example: Tensor
    fixed_axes: set[int]


class Recorder:
    def __init__(self, conditions: Conditions, kinds: Any, probing: bool) -> None:
        """When `probing`, every tensor counts as a plain one on the CPU."""
        self._conditions, self._kinds, self._probing = conditions, kinds, probing
        self._mode = FakeTensorMode()
        self.graph = fx.Graph()
        self.fetched: list[str] = []  # the variable of each placeholder
        self.arguments: dict[fx.Node, Argument] = {}
        self.fixed_sizes: set[int] = {1, 0}
        self.all_fixed = False

    def admit(self, name: str, tensor: Tensor, is_argument: bool) -> Traced:
        constant, require = self._conditions.constant, self._conditions.require
        if not self._probing:
            plain = f"type({name}) in {constant(self._kinds)}"
            plain += f" and {name}.layout is {constant(torch.strided)} and not {name}.is_nested"
            strided = tensor.layout is torch.strided and not tensor.is_nested
            if type(tensor) not in self._kinds or not strided:
                require(f"not ({plain})")
                refuse("it has a tensor that is not a plain, dense one")
            require(f"{plain} and {name}.device == {constant(tensor.device)}")
            self._require_autocast(tensor.device.type)
        require(f"{name}.dtype is {constant(tensor.dtype)}")
        shape, steps = (tuple(map(example_size, each)) for each in (tensor.shape, tensor.stride()))
        if not is_argument:
            require(f"{name}.shape == {shape}")
            self.fixed_sizes.update(shape)
        with self._mode:
            device = "cpu" if self._probing else tensor.device
            value = torch.empty_strided(shape, steps, dtype=tensor.dtype, device=device)
        with self.graph.inserting_before():
            node = self.graph.placeholder(name)
        node.meta[EXAMPLE] = value
        self.fetched.insert(0, name)
        if is_argument:
            self.arguments[node] = Argument(name, value, set())
            require(f"{name}.ndim == {value.ndim}")
        return Traced(self, node)

    def _require_autocast(self, device: str) -> None:
        """The graph holds the dtypes that it gave."""
        if not torch.amp.is_autocast_available(device):
            return
        constant, require = self._conditions.constant, self._conditions.require
        enabled = torch.is_autocast_enabled(device)
        require(f"{constant(torch.is_autocast_enabled)}({device!r}) is {enabled}")
        if enabled:
            dtype = constant(torch.get_autocast_dtype(device))
            require(f"{constant(torch.get_autocast_dtype)}({device!r}) is {dtype}")

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        """Of a function, or of a method by its name."""
        nodes, named = fx.node.map_aggregate((args, kwargs), self.unwrapped)
        values, options = fx.node.map_arg((nodes, named), lambda node: node.meta[EXAMPLE])
        is_method = isinstance(target, str)
        with self._mode:
            result = (getattr(Tensor, target) if is_method else target)(*values, **options)
        if result is not None and not all(isinstance(r, Tensor) for r in tree_leaves(result)):
            refuse(f"it reads {getattr(target, '__name__', target)} of a tensor")
        kind = "call_method" if is_method else "call_function"
        return self._traced(self.graph.create_node(kind, target, nodes, dict(named)), result)

    def _traced(self, node: fx.Node, value: Any) -> Any:
        node.meta[EXAMPLE] = value
        if not isinstance(value, tuple | list):
            return None if value is None else Traced(self, node)
        if type(value) in (tuple, list):  # how many there are may depend on a size
            self.all_fixed |= "var_mean" not in str(node.target)
        item = partial(self.graph.call_function, operator.getitem)
        return type(value)([self._traced(item((node, i)), each) for i, each in enumerate(value)])

    def unwrapped(self, value: Any) -> Any:
        if type(value) is Traced:
            return value.node
        if type(value) is Sizes:
            return tuple(value)
        return value if is_constant(value) else refuse("it hands PyTorch an object of its own")

    def finish(self, result: Any) -> None:
        self.graph.output(tree_map(self.unwrapped, result))

    def size(self, node: fx.Node, axis: int) -> int:
        """From now on, the reading holds for this size only."""
        shape, source = node.meta[EXAMPLE].shape, node
        while before := cast_source(source):
            source = before
        if source in self.arguments:
            self.arguments[source].fixed_axes.add(range(len(shape))[axis])
        elif source.op != "placeholder":
            self.all_fixed = True
        return shape[axis]

    def require_forms(self) -> None:
        """A size may vary unless it is 1, is one of the layer's, or was read."""
        require, free = self._conditions.require, []
        for name, value, fixed in self.arguments.values():
            shape = self._conditions.variable(f"{name}.shape")
            for axis, size in enumerate(value.shape):
                if self.all_fixed or axis in fixed or size in self.fixed_sizes:
                    require(f"{shape}[{axis}] == {size}")
                else:
                    require(f"{shape}[{axis}] > 1")
                    free.append((f"{shape}[{axis}]", name, axis - value.ndim, size))
            if value.is_contiguous():
                require(f"{name}.is_contiguous()")
                continue
            steps = self._conditions.variable(f"{name}.stride()")
            require(f"not {name}.is_contiguous()")
            if self.all_fixed:
                require(f"{steps} == {value.stride()}")
            for outer, inner in itertools.pairwise(long_axes(value)):
                require(f"{steps}[{outer}] >= {steps}[{inner}]")
        for first, second in itertools.combinations(free, 2):
            if first[2:] == second[2:]:  # they line up in broadcasting
                require(f"{first[0]} == {second[0]}")


def is_constant(value: Any) -> bool:
    kind = type(value)
    if kind in (tuple, torch.Size):
        return all(map(is_constant, value))
    plain = (
        bool,
        int,
        float,
        str,
        range,
        torch.dtype,
        torch.device,
        torch.memory_format,
        torch.layout,
    )
    return value is None or value is ... or kind in plain


class Sizes:
    """A shape, which notes the sizes that are read."""

    def __init__(self, recorder: Recorder, node: fx.Node) -> None:
        self._size, self._axes = partial(recorder.size, node), range(node.meta[EXAMPLE].ndim)

    def __len__(self) -> int:
        return len(self._axes)

    def __getitem__(self, index: Any) -> Any:
        axes = self._axes[index]
        return torch.Size(map(self._size, axes)) if isinstance(axes, range) else self._size(axes)

    def __iter__(self) -> Iterator[int]:
        return iter(self[:])

    def __eq__(self, other: object) -> bool:
        return self[:] == other

    def __hash__(self) -> int:
        return hash(self[:])

    def __add__(self, other: Any) -> Any:
        return self[:] + other

    def __radd__(self, other: Any) -> Any:
        return other + self[:]


class Traced:
    __slots__ = "node", "recorder"
    node: fx.Node
    recorder: Recorder

    def __init__(self, recorder: Recorder, node: fx.Node) -> None:
        object.__setattr__(self, "recorder", recorder)
        object.__setattr__(self, "node", node)

    def __getattr__(self, name: str) -> Any:
        recorder, value = self.recorder, self.node.meta[EXAMPLE]
        if name in _FIXED + _FIXED_METHODS + _BY_SIZES:
            recorder.all_fixed |= name in _BY_SIZES
            return getattr(value, name)
        shape = Sizes(recorder, self.node)
        if name in ("shape", "size"):
            return (
                shape if name == "shape" else lambda dim=None: shape if dim is None else shape[dim]
            )
        if name in ("T", "mT", "data"):
            return recorder.call(getattr, self, name)
        if name in _READ_VALUES:
            refuse("it branches on the values of a tensor")
        # `register_hook`, `backward` and the like are no operators, and do more than a graph can.
        operators = hasattr(torch.ops.aten, name) and name != "retain_grad"
        if not (
            operators or name in ("float", "double", "half", "bfloat16", "type", "long", "bool")
        ):
            refuse(f"it reads `{name}` of a tensor")
        return partial(recorder.call, name, self)

    def __setattr__(self, name: str, value: Any) -> None:
        refuse(f"it sets `{name}` of a tensor")

    def __len__(self) -> int:
        return self.recorder.size(self.node, 0)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.unbind())

    def __hash__(self) -> int:
        return id(self)


def _operator(function: Any, reflected: bool) -> Callable[..., Any]:
    def method(self: Traced, *others: Any) -> Any:
        return self.recorder.call(function, *((*others, self) if reflected else (self, *others)))

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or"):
    setattr(Traced, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), True))
    for _form in (f"__{_name}__", f"__i{_name}__"):
        setattr(Traced, _form, _operator(getattr(operator, _form), False))
for _name in ("neg", "invert", "getitem", "setitem", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Traced, f"__{_name}__", _operator(getattr(operator, _name), False))
for _name in _READ_VALUES[3:]:
    setattr(Traced, _name, lambda _: refuse("it branches on the values of a tensor"))
