"""Derivatives of every order and mode, against finite differences and the plain formula."""

import itertools

import pytest
import torch
from torch import func
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import normkit as nk

MASK = torch.tensor([[1, 1, 0], [1, 1, 1]], dtype=torch.bool)


def norms(device="cpu"):
    """Functions of x (2, 4, 3), weight (4,) and bias (4,)."""
    mask = MASK.to(device)
    mean, var = torch.linspace(1, 2, 8, dtype=torch.float64, device=device).view(2, 4)
    return {
        "layer": lambda x, w, b: nk.layer_norm(x, w, b, axis=1, mask=mask),
        "rms": lambda x, w, b: nk.rms_norm(x.mT, w, b),
        "batch": lambda x, w, b: nk.batch_norm(x, w, b, mask=mask),
        "given": lambda x, w, b: nk.batch_norm(x, w, b, mean=mean, var=var),
        "learned": lambda x, w, b: nk.batch_norm(x, mean=w, var=b * b + 1),
        "group": lambda x, w, b: nk.group_norm(x, 2, w, b, mask=mask),
        "instance": lambda x, w, b: nk.instance_norm(x, w, b),
        "add": lambda x, w, b: nk.add_layer_norm(x.mT, x.mT.sin(), w, b, dropout=0.3, seed=1),
        "moments": lambda x, w, b: nk.moments(x, (0, 2), mask=mask).var * w + b,
        "twin": lambda x, w, b: nk.backward(x, nk.group_norm_forward(x, 2, w, b)[1])[:3],
    }


def inputs(device="cpu", batch=()):
    shapes = (2, 4, 3), (4,), (4,)
    options = {"dtype": torch.float64, "device": device, "requires_grad": True}
    return tuple(torch.randn(*batch, *shape, **options) for shape in shapes)


def scalar(name, device="cpu"):
    norm = norms(device)[name]

    def loss(x, w, b):
        results = norm(x, w, b)
        return sum(r.sin().sum() for r in (results if isinstance(results, tuple) else [results]))

    return loss


every_norm = pytest.mark.parametrize("name", norms())


@every_norm
def test_gradcheck_and_gradgradcheck(device, name):
    norm, arguments = norms(device)[name], inputs(device)
    options = {"fast_mode": True, "check_batched_grad": True}
    assert gradcheck(norm, arguments, check_forward_ad=True, **options)
    assert gradgradcheck(norm, arguments, check_fwd_over_rev=True, **options)


def plain_layer_norm(x, w):
    d = x - x.mean(-1, keepdim=True)
    return d / (d.square().mean(-1, keepdim=True) + 1e-5).sqrt() * w


def by_autograd(function):
    return lambda x: torch.autograd.functional.jacobian(function, x, create_graph=True)


@pytest.mark.parametrize(
    "modes",
    [
        *itertools.product([func.jacfwd, func.jacrev], repeat=2),
        *itertools.product([func.jacfwd, func.jacrev], repeat=3),
        [by_autograd] * 3,
        [func.jacrev, by_autograd],
        [func.jacrev, func.jacrev, by_autograd],
    ],
    ids=lambda modes: "-".join(mode.__name__ for mode in modes),
)
def test_higher_orders_in_every_mode(modes):
    x = torch.randn(3, dtype=torch.float64)

    def derivative(norm):
        def function(x):
            return norm(x, x.cos()).sin().sum()

        for mode in modes:
            function = mode(function)
        return function(x)

    assert_close(derivative(nk.layer_norm), derivative(plain_layer_norm))


def test_forward_mode_over_a_pull_back_made_earlier():
    x, w, g, tangent = torch.randn(4, 5, dtype=torch.float64)

    def derivative(norm):
        return func.jvp(func.vjp(norm, x, w)[1], (g,), (tangent,))

    assert_close(derivative(nk.layer_norm), derivative(plain_layer_norm))


@every_norm
@pytest.mark.parametrize("dims", [(0, None, None), (None, 0, 0), (3, 1, None)])
def test_vmap_of_grad(device, name, dims):
    loss, batches = scalar(name, device), inputs(device, batch=(3,))
    pairs = list(zip(batches, dims, strict=True))
    mapped = [a[0] if dim is None else a.movedim(0, dim) for a, dim in pairs]
    gradients, values = torch.vmap(func.grad_and_value(loss, (0, 1, 2)), dims)(*mapped)
    for i in range(3):
        arguments = [a[0 if dim is None else i] for a, dim in pairs]
        value = loss(*arguments)
        assert_close(values[i], value)
        expected = torch.autograd.grad(value, arguments, materialize_grads=True)
        assert_close([g[i] for g in gradients], expected)


def test_vmap_over_masks_and_with_dropout():
    x, masks = torch.randn(4, 6, 5), torch.rand(3, 4, 5) > 0.3
    expected = torch.stack([nk.batch_norm(x, mask=mask) for mask in masks])
    assert_close(torch.vmap(lambda mask: nk.batch_norm(x, mask=mask))(masks), expected)

    def total(x):
        return nk.add_layer_norm(x, x, dropout=0.5)[1]

    assert torch.equal(*torch.vmap(total, randomness="same")(torch.ones(2, 50)))
    assert not torch.equal(*torch.vmap(total, randomness="different")(torch.ones(2, 50)))


@pytest.mark.parametrize("changed", ["x", "weight", "mask"])
def test_a_change_in_place_before_backward_raises(changed):
    x, weight = torch.randn(4, 6, requires_grad=True), torch.ones(6)
    arguments = {"x": x * 1, "weight": weight, "mask": torch.ones(4, dtype=torch.bool)}
    y = nk.layer_norm(**arguments)
    arguments[changed].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("create_graph", [False, True])
def test_given_statistics_may_move_on_before_backward(create_graph):
    x, var = torch.randn(4, 6, requires_grad=True), torch.full((6,), 4.0)
    y = nk.batch_norm(x, mean=var, var=var, eps=0)
    var.add_(1)
    assert (torch.autograd.grad(y.sum(), x, create_graph=create_graph)[0] == 0.5).all()


def test_gradients_that_autograd_leaves_out_or_has_no_memory_for():
    x, residual = torch.randn(2, 4, 6).unbind()
    x[0, 0] = torch.inf
    nk.add_layer_norm(x.requires_grad_(), residual)[1].sum().backward()
    assert (x.grad == 1).all()
    nk.layer_norm(residual.requires_grad_()).sgn().sum().backward()
    assert (residual.grad == 0).all()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_dropout(device, reentrant):
    x = torch.randn(4, 60, device=device, requires_grad=True)

    def block(x):
        return nk.add_layer_norm(x, x.sin(), dropout=0.5)[0].sin()

    gradients = []
    for run in (block, lambda x: checkpoint(block, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        x.grad = None
        run(x).sum().backward()
        gradients.append(x.grad)
    assert torch.equal(*gradients)


@pytest.mark.parametrize("traced", [False, True])
def test_hooks_that_change_the_layout_of_saved_tensors(traced):
    x = torch.randn(5, 3, 6).transpose(0, 1).requires_grad_()
    mask = (torch.rand(3, 5, 1) > 0.3).expand(3, 5, 6)

    def norm(x):
        return nk.layer_norm(x, mask=mask)

    expected = torch.autograd.grad(norm(x).sin().sum(), x)
    if traced:
        norm = torch.fx.experimental.proxy_tensor.make_fx(norm)(x.detach())
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda tensor: tensor):
        loss = norm(x).sin().sum()
    assert_close(torch.autograd.grad(loss, x), expected)
