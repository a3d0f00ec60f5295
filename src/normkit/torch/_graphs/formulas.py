"""Norms that are written out in elementary operations.

Each step has to be the very one that the formula has. Whatever else a graph does to a statistic,
such as clamping or detaching it, ends the search.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import Any

from torch.fx import Node

from normkit._core.operands import Inputs
from normkit._core.options import Options
from normkit.torch._graphs.match import Match, Operand
from normkit.torch._graphs.nodes import (
    call_of,
    cast_source,
    example,
    holds,
    is_floats,
    is_number,
    other_operand,
    readers,
    same,
)


class NoNormError(Exception):
    """Says how something that looks like a norm differs from one."""


def is_root(node: Node) -> bool:
    return _power(node) in (0.5, -0.5)


def _power(node: Any) -> Any:
    call = call_of(node)
    if not call.arguments or not is_floats(call.arguments.get("input")):
        return None
    if call.name == "pow":
        return exponent if type(exponent := call.arguments["exponent"]) in (int, float) else None
    return {"sqrt": 0.5, "rsqrt": -0.5, "square": 2, "reciprocal": -1}.get(call.name)


def _operands(node: Any, name: str) -> list[tuple[Any, Any]]:
    """Those of a binary operation, in each order that gives the same result."""
    arguments = call_of(node).of(name)
    pair = arguments.get("input"), arguments.get("other")
    return [pair, pair[::-1]][: bool(arguments) * (2 if name in ("add", "mul") else 1)]


def _sole_reader(node: Node) -> Node | None:
    return users[0] if len(users := readers(node)) == 1 else None


def match_formula(root: Node, taken: set[Node]) -> Match | None:
    """None if the root has nothing to do with a statistic. `taken` has other matches' nodes."""
    search = _Search(taken)
    match = search.match(root)
    # A copy that something else reads may also be changed, so it is x in place of its source.
    shared = set(search.casts).difference(match.nodes, [match.inputs.x]) if match else set()
    return match_formula(root, taken | shared) if shared else match


