"""Runs a contract case on JAX arrays, through a transformation that should change no result."""

import math
import re

import jax
import numpy as np

import normkit as nk
from tests.reference import assert_within_bounds

ARRAYS = "x", "weight", "bias", "residual", "skip", "mask", "mean", "var"
CONSTANTS = "mask", "mean", "var"


def mesh(kind="Auto", **sizes):
    kinds = (getattr(jax.sharding.AxisType, kind),) * len(sizes)
    return jax.make_mesh((*sizes.values(),), (*sizes,), kinds, devices=jax.devices("cpu"))


def parts(case):
    """The case's function of a dict of arrays and of further options, and that dict."""
    arrays = {k: v for k, v in case.inputs().items() if k in ARRAYS and v is not None}
    options = {k: v for k, v in case.inputs().items() if k not in ARRAYS}
    return lambda a, **more: getattr(nk, case.norm)(**a, **options | more), arrays


def with_gradients(function):
    """From the arrays and the results' gradients to all results, by the reference's names."""

    def step(arrays, upstream):
        constants = {name: a for name, a in arrays.items() if name in CONSTANTS}
        moving = {name: a for name, a in arrays.items() if name not in CONSTANTS}
        result, pull = jax.vjp(lambda moving: function(moving | constants), moving)
        results = dict(zip(("y", "total"), jax.tree.leaves(result), strict=False))
        return results | {f"d{name}": g for name, g in pull(upstream)[0].items()}

    return jax.jit(step)


def upstream(case):
    return case.dy if case.residual is None else (case.dy, case.dtotal)


def assert_right(case, results):
    results = jax.tree.map(np.asarray, results)
    assert_within_bounds(case.expected(results.get("total"), results["y"]), **results)


def largest_exchange(compiled):
    """The most elements in any array that a collective gives."""
    collective = r"= (.*) (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)\("
    types = " ".join(re.findall(collective, compiled.as_text()))
    shapes = re.findall(r"\[([\d,]*)\]", types)
    return max((math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes), default=0)
