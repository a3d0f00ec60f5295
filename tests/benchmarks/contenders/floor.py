"""The memory floor: as many plain copies as move the bytes that a workload must read and write."""

import numba
import numpy as np

from ..worker import Way


@numba.njit(parallel=True)
def copy_in_parts(target, source, parts):
    for part in numba.prange(parts):
        start, stop = part * source.size // parts, (part + 1) * source.size // parts
        into, out_of = target[start:stop], source[start:stop]
        for i in range(into.size):
            into[i] = out_of[i]


def copies(workload, inputs, dy, backward):
    # A copy touches two arrays. Forward touches x and y, and backward dy, x and dx. A fused add
    # also has residual and total, and the residual's gradient.
    arrays = 2 + 3 * backward + workload.add * (2 + backward)
    # A skip has a gradient too, and an activation's backward reads it again.
    arrays += workload.skip * (1 + backward * (1 + bool(workload.activation)))
    source = inputs["x"].reshape(-1).view(np.uint16)
    # Copies are slower between addresses that differ a little, modulo the page size.
    room = np.ones(source.size + 2048, np.uint16)
    target = room[(source.ctypes.data - room.ctypes.data) % 4096 // 2 :][: source.size]
    threads = numba.get_num_threads()
    for run in (lambda: np.copyto(target, source), lambda: copy_in_parts(target, source, threads)):
        yield Way(run, lambda _: {}, arrays / 2)