class _Search:
    def __init__(self, taken: Container[Node]) -> None:
        self._taken = taken
        self._nodes: list[Node] = []  # that only the formula may read
        self.casts: list[Node] = []  # of x
        self._keeps_x = False

    def match(self, root: Node) -> Match | None:
        inside = self._uncast(call_of(root).arguments["input"])
        sums = [(v, eps) for v, eps in _operands(inside, "add") if is_number(eps)]
        if not sums or not is_floats(sums[0][0]):
            if _has_statistic(inside):
                raise NoNormError("it does not add eps, and only that, under the root")
            return None
        variance, eps = sums[0]
        if not isinstance(eps, Node) and not eps > 0:
            raise NoNormError(f"its eps is {eps}")
        self._nodes += [inside, root]
        factor, divides = self._factor(root)
        if _has_statistic(variance):
            return self._by_own_statistics(self._uncast(variance), eps, factor, divides)
        return self._by_given_statistics(variance, eps, factor, divides)

    def _uncast(self, node: Any) -> Any:
        while node not in self._taken and (source := cast_source(node)):
            self._nodes.append(node)
            node = source
        return node

    def _source(self, node: Any) -> Any:
        """Before any casts that lose nothing."""
        while node not in self._taken and (source := cast_source(node)):
            if not holds(example(node).dtype, example(source).dtype):
                break
            self.casts.append(node)
            node = source
        return node

    def _factor(self, root: Node) -> tuple[Node, bool]:
        """The last node that is the root or its inverse, and whether it is the former."""
        factor, divides = root, _power(root) > 0
        while user := _sole_reader(factor):
            if _power(user) == -1 or _operands(user, "div") in ([(1, factor)], [(1.0, factor)]):
                divides = not divides
            elif cast_source(user) is not factor:
                break
            self._nodes.append(factor := user)
        return factor, divides

    def _scaled(self, factor: Node, divides: bool) -> tuple[Any, Any]:
        """The node that applies the factor, and what to."""
        user = _sole_reader(factor)
        pairs = _operands(user, "div" if divides else "mul")
        return user, next((first for first, second in pairs if second is factor), None)

    def _by_own_statistics(self, variance: Node, eps: Any, factor: Node, divides: bool) -> Match:
        x, axes, centers = self._variance(variance)
        result, scaled = self._scaled(factor, divides)
        for value, weight, product in self._products(scaled):
            before = len(self._nodes)
            if value is not None and self._deviation(value, axes) == (x, centers):
                self._nodes += product
                order = tuple(range(example(x).ndim))
                options = Options("layer_norm" if centers else "rms_norm", axes, eps)
                steps: Any = () if weight is None else (("mul", Operand(weight, order)),)
                keeps = self._keeps_x
                return Match(options, Inputs(x), self._all(x, result), keeps_x=keeps, steps=steps)
            del self._nodes[before:]
        raise NoNormError("it does not divide the very tensor that it measured by that root alone")

    def _products(self, node: Any) -> Iterator[tuple[Any, Any, list[Node]]]:
        """The ways to read a node as a value times a weight, with the nodes that this takes."""
        yield node, None, []
        for value, weight in _operands(node, "mul"):
            if is_floats(value) and is_floats(weight):
                yield value, weight, [node]

    def _variance(self, node: Node) -> tuple[Node, tuple[int, ...], bool]:
        """The x and the axes of a variance or a mean square, and whether it is the former."""
        self._nodes.append(node)
        if arguments := call_of(node).of("var") or self._half_of_var_mean(node, 0):
            if arguments.get("unbiased") is not False and arguments.get("correction") != 0:
                raise NoNormError("its variance is the unbiased one")
            x = self._source(arguments["input"])
            self._keeps_x = _shares_memory(x, arguments["input"])
            return x, _axes(arguments), True
        if arguments := call_of(node).of("mean"):
            axes, square = _axes(arguments), self._uncast(arguments["input"])
            self._nodes.append(square)
            twice = [first for first, second in _operands(square, "mul") if first is second]
            if twice or _power(square) == 2:
                squared = call_of(square).arguments["input"]
                x, centers = self._deviation(squared, axes)
                self._keeps_x = _shares_memory(x, squared)
                return x, axes, centers
        raise NoNormError("what it takes the root of is no plain variance or mean square")

    def _half_of_var_mean(self, node: Node, index: int) -> dict[str, Any]:
        item = call_of(node).of("getitem")
        if item.get("index") != index or not (arguments := call_of(item["input"]).of("var_mean")):
            return {}
        unread = [user for user in item["input"].users if not user.users]
        self._nodes += [item["input"], *unread]
        return arguments

    def _deviation(self, node: Any, axes: tuple[int, ...]) -> tuple[Any, bool]:
        """x and True if the node is `x - mean(x)`, and otherwise the node as x."""
        node, before = self._source(node), len(self._nodes)
        for value, mean in _operands(node, "sub"):
            mean = self._uncast(mean)
            arguments = call_of(mean).of("mean") or self._half_of_var_mean(mean, 1)
            if arguments and _axes(arguments, strict=False) == axes:
                x = self._source(value)
                if self._source(arguments["input"]) is x:
                    self._nodes += [mean, node]
                    return x, True
        del self._nodes[before:]
        return node, False

    def _by_given_statistics(self, var: Node, eps: Any, factor: Node, divides: bool) -> Any:
        user, scaled = self._scaled(factor, divides)
        if user is None or not is_floats(scaled):
            return None
        for x, mean, weight, bias, nodes in self._frozen_forms(user, scaled):
            given = [each for each in (mean, var, weight, bias) if each is not None]
            if not (is_floats(x) and all(_is_for_each_channel(each, example(x)) for each in given)):
                raise NoNormError("its statistics do not have one value for each channel")
            if example(mean).requires_grad or example(var).requires_grad:
                return None
            self._nodes += nodes[:-1]
            inputs = Inputs(x, weight, bias, mean=mean, var=var)
            options, nodes = Options("batch_norm", 1, eps), self._all(x, nodes[-1])
            return Match(options, inputs, nodes, keeps_x=False, frozen=True)
        return None

    def _frozen_forms(self, scale: Node, scaled: Node) -> Iterator[tuple[Any, ...]]:
        """`(x - mean) * factor`, or `x * scale + (bias - mean * scale)` with a weight in scale."""
        for x, mean in _operands(scaled, "sub"):
            yield x, mean, None, None, [scaled, scale]
        for product in readers(scale):
            result = _sole_reader(product)
            shift = other_operand(result, "add", product)
            for bias, offset in _operands(shift, "sub"):
                x, mean = (other_operand(each, "mul", scale) for each in (product, offset))
                if mean is not None:
                    yield x, mean, scaled, bias, [scale, product, offset, shift, result]

    def _all(self, x: Node, result: Node) -> tuple[Node, ...]:
        nodes = dict.fromkeys(node for node in self._nodes if node is not result)
        if not is_floats(x) or not is_floats(result):
            raise NoNormError("the kernels do not take its input")
        floats = [example(node).dtype for node in (*nodes, result) if is_floats(node)]
        if not all(holds(dtype, example(x).dtype) for dtype in floats):
            raise NoNormError("it rounds a statistic to fewer digits than its input has")
        if not same(example(result).shape, example(x).shape):
            raise NoNormError("its result has another shape than its input")
        for cast in sorted(set(self.casts) - {x}, reverse=True):
            if all(user in nodes or user is result for user in cast.users):
                nodes[cast] = None
        for node in nodes:
            if any(user not in nodes and user is not result for user in node.users):
                raise NoNormError("something else reads one of its intermediate values")
            # Its first operand is then gone, for the formula's other steps or for the caller.
            if call_of(node).in_place and not _spends_own_value(node, nodes):
                raise NoNormError("it changes its input in place")
        if call_of(result).in_place and not _spends_own_value(result, nodes):
            raise NoNormError("it changes its input in place")
        return *nodes, result


