"""`backend="cuda"` for NumPy input: copy to the GPU, run there, and copy the results back."""

from __future__ import annotations

from typing import Any

import numpy as np

from normkit._arrays.gpu import staging
from normkit._arrays.host import HOST
from normkit._calls.operation import prepare, run
from normkit._calls.saved import Gradients, Saved, differentiable_of
from normkit._core import checks
from normkit._core.backend import Array
from normkit._core.layout import dense, memory_order
from normkit._math.moments import Moments


def run_on_gpu(
    options: tuple[Any, ...], inputs: tuple[Any, ...], out: Any, seed: Any, keep: bool
) -> Any:
    on_host, inputs = prepare(HOST, options, inputs)
    target = None if out is None else on_host.outs.target(out, inputs, keep)[0]
    result = run(staging(), options, tuple(map(_upload, inputs)), None, seed, keep)
    if isinstance(result, Moments):
        return _download_moments(result)
    if keep:
        result, saved = result
    y, *total = map(_download, result if isinstance(result, tuple) else (result,))
    if target is not None:
        target[...] = y
        y = out
    result = (y, *total) if total else y
    return (result, SavedOnGpu(saved)) if keep else result


class SavedOnGpu:
    def __init__(self, saved: Saved) -> None:
        self._saved = saved

    def backward(self, dy: Any, dtotal: Any) -> Gradients:
        gradients = []
        for name, value in (("dy", dy), ("dtotal", dtotal)):
            array = None if value is None else HOST.accept(name, value)
            if array is not None:
                checks.floating(name, HOST.form(array).dtype)
            gradients.append(_upload(array))
        return Gradients(*map(_download, differentiable_of(self._saved.backward(*gradients))))

    @property
    def moments(self) -> Moments:
        return _download_moments(self._saved.moments)


def _upload(array: np.ndarray | None) -> Array:
    if array is None:
        return None
    form = HOST.form(array)
    clean = HOST.empty(dense(form.shape, form.dtype, memory_order(form)))
    clean[...] = array
    return staging().upload(clean)


def _download(array: Array) -> Any:
    return None if array is None else staging().download(array)


def _download_moments(moments: Moments) -> Moments:
    fields = moments.count, moments.mean, moments.var, moments.mean_rest
    return Moments(*map(_download, fields))
