"""Reads the tables that `geometry.describe` makes."""

from collections.abc import Sequence

from prim.desc.data_type import DataType
from prim.impl.jit.frame import Frame
from prim.impl.simd.geometry import OFFSET, RECORD
from prim.impl.vector.control import Var, loop
from prim.impl.vector.pointer import Pointer, VectorType
from prim.impl.vector.value import Operand, Value


def record(frame: Frame, number: Operand) -> Pointer:
    return frame.table("records") + number * (frame.integer("depth") + RECORD)


def plane_offsets(frame: Frame, plane: Value, records: Sequence[Pointer]) -> list[Value]:
    """Where each tensor's plane of this number starts, in elements."""
    rest = Var(plane)
    offsets = [Var(each[OFFSET]) for each in records]
    for depth in loop(0, frame.integer("depth")):
        size = frame.table("sizes")[depth]
        digit = rest.value % size
        rest.value = rest.value // size
        for offset, each in zip(offsets, records, strict=True):
            offset.value += digit * each[depth + RECORD]
    return [offset.value for offset in offsets]


def scratch_area(frame: Frame, number: Value, vector: VectorType) -> Pointer:
    """One worker's scratch, as aligned bytes."""
    scratchpad = frame.array(frame.integer("scratch"), DataType.u8, vector)
    start = frame.integer("area_start") + number * frame.integer("area_bytes")
    return scratchpad + (start + (-scratchpad.as_integer() & 63))
