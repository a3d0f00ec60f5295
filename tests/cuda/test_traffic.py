"""The bytes that calls move and the kernels that they launch, counted by the PTX interpreter."""

import numpy as np
import pytest

import normkit as nk
from normkit._arrays import gpu
from normkit._calls.operation import run
from normkit._core.backend import DeviceSeed, Layout
from normkit._core.operands import Inputs
from normkit._core.options import Options
from normkit._cuda import schedule
from tests.contract.backends import Ptx
from tests.contract.cases import DTYPES, call, draw, with_residual_in
from tests.cuda import standin, variants
from tests.reference import kept_by_dropout

H100 = variants.TARGETS["sm_90"].chip


@pytest.fixture
def full_size():
    with standin.installed(small=False) as driver:
        yield driver


def kernels(driver):
    return [each.name.removeprefix("normkit_") for each in driver.launches]


def without_parameters(case):
    case.weight = case.bias = None
    return case


def bytes_an_element(driver, case):
    """Of forward and of backward. Every thread loads its row's statistics too."""
    case.check(Ptx())
    return [each.executed["global bytes"] / case.x.size for each in driver.launches[:2]]


def test_a_narrow_x_beside_a_wide_residual_is_not_cast(full_size):
    case = with_residual_in(draw(call("add_layer", 4, 4096)), "bfloat16", "float32")
    forward, backward = bytes_an_element(full_size, without_parameters(case))
    assert kernels(full_size) == ["rows_forward", "rows_backward", "rows_forward"]
    assert 12 <= forward < 12.01 and 16 <= backward <= 17


def test_the_widest_rows_are_read_once(full_size):
    case = without_parameters(draw(call("layer", 1, 16384), DTYPES["bfloat16"]))
    forward, backward = bytes_an_element(full_size, case)
    assert kernels(full_size) == ["rows_forward_wide", "rows_backward_wide", "rows_forward_wide"]
    assert 4 <= forward < 4.01 and 6 <= backward <= 6.5


@pytest.mark.parametrize(("rows", "width"), [(19, 1024), (23, 384), (300, 16), (3, 1024)])
def test_the_teams_of_a_block_join_their_sums(full_size, rows, width):
    case = draw(call("layer", rows, width), mean=100)
    case.dy[1] *= 1e36  # one team sums again, and its neighbours must not wait for it
    case.check(Ptx())
    assert full_size.launches[1].blocks <= 2


def test_a_team_that_sums_again_keeps_to_its_own_slots(full_size):
    case = draw(call("layer", 1, 96, 64, axis=1))
    case.dy[0, :, 40] *= 1e30
    case.check(Ptx())


def test_partial_sums_are_few_and_only_those_wanted():
    def scratch_bytes(wanted=True, **parameters):
        problem = variants.problem(Layout(2048, 1, 1, 1024, 1), "bfloat16", **parameters)
        return 4 * schedule.backward(problem, H100, True, wanted).scratch // 2  # without the twins

    assert 0 < scratch_bytes() < 1.1e6
    assert scratch_bytes(wanted=False) == scratch_bytes(weight=False, bias=False) == 0


def test_a_seed_on_the_device_is_read_when_the_kernels_run(driver):
    arrays, shape = gpu.staging(), (5, 72)
    ones, zeros = (arrays.upload(np.full(shape, value, np.float16)) for value in (1, 0))
    options, inputs = Options("add_layer_norm", -1, 1e-5, dropout=0.5), Inputs(ones, residual=zeros)
    for number in (7, -3):
        seed = DeviceSeed(arrays.upload(np.array(number, np.int64)))
        (_, total), saved = run(arrays, options, inputs, None, seed, True)
        dx = nk.backward(zeros, saved, ones).x
        expected = 2 * kept_by_dropout(shape, -1, 0.5, number % 2**64)
        np.testing.assert_array_equal([arrays.download(total), arrays.download(dx)], [expected] * 2)
    assert len(driver.launches) == 4
