"""Each contender's calls on one set of tensors, by pass."""

from functools import partial

import numpy as np
import torch

import normkit as nk
from tests.benchmarks.contenders import ours, pytorch
from tests.benchmarks.workloads import differentiable


def draw(workload, device):
    """Tensors in memory order by normkit's names, and the gradients of the results."""

    def normal(shape, mean, sd, dtype=workload.dtype):
        return torch.empty(shape, dtype=getattr(torch, dtype), device=device).normal_(mean, sd)

    # PyTorch's batch norm wants float32 parameters, and its other norms those of x.
    dtype = "float32" if workload.norm == "batch" else workload.dtype
    inputs = {
        "x": normal(workload.shape, 0.5, 2),
        "weight": normal(workload.parameter_shape, 1, 0.3, dtype),
    }
    if workload.norm != "rms":
        inputs["bias"] = normal(workload.parameter_shape, 0, 0.3, dtype)
    if workload.add:
        inputs["residual"] = normal(workload.shape, 0, 1)
    if workload.skip:
        inputs["skip"] = normal(workload.shape, 0, 1)
    return inputs, [normal(workload.shape, 0.1, 1) for _ in range(1 + workload.add)]


def as_cupy(tensor):
    import cupy

    memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), tensor.nbytes, tensor)
    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    return cupy.ndarray(tuple(tensor.shape), dtype, cupy.cuda.MemoryPointer(memory, 0))


def _on_arrays(workload, inputs, gradients):
    arrays = {name: as_cupy(tensor) for name, tensor in inputs.items()}
    dy, dtotal, *_ = *map(as_cupy, gradients), None
    forward = partial(ours.function_of(workload, "_forward"), **arrays)
    return {
        "inference": partial(ours.function_of(workload), **arrays),
        "forward": forward,
        "backward": partial(nk.backward, dy, forward()[1], dtotal=dtotal),
    }


def _on_tensors(function, workload, inputs, gradients):
    def arranged(tensor):
        channels_last = workload.over_channels and workload.axis == -1 and tensor.ndim > 1
        return (tensor.movedim(-1, 1) if channels_last else tensor).detach()

    constants = {name: arranged(tensor) for name, tensor in inputs.items()}
    tensors = {name: arranged(tensor).requires_grad_() for name, tensor in inputs.items()}
    forward = partial(function, **tensors)
    leaves = [tensors[name] for name in differentiable(inputs)]
    gradients = list(map(arranged, gradients))
    return {
        "inference": partial(function, **constants),
        "forward": forward,
        "backward": partial(torch.autograd.grad, forward(), leaves, gradients, retain_graph=True),
    }


def from_cupy(workload):
    return partial(_on_arrays, workload)


def from_pytorch(workload):
    return partial(_on_tensors, ours.function_of(pytorch._channels_second(workload)), workload)


def eager(workload):
    return partial(_on_tensors, pytorch._functions(workload)[0], workload)


def compiled(workload):
    from torch._functorch import config as autograd
    from torch._inductor import config as inductor

    autograd.donated_buffer = False  # backward runs many times on one graph
    inductor.autotune_local_cache = False  # rehearsals tune on a shared GPU
    torch.compiler.reset()
    function = torch.compile(pytorch._functions(workload)[0], dynamic=False, fullgraph=True)
    return partial(_on_tensors, function, workload)


# Eager comes first, as the others' results are compared with its own.
CONTENDERS = {
    "torch": eager,
    "normkit-cupy": from_cupy,
    "normkit-torch": from_pytorch,
    "torch-compile": compiled,
}