def _spends_own_value(node: Node, nodes: Container[Node]) -> bool:
    """Whether an in-place node overwrites only what no later node reads."""
    value: Any = node.args[0]
    while value in nodes and all(user <= node for user in value.users):
        source = cast_source(value)
        if source is None or not _shares_memory(source, value):
            return True
        value = source
    return False


def _shares_memory(first: Node, second: Node) -> bool:
    return example(first).untyped_storage() is example(second).untyped_storage()


def _has_statistic(node: Any, depth: int = 3) -> bool:
    if not isinstance(node, Node) or not depth:
        return False
    if call_of(node).name in ("mean", "sum", "var", "var_mean"):
        return True
    depth -= cast_source(node) is None
    return any(_has_statistic(each, depth) for each in node.all_input_nodes[:1])


def _axes(arguments: dict[str, Any], strict: bool = True) -> tuple[int, ...]:
    given, value = arguments.get("dim"), example(arguments["input"])
    axes = given if isinstance(given, tuple | list) else [given]
    plain = axes and all(type(axis) is int for axis in axes) and value.ndim
    if plain and arguments.get("keepdim") is True:
        return tuple(sorted(axis % value.ndim for axis in axes))
    if strict:
        raise NoNormError("it takes its statistic without keepdim=True or without fixed axes")
    return ()


def _is_for_each_channel(node: Any, x: Any) -> bool:
    if not is_floats(node) or x.ndim < 2:
        return False
    shape = example(node).shape
    expected = 1, x.shape[1], *[1] * (x.ndim - 2)
    return same(shape, expected) or same(shape, expected[1:])
