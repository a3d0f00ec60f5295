"""Programs that normkit must not harm. Each runs in a process of its own: `scenarios.py NAME`."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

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
    import normkit as nk
    from normkit._cpu.runtime.team import numba_team
    from normkit._cpu.runtime.threads import THREADS

    expected = normalize()
    assert numba.threading_layer() == "tbb"
    assert THREADS.team() == numba_team().address
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        assert pool.submit(own_kernel_in_a_worker, 0).result() == 1000
        assert pool.submit(normalize).result() == expected

    import torch

    assert nk.layer_norm(torch.from_numpy(X)).numpy()[::7, ::7].tobytes() == expected
    assert THREADS.team() not in (0, numba_team().address)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("unharmed")
