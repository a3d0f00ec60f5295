"""ONNX Runtime, which serves inference: no backward pass, dropout or masked statistics."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidGraph
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

from ..worker import Way
from ..workloads import EPS, NEGATIVE_SLOPE


class Graph:
    def __init__(self):
        self.nodes, self.constants = [], []

    def add(self, operator, *inputs, outputs=None, **attributes):
        """Append a node, and return its first output's name. Arrays become constants."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        outputs = outputs or [f"value{len(self.nodes)}"]
        self.nodes.append(helper.make_node(operator, names, outputs, **attributes))
        return outputs[0]

    def session(self, feeds, results):
        def declared(name, array):
            element = helper.np_dtype_to_tensor_dtype(array.dtype)
            return helper.make_tensor_value_info(name, element, array.shape)

        inputs = [declared(name, array) for name, array in feeds.items()]
        outputs = [declared(name, feeds["x"]) for name in results]
        graph = helper.make_graph(self.nodes, "norm", inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=11)
        return onnxruntime.InferenceSession(model.SerializeToString())

    def _constant(self, array):
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(array), name))
        return name


def sessions(workload, inputs, dy, backward):
    masked_statistics = workload.mask and workload.over_channels and not workload.given
    if backward or workload.dropout or masked_statistics or workload.dtype == "bfloat16":
        return
    onnxruntime.set_default_logger_severity(3)
    feeds = {name: inputs[name] for name in ("x", "residual", "skip") if name in inputs}
    if workload.mask:
        feeds["mask"] = inputs["mask"].astype(workload.dtype)
    results = ["y", "total"] if workload.add else ["y"]
    ones, zeros = (np.full(workload.features, value, workload.dtype) for value in (1, 0))
    # ONNX Runtime merges equal constants, and training overwrites the mean and variance in place.
    constants = {"weight": ones, "bias": zeros, "mean": 2 * ones, "var": 3 * ones} | inputs

    builders = {"batch": [_batch], "group": [_group], "instance": [_group]}
    for build in [_skip, _rows] if workload.add else builders.get(workload.norm, [_rows]):
        graph = Graph()
        y = _epilogue(graph, workload, build(graph, workload, constants))
        graph.add("Identity", graph.add("Mul", y, "mask") if workload.mask else y, outputs=["y"])
        try:
            session = graph.session(feeds, results)
        except (NoKernel, InvalidGraph):
            if workload.dtype == "float32":
                raise
            continue
        yield Way(
            lambda run=session.run: run(results, feeds),
            lambda arrays: dict(zip(results, arrays, strict=True)),
        )


def _epilogue(graph, workload, z):
    z = graph.add("Add", z, "skip") if workload.skip else z
    match workload.activation:
        case "relu":
            return graph.add("Relu", z)
        case "relu6":
            return graph.add("Clip", z, *np.array([0, 6], workload.dtype))
        case "leaky_relu":
            return graph.add("LeakyRelu", z, alpha=NEGATIVE_SLOPE)
        case "silu":
            return graph.add("Mul", z, graph.add("Sigmoid", z))
        case "gelu":
            return graph.add("Gelu", z)
        case "gelu_tanh":
            return graph.add("Gelu", z, approximate="tanh")
        case "hardswish":
            return graph.add("HardSwish", z)
    return z


def _parameters(workload, constants):
    return [constants["weight"]] + [constants["bias"]] * (workload.norm != "rms")


def _skip(graph, workload, constants):
    operator = f"Skip{'Simplified' * (workload.norm == 'rms')}LayerNormalization"
    inputs = "x", "residual", *_parameters(workload, constants)
    outputs = ["normalized", "", "", "total"]
    return graph.add(operator, *inputs, outputs=outputs, domain="com.microsoft", epsilon=EPS)


def _rows(graph, workload, constants):
    operator = "RMSNormalization" if workload.norm == "rms" else "LayerNormalization"
    x = graph.add("Add", "x", "residual", outputs=["total"]) if workload.add else "x"
    x = _move_axis(graph, workload, x, workload.axis, -1)
    y = graph.add(operator, x, *_parameters(workload, constants), epsilon=EPS)
    return _move_axis(graph, workload, y, -1, workload.axis)


def _batch(graph, workload, constants):
    weight, bias, mean, var = (constants[name] for name in ("weight", "bias", "mean", "var"))
    if workload.given and workload.axis == -1:
        scale = weight / np.sqrt(var + EPS)
        return graph.add("Add", graph.add("Mul", "x", scale), bias - mean * scale)
    x = _move_axis(graph, workload, "x", workload.axis, 1)
    training = {} if workload.given else {"training_mode": 1, "outputs": ["h", "mean", "var"]}
    y = graph.add("BatchNormalization", x, weight, bias, mean, var, epsilon=EPS, **training)
    return _move_axis(graph, workload, y, 1, workload.axis)


def _group(graph, workload, constants):
    """As PyTorch exports it: instance norm over each group, then the scale and shift."""
    x = _move_axis(graph, workload, "x", workload.axis, 1)
    weight, bias = constants["weight"], constants["bias"]
    if workload.norm == "instance":
        y = graph.add("InstanceNormalization", x, weight, bias, epsilon=EPS)
        return _move_axis(graph, workload, y, 1, workload.axis)
    grouped = graph.add("Reshape", x, [0, workload.groups, -1])
    unit = (np.full(workload.groups, value, workload.dtype) for value in (1, 0))
    y = graph.add("InstanceNormalization", grouped, *unit, epsilon=EPS)
    y = graph.add("Reshape", y, graph.add("Shape", x))
    if workload.parameters:
        along = (-1, workload.features, *[1] * (len(workload.shape) - 2))
        y = graph.add("Add", graph.add("Mul", y, weight.reshape(along)), bias.reshape(along))
    return _move_axis(graph, workload, y, 1, workload.axis)


def _move_axis(graph, workload, value, source, destination):
    order = list(range(len(workload.shape)))
    order.insert(destination % len(workload.shape), order.pop(source))
    return value if order == sorted(order) else graph.add("Transpose", value, perm=order)
