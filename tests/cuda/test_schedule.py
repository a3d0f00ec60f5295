"""Whatever the layout, a schedule stays within what a GPU and the error bounds allow."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from normkit._core.backend import Layout, Problem
from normkit._cuda import schedule
from normkit._cuda.kernels.arguments import CHAIN
from tests.contract.cases import DTYPES
from tests.cuda.standin import MOST_SHARED

sizes = st.one_of(
    st.just(1), st.integers(1, 70), st.integers(1, 9000), st.integers(0, 24).map(lambda n: 2**n)
)
layouts = st.one_of(
    st.builds(Layout, sizes, sizes, sizes, sizes, sizes),
    st.builds(Layout, sizes, st.just(1), st.just(1), sizes, st.just(1)),
    st.builds(Layout, sizes, sizes, sizes, st.just(1), st.just(1), st.just(True)),
).filter(lambda layout: math.prod(layout[:5]) < 2**34)


@settings(max_examples=400)
@given(layouts, st.sampled_from(list(DTYPES.values())), st.booleans(), st.booleans())
def test_any_layout(layout, dtype, aligned, masked):
    dtype = np.dtype(dtype)
    compute = np.dtype(dtype if dtype == np.float64 else np.float32)
    mask = (1, 0, 0, 0, 0) if masked else None
    problem = Problem(layout, dtype, compute, None, None, True, 1e-5, mask)
    for plan in (schedule.forward, schedule.backward):
        for launch in plan(problem, schedule.Chip(132), aligned).launches:
            assert 0 < launch.blocks < 2**31
            assert launch.threads % 32 == 0 < launch.threads <= launch.variant.bounds[0]
            assert launch.shared <= MOST_SHARED
            name = launch.variant.build.__name__
            if name.startswith("strided"):
                assert launch.arguments[0].steps <= CHAIN
            if name == "rows_backward":
                assert launch.arguments[1].steps <= CHAIN * CHAIN
