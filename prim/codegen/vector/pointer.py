"""Pointers that know their element type, and the vectors that they load."""

from typing import Any

import attrs
from llvmlite import ir

from prim.codegen.vector.control import loop
from prim.codegen.vector.convert import Narrowing, narrow, storage, widen
from prim.codegen.vector.emitter import (
    I1,
    I8,
    I32,
    I64,
    POINTER,
    VOID,
    builder,
    can,
    current,
    mangled,
)
from prim.codegen.vector.lanes import concatenate, constants
from prim.codegen.vector.value import (
    Value,
    ValueLike,
    as_scalar,
    as_value,
    maximum,
    minimum,
    opaque_integer,
    splat,
    where,
)
from prim.desc.data_type import DataType, data_type_of
from prim.engine.tiers import LINE_BYTES, Can

_MOST_UNROLLED_STORES = 32


@attrs.frozen
class VectorType:
    """The lanes that a kernel computes on, each of `data_type`. With 0 lanes it is a scalar."""

    data_type: DataType = attrs.field(converter=data_type_of)
    lanes: int

    @property
    def element(self) -> Any:
        """The LLVM type of one lane."""
        return storage(self.data_type)

    def of(self, data_type: Any) -> "VectorType":
        """As many lanes of another type."""
        return VectorType(data_type, self.lanes)

    def full(self, scalar: ValueLike, parts: int = 1) -> Value:
        """`scalar` in every lane."""
        converted = as_scalar("full", scalar).to(self.element).ir
        return Value(*[splat(converted, self.lanes) if self.lanes else converted] * parts)

    def first(self, count: ValueLike) -> Value:
        """The condition that holds in the first `count` lanes."""
        return constants(I32, range(self.lanes)) < count


