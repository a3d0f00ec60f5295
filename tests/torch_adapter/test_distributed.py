"""SyncBatchNorm in real processes on loopback, against one process that has the whole batch."""

import os
import sys
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import normkit.torch as nkt

RANKS = 3
# How many examples each rank has, and what else is special.
SCENARIOS = {
    "uneven": ((1, 5, 2), {}),
    "empty rank": ((3, 0, 4), {}),
    "masked": ((2, 3, 3), {"masked": True}),
    "large mean": ((2, 3, 3), {"mean": 1e6}),
    "no parameters": ((2, 0, 3), {"affine": False, "momentum": None}),
    "float64": ((4, 1, 3), {"dtype": torch.float64}),
    "fused": ((3, 0, 4), {"activation": "silu", "skips": True}),
    "no data": ((0, 0, 0), {}),
}


class Model(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.head = norm, nn.Conv1d(4, 2, 1, dtype=norm.running_mean.dtype)

    def forward(self, x, mask, skip):
        return self.head(self.norm(x, mask, skip=skip))


def train(
    kind, sizes, rank=None, masked=False, skips=False, mean=0.0, dtype=torch.float32, **options
):
    """Two steps on one rank's share of a batch, or on all of it."""
    torch.manual_seed(0)
    model = Model(kind(4, dtype=dtype, **options))
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    x, dy = torch.randn(sum(sizes), 4, 6, dtype=dtype) + mean, torch.randn(sum(sizes), 2, 6)
    mask = torch.rand(sum(sizes), 6) > (0.3 if masked else -1)
    mask[: sizes[0] * masked] = False
    x.mT[~mask] = torch.nan
    run = model
    if rank is not None:
        x, dy, mask = (tensor.split(sizes)[rank] for tensor in (x, dy, mask))
        run = DistributedDataParallel(model)
    x.requires_grad_()
    for _ in range(2):
        y = run(x, mask if masked else None, x.sin() if skips else None)
        (y * dy).sum().backward()
    # DistributedDataParallel averages the ranks' gradients.
    gradients = [p.grad * (1 if rank is None else RANKS) for p in model.parameters()]
    return {"y": y.detach(), "dx": x.grad, "shared": [*gradients, *model.buffers()]}


SPREADS = torch.tensor([1e300, 1e160, 1e-300, 1.0], dtype=torch.float64)
WEIGHTS = torch.tensor([[0, 1, 2, 1], [0, 0, -3, 1], [0, 5, 1e-40, 1]])  # a row for each rank


def batch(dtype):
    """x and dy, with two examples for each rank."""
    return torch.randn(2, RANKS, 2, 4, 6, dtype=dtype, generator=torch.Generator().manual_seed(0))


def far_spreads(rank, eps):
    x, dy = batch(torch.float64)[:, rank]
    x = (x * SPREADS[:, None]).requires_grad_()
    y = nkt.SyncBatchNorm(4, eps, dtype=x.dtype)(x)
    return y.detach(), torch.autograd.grad(y, x, dy)[0]


def own_weight(rank):
    layer, (x, dy) = nkt.SyncBatchNorm(4), batch(torch.float32)[:, rank]
    layer.weight.data.copy_(WEIGHTS[rank])
    return torch.autograd.grad(layer(x.requires_grad_()), x, dy)[0]


def collectives():
    layer, x = nkt.SyncBatchNorm(4), torch.randn(3, 4, requires_grad=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(x).sum().backward()
        layer.eval()(x).sum().backward()
    return [event.name for event in profile.events() if event.name.startswith("c10d::")]


def refusal(action):
    try:
        action()
    except (ValueError, NotImplementedError) as error:
        return str(error)
    return "no error"


def second_derivative():
    x = torch.randn(3, 4, requires_grad=True)
    (dx,) = torch.autograd.grad((nkt.SyncBatchNorm(4)(x) * x.detach()).sum(), x, create_graph=True)
    torch.autograd.grad((dx * x).sum(), x)


def in_a_subgroup(rank):
    group = dist.new_group([0, 2])
    layer = nkt.SyncBatchNorm(1, momentum=1, process_group=group)
    if rank != 1:
        torch.compile(layer, backend="eager")(torch.full((2, 1), float(rank)))
    return layer.running_mean.item()


def work(rank, folder):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(minutes=4)
    )
    results = {
        name: train(nkt.SyncBatchNorm, sizes, rank, **options)
        for name, (sizes, options) in SCENARIOS.items()
    }
    results["far spreads"] = {eps: far_spreads(rank, eps) for eps in (0.0, 1e-5)}
    results["own weight"] = own_weight(rank)
    results["collectives"] = collectives()
    results["one value"] = refusal(lambda: nkt.SyncBatchNorm(4)(torch.ones(int(rank == 1), 4)))
    results["second derivative"] = refusal(second_derivative)
    results["subgroup"] = in_a_subgroup(rank)
    torch.save(results, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def single_process():
    return {
        name: train(nkt.BatchNorm1d, sizes, **options)
        for name, (sizes, options) in SCENARIOS.items()
    }


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, single_process):
    """They come second, to find the kernels compiled, and fork from a server that has imported."""
    folder, start, environment = tmp_path_factory.mktemp("ranks"), "spawn", {}
    if sys.platform != "win32":
        torch.multiprocessing.set_forkserver_preload(["torch._dynamo", "normkit.torch"])
        start = "forkserver"
        environment = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with mock.patch.dict(os.environ, environment):
        torch.multiprocessing.start_processes(work, (folder,), RANKS, start_method=start)
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


@pytest.mark.parametrize("name", SCENARIOS)
def test_ranks_give_the_single_process_result(ranks, single_process, name):
    expected = single_process[name]
    tolerance = {"atol": 1e-12, "rtol": 1e-12} if name == "float64" else {}
    for key in ("y", "dx"):
        assert_close(torch.cat([rank[name][key] for rank in ranks]), expected[key], **tolerance)
    assert_close(ranks[0][name]["shared"], expected["shared"], **tolerance)
    for rank in ranks[1:]:
        assert_close(rank[name]["shared"], ranks[0][name]["shared"], atol=0, rtol=0)


@pytest.mark.parametrize("eps", [0.0, 1e-5])
def test_a_variance_beyond_the_range_of_float64(ranks, eps):
    x, dy = batch(torch.float64).flatten(1, 2)
    x = (x * SPREADS[:, None]).requires_grad_()
    y = nkt.BatchNorm1d(4, eps, dtype=x.dtype)(x)
    gathered = map(torch.cat, zip(*(rank["far spreads"][eps] for rank in ranks), strict=True))
    for ours, expected in zip(gathered, (y, *torch.autograd.grad(y, x, dy)), strict=True):
        unit = expected.detach().abs().amax((0, 2), keepdim=True)
        assert_close(ours / unit, expected / unit, atol=1e-12, rtol=0)


def test_ranks_may_differ_in_their_weights(ranks):
    x, dy = batch(torch.float32)
    h = nn.functional.batch_norm(x.requires_grad_().flatten(0, 1), None, None, training=True)
    (dx,) = torch.autograd.grad(h.view_as(x) * WEIGHTS[:, None, :, None], x, dy)
    ours = torch.stack([rank["own weight"] for rank in ranks])
    assert_close(ours, dx)
    assert not ours[:, :, 0].any()


def test_one_collective_each_way_and_none_in_evaluation(ranks):
    assert ranks[0]["collectives"] == ["c10d::allgather_", "c10d::allreduce_"]


def test_every_rank_refuses_what_has_no_right_answer(ranks):
    assert all("one value per channel" in rank["one value"] for rank in ranks)
    assert all("no second derivatives" in rank["second derivative"] for rank in ranks)


def test_compiled_in_a_subgroup(ranks):
    assert [rank["subgroup"] for rank in ranks] == [1, 0, 1]
