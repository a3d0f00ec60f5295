"""The running-statistics kernel against the formula on NumPy arrays."""

import numpy as np
import pytest

from normkit._core.backend import Rule
from normkit._cuda.runtime.launch import updater
from normkit._math.moments import Moments
from normkit._math.running import advance
from tests.contract.cases import DTYPES


@pytest.mark.parametrize(
    ("dtype", "momentum", "unbiased", "counted"),
    [("float32", 0.1, True, True), ("float32", None, False, True), ("float16", 0.5, True, False)],
)
@pytest.mark.parametrize("usable", [True, False])
@pytest.mark.parametrize("earlier", [0, 3])
def test_it_follows_advance(staging, dtype, momentum, unbiased, counted, usable, earlier):
    channels, rng = 600, np.random.default_rng(0)
    fields = rng.uniform(1, 2, (4, channels))
    fields[0], fields[2] = rng.integers(0, 4, channels) * usable, 0
    fields[1, ::7], fields[3, ::11] = np.inf, 1e300
    mean, var = rng.uniform(1, 2, (2, channels)).astype(DTYPES[dtype])
    batches, missed = np.array(earlier), rng.integers(0, 5, channels)
    moments, own = Moments(*fields[[0, 1, 3]]), None if momentum else missed
    expected = advance(mean, var, batches, moments, momentum, unbiased, own)

    staged = [staging.upload(array) for array in (fields, mean, var, batches, missed)]
    addresses = staging.addresses(
        (*staged[:3], staged[3] if counted else None, None if momentum else staged[4])
    )
    updater(staging.device, Rule(mean.dtype, momentum is None, unbiased), channels)(
        (*addresses, momentum or 0.0), 0
    )
    new_mean, new_var, new_batches, new_missed = map(staging.download, staged[1:])
    np.testing.assert_array_max_ulp(new_mean, expected[0])
    np.testing.assert_array_max_ulp(new_var, expected[1])
    assert new_batches == (expected[2] if counted else batches)
    np.testing.assert_array_equal(new_missed, missed if momentum else expected[3])
