"""Each docs/examples/name.py prints what name.txt holds, and the two models are right."""

import re
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

FOLDER = Path(__file__).parents[2] / "docs" / "examples"


def needs_gpu(path):
    return bool(re.search(r"import cupy|\.cuda\b|[\"']cuda[\"':]", path.read_text("utf-8")))


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(
            path,
            id=path.stem,
            marks=[pytest.mark.gpu] * needs_gpu(path),
        )
        for path in sorted(FOLDER.glob("*.py"))
    ],
)
@pytest.mark.thorough
def test_output(path, tmp_path):
    if needs_gpu(path) and not (find_spec("cupy") and __import__("cupy").is_available()):
        pytest.skip("needs CuPy and a CUDA device")
    command = [sys.executable, "-W", "error::RuntimeWarning", path]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout == path.with_suffix(".txt").read_text("utf-8")


@pytest.fixture
def encoder():
    rng = np.random.default_rng(0)
    layer = runpy.run_path(FOLDER / "encoder_layer.py")["EncoderLayer"](16, 4, 32, 0.0, rng)
    for parameter in layer.parameters.values():
        parameter += rng.normal(0, 0.2, parameter.shape)
    return layer, *rng.normal(size=(2, 3, 7, 16))


def test_encoder_layer_matches_pytorch(encoder):
    torch = pytest.importorskip("torch")
    layer, x, dy = encoder
    theirs = torch.nn.TransformerEncoderLayer(16, 4, 32, 0.0, batch_first=True).double()
    theirs.load_state_dict({key: torch.tensor(value) for key, value in layer.parameters.items()})
    leaf = torch.tensor(x, requires_grad=True)
    y = theirs(leaf)
    y.backward(torch.tensor(dy))

    ours = {"y": layer(x), "dx": layer.backward(dy)} | layer.gradients
    expected = {"y": y, "dx": leaf.grad} | {key: p.grad for key, p in theirs.named_parameters()}
    torch.testing.assert_close(
        {key: torch.tensor(value) for key, value in ours.items()}, expected, rtol=0, atol=1e-12
    )


def test_encoder_layer_gradient_with_dropout(encoder):
    layer, x, dy = encoder
    layer.dropout = 0.3

    def loss(x):
        layer.rng = np.random.default_rng(1)
        return np.vdot(layer(x), dy)

    direction = np.random.default_rng(2).normal(size=x.shape)
    slope = (loss(x + 1e-6 * direction) - loss(x - 1e-6 * direction)) / 2e-6
    loss(x)
    assert np.vdot(layer.backward(dy), direction) == pytest.approx(slope, rel=1e-6)
