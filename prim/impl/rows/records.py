"""Reads, in a kernel, the values that `geometry` and `scratch` make."""

from collections.abc import Sequence

from prim.desc.data_type import DataType
from prim.impl.jit.frame import Frame, number
from prim.impl.rows.geometry import OFFSET, RECORD
from prim.impl.vector.control import Var, loop
from prim.impl.vector.emitter import I64, current
from prim.impl.vector.pointer import Pointer, VectorType
from prim.impl.vector.value import Operand, Value


def record(frame: Frame, tensor: Operand) -> Pointer:
    return frame.table("records") + tensor * (frame.integer("depth") + RECORD)


def row_length(frame: Frame) -> Value:
    """The planned length, less the shortfall of this launch."""
    with current().at_entry():
        return frame.integer("length") - number(frame, "shortfall").to(I64)


def plane_offsets(frame: Frame, plane: Value, records: Sequence[Pointer]) -> list[Value]:
    """Where each tensor's plane of this number starts."""
    rest = Var(plane)
    offsets = [Var(each[OFFSET]) for each in records]
    for depth in loop(0, frame.integer("depth")):
        size = frame.table("sizes")[depth]
        digit = rest.value % size
        rest.value = rest.value // size
        for offset, each in zip(offsets, records, strict=True):
            offset.value += digit * each[depth + RECORD]
    return [offset.value for offset in offsets]


def scratch_slot(
    frame: Frame, area: Value, region: str, slot: Operand, data_type: DataType, vector: VectorType
) -> Pointer:
    """The start of one slot of a region, in the area with this number."""
    scratchpad = frame.array(frame.integer("scratch"), DataType.u8, vector)
    alignment = -scratchpad.as_integer() & 63
    area_start = frame.integer("area_start") + area * frame.integer("area_bytes")
    slot_start = frame.integer(f"{region}_start") + slot * frame.integer(f"{region}_pitch")
    return (scratchpad + (alignment + area_start + slot_start)).cast(data_type)
