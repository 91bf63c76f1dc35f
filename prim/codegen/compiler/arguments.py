"""Emits the launcher's first half, which fills in a program's record from Python's objects.

A launch is a tuple of tensors, and then of floats. A tensor is a NumPy array, or else a tuple
(address, dims, strides). A tuple whose memory may be too short adds the tensor's offset in that
memory, and the memory's bytes. Strides and offsets count elements.
"""

from collections.abc import Callable

from prim.codegen.compiler import object_layout as layout
from prim.codegen.compiler.native import each_record, words_at
from prim.codegen.compiler.program import LARGEST_SIZE, Header, Step, TensorEntry
from prim.codegen.vector.control import Var, either, loop, when
from prim.codegen.vector.emitter import F64, builder
from prim.codegen.vector.pointer import Pointer
from prim.codegen.vector.value import Value, count_zeros, maximum, minimum
from prim.desc.sizes import Operation
from prim.engine.runner import Range

_ADDRESS, _DIMS, _STRIDES, _OFFSET, _MEMORY_BYTES = range(layout.FIRST_ITEM, layout.FIRST_ITEM + 5)


class Binder:
    def __init__(
        self,
        program: Pointer,
        header: Header,
        record: Pointer,
        tuple_type: Value,
        read_int: Callable[[Value], Value],
        decline: Callable[[], None],
    ) -> None:
        """`decline` emits the way out for a launch that the program does not serve."""
        self._program = program
        self._header = header
        self._record = record
        self._tuple_type = tuple_type
        self._read_int = read_int
        self._decline = decline

    def _require(self, condition: Value) -> None:
        with when(~condition, likely=False):
            self._decline()

    def bind(self, launch: Pointer, items: Pointer) -> None:
        """`items` gets each tensor's address, and each float's bits."""
        objects = launch + layout.FIRST_ITEM
        for slot in loop(0, launch[layout.LENGTH]):
            item = words_at(objects[slot])
            with either(item[layout.TYPE] == self._tuple_type) as (is_tuple, otherwise):
                with is_tuple:
                    items[slot] = self._read_int(item[_ADDRESS])
                    self._require(items[slot] != 0)
                with otherwise:
                    items[slot] = item[layout.DATA]
        header = self._header
        for limits in each_record(Range, self._program, header.ranges, header.record):
            number = items[limits.slot].view(F64)
            self._require((number >= limits.low.view(F64)) & (number <= limits.high.view(F64)))
        slots = Var(0)
        for entry in each_record(TensorEntry, self._program, header.tensors, header.steps):
            item = words_at(objects[slots.value])
            slots.value += 1
            with either(item[layout.TYPE] == self._tuple_type) as (is_tuple, otherwise):
                with is_tuple:
                    self._read_tuple(item, entry)
                with otherwise:
                    self._read_array(item, entry)
        for step in each_record(Step, self._program, header.steps, header.ranges):
            result = self._compute(step)
            self._require((result >= step.low) & (result <= step.high))
            self._record[step.result] = result

    def _read_array(self, array: Pointer, entry: TensorEntry) -> None:
        self._require(array[layout.NDIM] & 0xFFFFFFFF == entry.rank)
        dims, strides = words_at(array[layout.SHAPE]), words_at(array[layout.STRIDES])
        shift = count_zeros(entry.itemsize, leading=False)
        for dim in loop(0, entry.rank):
            self._require((strides[dim] & (entry.itemsize - 1) == 0) | (dims[dim] == 1))
            self._record[entry.place + dim] = dims[dim]
            self._record[entry.place + entry.rank + dim] = Value(
                builder().ashr(strides[dim].ir, shift.ir)
            )

    def _read_tuple(self, tensor: Pointer, entry: TensorEntry) -> None:
        dims, strides = words_at(tensor[_DIMS]), words_at(tensor[_STRIDES])
        self._require((dims[layout.LENGTH] == entry.rank) & (strides[layout.LENGTH] == entry.rank))
        last = Var(0)
        for dim in loop(0, entry.rank):
            extent = self._read_int(dims[dim + layout.FIRST_ITEM])
            stride = self._read_int(strides[dim + layout.FIRST_ITEM])
            self._record[entry.place + dim] = extent
            self._record[entry.place + entry.rank + dim] = stride
            last.value += (extent - 1) * stride
        with when(tensor[layout.LENGTH] > _OFFSET - _ADDRESS):
            end = self._read_int(tensor[_OFFSET]) + last.value + 1
            self._require(end * entry.itemsize <= self._read_int(tensor[_MEMORY_BYTES]))

    def _compute(self, step: Step) -> Value:
        left, right = self._record[step.left], self._record[step.right]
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
