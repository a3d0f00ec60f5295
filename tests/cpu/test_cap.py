"""The thread cap follows the environment, the CPU quota and threadpoolctl."""

import numba
import pytest
import threadpoolctl

import normkit as nk
from normkit._cpu.runtime.default_cap import default_cap
from normkit._cpu.runtime.threads import THREADS, describe_threads
from tests.cpu.test_host import python

V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.fixture(autouse=True)
def on_16_cores(monkeypatch):
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 16)
    for name in ("cap", "cap_reason"):
        monkeypatch.setattr(THREADS, name, getattr(THREADS, name))
    for name in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)


def system(root, groups, files):
    paths = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (paths | {"proc/self/cgroup": groups}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("groups", "files", "cap"),
    [
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/\n", {"cpu.max": "5000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 16),
        ("0::/\n", {"cpu.max": "6400000 100000\n"}, 16),
        ("0::/a/b\n", {"a/cpu.max": "200000 100000\n", "a/b/cpu.max": "400000 100000\n"}, 2),
        ("0::/a\n", {"b/cpu.max": "200000 100000\n"}, 16),
        ("2:cpu,cpuacct:/docker/1f\n", V1 | {"cpu/cpu.cfs_quota_us": "400000\n"}, 4),
        ("2:cpu,cpuacct:/\n", V1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, 16),
        ("nonsense", {"cpu.max": ""}, 16),
    ],
)
def test_the_default_follows_the_quota(tmp_path, groups, files, cap):
    assert default_cap(system(tmp_path, groups, files))[0] == cap


@pytest.mark.parametrize(
    ("value", "cap"), [("1", 1), ("4,2", 4), (" 6 ", 6), ("99", 16), ("", 3), ("0", 3), ("x", 3)]
)
def test_omp_num_threads_overrides_the_quota(tmp_path, monkeypatch, value, cap):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert default_cap(system(tmp_path, "0::/\n", {"cpu.max": "3 1"}))[0] == cap


def test_a_process_says_why_it_has_one_thread():
    code = "from normkit._cpu.runtime import threads; print(threads.describe_threads())"
    said = python("-c", code, OMP_NUM_THREADS="1", NUMBA_NUM_THREADS="2")
    assert said == "1 thread, as OMP_NUM_THREADS=1"


def test_threadpoolctl_limits_and_restores_the_cap():
    nk.set_num_threads(2)
    with threadpoolctl.threadpool_limits(1):
        assert nk.get_num_threads() == 1
        assert describe_threads() == "1 thread, as the program set that cap"
    with threadpoolctl.threadpool_limits(1, user_api="blas"):
        (own,) = threadpoolctl.ThreadpoolController().select(user_api="normkit").info()
    assert (own["num_threads"], own["version"]) == (2, nk.__version__)
