"""The kernel's side of `geometry` and `scratch`: reads the loops and regions that they planned."""

from collections.abc import Collection, Sequence

from prim.codegen.compiler.frame import Frame
from prim.codegen.planning import geometry
from prim.codegen.planning.geometry import OFFSET, RECORD
from prim.codegen.planning.tensors import Access, Role, TensorSpec
from prim.codegen.vector.control import Var, loop
from prim.codegen.vector.pointer import Pointer, VectorType
from prim.codegen.vector.value import Value, ValueLike
from prim.desc.data_type import DataType


def record(frame: Frame, tensor: ValueLike) -> Pointer:
    return frame.table("records") + tensor * (frame.integer("depth") + RECORD)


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


def scratch_start(frame: Frame, vector: VectorType) -> Pointer:
    """The scratchpad's first aligned byte, from which reserved offsets count."""
    scratchpad = frame.array(frame.integer("scratch"), DataType.u8, vector)
    return scratchpad + (-scratchpad.as_integer() & 63)


def scratch_slot(
    frame: Frame, area: Value, region: str, slot: ValueLike, data_type: DataType, vector: VectorType
) -> Pointer:
    """The start of one slot of a region, in the area with this number."""
    area_start = frame.integer("area_start") + area * frame.integer("area_bytes")
    slot_start = frame.integer(f"{region}_start") + slot * frame.integer(f"{region}_pitch")
    return (scratch_start(frame, vector) + (area_start + slot_start)).cast(data_type)


class Tensor:
    """An operand, with its run-time strides. `offset` is its first row in the present plane."""

    def __init__(self, frame: Frame, place: int, vector: VectorType, spec: TensorSpec) -> None:
        self.spec = spec
        self.name, self.data_type, self.role, self.access = spec
        self.record = record(frame, place)
        self.data = frame.array(self.record[geometry.SLOT], self.data_type, vector)
        if self.role is Role.SUM:
            self.data = scratch_start(frame, vector).cast(self.data_type)
        self.row_stride = self.record[geometry.ROW_STRIDE]
        self.step = self.record[geometry.STEP]
        self.offset = self.record[geometry.OFFSET]

    def row(self, index: ValueLike) -> Pointer:
        """The first element of a row of the present plane."""
        return self.data + (self.offset + index * self.row_stride)

    def along(self, index: ValueLike) -> Pointer:
        """As `row`, but its indices run along the row. Not for a segmented tensor."""
        known_steps = {Access.UNIT: 1, Access.BROADCAST: 0}
        return self.row(index).every(known_steps.get(self.access, self.step))


def tensors_of(frame: Frame, vector: VectorType, specs: Sequence[TensorSpec]) -> dict[str, Tensor]:
    return {spec.name: Tensor(frame, place, vector, spec) for place, spec in enumerate(specs)}


def move_to_plane(frame: Frame, plane: Value, tensors: Collection[Tensor]) -> None:
    offsets = plane_offsets(frame, plane, [tensor.record for tensor in tensors])
    for tensor, offset in zip(tensors, offsets, strict=True):
        tensor.offset = offset
