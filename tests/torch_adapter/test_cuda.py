"""What only a GPU has: streams, graphs and NCCL. The other files run on it through `device`."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import normkit as nk
import normkit.torch as nkt
from tests.contract.cases import call, draw, every

from .ways import Autograd

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]


def network():
    layers = nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.GroupNorm(4, 16), nn.Tanh()
    return nn.Sequential(*layers, nn.LayerNorm(24), nn.Tanh(), nn.RMSNorm(24)).cuda()


def step(model, x, dy):
    y = model(x)
    return y.detach(), torch.autograd.grad(y, [x, *model.parameters()], dy)


def batch():
    x, dy = torch.randn(2, 8, 16, 12, 24, device="cuda")
    return x.clone().requires_grad_(), dy


def assert_same(ours, theirs):
    assert_close(ours, theirs, atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@every([call("layer", 1024, 768), call("batch", 16, 64, 28, 28), call("add_rms", 256, 4096)])
def test_sizes_that_fill_the_device(call, dtype):
    draw(call, dtype).check(Autograd("cuda"))


def test_work_is_queued_on_the_current_stream():
    theirs, (x, dy) = network(), batch()
    ours = nkt.convert(copy.deepcopy(theirs))
    step(ours, x, dy), step(theirs, x, dy)
    expected, late, side = step(theirs, x, dy), torch.zeros_like(x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**9)  # a kernel on any other stream would read the zeros
        results = step(ours, late.copy_(x.detach()).requires_grad_(), dy)
    side.synchronize()
    assert_same(results, expected)
    assert_close(ours.state_dict(), theirs.state_dict())


def test_the_host_never_waits():
    layer = nkt.BatchNorm2d(16, momentum=None, device="cuda")
    x, dy = batch()
    mask = (x[:, 0] > -1).long()
    torch.cuda.set_sync_debug_mode("error")
    try:
        y, _ = nk.add_layer_norm(layer(x, mask), x, dropout=0.1)
        y.backward(dy)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.isfinite().all() and layer.num_batches_tracked == 1


def captured(function):
    """The graph of one call, and its results. Two calls come before it."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        function(), function()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, stream=side):
        return graph, function()


def test_a_graph_replays_a_training_step():
    theirs, (x, dy) = network(), batch()
    ours = nkt.convert(copy.deepcopy(theirs))
    graph, results = captured(lambda: step(ours, x, dy))
    step(theirs, x, dy), step(theirs, x, dy)
    for _ in range(2):
        x.detach().normal_(1, 2)
        graph.replay()
        assert_same(results, step(theirs, x.detach().requires_grad_(), dy))
    assert_close(ours.state_dict(), theirs.state_dict())


def test_a_graph_drops_other_elements_on_each_replay():
    x = torch.ones(8, 64, device="cuda", requires_grad=True)

    def function():
        _, total = nk.add_layer_norm(x, torch.zeros_like(x), dropout=0.5)
        return total.detach(), torch.autograd.grad(total.sum(), x)[0]

    graph, (total, gradient) = captured(function)
    graph.replay()
    first = total.clone()
    graph.replay()
    assert not torch.equal(first, total) and torch.equal(total, gradient)
    assert total.unique().tolist() == [0, 2]


def test_tensors_on_two_devices_are_refused():
    x = torch.randn(4, 6, device="cuda")
    with pytest.raises(ValueError, match="weight is on cpu: expected cuda:0"):
        nk.layer_norm(x, torch.ones(6))
    with pytest.raises(ValueError, match="running_mean is on cpu"):
        nkt.BatchNorm1d(6, affine=False)(x)


@pytest.fixture(scope="module")
def nccl():
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        yield
        dist.destroy_process_group()


class AlwaysSynchronized(nkt.SyncBatchNorm):
    """A lone rank would otherwise leave out the collectives."""

    def forward(self, input, mask=None):
        return self._synchronized(input, mask)


@pytest.mark.parametrize("examples", [8, 0])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sync_batch_norm_on_nccl(nccl, examples, masked, dtype):
    x, dy = (tensor.detach()[:examples].to(dtype) for tensor in batch())
    x = (x + 100).to(memory_format=torch.channels_last)
    mask = dy[:, 0] > -1 if masked else None
    results = []
    synchronized = DistributedDataParallel(AlwaysSynchronized(16, device="cuda"))
    for layer in (synchronized, nkt.BatchNorm2d(16, device="cuda")):
        leaf = x.clone().requires_grad_()
        y = layer(leaf, mask)
        y.backward(dy)
        results.append([y, leaf.grad, *layer.buffers(), *(p.grad for p in layer.parameters())])
    assert_close(results[0][:5], results[1][:5])
    assert_same(results[0][5:], results[1][5:])
