"""The type of x decides where a call runs. Other libraries are imported only once x is theirs."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

from numpy import ndarray

from normkit._arrays.gpu import arrays_of
from normkit._arrays.host import HOST
from normkit._calls.any_sizes import AnySizes, for_any_sizes
from normkit._calls.operation import Operation, prepare, run, validating
from normkit._core import checks
from normkit._core.libraries import is_lazy, library_of
from normkit._core.operands import PLACES, Inputs
from normkit._native.memo import SizesMemo
from normkit._native.program import Compiled

# (options, out, backend, keep, inputs, seed) -> what the public function returns. With `keep` that
# includes an object with `backward(dy, dtotal)` and `moments`. The options and inputs are bare
# tuples: the first fields of `Options` and `Inputs`.
Route: TypeAlias = Callable[[tuple[Any, ...], Any, Any, bool, tuple[Any, ...], Any], Any]
_X = PLACES.x


def _host(
    options: tuple[Any, ...], out: Any, backend: Any, keep: bool, inputs: tuple[Any, ...], seed: Any
) -> Any:
    if backend is not None:
        if backend == "cuda":
            from normkit._calls.staging import run_on_gpu

            return run_on_gpu(options, inputs, out, seed, keep)
        checks.backend(backend, "cpu")
    operation, accepted = prepare(HOST, options, inputs)
    if out is not None:
        return operation.forward(accepted, out, seed, keep)
    numeric_mask = Inputs(*accepted).mask is not Inputs(*inputs).mask

    def taught(operation: Operation | AnySizes) -> Compiled:
        program = operation.program(keep, seed is not None)
        return validating(HOST, program) if numeric_mask else program

    arguments = options, out, backend, keep, inputs, seed
    if HOST_CALLS.can_learn(*arguments):
        HOST_CALLS.teach(taught(operation), *arguments)
        if HOST_CALLS.sizes_vary(*arguments) and (general := for_any_sizes(operation, accepted)):
            HOST_CALLS.teach_any_sizes(taught(general), *arguments)
        ROUTES[ndarray] = HOST_CALLS.call
    return operation.forward(accepted, None, seed, keep)


HOST_CALLS = SizesMemo(_host)


def _device(
    options: tuple[Any, ...], out: Any, backend: Any, keep: bool, inputs: tuple[Any, ...], seed: Any
) -> Any:
    if backend is not None:
        checks.backend(backend, "cuda")
    return run(arrays_of(inputs[_X]), options, inputs, out, seed, keep)


def _lazy_or_host(
    options: tuple[Any, ...], out: Any, backend: Any, keep: bool, inputs: tuple[Any, ...], seed: Any
) -> Any:
    """The type of a DataArray does not tell what it holds."""
    if not is_lazy(inputs[_X]):
        return _host(options, out, backend, keep, inputs, seed)
    from normkit._dask import route as dask_route

    return dask_route(options, out, backend, keep, inputs, seed)


def _torch_route() -> Route:
    """`torch.compile` may be reading this. It follows import statements, but not `importlib`."""
    from normkit.torch._route import route

    return route


@cache
def _find_route(kind: type) -> Route:
    library = library_of(kind)
    if library == "PyTorch":
        return _torch_route()
    if library == "JAX":
        from normkit._jax import route as jax_route

        return jax_route
    if hasattr(kind, "__dask_graph__"):
        return _lazy_or_host
    return _host if library is None else _device


def route(
    options: tuple[Any, ...], out: Any, backend: Any, keep: bool, inputs: tuple[Any, ...], seed: Any
) -> Any:
    """For an x of any type."""
    kind: type = type(inputs[_X])
    torch = sys.modules.get("torch")
    # A compiled graph that had looked into the cache would be discarded whenever that grew.
    if torch is not None and torch.compiler.is_dynamo_compiling():
        found = _torch_route() if issubclass(kind, torch.Tensor) else _host
    else:
        found = _find_route(kind)
    return found(options, out, backend, keep, inputs, seed)


def across(
    axis_name: Any,
    options: tuple[Any, ...],
    out: Any,
    backend: Any,
    keep: bool,
    inputs: tuple[Any, ...],
) -> Any:
    """`route`, with statistics across some of JAX's named axes."""
    kind = type(inputs[_X])
    if library_of(kind) != "JAX":
        raise TypeError(
            f"got axis_name={axis_name!r}, but x is a {kind.__name__}: expected a JAX array inside "
            "vmap, pmap or shard_map. PyTorch has normkit.torch.SyncBatchNorm, and Moments.merge "
            "combines the moments of any arrays."
        )
    from normkit._jax import route as jax_route

    return jax_route(options, out, backend, keep, inputs, None, axis_name)


ROUTES: dict[type, Route] = {ndarray: _host}  # shortcuts past `route`
