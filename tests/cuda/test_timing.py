"""The timing stage on CPU tensors, with a made-up GPU clock."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.benchmarks.workloads import Workload
from tests.cuda.timing import cases, clock, contenders
from tests.cuda.timing.__main__ import run

H100_L2 = 50 << 20


class Timeline:
    """A GPU whose queue the host fills only if the pause before it is long enough."""

    def __init__(self):
        self.now = self.pause = self.host_needs = 0

    def sleep(self, cycles):
        self.pause = cycles / 2e9

    def work(self, seconds):
        self.now += seconds if self.pause >= self.host_needs else 100 * seconds

    def event(timeline, enable_timing):
        class Event:
            def record(self):
                self.at = timeline.now = timeline.now + 1e-12

            def query(self):
                return timeline.pause < timeline.host_needs

            def synchronize(self):
                pass

            def elapsed_time(self, end):
                return 1e3 * (end.at - self.at)

        return Event()


@pytest.fixture
def gpu(monkeypatch):
    timeline = Timeline()
    monkeypatch.setattr(clock, "ROUNDS", 1)
    monkeypatch.setattr(torch.cuda, "Event", timeline.event)
    monkeypatch.setattr(torch.cuda, "_sleep", timeline.sleep)
    monkeypatch.setattr(contenders, "as_cupy", lambda tensor: tensor.numpy())
    # Importing the compiler takes seconds.
    monkeypatch.setitem(contenders.CONTENDERS, "torch-compile", contenders.eager)
    return timeline


def test_rounds_in_which_the_gpu_waited_do_not_count(gpu):
    gpu.host_needs = 0.05
    calls = [partial(gpu.work, 1e-6), partial(gpu.work, 3e-6)]
    assert clock.seconds(calls, 5)[0] == pytest.approx(2e-6)
    gpu.host_needs = 10
    with pytest.raises(RuntimeError, match="waits for the GPU"):
        clock.seconds(calls, 5)


def test_only_tiny_cases_are_served_from_l2():
    for size, workload in cases.chosen():
        sets, in_l2 = cases.rotation(workload, H100_L2)
        assert in_l2 == (size == "tiny")
        assert in_l2 or (sets - 1) * cases.least_bytes(workload, "forward") >= 4 * H100_L2


def test_a_second_read_earns_no_credit():
    def arrays(workload):
        return [cases.least_bytes(workload, each) / 400 for each in ("forward", "backward")]

    add = Workload("rms", (10, 10), add=True)
    assert arrays(Workload("batch", (10, 10))) == [2, 3]
    assert arrays(add) == [4, 4] and arrays(replace(add, dropout=0.1)) == [4, 5]
    skip = Workload("batch", (10, 10), skip=True)
    assert arrays(skip) == [3, 3] and arrays(replace(skip, activation="relu")) == [3, 5]


def timed(chosen, folder):
    report = {"l2_bytes": 1024, "copy_bytes_per_second": 1e12}
    passed = run(chosen, folder / "gpu.json", report, "cpu")
    return passed, json.loads((folder / "gpu.json").read_text())["rows"]


def test_every_contender_enters_the_file(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "MOST_SETS", 2)
    passed, rows = timed([("tiny", Workload("layer", (8, 24), add=True))], tmp_path)
    assert passed and [row["pass"] for row in rows] == ["inference", "forward", "backward"]
    for row in rows:
        assert list(row["device"]) == list(row["host"]) == list(contenders.CONTENDERS)


def test_wrong_results_are_not_timed_and_soon_end_the_run(gpu, tmp_path, monkeypatch):
    def wrong(workload):
        return partial(contenders._on_tensors, lambda x, weight: x * weight, workload)

    monkeypatch.setitem(contenders.CONTENDERS, "normkit-torch", wrong)
    monkeypatch.setitem(contenders.CONTENDERS, "normkit-cupy", lambda _: 1 / 0)
    passed, rows = timed([("model", Workload("rms", (8, 24)))] * 5, tmp_path)
    assert not passed and len(rows) == 2 * 3
    assert list(rows[0]["device"]) == ["torch", "torch-compile"]
    assert "off from eager PyTorch" in rows[0]["faults"]["normkit-torch"]
