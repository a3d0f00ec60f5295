"""Reads NumPy's arrays and PyTorch's tensors from vector code, and the same from Python."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import numpy as np
from llvmlite import binding
from numba.core import types
from numba.extending import NativeValue, models, register_model, unbox

from normkit._cpu.simd.vector import (
    I8,
    I16,
    I32,
    I64,
    VOID,
    Cell,
    Value,
    constant,
    either,
    emitting,
    loop,
    when,
)
from normkit._cpu.simd.words import Record, read, structure, symbol
from normkit._native import layouts, shortcut
from normkit._native.objects import OBJECT, ObjectRecord, PythonObject, api, forever

# A view of freed memory has its offset for an address. Real addresses are seldom this low.
_MOST_OFFSET = 2**36

_Tensors = structure(
    tensor=int,
    parameter=int,
    describe=int,
    is_negated=object,
    requires_grad=object,
    storage_offset=object,
)
_tensor_types: set[type] = set()
_tensors = forever(_Tensors())
binding.add_symbol("normkit_tensors", ctypes.addressof(_tensors))


def admit_tensors(tensor: Any, parameter: type, new_tensor: Callable[..., Any]) -> None:
    """From now on, objects of exactly these types have a `plain_form`, and if possible a `View`."""
    _tensor_types.update((tensor, parameter))
    if shortcut.is_on() and (describe := layouts.tensor_describer(tensor, new_tensor)):
        _tensors.describe, _tensors.is_negated = describe, tensor.is_neg
        _tensors.requires_grad, _tensors.storage_offset = "requires_grad", tensor.storage_offset
        _tensors.tensor, _tensors.parameter = id(tensor), id(parameter)


def plain_form(array: Any) -> Hashable | None:
    """All that an exact `View` tells but the address, without the shortcut."""
    if type(array) is np.ndarray:
        return array.shape, array.strides, array.dtype, array.flags.aligned, array.flags.writeable
    with suppress(RuntimeError):  # it has no storage or no strides
        if type(array) in _tensor_types:
            freed = array.data_ptr() <= array.storage_offset() * array.element_size()
            flags = array.is_neg(), array.requires_grad, freed
            return array.shape, array.stride(), array.dtype, array.device, flags
    return None


@forever
def _plain_address(array: Any) -> int:
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr()


binding.add_symbol("normkit_plain_address", id(_plain_address))


class Buffer(types.CPointer):
    """The type of an `@njit` function's argument for which Python passes an array or a tensor."""

    def __init__(self, dtype: types.Type) -> None:
        super().__init__(dtype)
        self.viewed = shortcut.is_on()
        self.name += " viewed" * self.viewed  # which names the cache file


register_model(Buffer)(models.PointerModel)


@unbox(Buffer)
def _unbox_buffer(kind: Buffer, item: Any, c: Any) -> NativeValue:
    with emitting(c.builder):
        array = PythonObject.of(item)
        address = Cell(View(array).data if kind.viewed else 0)
        with when(address.value == 0):
            number = PythonObject(symbol("normkit_plain_address"))(array).or_raise()
            address.value = number.to_integer()
            number.release()
        return NativeValue(c.builder.inttoptr(address.value.ir, c.context.get_value_type(kind)))


def data_of(array: PythonObject) -> Value:
    """Of what is known to be a NumPy array."""
    return read(array.address, layouts.DATA)


def _is_true(answer: PythonObject) -> Value:
    true = answer.or_raise().is_(True)
    answer.release()
    return true.to(I64)


def _lacks_memory(tensor: PythonObject, own: Record, tensors: Record) -> Value:
    data, lacks = own.data + own.offset, Cell(0)
    with when(data < _MOST_OFFSET):
        offset, bits = tensors.storage_offset(tensor).or_raise(), own.rank_and_dtype >> 40 & 0xFF
        lacks.value = (data <= offset.to_integer() * (bits >> 3)).to(I64)
        offset.release()
    return lacks.value


class View:
    """An array's address and form. They are all 0 unless `found`.

    `traits` is one word for the library, dtype, device and flags. It is complete only with
    `exact`, which takes calls into PyTorch.
    """

    def __init__(self, array: PythonObject, exact: bool = False) -> None:
        self._fields = [Cell(0) for _ in range(5)]
        tensors = ObjectRecord(_Tensors, symbol("normkit_tensors"))
        for of_numpy in either(array.is_exactly(np.ndarray)):
            if of_numpy:
                self._read_numpy(array.address)
            else:
                with when((array.type == tensors.tensor) | (array.type == tensors.parameter)):
                    self._read_tensor(array, tensors, exact)
        self.data, self.rank, self.shape, self.strides, self.traits = (
            field.value for field in self._fields
        )
        self.found = self.traits != 0

    def size(self, axes: Value) -> Value:
        """The product of the first sizes."""
        product = Cell(1)
        for axis in loop(0, axes):
            product.value *= read(self.shape, axis)
        return product.value

    def _read_numpy(self, array: Value) -> None:
        data, shape, strides = (
            read(array, n) for n in (layouts.DATA, layouts.SHAPE, layouts.STRIDES)
        )
        flags = read(array, layouts.FLAGS) & (layouts.ALIGNED | layouts.WRITEABLE)
        traits = read(read(array, layouts.DTYPE), layouts.TYPE_AND_BYTE_ORDER) | flags << 48
        self._fill(data, read(array, layouts.RANK).to(I32).to(I64), shape, strides, traits)

    def _read_tensor(self, tensor: PythonObject, tensors: Record, exact: bool) -> None:
        flags = constant(16)  # no NumPy array has it
        if exact:
            flags |= _is_true(tensors.is_negated(tensor)) << 1
            flags |= _is_true(api("PyObject_GetAttr", OBJECT, tensor, tensors.requires_grad))
        own = Record.local(layouts.DLTensor)
        for described in either(api(tensors.describe, I32, tensor, own.address) == 0):
            if described:
                device = own.device.to(I8).to(I64) | (own.device >> 32).to(I16).to(I64) << 8
                if exact:
                    flags |= _lacks_memory(tensor, own, tensors) << 3
                traits = own.rank_and_dtype >> 32 | device << 32 | flags << 56
                rank = own.rank_and_dtype.to(I32).to(I64)
                self._fill(own.data + own.offset, rank, own.shape, own.strides, traits)
            else:  # it has no storage or no strides
                api("PyErr_Clear", VOID)

    def _fill(self, *values: Value) -> None:
        for field, value in zip(self._fields, values, strict=True):
            field.value = value
