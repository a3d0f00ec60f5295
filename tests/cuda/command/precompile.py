"""Fills the disk caches with what the named stages will need, on all cores.

Rehearsals of the stages note normkit's variants, which a pool compiles as the notes come in.
PyTorch's compiler really runs in the rehearsals, so they fill its cache too.
"""

import argparse
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.cuda.command import CORES, rehearsal, stages


def rehearsals(names, cases):
    commands = []
    if tests := dict.fromkeys(test for name in names for test in stages.TESTS.get(name, ())):
        workers = CORES if "contract" in names else stages.WORKERS
        quiet = "--tb=line", "--show-capture=no", "-rN"
        commands.append(stages.pytest("rehearsal", tests, workers, *quiet))
    if "timing" in names:
        commands += [
            stages.module("tests.cuda.timing", f"--cases={cases}", "--rehearse", i, stages.WORKERS)
            for i in range(stages.WORKERS)
        ]
    return commands


def notes_of(commands):
    """Each distinct variant that the commands note, as soon as they do."""
    seen = set()
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {rehearsal.FOLDER: folder}
        running = [subprocess.Popen(command, env=environment) for command in commands]
        while running:
            time.sleep(0.1)
            running = [process for process in running if process.poll() is None]
            for path in Path(folder).glob("*.note"):
                note = pickle.loads(path.read_bytes())
                path.unlink()
                if note[0] not in seen:
                    seen.add(note[0])
                    yield note


def build(variant, arguments, capability):
    """The seconds that it took."""
    from normkit._cuda.runtime import compile
    from tests.cuda.standin import compiling_for

    start = time.perf_counter()
    with compiling_for(capability):  # which spares each worker a context on the GPU
        compile.machine_code(variant, arguments, capability)
    return time.perf_counter() - start


def precompile(commands, workers):
    """Whether there were variants, and all of them compiled."""
    print("No kernel runs in a rehearsal, so tests that fail in it are no fault.")
    start = time.perf_counter()
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(build, *note) for note in notes_of(commands)]
        print(f"The rehearsals found {len(jobs)} variants in {time.perf_counter() - start:.0f} s.")
    errors = [job.exception() for job in jobs if job.exception()]
    seconds = [job.result() for job in jobs if not job.exception()]
    for error in errors[:3]:
        traceback.print_exception(error)
    print(f"{len(seconds)} compiled, in {sum(seconds):.0f} s of work. {len(errors)} failed.")
    return bool(jobs) and not errors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="+")
    parser.add_argument("--cases", default="")
    options = parser.parse_args()
    sys.exit(not precompile(rehearsals(options.stages, options.cases), CORES))
