"""Every path of the scheduler, on the PTX interpreter and against the reference."""

import numpy as np
import pytest

import normkit as nk
from normkit._calls.operation import run
from normkit._core.operands import Inputs
from normkit._core.options import Options
from tests.contract.backends import Ptx
from tests.contract.cases import call, draw
from tests.cuda.paths import PATHS
from tests.reference import Exact, assert_within_bounds


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.thorough
def test_path(driver, path):
    make, kernels = PATHS[path]
    make().check(Ptx())
    assert {"_".join(each.name.split("_")[1:3]) for each in driver.launches} == kernels


@pytest.mark.parametrize("sd", [1e-30, 1e30])
@pytest.mark.parametrize(
    "path", ["several rows a warp", "chains of rows", "wide rows", "runs", "long rows"]
)
def test_values_and_gradients_at_the_ends_of_the_range(driver, path, sd):
    case = PATHS[path][0]()
    dy_scale = 3e37 if sd > 1 else 1e-38
    for name, scale in (("x", sd), ("residual", sd), ("dy", dy_scale)):
        if (array := getattr(case, name)) is not None:
            setattr(case, name, (array.astype(float) * scale).astype(array.dtype))
    case.options["eps"] = 0
    case.check(Ptx())


def test_a_batch_spread_over_processes(staging):
    """Half of a batch, given the whole's statistics and means, has the whole's gradient."""
    case = draw(call("batch", 6, 3, 300), mean=1e3)
    x, dy, axes = case.x.astype(float), case.dy.astype(float), (0, 2)
    mean, var = x.mean(axes), x.var(axes)
    h = (x - mean[:, None]) / np.sqrt(var[:, None] + 1e-5)
    means = staging.upload(np.stack([dy.mean(axes), (dy * h).mean(axes)]))

    given = Inputs(case.x[:3], case.weight, case.bias, mean=mean, var=var)
    inputs = Inputs(*(None if array is None else staging.upload(array) for array in given))
    _, saved = run(staging, Options("batch_norm", 1, 1e-5), inputs, None, None, True)
    half = staging.upload(case.dy[:3])
    dx = saved.operation.backward(saved.arrays, half, means=means, wanted=("x",)).x
    dbias = saved.operation.backward(saved.arrays, half, wanted=("bias",)).bias

    whole = case.expected()["dx"]
    expected = {
        "dx": Exact(whole.value[:3], whole.scale[:3], whole.factor),
        "dbias": Exact(dy[:3].sum(axes), abs(dy[:3]).sum(axes), 16),
    }
    assert_within_bounds(expected, dx=staging.download(dx), dbias=staging.download(dbias))


def test_moments_alone_skip_the_last_pass(driver):
    x = draw(call("batch", 201, 40)).x
    moments = nk.moments(x, 0, backend="cuda")
    np.testing.assert_allclose(moments.var, x.astype(float).var(0), rtol=2e-6)
    assert not any("apply" in each.name for each in driver.launches)


@pytest.mark.parametrize("path", ["several rows a warp", "chains of rows", "wide rows"])
def test_faint_features_beside_steep_ones(driver, path):
    case = PATHS[path][0]()
    case.dy[:, ::2] *= 1e-30
    case.dy[:, 1::2] *= 3e37
    case.check(Ptx())
