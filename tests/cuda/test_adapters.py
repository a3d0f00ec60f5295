"""The layers' and PyTorch's own ways to the GPU kernels, with their memory on the stand-in."""

import copy

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import normkit as nk
from normkit import layers
from normkit._arrays import gpu
from normkit._arrays.device import Staged
from normkit._core.options import with_epilogue
from normkit.torch import _operators, _tensors
from normkit.torch._running import _TRACKED, Running, tracked_on_gpu
from tests.contract.cases import call, draw, every


@every([call("batch", 9, 3), call("batch", 5, 1, 900)])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_layer_updates_its_statistics_in_the_same_three_launches(
    driver, monkeypatch, call, momentum
):
    arrays, on_host = gpu.staging(), nk.BatchNorm(call.shape[1], momentum=momentum)
    monkeypatch.setattr(layers, "arrays_of", lambda _: arrays)
    monkeypatch.setattr(layers, "library_of", {Staged: "CUDA"}.get)
    layer = copy.deepcopy(on_host).to(arrays.upload)
    for rng in range(2):
        case = draw(call, mean=100, rng=rng)
        assert_close(arrays.download(layer(arrays.upload(case.x))), on_host(case.x))
        assert len(driver.launches) == 3 * (rng + 1)
        assert len(driver.checks) == rng + 1  # the marks of its inputs
    assert_close(layer.to(arrays.download).state_dict(), on_host.state_dict())


class OnStandIn(_tensors.TensorArrays):
    """CPU tensors over the interpreter's memory."""

    def __init__(self, driver):
        super().__init__(torch.device("cpu"))
        self.gpu, self.memory, self.held = 0, driver.memory, []

    def allocator(self, form):
        def new():
            self.held.append(staged := gpu.staging().empty(form))
            bits = torch.from_numpy(self.memory.bytes[staged.address - self.memory.BASE :])
            flat = bits[: np.prod(form.shape, dtype=int) * form.dtype.itemsize]
            strides = [stride // form.dtype.itemsize for stride in form.strides]
            return flat.view(_tensors.TORCH_DTYPES[form.dtype]).as_strided(form.shape, strides).data

        return new

    def addresses(self, buffers):
        shift = self.memory.BASE - self.memory.bytes.ctypes.data
        return tuple(address and address + shift for address in super().addresses(buffers))

    def stream(self):
        return 0

    def put(self, tensor):
        placed = self.empty(self.form(tensor)).copy_(tensor.detach())
        return placed.requires_grad_(tensor.requires_grad)


@pytest.fixture
def tensors(driver, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setitem(_tensors.ARRAYS, torch.device("cpu"), arrays := OnStandIn(driver))
    yield arrays
    _TRACKED.programs.clear()


def test_a_torch_batch_norm_takes_three_launches(driver, tensors):
    theirs, x, dy = (
        torch.nn.BatchNorm1d(3),
        torch.randn(9, 3, requires_grad=True),
        torch.randn(9, 3),
    )
    inputs = tuple(map(tensors.put, (x, *theirs.parameters())))
    buffers = tuple(map(tensors.put, theirs.buffers()))
    y = tracked_on_gpu(("batch_norm", 1, 1e-5), inputs, Running(*buffers, None, 0.1))
    assert len(driver.launches) == 3
    expected = theirs(x)
    assert_close((y, buffers), (expected, tuple(theirs.buffers())))
    gradients = torch.autograd.grad(y, inputs, tensors.put(dy))
    assert_close(gradients, torch.autograd.grad(expected, (x, *theirs.parameters()), dy))

    whole = tensors.put(torch.zeros(3, dtype=torch.int64))
    assert (
        tracked_on_gpu(("batch_norm", 1, 1e-5), inputs, Running(whole, whole, None, None, 0.1))
        is None
    )
    assert (len(driver.launches), len(driver.checks)) == (6, 0)


def test_tracking_takes_the_epilogue_along(driver, tensors, monkeypatch):
    theirs, (x, skip, dy) = torch.nn.BatchNorm1d(3), torch.randn(3, 9, 3)
    leaves = x.requires_grad_(), *theirs.parameters(), skip.requires_grad_()
    *inputs, placed_skip = placed = tuple(map(tensors.put, leaves))
    buffers = tuple(map(tensors.put, theirs.buffers()))
    fused = with_epilogue(("batch_norm", 1, 1e-5), tuple(inputs), "relu", 0.01, placed_skip)
    y, expected = tracked_on_gpu(*fused, Running(*buffers, None, 0.1)), (theirs(x) + skip).relu()
    assert len(driver.launches) == 3
    assert_close((y, buffers), (expected, tuple(theirs.buffers())))
    gradients = torch.autograd.grad(y, placed, tensors.put(dy))
    assert_close(gradients, torch.autograd.grad(expected, leaves, dy))

    arrays = gpu.staging()
    monkeypatch.setattr(layers, "arrays_of", lambda _: arrays)
    monkeypatch.setattr(layers, "library_of", {Staged: "CUDA"}.get)
    layer = nk.BatchNorm(3, activation="relu").to(arrays.upload)
    x, skip, dy = (arrays.upload(each.detach().numpy()) for each in (x, skip, dy))
    assert_close(arrays.download(layer(x, skip=skip)), expected.detach().numpy())
    layer.backward(dy)
    assert_close(arrays.download(layer.skip_grad), gradients[-1].numpy())


def test_a_repeated_torch_batch_norm_is_not_planned_again(driver, tensors, monkeypatch):
    x, theirs = torch.randn(9, 3), torch.nn.BatchNorm1d(3)
    with torch.no_grad():
        inputs = tuple(tensors.put(t.detach()) for t in (x, *theirs.parameters()))
        buffers = tuple(map(tensors.put, theirs.buffers()))
        for theirs.momentum in (0.1, 0.5, 0.9):
            y = tracked_on_gpu(
                ("batch_norm", 1, 1e-5), inputs, Running(*buffers, None, theirs.momentum)
            )
            assert_close((y, buffers), (theirs(x), tuple(theirs.buffers())))
            monkeypatch.setattr("normkit.torch._running.prepare", None)


def test_the_operators_cast_nothing_for_a_narrow_x(driver, tensors, monkeypatch):
    x, residual, dy = torch.randn(3, 4, 512)
    x, dy = x.bfloat16().requires_grad_(), dy.bfloat16()
    total = x.float() + residual
    (expected,) = torch.autograd.grad(torch.layer_norm(total, (512,)), x, dy.float())

    x, residual, dy = map(tensors.put, (x, residual, dy))
    monkeypatch.setattr(tensors, "copy", None)
    y = _operators._NORM(
        x, None, None, None, residual, None, None, None, "add_layer_norm", [1], 1, 1e-5, 0.0
    )[0]
    assert_close(torch.autograd.grad(y, x, dy)[0], expected)
    assert len(driver.launches) == 2
