"""GPU times beside a device copy, PyTorch and torch.compile: python -m tests.cuda.timing"""

import argparse
import multiprocessing
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import cupy
import torch
import torch._functorch.config
import torch._inductor.config

import normkit as nk
from normkit._cuda import schedule
from tests.benchmarks.contenders import ours, pytorch
from tests.benchmarks.cuda import LARGE, SMALL
from tests.benchmarks.workloads import differentiable

# Calls alternate between two sets of inputs, so that none finds its data in L2.
SETS = 2
CALLS, ROUNDS = 6, 5


def draw(workload):
    """Tensors in memory order by normkit's names, and dy."""

    def normal(shape, mean, sd, dtype=workload.dtype):
        return torch.empty(shape, dtype=getattr(torch, dtype), device="cuda").normal_(mean, sd)

    # PyTorch's batch norm wants float32 parameters, and its other norms those of x.
    dtype = "float32" if workload.norm == "batch" else workload.dtype
    inputs = {
        "x": normal(workload.shape, 0.5, 2),
        "weight": normal(workload.features, 1, 0.3, dtype),
    }
    if workload.norm != "rms":
        inputs["bias"] = normal(workload.features, 0, 0.3, dtype)
    if workload.add:
        inputs["residual"] = normal(workload.shape, 0, 1)
    return inputs, normal(workload.shape, 0.1, 1)


def as_cupy(tensor):
    bits = cupy.from_dlpack(tensor.view(torch.uint8))
    return cupy.ndarray(tensor.shape, str(tensor.dtype).removeprefix("torch."), bits.data)


def normkit_calls(workload, inputs, dy):
    arrays = {name: as_cupy(tensor) for name, tensor in inputs.items()}
    forward = partial(ours.function_of(workload, "_forward"), **arrays)
    return forward, partial(nk.backward, as_cupy(dy), forward()[1])


def torch_calls(function, workload, inputs, dy):
    def arranged(tensor):
        channels_last = workload.over_channels and workload.axis == -1 and tensor.ndim > 1
        return (tensor.movedim(-1, 1) if channels_last else tensor).detach()

    tensors = {name: arranged(tensor).requires_grad_() for name, tensor in inputs.items()}
    forward = partial(function, **tensors)
    y = forward()[0] if workload.add else forward()
    leaves = [tensors[name] for name in differentiable(inputs)]
    return forward, partial(torch.autograd.grad, y, leaves, arranged(dy), retain_graph=True)


def eager(workload):
    return pytorch._functions(workload)[0]


def compiled(workload):
    torch._functorch.config.donated_buffer = False  # backward runs many times on one graph
    torch._inductor.config.compile_threads = 1
    torch.compiler.reset()
    return torch.compile(eager(workload), dynamic=False, fullgraph=True)


def fill_caches(workload):
    """Compile in a worker. Tuning is not kept, as the workers share the GPU."""
    torch._inductor.config.autotune_local_cache = False
    data = draw(workload)
    normkit_calls(workload, *data)[1]()
    torch_calls(compiled(workload), workload, *data)[1]()
    torch.cuda.empty_cache()


def device_microseconds(calls):
    """The median time of a call. They queue behind a pause, so the host's speed does not count."""
    times = []
    for _ in range(ROUNDS + 1):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(6_000_000)
        start.record()
        for index in range(CALLS):
            calls[index % len(calls)]()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end) / CALLS)
    return statistics.median(times[1:])


def host_microseconds(call):
    times = []
    for _ in range(21):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(100):
            call()
        times.append(1e4 * (time.perf_counter() - start))
    return statistics.median(times)


def copy_bandwidth():
    """Bytes read and written in a microsecond."""
    source = torch.randn(2**28, device="cuda")
    return (
        2 * source.nbytes / device_microseconds([partial(torch.empty_like(source).copy_, source)])
    )


def arrays_moved(saved, direction):
    """The reads and writes of arrays of x's size, and whether the input is read a second time."""
    problem = saved.operation.plan.problem
    launches = getattr(schedule, direction)(
        problem, saved.operation.arrays.device.chip, True
    ).launches
    twice = sum("strided" in launch.variant.build.__name__ for launch in launches) == 2
    if direction == "forward":
        return 2 + 2 * problem.add + twice, twice
    return 3 + problem.add + 2 * twice, twice


def print_device_times(workloads):
    bandwidth = copy_bandwidth()
    print(
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__},",
        f"copy {bandwidth / 1e6:.2f} TB/s",
    )
    print(
        "| case | pass | µs | of the copy | vs. eager | vs. compiled |\n|---|---|--:|--:|--:|--:|"
    )
    ratios = []
    for workload in workloads:
        data = [draw(workload) for _ in range(SETS)]
        peers = [partial(torch_calls, make(workload)) for make in (eager, compiled)]
        contenders = [
            [calls(workload, *each) for each in data] for calls in (normkit_calls, *peers)
        ]
        saved = contenders[0][0][0]()[1]
        for index, direction in enumerate(("forward", "backward")):
            own, *others = (device_microseconds([pair[index] for pair in c]) for c in contenders)
            moved, twice = arrays_moved(saved, direction)
            share = f"{moved * data[0][1].nbytes / own / bandwidth:.0%}{' †' * twice}"
            ratios.append([other / own for other in others])
            cells = workload, direction, f"{own:.0f}", share, *(f"{r:.2f}" for r in ratios[-1])
            print("|", " | ".join(map(str, cells)), "|", flush=True)
    means = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print("| geometric mean | | | | {:.2f} | {:.2f} |".format(*means))
    print("\n† counts the second read of the input\n")


def print_host_times():
    print("| case | host µs: call | `_forward` | `backward` |\n|---|--:|--:|--:|")
    for workload in SMALL:
        forward, backward = normkit_calls(workload, *draw(workload))
        plain = partial(ours.function_of(workload), **forward.keywords)
        times = (f"{host_microseconds(call):.1f}" for call in (plain, forward, backward))
        print(f"| {workload} |", " | ".join(times), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="a regular expression that picks cases")
    pattern = parser.parse_args().k
    workloads = [workload for workload in LARGE if re.search(pattern, str(workload))]
    free, _ = torch.cuda.mem_get_info()
    workers = max(min(multiprocessing.cpu_count(), free >> 32), 1)  # 4 GiB each
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(fill_caches, workloads))
    print_device_times(workloads)
    print_host_times()


if __name__ == "__main__":
    main()
