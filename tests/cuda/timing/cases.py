"""What is timed, and the least memory traffic that it needs."""

import math
import re
from itertools import zip_longest

import numpy as np

from tests.benchmarks.cuda import LARGE, MODEL, SMALL

SIZES = {"model": MODEL, "huge": LARGE, "tiny": SMALL}
MOST_SETS = 48  # more calls than this could fill the driver's queue of launches


def chosen(pattern=""):
    """Sizes take turns, so that a run that is cut short has some of each."""
    columns = ([(size, workload) for workload in group] for size, group in SIZES.items())
    cases = filter(None, (case for row in zip_longest(*columns) for case in row))
    return [case for case in cases if re.search(pattern, "{} {}".format(*case))]


def passes(size):
    """Keeping nothing for backward saves the host's time alone."""
    return ["inference"] * (size == "tiny") + ["forward", "backward"]


def bytes_of_x(workload):
    return math.prod(workload.shape) * np.dtype(workload.dtype).itemsize


def least_bytes(workload, direction):
    """Each array of x's size read or written once, whatever the kernels really do."""
    if direction == "backward":
        # dy, x and dx. An add brings dtotal, and only dropout makes its two gradients differ.
        arrays = 3 + workload.add + bool(workload.dropout)
        # Without an activation, the skip is not read and its gradient is dy.
        arrays += 2 * (workload.skip and bool(workload.activation))
    else:
        arrays = 2 + 2 * workload.add + workload.skip
    return arrays * bytes_of_x(workload)


def rotation(workload, l2_bytes):
    """How many sets of arrays take turns, and whether L2 may still have one when its turn comes."""
    # A set has at least x and y, so four times L2 goes by between two turns.
    needed = 1 + math.ceil(2 * l2_bytes / bytes_of_x(workload))
    return (needed, False) if needed <= MOST_SETS else (1, True)
