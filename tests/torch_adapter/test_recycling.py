"""Large CPU results reuse memory, and must still be ordinary tensors."""

import copy
import pickle
import sys

import pytest
import torch
from torch.utils.data import DataLoader

import normkit as nk
import normkit.torch as nkt


@pytest.fixture
def x():
    nk.release_memory()
    return torch.randn(300, 1000)


def test_memory_is_reused_and_can_be_released(x):
    storage = torch.multiprocessing.reductions.StorageWeakRef(nk.layer_norm(x).untyped_storage())
    assert nk.layer_norm(x).untyped_storage()._cdata == storage.cdata
    assert nk.release_memory() >= x.nbytes and storage.expired()


@pytest.mark.parametrize(
    ("hold", "read"),
    [
        (lambda y: y[1:], lambda view: view),
        (torch.Tensor.detach, lambda alias: alias),
        (torch.Tensor.numpy, torch.from_numpy),
        (torch.Tensor.untyped_storage, lambda storage: torch.empty(0).set_(storage)),
        (torch.from_dlpack, lambda alias: alias),
        (torch._lazy_clone, lambda clone: clone),
        (
            lambda y: y * torch.ones((), requires_grad=True),
            lambda product: product.grad_fn._saved_self,
        ),
    ],
)
def test_memory_that_anything_holds_is_not_reused(x, hold, read):
    holder = hold(nk.layer_norm(x))
    before = read(holder).clone()
    nk.layer_norm(-x)
    assert torch.equal(read(holder), before)


@pytest.mark.parametrize(
    "use",
    [
        lambda y: y.resize_(2 * y.numel()),
        lambda y: y.untyped_storage().resize_(0),
        torch.Tensor.share_memory_,
        torch.Tensor.numpy,
        torch.Tensor.relu_,
        copy.deepcopy,
        pickle.dumps,
    ],
)
def test_no_use_of_a_result_shows_in_the_next(x, use):
    expected = nk.layer_norm(x).clone()
    use(nk.layer_norm(x))
    y = nk.layer_norm(x)
    assert torch.equal(y, expected) and y.untyped_storage().nbytes() == x.nbytes
    assert y.untyped_storage().resizable() and not y.is_shared()


def test_results_take_part_in_autograd_in_place(x):
    with torch.inference_mode():
        nk.layer_norm(x)
    x.requires_grad_()
    expected = torch.autograd.grad(nk.layer_norm(x).relu().sum(), x)[0]
    assert torch.equal(torch.autograd.grad(nk.layer_norm(x).relu_().sum(), x)[0], expected)


class Normalized(torch.utils.data.Dataset):
    def __init__(self, x):
        self.x, self.layer = x, nkt.LayerNorm(1000, elementwise_affine=False)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.layer(self.x.roll(index, 0))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("start", ["fork", "spawn"] if sys.platform == "linux" else ["spawn"])
def test_dataloader_workers(x, start):
    dataset = Normalized(x)
    expected = [dataset[index] for index in range(4)]
    loader = DataLoader(dataset, None, num_workers=1, multiprocessing_context=start, timeout=200)
    assert [torch.equal(*pair) for pair in zip(list(loader), expected, strict=True)] == [True] * 4
