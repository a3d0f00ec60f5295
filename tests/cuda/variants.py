"""Builds the common kernel variants for each GPU, without one: python -m tests.cuda.variants

It prints their registers, and fails if one spills or has a stack frame.
"""

import argparse
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from normkit._core.backend import Layout, Problem, Rule
from normkit._cuda import schedule
from normkit._cuda.runtime import compile
from tests.contract.cases import DTYPES
from tests.cuda.standin import ir_of


class Target(NamedTuple):
    capability: tuple[int, int]
    chip: schedule.Chip
    threads: int  # and shared bytes, on one multiprocessor
    shared: int


TARGETS = {
    "sm_80": Target((8, 0), schedule.Chip(108, 163 << 10), 2048, 164 << 10),
    "sm_89": Target((8, 9), schedule.Chip(128, 99 << 10), 1536, 100 << 10),
    "sm_90": Target((9, 0), schedule.Chip(132, 227 << 10), 2048, 228 << 10),
}


def problem(layout, dtype, weight=True, bias=True, **options):
    dtype = np.dtype(DTYPES[dtype])
    compute = np.dtype(dtype if dtype == np.float64 else np.float32)
    parameters = dtype if weight else None, dtype if bias else None
    return Problem(layout, dtype, compute, *parameters, True, 1e-5, **options)


def rows(width):
    return Layout(8192, 1, 1, width, 1)


PLANES, COLUMNS = Layout(1, 64, 256, 1, 3136), Layout(1, 200_704, 256, 1, 1)
SINGLE, HALF = np.dtype(np.float32), np.dtype(DTYPES["bfloat16"])
PLAIN = {
    f"{name}, {dtype}": problem(layout, dtype, **options)
    for dtype in ("float32", "bfloat16")
    for name, layout, options in [
        *((f"layer {width}", rows(width), {}) for width in (768, 4096, 12288, 16384)),
        *((f"RMS {width}", rows(width), {"bias": False}) for width in (4096, 16384)),
        ("layer 1152 without parameters", rows(1152), {"weight": False, "bias": False}),
        ("add + layer 4096", rows(4096), {"add": True}),
        ("masked layer 4096", rows(4096), {"mask": (1, 0, 0, 0, 0)}),
        ("layer over channels", Layout(320, 96, 3136, 1, 1, True), {}),
        ("batch", PLANES, {}),
        ("batch, given", PLANES, {"given": SINGLE}),
        ("batch, channels last", COLUMNS, {}),
        ("batch + skip + ReLU", PLANES, {"skip": True, "activation": "relu"}),
        ("batch + SiLU, channels last", COLUMNS, {"activation": "silu"}),
        ("group + SiLU", Layout(64, 1, 32, 4, 1024), {"activation": "silu"}),
        ("layer 768 + GELU", rows(768), {"activation": "gelu"}),
        ("AdaLN 1152", rows(1152), {"sets": 32}),
        ("RMS of Q in QKV", rows(128), {"bias": False, "gaps": (4096, 8192)}),
        ("group", Layout(64, 1, 32, 4, 1024), {}),
        ("group, channels last", Layout(64, 4096, 32, 8, 1), {}),
    ]
} | {
    "layer 4096, float16": problem(rows(4096), "float16"),
    "add bfloat16 to float32 + layer 4096": problem(
        rows(4096), "float32", add=True, unlike=(("x", HALF), ("y", HALF))
    ),
}


# Training with CuPy's and Numba's arrays, which count no changes.
COMMON = PLAIN | {f"{name}, tallied": replace(each, tallies=True) for name, each in PLAIN.items()}


def launches(problem, chip):
    plans = [schedule.forward, schedule.backward]
    if problem.layout in (PLANES, COLUMNS) and problem.given is None:
        plans.append(partial(schedule.tracking, rule=Rule(SINGLE, False, True)))
    return [launch for plan in plans for launch in plan(problem, chip, True).launches]


class Usage(NamedTuple):
    registers: int
    stack: int  # and spills, in bytes
    spills: int

    @classmethod
    def of(cls, report):
        pattern = r"(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) registers"
        ((stack, spills, registers),) = re.findall(pattern, report, re.DOTALL)
        return cls(int(registers), int(stack), int(spills))


def usages(launch, targets):
    ir = ir_of(launch.variant, launch.arguments)
    return {name: Usage.of(compile.link(ir, TARGETS[name].capability)[1]) for name in targets}


def resident_blocks(launch, registers, target):
    """A warp's registers come in 256s from one of four banks, and a block reserves 1 KiB."""
    warps = 4 * (16384 // (-(-registers // 8) * 256))
    by_shared = target.shared // (launch.shared + 1024)
    return min(min(32 * warps, target.threads) // launch.threads, by_shared)


def check(problems, map=map):
    """Print a line for each variant, and return the names of those that use the stack."""
    found = {}
    for case, each in problems.items():
        for name, target in TARGETS.items():
            for launch in launches(each, target.chip):
                found.setdefault(launch.variant, (case, {}))[1].setdefault(name, launch)
    targets = [list(on) for _, on in found.values()]
    built = map(usages, [next(iter(on.values())) for _, on in found.values()], targets)
    print("Registers x blocks on a multiprocessor, for the first case that takes each variant.")
    print(f"{'':84}", *(f"{name:>9}" for name in TARGETS))
    faults = []
    for (variant, (case, on)), used in zip(found.items(), built, strict=True):
        label = f"{case:40}{compile.entry_name(variant).removeprefix('normkit_'):44}"
        cells = dict.fromkeys(TARGETS, "-") | {
            name: f"{use.registers} x{resident_blocks(on[name], use.registers, TARGETS[name]):2}"
            for name, use in used.items()
        }
        notes = [
            f"{name}: {use.spills} bytes spill, {use.stack} of stack."
            for name, use in used.items()
            if use.stack or use.spills
        ]
        print(label, *(f"{cell:>9}" for cell in cells.values()), *notes, flush=True)
        faults += [" ".join(label.split())] * bool(notes)
    print(f"{len(found)} variants, of which {len(faults)} spill or have a stack frame")
    return faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="a regular expression that picks cases")
    pattern = parser.parse_args().k
    if not (problems := {case: each for case, each in COMMON.items() if re.search(pattern, case)}):
        parser.error(f"no case matches {pattern}")
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        sys.exit(bool(check(problems, pool.map)))


if __name__ == "__main__":
    main()
