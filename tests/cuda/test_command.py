"""`python -m tests.cuda` without a GPU: its runner on made-up stages, and its pytest plugins."""

import io
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.cuda.command import ROOT, precompile, runner, stages
from tests.cuda.command.runner import Stage


def python(code):
    return [sys.executable, "-S", "-u", "-c", code]


def run(*chosen, deadline=60):
    log = io.BytesIO()
    passed = runner.run(chosen, deadline, log)
    printed, summary = log.getvalue().decode().split("== summary\n")
    verdicts = dict(line.partition(" after")[0].split(maxsplit=1) for line in summary.splitlines())
    return passed, verdicts, printed


def test_a_pass_is_logged_and_shown(capfd):
    passed, verdicts, printed = run(Stage("a", python("import os; os.write(2, b'%d' % 7**5)"), 1))
    assert passed and verdicts == {"a": "ok"}
    assert "16807" in printed and "16807" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("stage", "verdict"),
    [
        (Stage("a", python("1 / 0"), 1), "FAILED"),
        (Stage("a", ["no-such-tool"], 1), "NOT RUN, as no-such-tool is missing,"),
        (Stage("a", ["echo", "no"], 1, refusal=b"no"), "NOT RUN, as echo refuses the device,"),
    ],
)
@pytest.mark.parametrize("vital", [False, True])
def test_nothing_else_is_a_pass(stage, verdict, vital):
    passed, verdicts, _ = run(stage._replace(vital=vital), Stage("b", ["true"], 1))
    assert not passed and verdicts == {"a": verdict, "b": "NOT RUN" if vital else "ok"}


def test_a_stage_that_hangs_dies_with_its_workers_and_leaves_time(monkeypatch, tmp_path):
    monkeypatch.setattr(runner, "GRACE", 0.1)
    hang = ["sh", "-c", f"trap '' INT; sleep 60 & echo $! > {tmp_path}/pid; wait"]
    start = time.monotonic()
    passed, verdicts, _ = run(Stage("a", hang, 0.3), Stage("b", ["true"], 29.7), deadline=30)
    assert not passed and verdicts == {"a": "TIMED OUT", "b": "ok"}
    assert time.monotonic() - start < 20
    worker = Path("/proc", (tmp_path / "pid").read_text().strip(), "cmdline")
    assert not worker.exists() or not worker.read_bytes()  # a zombie has none


def test_stages_keep_their_order_and_bring_what_they_need():
    def names(*chosen):
        return [stage.name for stage in stages.plan(chosen, "gpu.json")]

    assert names("compile") == ["compile"]
    assert names("timing", "families") == ["probe", "precompile", "families", "timing"]
    default = stages.plan(stages.DEFAULT, "gpu.json")
    assert sum(stage.reserved for stage in default) < stages.DEADLINE < 480 - 3 * runner.GRACE


def test_the_stages_name_tests_that_exist():
    for test in {test for tests in stages.TESTS.values() for test in tests}:
        path, _, name = test.partition("::")
        assert (ROOT / path).exists()
        assert not name or f"def {name}(" in (ROOT / path).read_text()


def test_a_skip_fails_unless_it_is_excused(tmp_path):
    (tmp_path / "test_a.py").write_text("import pytest\npytest.importorskip('absent')")
    (tmp_path / "test_b.py").write_text(
        "import pytest\n"
        "def test_1(): pytest.skip('no CUDA device')\n"
        "def test_2(): pytest.skip('promised on the CPU only')\n"
    )
    options = "-q", "-p", "tests.cuda.command.strict", "--continue-on-collection-errors"
    command = stages.module("pytest", "--disable-plugin-autoload", *options)
    done = subprocess.run(
        command, cwd=tmp_path, env=stages.environment(), capture_output=True, text=True
    )
    assert done.returncode and "1 failed, 1 skipped, 1 error" in done.stdout
    assert "FAILED test_b.py::test_1\nThis has to run here. Skipped: no CUDA device" in done.stdout


REHEARSED = """
from tests.contract.backends import Ptx
from tests.contract.cases import call, draw
from tests.cuda import standin

def test_two_calls():
    with standin.installed():
        draw(call("layer", 2, 8)).check(Ptx())
        draw(call("batch", 9, 3)).check(Ptx())
"""


def test_a_rehearsal_goes_past_comparisons_and_its_notes_compile(tmp_path, monkeypatch):
    (tmp_path / "test_a.py").write_text(REHEARSED)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", stages.environment()["PYTHONPATH"])
    options = "--disable-plugin-autoload", "-p", "tests.cuda.command.rehearsal"
    notes = precompile.notes_of([stages.module("pytest", *options)])
    by_kernel = {note[0].build.__name__: note for note in notes}
    assert by_kernel.keys() >= {"rows_forward", "rows_backward", "strided_backward"}

    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path / "cache"))
    precompile.build(*by_kernel["rows_forward"])
    assert len(list(tmp_path.glob("cache/normkit/*"))) == 1
