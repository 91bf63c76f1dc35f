"""Emits the launcher's first half, which fills in a program's record from Python's objects.

A launch is a list of tensors, and then of floats. A tensor is a NumPy array, or else PyTorch's. For
a new one, the list may hold a function of its dims and strides, whose result then takes its place.
"""

import ctypes
import functools
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from prim.codegen.compiler import object_layout as layout
from prim.codegen.compiler.native import WORD, call_on_words, each_record, read_record, words_at
from prim.codegen.compiler.program import LARGEST_SIZE, SCRATCH_BYTES, Header, Step, TensorEntry
from prim.codegen.vector.control import Var, either, loop, when
from prim.codegen.vector.emitter import F64, I64, builder
from prim.codegen.vector.pointer import Pointer
from prim.codegen.vector.value import Value, ValueLike, count_zeros, maximum, minimum
from prim.desc.sizes import Operation
from prim.engine import torch_data
from prim.engine.runner import DECLINED, Range

_C_INT = 0xFFFFFFFF


class Runtime(NamedTuple):
    """The addresses that the launcher needs. The first ones are of Python's C API."""

    PyBytes_FromStringAndSize: Any
    Py_DecRef: Any
    PyEval_SaveThread: Any
    PyEval_RestoreThread: Any
    PyLong_AsLongLong: Any
    PyLong_FromLongLong: Any
    PyObject_Vectorcall: Any
    PyTuple_New: Any
    memmove: Any = ctypes.cast(ctypes.memmove, ctypes.c_void_p).value
    array_type: Any = id(np.ndarray)
    function_type: Any = id(FunctionType)
    torch_api: Any = ctypes.addressof(torch_data.api_table)


@functools.cache
def runtime() -> Runtime:
    functions = [ctypes.pythonapi[name] for name in Runtime._fields if name.startswith("Py")]
    return Runtime(*[ctypes.cast(each, ctypes.c_void_p).value for each in functions])


