"""What users stored with a release opens whole in every later one.

Each `format_` folder was written by the code of its time, so its files are never made anew.
"""

import io
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import normkit as nk
import normkit.torch as nkt

FORMAT_1 = Path(__file__).with_name("format_1")
X = np.sin(np.arange(72, dtype=np.float32)).reshape(3, 4, 6) * 3 + 1
LAYERS = {
    "layer": lambda: nk.LayerNorm(6),
    "rms": lambda: nk.RMSNorm(6),
    "batch": lambda: nk.BatchNorm(4),
    "group": lambda: nk.GroupNorm(2, 4),
    "instance": lambda: nk.InstanceNorm(4, affine=True, track_running_stats=True),
}


class Subclass(nn.LayerNorm):
    pass


def arrays(name):
    with np.load(FORMAT_1 / f"{name}.npz") as file:
        return dict(file)


def unpickled(name):
    return pickle.loads((FORMAT_1 / f"{name}.pickle").read_bytes())


def gradients():
    return nk.backward(X**2, nk.layer_norm_forward(X, X[0, 0])[1])


@pytest.mark.parametrize("name", LAYERS)
def test_a_state_dict(name):
    layer = LAYERS[name]()
    layer.load_state_dict(arrays(name))
    np.testing.assert_equal(layer.state_dict(), arrays(name))
    np.testing.assert_allclose(layer.eval()(X), arrays("results")[name], atol=1e-5)


def test_a_pickled_layer():
    layer = unpickled("layer")
    np.testing.assert_allclose(layer(X), arrays("results")["batch"], atol=1e-5)
    layer.train()(X)
    assert layer.num_batches_tracked == arrays("batch")["num_batches_tracked"] + 1


def test_pickled_moments():
    merged = unpickled("moments").merge(nk.moments(X + 1e4, (0, 2)))
    np.testing.assert_allclose(merged.var, (X + 1e4).astype(float).var((0, 2)), rtol=1e-6)
    np.testing.assert_array_equal(merged.count, 36)


def test_pickled_gradients():
    stored, expected = unpickled("gradients"), gradients()
    assert (type(stored), stored.bias, stored.residual) == (nk.Gradients, None, None)
    np.testing.assert_allclose(stored.x, expected.x, atol=1e-4)
    np.testing.assert_allclose(stored.weight, expected.weight, atol=1e-4)


def test_a_pickled_model(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "Subclass", Subclass, raising=False)
    model = torch.load(FORMAT_1 / "model.pt", weights_only=False)
    assert list(nkt.report(model).values()) == ["swapped"] * 7
    assert isinstance(model[3], Subclass)
    y = model(torch.tensor(X)).detach()
    np.testing.assert_allclose(y, arrays("results")["model"], atol=1e-4)


def test_weights_only_loads_with_the_public_classes_allowed():
    public = [nn.Sequential, nkt.LayerNorm, nkt.BatchNorm1d, nkt.SyncBatchNorm, nk.Moments]
    with torch.serialization.safe_globals(public):
        model = torch.load(FORMAT_1 / "plain_model.pt", weights_only=True)
        moments = torch.load(FORMAT_1 / "moments.pt", weights_only=True)
    assert list(map(type, model)) == [nkt.LayerNorm, nkt.BatchNorm1d, nkt.SyncBatchNorm]
    np.testing.assert_array_equal(model[0].weight.detach(), np.ones(6))
    np.testing.assert_allclose(moments.var, X.astype(float).var((0, 2)), rtol=1e-6)


def test_exported_programs():
    x = torch.tensor(X, requires_grad=True)
    y = torch.export.load(FORMAT_1 / "program.pt2").module()(x)
    np.testing.assert_allclose(y.detach(), arrays("results")["model"], atol=1e-4)
    y.square().sum().backward()
    assert x.grad.isfinite().all() and x.grad.any()

    # It calls add_layer_norm_forward with dropout, and then backward.
    step, x = torch.export.load(FORMAT_1 / "backward.pt2"), x.detach()
    assert "normkit.norm_backward" in str(step.graph)
    results = step.module()(x, x.cos(), x[0, 0].clone(), x[1, 1].clone())
    for result, expected in zip(results, arrays("backward").values(), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-4)


def test_a_new_operand_extends_the_operators_at_their_ends():
    """So the arguments and results that stored programs use keep their places."""
    code = f"""
import sys
from types import ModuleType

for name in ("normkit", "normkit.torch"):  # their __init__ would read the table
    sys.modules[name] = package = ModuleType(name)
    package.__path__ = ["/".join([{str(Path(nk.__file__).parents[1])!r}, *name.split(".")])]
import normkit._core.operands as table

x, *others = table.INPUTS
table.INPUTS = x, x._replace(name="later"), *others
table.GRADIENTS += (x._replace(name="later").gradient,)
from normkit.torch._schema import SCHEMAS

print(*SCHEMAS, sep="\\n")
"""
    printed = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    stored = (FORMAT_1 / "schemas.txt").read_text().splitlines()
    for old, new in zip(stored, printed.stdout.splitlines(), strict=True):
        old_arguments, old_results, new_arguments, new_results = (
            side.split(", ") for schema in (old, new) for side in re.findall(r"\((.*?)\)", schema)
        )
        assert new_arguments[: len(old_arguments)] == old_arguments
        assert new_results[: len(old_results)] == old_results
        added = new_arguments[len(old_arguments) :]
        assert "Tensor? later=None" in added and all("=" in each for each in added)


def converted_model():
    kinds = [getattr(nkt, name) for name in nkt.__all__ if "Norm" in name and name != "GroupNorm"]
    return nkt.convert(nn.Sequential(nn.GroupNorm(2, 4), Subclass(6), *(kind(4) for kind in kinds)))


def used(layer):
    layer(X)
    return layer


@pytest.mark.parametrize(
    "make",
    [
        lambda: nk.moments(X, 0),
        gradients,
        lambda: [used(make()) for make in LAYERS.values()],
        converted_model,
    ],
    ids=["moments", "gradients", "layers", "model"],
)
def test_new_pickles_name_only_what_is_public(make):
    found = set()

    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            found.add(f"{module}.{name}")
            return super().find_class(module, name)

    value = make()
    assert repr(Watching(io.BytesIO(pickle.dumps(value))).load()) == repr(value)
    ours = {name for name in found if name.startswith("normkit")}
    assert ours and not {name for name in ours if "._" in name}
