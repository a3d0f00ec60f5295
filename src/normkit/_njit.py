"""Lets users' own `@njit` functions call `layer_norm` and `rms_norm` over the last axis.

They run the same kernel as a call from Python, with the same bits, on the calling thread.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.errors import TypingError
from numba.extending import intrinsic, overload
from numba.np.numpy_support import as_dtype

from normkit._core.backend import FLOAT32, FLOAT64, Layout, Problem
from normkit._cpu.kernels import passes
from normkit._cpu.kernels.job import HEAD, MOST_BUFFERS, JobType, pack_head
from normkit._cpu.runtime.launch import launch
from normkit._cpu.schedule.choose import NARROW, schedule
from normkit._cpu.schedule.cuts import SEGMENT
from normkit._cpu.schedule.settings import Settings, Variant
from normkit._cpu.simd.compile import OPTIONS
from normkit._cpu.simd.vector import I64, Value, emitting
from normkit._cpu.simd.words import stack, write
from normkit.functional import layer_norm, rms_norm

_ROWS = 127  # enough to fill a unit, and too few for a copy of the parameters
_ARRAYS = ("ones", "zeros", "scratch", "x", "weight", "bias", "mask", "y")
# Unlike the kernels that Python calls, this one is not cached: it becomes part of the user's code.
_forward = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)(passes.forward)


def _launcher(variant: Variant) -> Any:
    kind = JobType(variant)

    @intrinsic
    def run(typing_context: Any, head: Any, arrays: Any) -> Any:
        """The arrays are arguments so that Numba keeps them alive while the kernel runs."""

        def generate(context: Any, emit: ir.IRBuilder, signature: Any, values: Any) -> None:
            def address(array: Any, value: ir.Value) -> Value:
                return Value(
                    emit.ptrtoint(context.make_array(array)(context, emit, value).data, I64)
                )

            items = zip(_ARRAYS, arrays, cgutils.unpack_tuple(emit, values[1]), strict=True)
            given = {
                name: address(array, item) for name, array, item in items if not _absent(array)
            }
            _forward.compile((kind,))
            kernel = _forward.overloads[kind,]
            context.add_linking_libs([kernel.library])
            function = Value(
                emit.ptrtoint(context.declare_function(emit.module, kernel.fndesc), I64)
            )
            with emitting(emit):
                buffers = stack(MOST_BUFFERS)
                for number, operand in enumerate(variant.operands):
                    write(buffers, number, given.pop(operand.name, 0))
                launch(function, address(head, values[0]), buffers, **given)

        return types.void(head, arrays), generate

    return run


def _absent(kind: Any) -> bool:
    return kind is None or isinstance(kind, types.NoneType | types.Omitted)


def _float_dtype(name: str, kind: Any) -> np.dtype:
    numbers = types.Float | types.Integer | types.Boolean
    if not isinstance(kind, types.Array) or not isinstance(kind.dtype, numbers) or not kind.ndim:
        raise TypingError(f"{name} is {kind}: expected an array of real numbers")
    return FLOAT32 if as_dtype(kind.dtype) == FLOAT32 else FLOAT64


def _dense(array: Any, dtype: Any) -> Any:
    """In compiled code: a C-contiguous array of the dtype, copied only if need be, or None."""


@overload(_dense, strict=False)
def _dense_for(array: Any, dtype: Any) -> Callable[..., Any]:
    if _absent(array):
        return lambda array, dtype: None
    if array.dtype == dtype.dtype:
        return lambda array, dtype: np.ascontiguousarray(array)
    return lambda array, dtype: np.ascontiguousarray(array).astype(dtype)


def _validity(mask: Any, x: Any) -> Any:
    """In compiled code: a mask as dense booleans for each row or each element, or None."""


@overload(_validity, strict=False)
def _validity_for(mask: Any, x: Any) -> Callable[..., Any]:
    if _absent(mask):
        return lambda mask, x: None
    _float_dtype("mask", mask)
    if mask.ndim not in (x.ndim - 1, x.ndim):
        raise TypingError(f"mask has {mask.ndim} axes: expected {x.ndim - 1} or {x.ndim}")
    rank, for_rows = mask.ndim, mask.ndim < x.ndim

    def validity(mask: Any, x: Any) -> Any:
        if for_rows and mask.shape != x.shape[:rank]:
            raise ValueError("mask has the wrong shape: expected x's shape without the last axis")
        if ((mask != 0) & (mask != 1)).any():
            raise ValueError("mask holds another value: expected booleans, or 0 and 1")
        return np.ascontiguousarray(np.broadcast_to(mask, x.shape[:rank]) != 0)

    return validity


def _implementation(center: bool, arguments: dict[str, Any]) -> Callable[..., Any]:
    if not _absent(arguments.pop("backend")):
        raise TypingError("backend cannot be chosen in compiled code: expected None")
    for name in ("skip", "activation"):
        if not _absent(arguments.pop(name)):
            raise TypingError(
                f"{name} is not taken in compiled code: expected None. Apply it to the result."
            )
    given = {name: kind for name, kind in arguments.items() if not _absent(kind)}
    dtypes = {name: _float_dtype(name, kind) for name, kind in given.items() if name != "mask"}
    dtype = dtypes["x"]
    if "out" in given and as_dtype(given["out"].dtype) != dtype:
        raise TypingError(f"out has dtype {given['out'].dtype}: expected {dtype}")
    compute = FLOAT64 if FLOAT64 in dtypes.values() else FLOAT32
    weight_dtype, bias_dtype = (compute if name in given else None for name in ("weight", "bias"))
    masked = "mask" in given
    by_element = masked and given["mask"].ndim == given["x"].ndim

    def plan(width: int) -> tuple[Variant, Settings]:
        strides = (width if by_element else 1, 0, 0, int(by_element), 0) if masked else None
        layout, parameters = Layout(_ROWS, 1, 1, width, 1), (weight_dtype, bias_dtype)
        problem = Problem(layout, dtype, compute, *parameters, center, 0.0, strides)
        variant, settings = schedule(problem, forward=True)
        return variant._replace(in_registers=False), settings

    # Each narrow width has its own settings. The last ones serve any wider rows, once the sizes
    # below are filled in.
    variants, settings = zip(*map(plan, range(1, NARROW + 1)), strict=True)
    launch_narrow, launch_wide = map(_launcher, variants[-2:])
    heads = np.array([np.frombuffer(pack_head(each, threads=1), np.int64) for each in settings])
    sized = ("depth", "channels", "mask_batch", "examples", "parts", "part_length")
    places = tuple(HEAD[name] for name in sized)
    batch, examples, units, eps_place = (HEAD[n] for n in ("batch", "examples", "units", "eps"))
    scratch_bytes = tuple(each.scratch_bytes(1) for each in settings)
    most_rows, part_bytes = settings[-1].examples, settings[-1].worker_bytes - settings[-1].partial
    stored, real = dtype.type, compute.type

    def norm(  # type: ignore[no-untyped-def]
        x,
        weight=None,
        bias=None,
        axis=-1,
        eps=1e-5,
        mask=None,
        skip=None,
        activation=None,
        negative_slope=0.01,
        out=None,
        backend=None,
    ):
        width = x.shape[-1]
        if axis != -1 and axis != x.ndim - 1:
            raise ValueError("axis is not the last one: expected -1 in compiled code")
        if not 0 <= eps < math.inf:
            raise ValueError("eps must be finite and not negative")
        scale, shift, valid = _dense(weight, real), _dense(bias, real), _validity(mask, x)
        _check_shape(scale, (width,), "weight has the wrong shape: expected that of x's last axis")
        _check_shape(shift, (width,), "bias has the wrong shape: expected that of x's last axis")
        _check_shape(out, x.shape, "out has the wrong shape: expected that of x")
        y = np.empty(x.shape, stored)
        if x.size:
            rows, length = x.size // width, min(width, SEGMENT)
            nearest, parts = min(width, NARROW) - 1, -(-width // length)
            words = heads[nearest].copy()
            if width >= NARROW:
                tile = min(max(SEGMENT // width, 4), most_rows)
                sizes = width, width, width if by_element else 1, tile, parts, length
                for index in range(len(places)):
                    words[places[index]] = sizes[index]
            words[batch], words[units] = rows, -(-rows // words[examples])
            words.view(np.float64)[eps_place] = eps
            ones = np.ones(length * (weight_dtype is None), real)
            zeros = np.zeros(length * (bias_dtype is None), real)
            scratch = np.empty(scratch_bytes[nearest] + (parts - 1) * part_bytes, np.uint8)
            arrays = ones, zeros, scratch, _dense(x, stored), scale, shift, valid, y
            if width < NARROW:
                launch_narrow(words, arrays)
            else:
                launch_wide(words, arrays)
        return _deliver(y, out)

    return norm


def _check_shape(array: Any, shape: Any, message: str) -> None:
    """In compiled code: raise a ValueError unless the array is None or has the shape."""


@overload(_check_shape, prefer_literal=True, strict=False)
def _check_shape_for(array: Any, shape: Any, message: Any) -> Callable[..., None]:
    if _absent(array):
        return lambda array, shape, message: None

    def check(array: Any, shape: Any, message: Any) -> None:
        if array.shape != shape:
            raise ValueError(message)

    return check


def _deliver(y: Any, out: Any) -> Any:
    """In compiled code: y, copied into `out` if there is one."""


@overload(_deliver, strict=False)
def _deliver_for(y: Any, out: Any) -> Callable[..., Any]:
    if _absent(out):
        return lambda y, out: y

    def deliver(y: Any, out: Any) -> Any:
        out[...] = y
        return out

    return deliver


def _register(function: Callable[..., Any], center: bool) -> None:
    @overload(function, strict=False)
    def choose(  # type: ignore[no-untyped-def]
        x,
        weight=None,
        bias=None,
        axis=-1,
        eps=1e-5,
        mask=None,
        skip=None,
        activation=None,
        negative_slope=0.01,
        out=None,
        backend=None,
    ):
        arrays = {"x": x, "weight": weight, "bias": bias, "mask": mask, "out": out}
        refused = {"backend": backend, "skip": skip, "activation": activation}
        return _implementation(center, arrays | refused)


_register(layer_norm, center=True)
_register(rms_norm, center=False)
