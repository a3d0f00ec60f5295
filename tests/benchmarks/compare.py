"""Time normkit beside its peers: python -m tests.benchmarks.compare --help

Each contender calls its public functions in a process of its own and allocates its results. They
take turns on each workload, so that a drifting machine treats them alike.
"""

import argparse
import json
import os
import platform
import re
import sys
import time
from contextlib import ExitStack
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean
from unittest import mock

import numpy as np
from llvmlite.binding import get_host_cpu_name

from . import provenance, worker, workloads
from .workloads import PASSES

PEERS = ("torch", "torch-compile", "jax", "onnxruntime")
# What the user of each interface could call in its place.
RIVALS = {
    "normkit": PEERS,
    "normkit-layers": PEERS,
    "normkit-torch": ("torch", "torch-compile"),
    "normkit-jax": ("jax",),
}
NO_TRIMMING = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def compare(chosen, contenders, passes=PASSES, duration=0.2):
    """Yield a row for each workload and pass. The first contender's results check the others'."""
    with ExitStack() as stack:
        processes = {name: stack.enter_context(worker.start()) for name in contenders}
        for workload in chosen:
            for direction in passes:
                row = {"case": str(workload), "pass": direction, "seconds": {}, "differs": {}}
                expected = None
                for name, process in processes.items():
                    job = process.submit(worker.measure, name, workload, direction, duration)
                    for seconds, samples in job.result():
                        row["seconds"][name] = min(seconds, row["seconds"].get(name, seconds))
                        expected = expected or samples
                        if name != "floor" and (found := differences(workload, samples, expected)):
                            row["differs"][name] = found
                yield row


def differences(workload, samples, expected):
    """The results that differ by more than rounding, each with its relative difference."""
    if samples.keys() != expected.keys():
        return dict.fromkeys(samples.keys() ^ expected.keys(), 1.0)
    # Contenders drop different elements, but most sums must still agree.
    names, summary = (["total"], np.median) if workload.dropout else (samples, np.mean)
    tolerance = {"bfloat16": 0.03, "float16": 0.005}.get(workload.dtype, 0.001)
    found = {}
    for name in names:
        given, wanted = samples[name], expected[name]
        # A float16 sum can overflow rightly, so equal infinities are left out.
        kept = np.isfinite(wanted) | (given != wanted)
        if kept.any():
            given, wanted = given[kept], wanted[kept]
            found[name] = float(summary(np.abs(given - wanted)) / np.abs(wanted).mean())
    return {name: size for name, size in found.items() if not size <= tolerance}


def speedups(seconds):
    """How many times faster each interface is than its fastest rival."""
    return {
        name: min(seconds[rival] for rival in rivals if rival in seconds) / seconds[name]
        for name, rivals in RIVALS.items()
        if name in seconds and seconds.keys() & rivals
    }


def summarize(rows):
    """Each interface's geometric mean and worst speedup, for each pass and for all."""
    summary = {}
    for name in RIVALS:
        for direction in (*PASSES, "all"):
            chosen = [r for r in rows if name in r["speedup"] and direction in (r["pass"], "all")]
            if chosen:
                worst = min(chosen, key=lambda row: row["speedup"][name])
                summary.setdefault(name, {})[direction] = {
                    "geometric_mean": geometric_mean(row["speedup"][name] for row in chosen),
                    "worst": worst["speedup"][name],
                    "worst_case": f"{worst['case']}, {worst['pass']}",
                    "cases": len(chosen),
                }
    return summary


class Table:
    def __init__(self, chosen, contenders):
        self.contenders = contenders
        self.interfaces = [name for name in contenders if name in RIVALS]
        self.width = max(len(str(workload)) for workload in chosen)
        self.headings = [*contenders, *(f"x {name}" for name in self.interfaces), "/ floor"]
        print("Microseconds. x: the fastest rival's time over ours. !: results differ.")
        self._print("case", "pass", self.headings)

    def add(self, row):
        seconds, speedup = row["seconds"], row["speedup"]
        cells = [
            "!" * (name in row["differs"]) + f"{seconds[name] * 1e6:,.1f}"
            if name in seconds
            else "-"
            for name in self.contenders
        ]
        cells += [f"{speedup[name]:.2f}" if name in speedup else "-" for name in self.interfaces]
        floored = seconds.keys() >= {"normkit", "floor"}
        cells.append(f"{seconds['normkit'] / seconds['floor']:.2f}" if floored else "-")
        self._print(row["case"], "fwd" if row["pass"] == workloads.FORWARD else "f+b", cells)

    def _print(self, case, direction, cells):
        columns = zip(cells, self.headings, strict=True)
        padded = [cell.rjust(max(len(heading), 9)) for cell, heading in columns]
        print(case.ljust(self.width), direction.ljust(4), *padded, flush=True)


