"""The ONNX standard's own node tests for the five normalization operators."""

import warnings

import numpy as np
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.helper import get_attribute_value

import normkit as nk


def trailing(x, axis):
    """ONNX normalizes over `axis` and every axis after it."""
    return tuple(range(axis % x.ndim, x.ndim))


def layer_norm(x, weight, bias, axis=-1, epsilon=1e-5):
    axes = trailing(x, axis)
    y, saved = nk.layer_norm_forward(x, weight, bias, axis=axes, eps=epsilon)
    mean, rstd = saved.moments.mean, 1 / np.sqrt(saved.moments.var + epsilon)
    return y, np.expand_dims(mean, axes), np.expand_dims(rstd, axes)


def rms_norm(x, weight, axis=-1, epsilon=1e-5):
    return (nk.rms_norm(x, weight, axis=trailing(x, axis), eps=epsilon),)


def batch_norm(x, weight, bias, mean, var, epsilon=1e-5, momentum=0.9, training_mode=0):
    if not training_mode:
        return (nk.batch_norm(x, weight, bias, mean=mean, var=var, eps=epsilon),)
    y, saved = nk.batch_norm_forward(x, weight, bias, eps=epsilon)
    return y, *nk.update_running(mean, var, saved.moments, momentum=1 - momentum, unbiased=False)


def group_norm(x, weight, bias, num_groups, epsilon=1e-5):
    return (nk.group_norm(x, num_groups, weight, bias, eps=epsilon),)


def instance_norm(x, weight, bias, epsilon=1e-5):
    return (nk.instance_norm(x, weight, bias, eps=epsilon),)


OPERATORS = {
    "LayerNormalization": layer_norm,
    "RMSNormalization": rms_norm,
    "BatchNormalization": batch_norm,
    "GroupNormalization": group_norm,
    "InstanceNormalization": instance_norm,
}

# Loading builds every operator's cases, and some of those overflow on purpose.
with warnings.catch_warnings(action="ignore"):
    CASES = [
        case
        for case in load_model_tests(kind="node")
        if len(case.model.graph.node) == 1 and case.model.graph.node[0].op_type in OPERATORS
    ]


def test_every_operator_has_cases():
    assert {case.model.graph.node[0].op_type for case in CASES} == OPERATORS.keys()
    assert len(CASES) >= 47


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node(case):
    (node,) = case.model.graph.node
    attributes = {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}
    ((inputs, outputs),) = case.data_sets
    results = OPERATORS[node.op_type](*inputs, **attributes)
    assert results[0].dtype == outputs[0].dtype
    for result, expected in zip(results, outputs, strict=True):
        assert result.shape == expected.shape
        np.testing.assert_allclose(result, expected, rtol=case.rtol, atol=case.atol)
