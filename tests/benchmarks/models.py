"""Times two whole models before and after `normkit.torch.convert`.

    python -m tests.benchmarks.models [--json FILE] [-k REGEX] [--rounds N]

Each timing has a process of its own, since the two share an allocator otherwise.
"""

import argparse
import json
import multiprocessing
import re
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from .compare import environment, speedups
from .workloads import PASSES

CASES = {
    "distilgpt2 (4, 128)": ("distilbert/distilgpt2", (4, 128)),
    "resnet-50 (8, 3, 224, 224)": ("microsoft/resnet-50", (8, 3, 224, 224)),
    "resnet-50 (8, 3, 224, 224) channels-last": ("microsoft/resnet-50", (8, 3, 224, 224)),
}
CONTENDERS = ("torch", "normkit-torch")
REPEATS = 3


def load(case):
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForImageClassification, logging

    logging.disable_progress_bar()
    logging.set_verbosity_error()
    torch.manual_seed(0)
    name, shape = CASES[case]
    if len(shape) == 2:
        tokens = torch.randint(50257, shape)
        return AutoModelForCausalLM.from_pretrained(name), tokens, tokens
    layout = torch.channels_last if "channels-last" in case else torch.contiguous_format
    model = AutoModelForImageClassification.from_pretrained(name).to(memory_format=layout)
    return model, torch.randn(shape).to(memory_format=layout), torch.randint(1000, shape[:1])


def measure(case, contender):
    """Seconds for each repeat of inference, and of a training step without the optimizer."""
    import torch

    model, inputs, labels = load(case)
    if contender == "normkit-torch":
        from normkit.torch import convert

        convert(model)

    @torch.inference_mode()
    def infer():
        model.eval()(inputs)

    def train():
        model.train().zero_grad()
        model(inputs, labels=labels).loss.backward()

    def seconds(step):
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    # The first two calls compile kernels and settle the allocators.
    return [[seconds(step) for _ in range(2 + REPEATS)][2:] for step in (infer, train)]


def compare(case, rounds):
    samples = {(direction, name): [] for direction in PASSES for name in CONTENDERS}
    context = multiprocessing.get_context("spawn")
    for name in CONTENDERS * rounds:
        with ProcessPoolExecutor(1, context) as process:
            results = process.submit(measure, case, name).result()
        for direction, repeats in zip(PASSES, results, strict=True):
            samples[direction, name] += repeats
    for direction in PASSES:
        seconds = {name: statistics.median(samples[direction, name]) for name in CONTENDERS}
        yield {"case": case, "pass": direction, "seconds": seconds, "speedup": speedups(seconds)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-k", default="", metavar="REGEX", help="only the cases that match")
    parser.add_argument("--rounds", type=int, default=2, help="processes for each timing")
    parser.add_argument("--json", type=Path, help="write the results here")
    options = parser.parse_args()
    rows = []
    for case in filter(re.compile(options.k).search, CASES):
        for row in compare(case, options.rounds):
            times = ", ".join(f"{name} {s * 1e3:.0f} ms" for name, s in row["seconds"].items())
            print(f"{case}, {row['pass']}: {times}, {row['speedup']['normkit-torch']:.2f}x")
            rows.append(row)
    if options.json:
        report = {"module": __spec__.name, "arguments": sys.argv[1:], **environment(), "rows": rows}
        options.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
