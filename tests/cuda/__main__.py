"""Checks and times the CUDA back end in the environment as it is. It installs nothing."""

import argparse
import signal
import sys
from pathlib import Path

from tests.cuda.command import runner, stages


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.cuda", description=__doc__)
    add = parser.add_argument
    add(
        "stages",
        nargs="*",
        default=stages.DEFAULT,
        metavar="STAGE",
        help=f"any of {', '.join(stages.NAMES)}; by default {', '.join(stages.DEFAULT)}",
    )
    add("--out", type=Path, default="gpu-results", help="the folder for log.txt and gpu.json")
    add("--deadline", type=float, default=stages.DEADLINE, help="seconds for all stages together")
    add("--cases", default="", metavar="REGEX", help="time only the cases whose name matches")
    add("--commit", default="", help="to record, in a copy of the sources that has no git history")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(stages.NAMES):
        parser.error(f"no such stage: {', '.join(sorted(unknown))}")

    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    chosen = stages.plan(options.stages, out / "gpu.json", options.cases)
    # Stages have process groups of their own, so a signal to this one would leave them running.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (out / "log.txt").open("ab", buffering=0) as log:
        passed = runner.run(chosen, options.deadline, log, stages.environment(options.commit))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
