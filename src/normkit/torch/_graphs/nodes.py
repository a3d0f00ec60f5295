"""What a node computes, in one spelling for functions, methods, operators and in-place forms."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node

from normkit._core.backend import FLOAT_NAMES

EXAMPLE = "example_value"  # Dynamo's key in a node's `meta`
OWN = "normkit"  # in the `meta` of a call that takes options, inputs and running statistics
_FLOATS = frozenset(getattr(torch, name) for name in FLOAT_NAMES)
_CASTS = "float", "double", "half", "bfloat16"
# A call with any other argument, such as `alpha` or `out`, is not understood.
_PARAMETERS = {
    **dict.fromkeys(("add", "sub", "mul", "div", "type_as"), "input other"),
    **dict.fromkeys(("sqrt", "rsqrt", "square", "reciprocal", "contiguous", *_CASTS), "input"),
    **dict.fromkeys(("relu", "relu6", "silu", "hardswish"), "input inplace"),
    **dict.fromkeys(("var", "var_mean"), "input dim unbiased keepdim correction"),
    **dict.fromkeys(("dropout", "dropout1d", "dropout2d", "dropout3d"), "input p training inplace"),
    "pow": "input exponent",
    "mean": "input dim keepdim",
    "getitem": "input index",
    "to": "input target dtype device",
    "type": "input dtype",
    "transpose": "input dim0 dim1",
    "movedim": "input source destination",
    "permute": "input dims",
    "hardtanh": "input min_val max_val inplace",
    "leaky_relu": "input negative_slope inplace",
    "gelu": "input approximate",
    "layer_norm": "input normalized_shape weight bias eps cudnn_enable",
    "rms_norm": "input normalized_shape weight eps",
    "group_norm": "input num_groups weight bias eps cudnn_enabled",
    "batch_norm": "input running_mean running_var weight bias training momentum eps",
    "instance_norm": "input running_mean running_var weight bias use_input_stats momentum eps",
}
_SYNONYMS = {
    **{"truediv": "div", "divide": "div", "true_divide": "div"},
    **{"multiply": "mul", "subtract": "sub", "swapaxes": "transpose", "moveaxis": "movedim"},
    **{"axis": "dim", "keepdims": "keepdim"},
}
# These take their arguments in another order than their namesakes in `functional`.
_REORDERED = torch.batch_norm, torch.instance_norm
_ASSIGNMENTS = frozenset(
    f"i{name}"
    for name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
)


class Call(NamedTuple):
    name: str  # empty unless the function is PyTorch's or Python's
    arguments: dict[str, Any]  # empty unless all are understood
    in_place: bool = False  # it changes its first argument

    def of(self, *names: str) -> dict[str, Any]:
        return self.arguments if self.name in names else {}


def call_of(node: Any) -> Call:
    if not isinstance(node, Node) or not (name := _name(node)):
        return Call("", {})
    if name.startswith("__"):
        name = name.strip("_")
    in_place = name in (*_ASSIGNMENTS, "setitem") or (
        name.endswith("_") and name not in ("and_", "or_", "not_", "is_")
    )
    name = name[1:] if name in _ASSIGNMENTS else name.rstrip("_")
    name = _SYNONYMS.get(name, name)
    given = node.args
    if name == "permute" and len(given) > 1 and isinstance(given[1], int):
        given = given[0], given[1:]
    parameters = _PARAMETERS.get(name, "").split()
    arguments = dict(zip(parameters, given, strict=False))
    arguments |= {_SYNONYMS.get(key, key): value for key, value in node.kwargs.items()}
    # PyTorch's layers pass `inplace` by position too.
    in_place |= bool(arguments.get("inplace")) or bool(
        getattr(F, name, None) is node.target and not parameters and given and given[-1] is True
    )
    understood = len(given) <= len(parameters) and set(arguments) <= set(parameters)
    return Call(name, arguments if understood else {}, in_place)


def _name(node: Node) -> str:
    if node.op == "call_method":
        return str(node.target)
    name = getattr(node.target, "__name__", "")
    spaces = torch, F, operator, torch._C._nn
    known = node.op == "call_function" and any(vars(s).get(name) is node.target for s in spaces)
    return name if known and node.target not in _REORDERED else ""


def example(node: Any) -> Any:
    return node.meta.get(EXAMPLE) if isinstance(node, Node) else node


def is_floats(node: Any) -> bool:
    """Whether it is a plain tensor that the kernels take."""
    value = example(node)
    return (
        type(value) is FakeTensor
        and value.dtype in _FLOATS
        and value.layout is torch.strided
        and not value.is_nested
        and value.device.type in (("cpu",) if torch.version.hip else ("cpu", "cuda"))
    )


def is_number(value: Any) -> bool:
    return type(example(value)) in (int, float, torch.SymFloat)


def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return torch.promote_types(wide, narrow) == wide


def same(first: Any, second: Any) -> bool:
    """Whether two shapes are equal for every input that the graph serves."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # loads SymPy

    return len(first) == len(second) and all(
        statically_known_true(a == b) for a, b in zip(first, second, strict=True)
    )


def same_layout(first: Any, second: Any) -> bool:
    """Whether two tensors of one shape have their axes in the same order in memory."""
    return long_axes(first) == long_axes(second)


def example_size(size: Any) -> int:
    """A size or stride while tracing. Unlike `int`, this does not tie the graph to its value."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    return 2**20 if size.node.hint is None else int(size.node.hint)  # None depends on data


def long_axes(tensor: Any) -> list[int]:
    """Those of more than one element, the outermost first."""
    steps = [*map(example_size, tensor.stride())]
    axes = [axis for axis, size in enumerate(tensor.shape) if not same([size], [1])]
    return sorted(axes, key=lambda axis: -steps[axis])


def asks_size(node: Node) -> bool:
    return call_of(node).name in ("size", "numel") or (
        node.target is getattr and node.args[1] == "shape"
    )


def readers(node: Node) -> list[Node]:
    """The users that look at its values."""
    return [user for user in node.users if not asks_size(user)]


def is_kept_by_layer(node: Node) -> bool:
    """Whether a convolution or a linear layer reads it, and so keeps it for backward."""
    return any(call_of(user).name.startswith(("conv", "linear")) for user in node.users)


def cast_source(node: Any) -> Node | None:
    """The tensor whose values a node passes on, perhaps in another float dtype."""
    call = call_of(node)
    dropout = call.of("dropout")
    passes = dropout and (dropout.get("training") is False or dropout.get("p") == 0)
    source = (dropout if passes else call.of("to", "type", "type_as", *_CASTS)).get("input")
    if is_floats(source) and is_floats(node) and example(source).device == example(node).device:
        return source
    return None


def permutation(node: Any) -> tuple[int, ...] | None:
    """If a node only reorders axes: for each of its own, the axis of its input."""
    call = call_of(node)
    arguments = call.of("permute", "transpose", "movedim")
    if not arguments or call.in_place or not is_floats(node):
        return None
    _, *numbers = arguments.items()
    # Each axis of this tensor is known by its size.
    probe = torch.empty([*range(example(node).ndim)], device="cpu")
    try:
        return tuple(getattr(probe, call.name)(**dict(numbers)).shape)
    except TypeError:  # the graph computes an axis
        return None


def inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(order.index, range(len(order))))


def other_operand(node: Any, name: str, operand: Node) -> Any:
    """Of a sum or a product, unless it changes that other one in place."""
    call = call_of(node)
    first, second = (call.of(name).get(key) for key in ("input", "other"))
    if first is operand:
        return None if second is operand else second
    return first if second is operand and not call.in_place else None