class Binder:
    """Reads one launch. Its record lies in `memory`, a new bytes object."""

    def __init__(self, runtime: Runtime, program: Pointer, launch: Pointer) -> None:
        self._runtime = runtime
        self._torch = read_record(torch_data.TorchApi, words_at(runtime.torch_api))
        self._program = program
        self._objects = words_at(launch[layout.ITEMS])
        self._count = launch[layout.LENGTH]
        self.header = read_record(Header, program)
        self.length = self.header.end - self.header.record
        size = (self.length + self._count) * 8
        self.memory = call_on_words(runtime.PyBytes_FromStringAndSize, 0, size)
        with when(self.memory == 0, likely=False):
            builder().ret(I64(0))  # Python has set its MemoryError
        self.record = words_at(self.memory) + layout.FIRST_BYTES
        self._items = self.record + self.length
        """Each tensor's address, and each float's bits."""

    def leave(self, status: ValueLike) -> None:
        call_on_words(self._runtime.Py_DecRef, self.memory)
        builder().ret(call_on_words(self._runtime.PyLong_FromLongLong, status).ir)

    def _require(self, condition: Value) -> None:
        with when(~condition, likely=False):
            self.leave(DECLINED)

    def _raise_if(self, failed: Value) -> None:
        """End the launch with the exception that Python has set."""
        with when(failed, likely=False):
            call_on_words(self._runtime.Py_DecRef, self.memory)
            builder().ret(I64(0))

    def _new_object(self, function: Value, *arguments: ValueLike) -> Value:
        found = call_on_words(function, *arguments)
        self._raise_if(found == 0)
        return found

    def bind(self) -> None:
        header, program, record = self.header, self._program, self.record
        template = (program + header.record).as_integer()
        call_on_words(self._runtime.memmove, record.as_integer(), template, self.length * 8)
        for slot in loop(0, self._count):
            self._items[slot] = self._object(slot)[layout.DATA]
        for limits in each_record(Range, program, header.ranges, header.record):
            number = self._items[limits.slot].view(F64)
            self._require((number >= limits.low.view(F64)) & (number <= limits.high.view(F64)))
        for slot, entry in self._each_tensor(is_new=False):
            with either(self._has_type(slot, self._runtime.array_type)) as (is_array, otherwise):
                with is_array:
                    self._read_array(slot, entry)
                with otherwise:
                    self._read_torch_tensor(slot, entry)
        for step in each_record(Step, program, header.steps, header.ranges):
            result = self._compute(step)
            self._require((result >= step.low) & (result <= step.high))
            record[step.result] = result
        with when(header.scratch_slot >= 0):
            scratch_bytes = words_at(self._object(header.scratch_slot)[layout.SHAPE])[0]
            with when(scratch_bytes < record[SCRATCH_BYTES]):
                self.leave(-record[SCRATCH_BYTES])
        for slot, entry in self._each_tensor(is_new=True):
            with when(self._has_type(slot, self._runtime.function_type)):
                self._allocate(slot, entry)
            self._items[slot] = self._object(slot)[layout.DATA]
            with when(~self._has_type(slot, self._runtime.array_type)):
                self._items[slot] = self._integer_of(self._torch.address_of, slot)

    def _object(self, slot: Value) -> Pointer:
        return words_at(self._objects[slot])

    def _has_type(self, slot: Value, python_type: Value) -> Value:
        return self._object(slot)[layout.TYPE] == python_type

    def _each_tensor(self, *, is_new: bool) -> Iterator[tuple[Value, TensorEntry]]:
        header = self.header
        slot = Var(0)
        for entry in each_record(TensorEntry, self._program, header.tensors, header.steps):
            with when(entry.is_new == int(is_new)):
                yield slot.value, entry
            slot.value += 1

    def _read_array(self, slot: Value, entry: TensorEntry) -> None:
        array = self._object(slot)
        rank = entry.strides - entry.dims
        self._require(array[layout.NDIM] & _C_INT == rank)
        dims, strides = words_at(array[layout.SHAPE]), words_at(array[layout.STRIDES])
        shift = count_zeros(entry.itemsize, leading=False)
        for dim in loop(0, rank):
            self._require((strides[dim] & (entry.itemsize - 1) == 0) | (dims[dim] == 1))
            self.record[entry.dims + dim] = dims[dim]
            self.record[entry.strides + dim] = Value(builder().ashr(strides[dim].ir, shift.ir))

    def _read_torch_tensor(self, slot: Value, entry: TensorEntry) -> None:
        self._require(self._integer_of(self._torch.is_neg, slot) == 0)
        self._require(self._integer_of(self._torch.is_nested, slot) == 0)  # a getter would throw
        get = self._torch_getter(slot)
        rank = entry.strides - entry.dims
        self._require(get("dim") == rank)
        dims, strides = words_at(get("sizes")), words_at(get("strides"))
        offset = get("storage_offset")
        last = Var(offset)
        for dim in loop(0, rank):
            self.record[entry.dims + dim] = dims[dim]
            self.record[entry.strides + dim] = strides[dim]
            last.value += (dims[dim] - 1) * strides[dim]
        self._items[slot] = address = get("data_ptr")
        # A storage may have been shrunk, and one of zeros may have no memory at all.
        self._require((last.value + 1) * entry.itemsize <= get("storage_size"))
        self._require(address != offset * entry.itemsize)

    def _torch_getter(self, slot: Value) -> Callable[[str], Value]:
        """Gives the tensor's properties, by their names in `TorchApi`."""
        handle, found = Pointer.stack(WORD, 1), Pointer.stack(WORD, 1)
        handle[0] = self._integer_of(self._torch.implementation_of, slot)

        def get(name: str) -> Value:
            getter = getattr(self._torch, name)
            error = call_on_words(getter, handle.as_integer(), found.as_integer())
            self._require(error & _C_INT == 0)
            return found[0]

        return get

    def _call(self, function: Value, arguments: Pointer, count: int) -> Value:
        """A new object, or 0 after an exception."""
        vectorcall = self._runtime.PyObject_Vectorcall
        return call_on_words(vectorcall, function, arguments.as_integer(), count, 0)

    def _integer_of(self, function: Value, slot: Value) -> Value:
        number = self._call(function, self._objects + slot, 1)
        self._raise_if(number == 0)
        integer = call_on_words(self._runtime.PyLong_AsLongLong, number)
        call_on_words(self._runtime.Py_DecRef, number)
        self._raise_if(integer == -1)
        return integer

    def _allocate(self, slot: Value, entry: TensorEntry) -> None:
        arguments = Pointer.stack(WORD, 2)
        arguments[0] = self._tuple(entry.dims, entry.strides)
        arguments[1] = self._tuple(entry.strides, entry.end)
        allocator = self._objects[slot]
        tensor = self._call(allocator, arguments, 2)
        for place in range(2):
            call_on_words(self._runtime.Py_DecRef, arguments[place])
        self._raise_if(tensor == 0)
        self._objects[slot] = tensor
        call_on_words(self._runtime.Py_DecRef, allocator)

    def _tuple(self, start: Value, end: Value) -> Value:
        """Of that part of the record."""
        found = self._new_object(self._runtime.PyTuple_New, end - start)
        for index in loop(0, end - start):
            number = self._new_object(self._runtime.PyLong_FromLongLong, self.record[start + index])
            words_at(found)[index + layout.FIRST_ITEM] = number
        return found

    def _compute(self, step: Step) -> Value:
        left, right = self.record[step.left], self.record[step.right]
        result = Var(left + right)
        with when(step.operation == Operation.SUBTRACT):
            result.value = left - right
        with when(step.operation == Operation.MULTIPLY):
            self._require(abs(left.to(F64) * right.to(F64)) <= float(LARGEST_SIZE))
            result.value = left * right
        with when(step.operation == Operation.DIVIDE):
            self._require(right > 0)
            # `//` is for non-negative integers. Inverting the bits before and after rounds down.
            flip = -(left < 0).to(left.element)
            result.value = (left ^ flip) // right ^ flip
        with when(step.operation == Operation.MINIMUM):
            result.value = minimum(left, right)
        with when(step.operation == Operation.MAXIMUM):
            result.value = maximum(left, right)
        return result.value
