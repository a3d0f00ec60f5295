"""Reads NumPy's arrays and PyTorch's tensors from vector code."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from llvmlite import binding

from normkit._cpu.simd.vector import I8, I16, I32, I64, Cell, Value, constant, either, when
from normkit._native.objects import (
    HEADER,
    OBJECT,
    VOID,
    PythonObject,
    Record,
    api,
    forever,
    python_function,
    read,
    stack,
    structure,
    symbol,
)

# Words of an array and of a dtype, which NumPy's ABI fixes.
_DATA, _RANK, _SHAPE, _STRIDES, _DTYPE, _FLAGS = (HEADER + word for word in (0, 1, 2, 3, 5, 6))
_TYPE_AND_BYTE_ORDER = HEADER + 1
ALIGNED, WRITEABLE = 0x100, 0x400
# DLPack's DLTensor, and the word of its DLPackExchangeAPI with the function that fills one in.
_DLTensor = structure(data=int, device=int, rank_and_dtype=int, shape=int, strides=int, offset=int)
_DLTENSOR_FROM_OBJECT = 5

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
_tensors = forever(_Tensors())
binding.add_symbol("normkit_tensors", ctypes.addressof(_tensors))


def function_table(capsule: Any, name: bytes | None) -> Any:
    """The addresses in a library's C API."""
    table = ctypes.POINTER(ctypes.c_int64)
    return python_function("PyCapsule_GetPointer", table, ctypes.py_object, ctypes.c_char_p)(
        capsule, name
    )


def admit_tensors(tensor: Any, parameter: type) -> None:
    """From now on, objects of exactly these two types have a `View`."""
    exchange = function_table(tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    _tensors.describe, _tensors.is_negated = exchange[_DLTENSOR_FROM_OBJECT], tensor.is_neg
    _tensors.requires_grad, _tensors.storage_offset = "requires_grad", tensor.storage_offset
    _tensors.tensor, _tensors.parameter = id(tensor), id(parameter)


def data_of(array: PythonObject) -> Value:
    """Of what is known to be a NumPy array."""
    return read(array.address, _DATA)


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
    """An array's address and form. They mean nothing unless `found`.

    `traits` is one word for the library, dtype, device and flags. It is complete only with
    `exact`, which takes calls into PyTorch.
    """

    def __init__(self, array: PythonObject, exact: bool = False) -> None:
        self._fields = [Cell(0) for _ in range(5)]
        tensors = Record(_Tensors, symbol("normkit_tensors"))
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

    def _read_numpy(self, array: Value) -> None:
        data, shape, strides = (read(array, field) for field in (_DATA, _SHAPE, _STRIDES))
        flags = read(array, _FLAGS) & (ALIGNED | WRITEABLE)
        traits = read(read(array, _DTYPE), _TYPE_AND_BYTE_ORDER) | flags << 48
        self._fill(data, read(array, _RANK).to(I32).to(I64), shape, strides, traits)

    def _read_tensor(self, tensor: PythonObject, tensors: Record, exact: bool) -> None:
        flags = constant(16)  # no NumPy array has it
        if exact:
            flags |= _is_true(tensors.is_negated(tensor)) << 1
            flags |= _is_true(api("PyObject_GetAttr", OBJECT, tensor, tensors.requires_grad))
        address = stack(len(_DLTensor._fields_))
        for described in either(api(tensors.describe, I32, tensor, address) == 0):
            if described:
                own = Record(_DLTensor, address)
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
