"""Runs stages one after another within a deadline, and logs what they print as they print it."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from typing import NamedTuple

from tests.cuda.command import ROOT

OK = "ok"
GRACE = 3  # seconds in which an interrupted stage can say where it was


class Stage(NamedTuple):
    name: str
    command: list[str]
    reserved: float  # seconds that earlier stages must leave to it
    vital: bool = False  # later stages are pointless if it fails
    refusal: bytes | None = None  # what its tool prints if it cannot work on this machine


def run(stages, deadline, log, environment=None):
    """Whether every stage passed."""

    def write(data):
        log.write(data)
        sys.stdout.buffer.write(data)
        sys.stdout.flush()

    def say(text):
        write(f"{text}\n".encode())

    end = time.monotonic() + deadline
    scale = min(1, deadline / sum(stage.reserved for stage in stages))
    verdicts = {stage.name: "NOT RUN" for stage in stages}
    try:
        for index, stage in enumerate(stages):
            start = time.monotonic()
            allowed = end - start - scale * sum(later.reserved for later in stages[index + 1 :])
            say(f"\n== {stage.name}, for at most {allowed:.0f} s: {shlex.join(stage.command)}")
            verdicts[stage.name] = "INTERRUPTED"
            verdict = _run_one(stage, allowed, write, environment)
            verdicts[stage.name] = f"{verdict} after {time.monotonic() - start:.0f} s"
            say(f"== {stage.name}: {verdicts[stage.name]}")
            if stage.vital and verdict != OK:
                break
    finally:
        say("\n== summary")
        for name, verdict in verdicts.items():
            say(f"{name:12}{verdict}")
    return all(verdict.startswith(OK) for verdict in verdicts.values())


def _run_one(stage, seconds, write, environment):
    try:
        process = subprocess.Popen(
            stage.command,
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
    except FileNotFoundError:
        return f"NOT RUN, as {stage.command[0]} is missing,"
    printed = bytearray()

    def relay():
        with process.stdout as pipe:
            while data := pipe.read1():
                printed.extend(data)
                write(data)

    reader = threading.Thread(target=relay, daemon=True)
    reader.start()
    try:
        verdict = "FAILED" if process.wait(seconds) else OK
    except subprocess.TimeoutExpired:
        verdict = "TIMED OUT"
        _signal_group(process, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE)
    finally:
        # Also after a pass: a worker that is left over would share the GPU with the timings.
        _signal_group(process, signal.SIGKILL)
        reader.join(GRACE)
        with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in the driver
            process.wait(GRACE)
    if stage.refusal and stage.refusal in printed:
        return f"NOT RUN, as {stage.command[0]} refuses the device,"
    return verdict


def _signal_group(process, number):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)
