"""Programs that normkit must not harm. Each runs in a process of its own: `scenarios.py NAME`."""

import contextlib
import ctypes
import ctypes.util
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np

X = np.random.default_rng(0).standard_normal((1024, 1024), np.float32)


def normalize(_=None):
    import normkit as nk

    y = nk.layer_norm(X)
    np.testing.assert_allclose(y[::100].std(1), 1, rtol=1e-4)
    return y[::7, ::7].tobytes()


@numba.njit(parallel=True)
def users_own_kernel(x):
    return (x * x).sum()


def settings_and_pools():
    """Settings stay as they were, and forked workers and other threads work after a launch."""
    expected = normalize()
    assert multiprocessing.get_start_method(allow_none=True) is None
    assert not {"torch", "jax", "normkit._cuda.runtime.launch"} & set(sys.modules)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert set(pool.map(normalize, range(4))) == {expected}

    users_own_kernel(X)
    assert numba.threading_layer() == os.environ["NUMBA_THREADING_LAYER"]
    assert numba.get_num_threads() == numba.config.NUMBA_NUM_THREADS
    with ThreadPoolExecutor(8) as threads:
        own = threads.submit(lambda: [users_own_kernel(X) for _ in range(10)])
        assert set(threads.map(normalize, range(40))) == {expected}
        own.result()


def own_kernel_in_a_worker(_):
    return users_own_kernel(np.ones(1000))


def workers_with_parallel_code():
    normalize()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        assert pool.submit(own_kernel_in_a_worker, 0).result() == 1000


def thread_cap_on_numbas_layer():
    numba.get_num_threads()
    thread_cap()


def thread_cap():
    import normkit as nk

    nk.layer_norm(X[0])  # Numba may load SciPy, whose BLAS has threads of its own
    nk.set_num_threads(1)
    before = len(os.listdir("/proc/self/task"))
    normalize()
    assert len(os.listdir("/proc/self/task")) == before
    nk.set_num_threads(3)
    normalize()
    assert len(os.listdir("/proc/self/task")) == before + 2
    assert (nk.get_num_threads(), numba.get_num_threads()) == (3, 8)


def imported_after_a_fork():
    users_own_kernel(X)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.map(normalize, [0]) == [normalize()]


def fork_during_a_compile():
    from numba.core.compiler_lock import global_compiler_lock

    import normkit  # noqa: F401

    held, forked = threading.Event(), threading.Event()

    def compile_slowly():
        with global_compiler_lock:
            held.set()
            forked.wait(0.5)

    threading.Thread(target=compile_slowly).start()
    held.wait()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        forked.set()
        assert pool.map(normalize, [0]) == [normalize()]


def interrupts():
    """A signal that arrives during a kernel must not be raised in a finalizer, and so be lost."""
    import normkit as nk

    lost = []
    sys.unraisablehook = lost.append
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    nk.batch_norm(X)
    for _ in range(20):
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.003)
            while not lost:
                nk.batch_norm(X)
    assert not lost


def at_the_recursion_limit():
    """The call is tried at each depth, so that each of its steps is once the one that fails."""

    def descend():
        try:
            return descend()
        except RecursionError:
            return nk.layer_norm(X)

    import normkit as nk

    expected = nk.layer_norm(X)
    np.testing.assert_array_equal(descend(), expected)


def under_a_fake_clock():
    """As freezegun's, which takes the real one's place in every module."""
    import normkit  # noqa: F401

    real = time.perf_counter
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("perf_counter") is real:
            module.perf_counter = lambda: 0.0
    normalize()


class Normalized:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        import torch

        torch.set_num_threads(2)
        return len(normalize()), torch.ones(2**20).sum()


def beside_pytorch():
    import torch

    torch.set_num_threads(3)
    size = len(normalize())
    assert torch.get_num_threads() == ctypes.CDLL(None).omp_get_max_threads() == 3
    loader = torch.utils.data.DataLoader(
        Normalized(), num_workers=2, multiprocessing_context="fork"
    )
    assert [(int(a), int(b)) for a, b in loader] == [(size, 2**20)] * 4


def on_tbb_and_then_beside_pytorch():
    expected = normalize()
    assert threads_used() == "2 threads of Numba's tbb layer"
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        assert pool.submit(own_kernel_in_a_worker, 0).result() == 1000
        assert pool.submit(normalize).result() == expected

    import torch

    import normkit as nk

    assert nk.layer_norm(torch.from_numpy(X)).numpy()[::7, ::7].tobytes() == expected
    assert threads_used() == "2 threads of GNU OpenMP"


