"""The type of x decides where a call runs. Other libraries are imported only once x is theirs."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

from numpy import ndarray

from normkit._arrays.host import HOST, library_of
from normkit._calls.operation import Operation, prepare, validating
from normkit._core.arrays import Arrays
from normkit._core.plan import MASK, Norm
from normkit._native.memo import Memo
from normkit._native.program import Compiled

# (norm, out, backend, keep, inputs, seed) -> what the public function returns. With `keep` that
# includes an object with `backward(dy, dtotal)` and `moments`.
Route: TypeAlias = Callable[[Norm, Any, Any, bool, tuple[Any, ...], Any], Any]


def run(
    arrays: Arrays, norm: Norm, inputs: tuple[Any, ...], out: Any, seed: Any, keep: bool
) -> Any:
    operation, inputs = prepare(arrays, norm, inputs)
    if out is not None:
        return operation.forward(inputs, out, seed, keep)
    return program_of(operation, norm, seed is not None, keep)(inputs, seed)


def program_of(operation: Operation, norm: Norm, seeded: bool, keep: bool) -> Compiled:
    """For a call without `out`."""
    if norm[0] == "moments":
        return operation.moments_program()
    return operation.forward_program(keep, seeded)


def check_backend(backend: Any, device: str) -> None:
    """Refuse a `backend` other than that of the device that x is on."""
    if backend not in (None, "cpu", "cuda"):
        raise ValueError(f"backend must be 'cpu', 'cuda' or None, got {backend!r}")
    if backend not in (None, device):
        raise ValueError(
            f"backend={backend!r}, but x is on {device!r}: move x there, or leave backend out"
        )


def _host(
    norm: Norm, out: Any, backend: Any, keep: bool, inputs: tuple[Any, ...], seed: Any
) -> Any:
    if backend is not None:
        if backend == "cuda":
            from normkit._calls.staging import run_on_gpu

            return run_on_gpu(norm, inputs, out, seed, keep)
        check_backend(backend, "cpu")
    operation, accepted = prepare(HOST, norm, inputs)
    if out is not None:
        return operation.forward(accepted, out, seed, keep)
    program = program_of(operation, norm, seed is not None, keep)
    taught = program if accepted[MASK] is inputs[MASK] else validating(HOST, program)
    HOST_CALLS.teach(taught, norm, out, backend, keep, inputs, seed)
    ROUTES[ndarray] = HOST_CALLS.call
    return program(accepted, seed)


HOST_CALLS = Memo(_host)


def _device_route() -> Route:
    from normkit._cuda import arrays_of

    def route(
        norm: Norm, out: Any, backend: Any, keep: bool, inputs: tuple[Any, ...], seed: Any
    ) -> Any:
        if backend is not None:
            check_backend(backend, "cuda")
        return run(arrays_of(inputs[0]), norm, inputs, out, seed, keep)

    return route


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
    return _host if library is None else _device_route()


def route(
    norm: Norm, out: Any, backend: Any, keep: bool, inputs: tuple[Any, ...], seed: Any
) -> Any:
    """For an x of any type."""
    kind: type = type(inputs[0])
    torch = sys.modules.get("torch")
    # A compiled graph that had looked into the cache would be discarded whenever that grew.
    if torch is not None and torch.compiler.is_dynamo_compiling():
        found = _torch_route() if issubclass(kind, torch.Tensor) else _host
    else:
        found = _find_route(kind)
    return found(norm, out, backend, keep, inputs, seed)


ROUTES: dict[type, Route] = {ndarray: _host}  # shortcuts past `route`
