"""Times a training step of whole models: python -m tests.benchmarks.models --help

Each contender has a process of its own, since they would share an allocator otherwise. They take
turns, so that a drifting machine treats them alike. A step is forward, loss and backward.
"""

import argparse
import json
import re
import statistics
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from . import worker

CONTENDERS = {
    "eager": None,
    "inductor": {"backend": "inductor"},
    "convert": None,
    "backend": {"backend": "normkit"},
    "recompute": {"backend": "normkit", "options": {"recompute": True}},
    "then-inductor": {"backend": "normkit", "options": {"then": "inductor"}},
}
_loaded = {}  # in a worker


def prepared(network, contender):
    import torch

    if contender == "convert":
        from normkit.torch import convert

        return convert(network.model)
    options = CONTENDERS[contender]
    return torch.compile(network.model, **options) if options else network.model


def step(network, run):
    start = time.perf_counter()
    network.model.zero_grad()
    network.loss(run).backward()
    return time.perf_counter() - start


def load(case, contender):
    """The seconds of the first step, and the bytes that a step keeps for backward."""
    import torch

    from .zoo.networks import NETWORKS, saved_bytes

    torch.compiler.reset()
    torch.manual_seed(0)
    network = NETWORKS[case]()
    start = time.perf_counter()
    step(network, run := prepared(network, contender))
    first = time.perf_counter() - start
    kept, loss = saved_bytes(network, run)
    loss.backward()
    _loaded.update(network=network, run=run)
    return first, kept


def two_steps():
    """The seconds of the second. The first warms the caches, and outlasts others' spinning."""
    return [step(**_loaded) for _ in range(2)][1]


def compare(case, processes, rounds):
    from .zoo.networks import BATCH_NORM

    row = {"case": case, "batch_norm": case in BATCH_NORM, "first_step": {}, "bytes": {}}
    for name, process in processes.items():
        row["first_step"][name], row["bytes"][name] = process.submit(load, case, name).result()
    samples = {name: [] for name in processes}
    for _ in range(rounds):
        for name, process in processes.items():
            samples[name].append(process.submit(two_steps).result())
    return row | {"seconds": {name: statistics.median(each) for name, each in samples.items()}}


def main():
    from .compare import environment
    from .zoo.networks import NETWORKS

    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.models", description=__doc__)
    add = parser.add_argument
    add("-k", default="", metavar="REGEX", help="only the models that match")
    add("-c", "--contenders", nargs="+", choices=list(CONTENDERS), default=list(CONTENDERS))
    add("--rounds", type=int, default=7, help="timed steps of each contender")
    add("--json", type=Path, help="write the results here")
    options, rows = parser.parse_args(), []
    with ExitStack() as stack:
        names = dict.fromkeys(["eager", *options.contenders])
        processes = {name: stack.enter_context(worker.start()) for name in names}
        for case in filter(re.compile(options.k).search, NETWORKS):
            rows.append(row := compare(case, processes, options.rounds))
            seconds, kept = row["seconds"], row["bytes"]
            print(f"{case}: eager {seconds['eager'] * 1e3:.0f} ms, {kept['eager'] / 1e6:.0f} MB")
            for name in list(names)[1:]:
                speedup, share = seconds["eager"] / seconds[name], kept[name] / kept["eager"]
                first = f"first step {row['first_step'][name]:.1f} s"
                print(f"  {name:14}{speedup:.2f}x, {share:.3f} of the memory, {first}", flush=True)
    if options.json:
        report = {"module": __spec__.name, "arguments": sys.argv[1:], **environment(), "rows": rows}
        options.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