@attrs.frozen(eq=False)
class Pointer:
    """An address. Indices count elements, which lie `stride` apart; no alignment is needed.

    Memory holds elements of `data_type`, which loads and stores convert to and from `vector`. Get
    one from `Frame.array`.
    """

    address: Any
    data_type: DataType
    vector: VectorType
    stride: ValueLike = 1

    @staticmethod
    def stack(vector: VectorType, count: int, data_type: DataType | None = None) -> "Pointer":
        """A buffer of `count` elements on the stack, zero when the kernel starts."""
        if not isinstance(count, int):
            raise TypeError(f"stack: the count must be known at compile time, got {count!r}")
        data_type = data_type or vector.data_type
        # By vectors: LLVM would split an array of zeros into single elements, and compile slowly.
        lanes = vector.lanes or 1
        starts = range(0, count, lanes)
        size = len(starts) * lanes
        slot = current().allocate(storage(data_type), size)
        slot.align = 64
        buffer = Pointer(slot, data_type, vector)
        zeros = Value(ir.VectorType(storage(data_type), lanes)(None))
        with current().at_entry():
            # Without a loop, LLVM can keep a small buffer in registers.
            is_small = len(starts) <= _MOST_UNROLLED_STORES
            for start in starts if is_small else loop(0, size, lanes):
                buffer.write(start, zeros)
        return buffer

    @staticmethod
    def at(address: Value, data_type: DataType, vector: VectorType) -> "Pointer":
        """The pointer whose address is this s64 value."""
        return Pointer(builder().inttoptr(address.ir, POINTER), data_type, vector)

    def as_integer(self) -> Value:
        """The address, as an s64 value."""
        return Value(builder().ptrtoint(self.address, I64))

    def cast(self, data_type: Any, vector: VectorType | None = None) -> "Pointer":
        """The same address, read as another type."""
        return Pointer(self.address, data_type_of(data_type), vector or self.vector)

    def every(self, stride: ValueLike) -> "Pointer":
        """The same address with elements `stride` apart; 0 repeats the first."""
        return Pointer(self.address, self.data_type, self.vector, stride)

    def __add__(self, index: ValueLike) -> "Pointer":
        if isinstance(index, int) and index == 0:
            return self
        offset = as_scalar("index", index)
        if not self._stride_is(1):
            offset *= as_scalar("stride", self.stride)
        position = [offset.to(I64).ir]
        address = builder().gep(self.address, position, source_etype=storage(self.data_type))
        return Pointer(address, self.data_type, self.vector, self.stride)

    def __getitem__(self, index: ValueLike) -> Value:
        """One element, as a scalar of the vector's type."""
        return widen(self.read(index, 0), self.data_type, self.vector.element)

    def __setitem__(self, index: ValueLike, scalar: ValueLike) -> None:
        self.write(index, narrow(as_scalar("pointer[index] = x", scalar), self.data_type))

    def load(
        self,
        index: ValueLike = 0,
        count: "ValueLike | None" = None,
        fill: ValueLike = 0,
        *,
        parts: int = 1,
    ) -> Value:
        """`parts` vectors from `index` on. With `count`, only so many elements, then `fill`."""
        if not isinstance(parts, int) or parts < 1:
            raise ValueError(f"parts: expected a positive Python integer, got {parts!r}")
        lanes = self.vector.lanes
        here = self + index
        if count is None:
            stored = Value.join(here.read(part * lanes, lanes) for part in range(parts))
            return widen(stored, self.data_type, self.vector.element)
        counts = _counts_by_part(count, lanes, parts)
        stored = Value.join(
            (here + part * lanes)._read_first(lanes, own) for part, own in enumerate(counts)
        )
        is_read = Value.join(self._mask(lanes, own) for own in counts)
        return where(is_read, widen(stored, self.data_type, self.vector.element), fill)

    def store(
        self,
        index: ValueLike,
        x: ValueLike,
        count: "ValueLike | None" = None,
        *,
        narrowing: Narrowing = Narrowing.EXACT,
    ) -> None:
        """Convert and store each part of x from `index` on; with `count`, only so many elements.

        A scalar fills a whole vector. `pointer[index] = scalar` stores one element.
        """
        x = as_value(x)
        if not x.lanes:
            x = self.vector.full(x)
        if x.lanes != self.vector.lanes:
            raise TypeError(
                f"store: the pointer's vector has {self.vector.lanes} lanes, got {x}: "
                "give frame.array the vector that x was computed with"
            )
        self.write(index, narrow(x, self.data_type, narrowing), count)

    def read(self, index: ValueLike, lanes: int, count: "ValueLike | None" = None) -> Value:
        """Elements as they are stored, without conversion; one scalar if `lanes` is 0."""
        here = self + index
        element = storage(self.data_type)
        if count is not None:
            (own,) = _counts_by_part(count, lanes, 1)
            return here._read_first(lanes, own)
        if not lanes or self._stride_is(1):
            loaded = ir.VectorType(element, lanes) if lanes else element
            return Value(builder().load(here.address, typ=loaded, align=1))
        vector = splat(here.read(0, 0).ir, lanes)
        for lane in range(1, 0 if self._stride_is(0) else lanes):
            vector = builder().insert_element(vector, here.read(lane, 0).ir, I32(lane))
        return Value(vector)

    def write(
        self,
        index: ValueLike,
        stored: Value,
        count: "ValueLike | None" = None,
        *,
        streaming: bool = False,
    ) -> None:
        """The inverse of `read`. A streaming write skips the cache, and must be aligned."""
        here = self + index
        pieces = stored.split()
        if count is not None:
            for part, own in enumerate(_counts_by_part(count, stored.lanes, len(pieces))):
                (here + part * stored.lanes)._write_first(pieces[part], own)
            return
        if stored.lanes and not self._stride_is(1):
            pieces = [part.lane(lane) for part in pieces for lane in range(stored.lanes)]
        elif len(pieces) > 1 and self.data_type.itemsize < 4:
            # Narrow elements pack better when they fill a register together.
            step = min(len(pieces), 4 // self.data_type.itemsize)
            pieces = [concatenate(pieces[i : i + step]) for i in range(0, len(pieces), step)]
        lanes = pieces[0].lanes or 1
        for number, piece in enumerate(pieces):
            align = min(lanes * self.data_type.itemsize, 64) if streaming else 1
            store = builder().store(piece.ir, (here + number * lanes).address, align)
            if streaming:
                store.set_metadata("nontemporal", builder().module.add_metadata([I32(1)]))

    def prefetch(self, index: ValueLike = 0, level: int = 3, *, count: int = 1) -> None:
        """Ask for `count` elements from `index` on, a cache line at a time. Any address is safe."""
        for offset in range(0, count, LINE_BYTES // self.data_type.itemsize):
            address = (self + (index + offset)).address
            current().call("llvm.prefetch.p0", VOID, address, I32(0), I32(level), I32(1))

    def _mask(self, lanes: int, count: Value) -> Value:
        # If LLVM 22 sees that a narrowing store has one lane, it writes that lane at full width.
        return VectorType(self.data_type, lanes).first(opaque_integer(count))

    def _read_first(self, lanes: int, count: Value) -> Value:
        if not (self._stride_is(1) and can(Can.MASK_MEMORY)):
            buffer = Pointer.stack(self.vector, lanes, self.data_type)
            copy_elements(self, buffer, count)
            return buffer.read(0, lanes)
        zeros = ir.VectorType(storage(self.data_type), lanes)(None)
        mask = self._mask(lanes, count)
        name = f"llvm.masked.load.{mangled(zeros.type)}.p0"
        return Value(current().call(name, zeros.type, self.address, I32(1), mask.ir, zeros))

    def _write_first(self, stored: Value, count: Value) -> None:
        if not (self._stride_is(1) and can(Can.MASK_MEMORY)):
            buffer = Pointer.stack(self.vector, stored.lanes, self.data_type)
            buffer.write(0, stored)
            copy_elements(buffer, self, count)
            return
        name = f"llvm.masked.store.{mangled(stored.ir.type)}.p0"
        mask = self._mask(stored.lanes, count)
        current().call(name, VOID, stored.ir, self.address, I32(1), mask.ir)

    def _stride_is(self, constant: int) -> bool:
        return isinstance(self.stride, int) and self.stride == constant


def _counts_by_part(count: ValueLike, lanes: int, parts: int) -> list[Value]:
    """How many of the first `count` elements lie in each of some vectors, from 0 to `lanes`."""
    if not lanes:
        raise TypeError("count: a pointer to scalars takes none: use pointer[index] under when()")
    total = maximum(as_scalar("count", count).to(I64), 0)
    return [minimum(maximum(total - part * lanes, 0), lanes) for part in range(parts)]


def gather(first: Pointer, byte_offsets: Value) -> Value:
    """As `Pointer.read`, with each lane from its own distance after the first element."""
    result = ir.VectorType(storage(first.data_type), byte_offsets.lanes)
    addresses = builder().gep(first.address, [byte_offsets.ir], source_etype=I8)
    addresses.type = ir.VectorType(POINTER, result.count)  # llvmlite takes it for a scalar
    name = f"llvm.masked.gather.{mangled(result)}.v{result.count}p0"
    all_lanes = constants(I1, [1] * result.count).ir
    return Value(current().call(name, result, addresses, I32(1), all_lanes, result(None)))


def copy_elements(source: Pointer, target: Pointer, count: ValueLike) -> None:
    for index in loop(0, count):
        target.write(index, source.read(index, 0))


def fence() -> None:
    """Make streaming writes visible to other threads; nothing else orders them."""
    builder().fence("seq_cst")
