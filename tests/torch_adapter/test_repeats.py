"""Running statistics take in each call once, wherever autograd makes or repeats it."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import normkit.torch as nkt


class OwnCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, block, x):
        ctx.block, ctx.x = block, x.detach().requires_grad_()
        return block(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dy):
        with torch.enable_grad():
            y = ctx.block(ctx.x)
        y.backward(dy)
        return None, ctx.x.grad


class CallsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, first, second):
        ctx.second = second
        return first(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dy):
        ctx.second(batch())
        return dy, None, None


WAYS = {
    "plain": lambda block, x: block(x),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "non-reentrant": partial(checkpoint, use_reentrant=False),
    "own": OwnCheckpoint.apply,
}


def batch():
    return torch.tensor([[[9.0, 11.0]]], requires_grad=True)


def counted(layer):
    """By the running mean, which each update takes a tenth of the way to 10."""
    return [0, 1, 1.9, 2.71].index(round(layer.running_mean.item(), 3))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("inner", WAYS)
@pytest.mark.parametrize("outer", WAYS)
def test_nested_checkpoints_count_a_layer_and_its_call_in_a_hook_once_each(outer, inner):
    layer, other = nkt.BatchNorm1d(1), nkt.InstanceNorm1d(1, track_running_stats=True)

    def hook(_):
        layer(batch())
        other(batch())

    def block(x):
        y = layer(x).tanh()
        if y.requires_grad:
            y.register_hook(hook)
        return y.exp()

    WAYS[outer](lambda x: WAYS[inner](block, x * 1).sin(), batch()).sum().backward()
    assert (counted(layer), layer.num_batches_tracked, counted(other)) == (2, 2, 1)


@pytest.mark.parametrize("way", WAYS)
def test_a_whole_step_in_a_hook_counts_once(way):
    layer, x = nkt.BatchNorm1d(1), batch()

    @torch.enable_grad()
    def hook(_):
        WAYS[way](lambda x: layer(x).tanh(), batch()).sum().backward()

    x.register_hook(hook)
    x.sum().backward()
    assert counted(layer) == 1


@pytest.mark.parametrize("way", ["plain", "watched", "compiled"])
def test_a_first_call_in_the_backward_of_a_function_counts(way):
    first, second = nkt.BatchNorm1d(1), nkt.BatchNorm1d(1)
    call = torch.compile(second, backend="aot_eager") if way == "compiled" else second
    with FlopCounterMode(display=False) if way == "watched" else torch.enable_grad():
        CallsInBackward.apply(batch(), first, call).sum().backward()
    assert (counted(first), counted(second)) == (1, 1)


def test_a_checkpoint_that_is_unpacked_outside_backward_counts_once():
    layer = nkt.BatchNorm1d(1)
    y = checkpoint(lambda x: layer(x).tanh(), batch(), use_reentrant=False)
    assert torch.equal(y.grad_fn._saved_result, y)
    assert counted(layer) == 1