def proc_file(name):
    """Its text on Linux, and nothing elsewhere."""
    path = Path("/proc", name)
    return path.read_text() if path.exists() else ""


def seconds_of_other_programs():
    """CPU time so far of all but this process and its finished children; 0 where unknown."""
    user_nice_system = proc_file("stat").split()[1:4]
    if not user_nice_system:
        return 0
    return sum(map(int, user_nice_system)) / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])


def environment():
    model = re.search(r"model name\s*: (.*)", proc_file("cpuinfo"))
    name = model[1] if model else platform.processor()
    packages = ("normkit", "numba", "numpy", "torch", "jax", "onnxruntime")
    return {
        "commit": provenance.commit(Path(find_spec("normkit").origin).parent),
        "cpu": f"{name} {get_host_cpu_name()}",  # a virtual machine may hide the generation
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "versions": {d.name: d.version for d in metadata.distributions() if d.name in packages},
    }


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.compare", description=__doc__)
    add = parser.add_argument
    add(
        "--set",
        choices=["common", "options", "fresh", "fused", "fused-fresh"],
        default="common",
        help="which workloads",
    )
    add("--seed", type=int, default=0, help="of a fresh set")
    add("--count", type=int, default=32, help="workloads in a fresh set")
    add("--megabytes", type=float, default=400, help="the largest x in a fresh set")
    add("-k", "--cases", default="", metavar="REGEX", help="only workloads whose name matches")
    add("--passes", nargs="+", choices=PASSES, default=PASSES)
    default = ["normkit", *PEERS, "floor"]
    add("-c", "--contenders", nargs="+", choices=list(worker.CONTENDERS), default=default)
    add("--reuse", type=Path, metavar="JSON", help="take the other contenders' times from this run")
    add("--no-trim", action="store_true", help="stop glibc from returning freed memory")
    add("--duration", type=float, default=0.2, help="seconds for each measurement")
    add("--json", type=Path, help="write the results here")
    options = parser.parse_args()
    draw = options.seed, options.count, options.megabytes * 1e6
    sets = {
        "common": workloads.COMMON,
        "options": workloads.OPTIONS,
        "fresh": workloads.fresh(*draw),
        "fused": workloads.FUSED,
        "fused-fresh": workloads.fresh_fused(*draw),
    }
    chosen = [each for each in sets[options.set] if re.search(options.cases, str(each))]
    if not chosen:
        parser.error(f"no workload of the {options.set} set matches {options.cases!r}")
    return options, chosen


def main():
    options, chosen = parse_arguments()
    reused = json.loads(options.reuse.read_text())["rows"] if options.reuse else []
    earlier = {(row["case"], row["pass"]): row["seconds"] for row in reused}
    shown = {*options.contenders, *(name for row in reused for name in row["seconds"])}
    timed = [name for name in worker.CONTENDERS if name in options.contenders]

    table, rows = Table(chosen, [name for name in worker.CONTENDERS if name in shown]), []
    measured = environment()  # before the run, during which one may edit or commit
    started, others = time.perf_counter(), seconds_of_other_programs()
    with mock.patch.dict(os.environ, NO_TRIMMING if options.no_trim else {}):
        for row in compare(chosen, timed, options.passes, options.duration):
            row["seconds"] = earlier.get((row["case"], row["pass"]), {}) | row["seconds"]
            row["speedup"] = speedups(row["seconds"])
            table.add(row)
            rows.append(row)
    busy_cores = (seconds_of_other_programs() - others) / (time.perf_counter() - started)

    summary = summarize(rows)
    for name, passes in summary.items():
        for direction, figures in passes.items():
            line = "geometric mean {geometric_mean:.2f}x of {cases}, worst {worst:.2f}x"
            print(f"{name}, {direction}: {line.format(**figures)} ({figures['worst_case']})")
    for row in rows:
        for name, found in row["differs"].items():
            sizes = ", ".join(f"{result} by {size:.2g}" for result, size in found.items())
            print(f"! {row['case']}, {row['pass']}: {name} differs from {timed[0]} in {sizes}")
    if busy_cores > 0.15:
        print(f"! Other programs kept {busy_cores:.1f} cores busy. That stalls parallel kernels.")
    if options.json:
        report = {"arguments": sys.argv[1:], **measured, "busy_cores": busy_cores}
        report |= {"rows": rows, "summary": summary}
        options.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
