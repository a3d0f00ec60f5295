"""Times normkit on a file-backed Dask array beside Dask's own mean and standard deviation.

    python -m tests.benchmarks.chunked [--gib N] [--chunk-mib N] [--cap-mib N] [--repeats N]

Each case has a process of its own. It runs once under a cap on its memory, and is timed without
one. The cap and the peak are as Linux counts them.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import dask
import dask.array as da
import numpy as np

import normkit as nk

COLUMNS = 1024


class Table:
    """Reads rows from a file into memory, as a Zarr or HDF5 array does, and discards writes."""

    dtype, ndim = np.dtype(np.float32), 2

    def __init__(self, path, rows):
        self.path, self.shape = path, (rows, COLUMNS)

    def __getitem__(self, index):
        start, stop, _ = index[0].indices(self.shape[0])
        count, offset = (stop - start) * COLUMNS, start * COLUMNS * self.dtype.itemsize
        return np.fromfile(self.path, self.dtype, count, offset=offset).reshape(-1, COLUMNS)

    def __setitem__(self, index, values):
        pass


def standardized(x, axis):
    return (x - x.mean(axis, keepdims=True)) / x.std(axis, keepdims=True)


def with_gradient(x):
    y, saved = nk.batch_norm_forward(x, eps=0)
    return nk.backward(y, saved).x


CASES = {
    ("column moments", "normkit"): lambda x: nk.moments(x, 0),
    ("column moments", "dask"): lambda x: (x.mean(0), x.std(0)),
    ("standardize columns", "normkit"): lambda x: nk.batch_norm(x, eps=0),
    ("standardize columns", "dask"): lambda x: standardized(x, 0),
    ("standardize rows", "normkit"): lambda x: nk.layer_norm(x, eps=0),
    ("standardize rows", "dask"): lambda x: standardized(x, 1),
    ("columns, with backward", "normkit"): with_gradient,
}


def run(case, table, chunk_rows):
    """Seconds by the clock and of all threads' CPU time, with the building of the graph."""
    start = time.perf_counter(), time.process_time()
    result = CASES[case](da.from_array(table, (chunk_rows, -1), name=False, meta=np.ndarray))
    if isinstance(result, da.Array):
        result.store(table, lock=False)
    else:
        dask.compute(result)
    return time.perf_counter() - start[0], time.process_time() - start[1]


def measure(case, table, chunk_rows, cap, repeats):
    """The median seconds, the peak resident MiB, and whether it runs under the cap."""
    run(case, Table(table.path, 2 * chunk_rows), chunk_rows)  # compiles
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))
    try:
        fits = bool(run(case, table, chunk_rows))
    except MemoryError:
        fits = False
    resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
    seconds = np.median([run(case, table, chunk_rows) for _ in range(repeats)], 0)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, fits


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in (("gib", 2), ("chunk-mib", 16), ("cap-mib", 512), ("repeats", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    rows, chunk_rows = (n // 4 // COLUMNS for n in (options.gib << 30, options.chunk_mib << 20))
    print(f"dask {dask.__version__}, numpy {np.__version__}, {dask.system.CPU_COUNT} threads")
    with tempfile.TemporaryDirectory() as folder:
        table, rng = Table(Path(folder, "table"), rows), np.random.default_rng(0)
        with table.path.open("wb") as file:
            for _ in range(0, rows, chunk_rows):
                rng.random((chunk_rows, COLUMNS), np.float32).tofile(file)
        for case in CASES:
            arguments = case, table, chunk_rows, options.cap_mib << 20, options.repeats
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                (wall, cpu), peak, fits = process.submit(measure, *arguments).result()
            capped = "runs under the cap" if fits else "MemoryError under the cap"
            figures = f"{wall:6.2f} s {cpu:6.2f} s of CPU {peak:6.0f} MiB"
            print(f"{case[0]:24} {case[1]:8} {figures}  {capped}")


if __name__ == "__main__":
    main()
