"""One case's rows of the table."""

import sys
import traceback
from functools import partial

import torch

from tests.cuda.timing import cases, clock
from tests.cuda.timing.contenders import CONTENDERS, draw


def copy_bandwidth(device, size=2**30):
    """Bytes read and written in a second."""
    source = torch.randn(size // 4, device=device)
    return 2 * size / clock.seconds([partial(torch.empty_like(source).copy_, source)], 6)[0]


def rehearse(size, workload, device):
    data = draw(workload, device)
    for contender in CONTENDERS.values():
        try:
            calls = contender(workload)(*data)
            for direction in cases.passes(size):
                calls[direction]()
        except Exception as error:  # the others' caches are still worth filling
            traceback.print_exception(error, limit=-2)


def rows(size, workload, device, l2_bytes):
    """A contender that raises, or whose results are not eager PyTorch's, is named in `faults`."""
    sets, in_l2 = cases.rotation(workload, l2_bytes)
    data = [draw(workload, device) for _ in range(sets)]
    table = {
        direction: {
            "case": str(workload),
            "size": size,
            "pass": direction,
            "least_bytes": cases.least_bytes(workload, direction),
            "in_l2": in_l2,
            "device": {},
            "host": {},
            "faults": {},
        }
        for direction in cases.passes(size)
    }
    expected = {}
    for name, contender in CONTENDERS.items():
        try:
            bind = contender(workload)
            bound = [bind(*each) for each in data]
            for direction, row in table.items():
                calls = [each[direction] for each in bound]
                result = _first(calls[0]())
                if name == "torch":
                    expected[direction] = result
                # Contenders drop different elements. CuPy's arrays go to the same kernels.
                elif direction in expected and torch.is_tensor(result) and not workload.dropout:
                    _compare(result, expected[direction], workload)
                times = clock.seconds(calls, cases.MOST_SETS if size == "tiny" else 6)
                row["device"][name], row["host"][name] = times
        except Exception as error:
            traceback.print_exception(error, limit=-6)
            for row in table.values():
                if name not in row["device"]:
                    row["faults"][name] = f"{type(error).__name__}: {error}"[:200]
    return list(table.values())


def _first(results):
    """y or dx."""
    return _first(results[0]) if isinstance(results, tuple) else results


@torch.no_grad()
def _compare(result, expected, workload):
    """Loosely: it is there so that a fast wrong kernel cannot enter the table."""
    # Rounding puts a few elements on the other side of a kink, where dx is another altogether.
    size = torch.mean if workload.activation else torch.max
    error = float(size((result.float() - expected.float()).abs()) / size(expected.float().abs()))
    if not error <= max(1e-3, 8 * torch.finfo(expected.dtype).eps):
        raise ArithmeticError(f"off from eager PyTorch by {error:.1e} of its size")


def release_memory():
    """Neither library's pool can use what the other's holds."""
    torch.cuda.empty_cache()
    if cupy := sys.modules.get("cupy"):
        cupy.get_default_memory_pool().free_all_blocks()
