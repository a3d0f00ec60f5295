"""Tells what ran from the autograd graph behind a result."""

from collections import Counter

import torch


def operations(result):
    seen, waiting = set(), [result.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return Counter(node.name().partition("Backward")[0] for node in seen)


def runs_on_kernels(result):
    return any("Normkit" in name for name in operations(result))


def step(run, model, *inputs):
    """The result, the gradients and the buffers after one step, and the result with its graph."""
    torch.manual_seed(1)
    model.zero_grad()
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    result = run(*inputs)
    y = result[0] if isinstance(result, tuple) else result
    every = result if isinstance(result, tuple) else [result]
    waves = [torch.arange(each.numel()).reshape(each.shape).cos() for each in every]
    sum((each * wave).sum() for each, wave in zip(every, waves, strict=True)).backward()
    gradients = [each.grad for each in (*inputs, *model.parameters())]
    return [result, gradients, [each.clone() for each in model.buffers()]], y