def threads_used():
    from normkit._cpu.runtime.threads import describe_threads

    return describe_threads()


def fork_and_wait(child=lambda: None):
    """Without multiprocessing, which would let the child know that it is one."""
    if (pid := os.fork()) == 0:
        signal.alarm(60)
        try:
            child()
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0


def items_by_thread():
    """Runs two items on the team, each of which waits for the other. Gives their threads."""
    from normkit._cpu.kernels.job import HEAD
    from normkit._cpu.runtime.threads import THREADS

    both, seen, word = threading.Barrier(2, timeout=30), [], ctypes.c_int64
    kind = ctypes.CFUNCTYPE(None, *[word] * 4)

    @kind
    def task(arguments, first, last, thread):
        for _ in range(first, last):
            both.wait()
            seen.append(threading.get_native_id())

    job = (word * len(HEAD))()
    job[HEAD["cap"]] = 2
    arguments = word(ctypes.addressof(job))
    kind(THREADS.team())(
        ctypes.cast(task, ctypes.c_void_p).value, ctypes.addressof(arguments), 2, 2
    )
    return set(seen)


def in_a_slim_container():
    """Numba finds neither OpenMP nor TBB, as on macOS."""
    sys.modules["numba.np.ufunc.omppool"] = sys.modules["numba.np.ufunc.tbbpool"] = None
    environment = dict(os.environ)
    import normkit as nk

    assert os.environ == environment
    expected = normalize()
    assert threads_used() == "2 threads of normkit's own pool"
    time.sleep(0.05)  # its thread falls asleep
    helpers = items_by_thread() - {threading.get_native_id()}
    assert len(helpers) == 1

    def child():
        assert (nk.get_num_threads(), normalize()) == (1, expected)
        assert threads_used() == "1 thread, as this process is a fork"
        fork_and_wait()

    fork_and_wait(child)
    assert not helpers & set(map(int, os.listdir("/proc/self/task")))  # or Python 3.12 warns
    assert len(items_by_thread()) == 2

    users_own_kernel(X)
    assert numba.threading_layer() == "workqueue"
    with ThreadPoolExecutor(4) as threads:
        own = threads.submit(lambda: [users_own_kernel(X) for _ in range(10)])
        results = threads.map(normalize, range(100))
        for _ in range(3):
            fork_and_wait()
        assert set(results) == {expected}
        own.result()

    import torch

    assert nk.layer_norm(torch.from_numpy(X)).numpy()[::7, ::7].tobytes() == expected
    assert threads_used() == "2 threads of GNU OpenMP"


def a_thread_forks():
    """As a pool's does to replace a worker."""
    expected = normalize()

    def child():
        assert normalize() == expected
        assert own_kernel_in_a_worker(0) == 1000

    with ThreadPoolExecutor(1) as threads:
        threads.submit(fork_and_wait, child).result()


def a_fork_that_the_system_hides():
    """gVisor's process flags are always 0. The parent's OpenMP threads are gone in the child."""
    read = Path.read_bytes
    Path.read_bytes = lambda path: b"1 (a) R 0 0 0 0 0 0" if path.name == "stat" else read(path)
    runtime = ctypes.CDLL("libgomp.so.1", ctypes.RTLD_GLOBAL)  # as PyTorch loads and uses it
    runtime.GOMP_parallel(ctypes.CDLL(None).getpid, None, 2, 0)

    def child():
        normalize()
        assert len(items_by_thread()) == 2

    fork_and_wait(child)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(threads_used) == "1 thread, as this process is a fork"


def on_a_layer_that_is_not_gnus():
    """Starting that layer overwrites OpenMP's thread count, which is also PyTorch's."""
    from numba.np.ufunc import omppool

    omppool.openmp_vendor, sys.modules["torch"] = "Intel", None
    runtime = ctypes.CDLL(omppool.__file__)
    runtime.omp_set_num_threads(5)
    nesting = runtime.omp_get_max_active_levels()
    normalize()
    assert threads_used() == "2 threads of Numba's omp layer"
    assert (runtime.omp_get_max_threads(), runtime.omp_get_max_active_levels()) == (5, nesting)


def on_llvms_runtime():
    runtime = ctypes.CDLL(ctypes.util.find_library("omp"), ctypes.RTLD_GLOBAL)
    runtime.omp_set_num_threads(5)
    expected = normalize()
    assert threads_used() == "2 threads of LLVM's or Intel's OpenMP"
    assert len(items_by_thread()) == 2
    assert runtime.omp_get_max_threads() == 5
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(normalize) == expected


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("unharmed")
