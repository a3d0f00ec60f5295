"""GPU times beside a device copy, PyTorch and torch.compile."""

import argparse
import json
import sys
from pathlib import Path

import torch

from tests.cuda.command import machine, rehearsal
from tests.cuda.timing import cases, measure
from tests.cuda.timing.contenders import CONTENDERS

MOST_FAILURES = 3


def line(row, bandwidth):
    own = row["device"].get("normkit-torch")
    share = "-" if not own or row["in_l2"] else f"{row['least_bytes'] / own / bandwidth:.0%}"
    times = (
        f"{row['device'][name] * 1e6:.1f}/{row['host'][name] * 1e6:.0f}"
        if name in row["device"]
        else "FAILED"
        for name in CONTENDERS
    )
    return f"{row['case']:48} {row['pass']:9}{''.join(f'{t:>14}' for t in times)}{share:>6}"


def run(chosen, path, report, device):
    """Whether every contender ran every case. The file is whole after each case."""
    bandwidth = report["copy_bytes_per_second"]
    print(f"A copy moves {bandwidth / 1e12:.2f} TB/s. Times are device/host, in microseconds.")
    print(f"{'':58}{''.join(f'{name:>14}' for name in CONTENDERS)}  of it")
    report |= {"cases": len(chosen), "rows": []}
    failures = []
    for size, workload in chosen:
        rows = measure.rows(size, workload, device, report["l2_bytes"])
        report["rows"] += rows
        unfinished = path.with_suffix(".part")
        unfinished.write_text(json.dumps(report, indent=1) + "\n")
        unfinished.replace(path)
        print(*(line(row, bandwidth) for row in rows), sep="\n")
        failures.append({name for row in rows for name in row["faults"]})
        # One contender that is broken leaves the others worth timing.
        if sum(faults >= {"normkit-cupy", "normkit-torch"} for faults in failures) == MOST_FAILURES:
            break
        measure.release_memory()
    return not any(failures)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.cuda.timing", description=__doc__)
    add = parser.add_argument
    add("--cases", default="", metavar="REGEX", help="only cases whose size and name match")
    add("--json", type=Path, default="gpu.json", help="write the results here")
    add("--rehearse", type=int, nargs=2, metavar=("I", "N"), help="every Nth case, for precompile")
    options = parser.parse_args()
    if not (chosen := cases.chosen(options.cases)):
        parser.error(f"no case matches {options.cases!r}")
    if options.rehearse:
        rehearsal.start()
        first, step = options.rehearse
        for case in chosen[first::step]:
            measure.rehearse(*case, "cuda")
            measure.release_memory()
        return
    properties = torch.cuda.get_device_properties(0)
    report = machine.describe() | {
        "gpu": properties.name,  # nvidia-smi lists hidden devices too
        "l2_bytes": properties.L2_cache_size,
        "copy_bytes_per_second": measure.copy_bandwidth("cuda"),
    }
    sys.exit(not run(chosen, options.json, report, "cuda"))


if __name__ == "__main__":
    main()
