"""Reduces any set of layouts to boxes: plain nested loops with one stride per tensor."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from prim.codegen.planning.tensors import Access, Role, TensorSpec
from prim.desc.data_type import DataType
from prim.desc.errors import Unimplemented
from prim.desc.layout.blocking import block_cuts, index_offset, runs
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.layout.tags import Blocks

# A tensor's record in a kernel's table: these words, then its stride in each outer loop.
SLOT, STEP, SEGMENT_STRIDE, OFFSET, ROW_STRIDE, RECORD = range(6)
_MAX_BOXES = 64


class Loop(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """How far each tensor moves with each step."""


class Operand(NamedTuple):
    """A tensor as a kernel sees it, with a stride (0 to broadcast) for each of the op's dims."""

    name: str
    data_type: DataType
    slot: int
    """Its place among the arrays of a launch."""
    strides: tuple[int, ...]
    role: Role = Role.IN
    offset: int = 0
    blocks: Blocks = ()

    def index_offset(self, dim: int, index: int) -> int:
        return index_offset(self.strides, self.blocks, dim, index)

    def spec(self, access: Access) -> TensorSpec:
        return TensorSpec(self.name, self.data_type, self.role, access)


class Box(NamedTuple):
    offsets: Sequence[int]
    loops: list[Loop]
    """Innermost first, by the first tensor's strides."""


class Planes(NamedTuple):
    """A box as a kernel walks it: planes of rows, each row along the axis."""

    offsets: Sequence[int]
    outer: Sequence[Loop]
    rows: Loop
    axis: Loop
    segments: Loop | None = None
    """If the axis is blocked: the length of a segment, and the strides between segments."""

    @classmethod
    def along_innermost(cls, box: Box) -> "Planes":
        once = Loop(1, (1,) * len(box.offsets))
        axis, rows, *outer = box.loops + [once] * (2 - len(box.loops))
        return cls(box.offsets, outer, rows, axis)

    @property
    def planes(self) -> int:
        return math.prod(loop.size for loop in self.outer)

    @property
    def elements(self) -> int:
        return self.planes * self.rows.size * self.axis.size

    def values(self, operands: Sequence[Operand]) -> dict[str, Any]:
        """What tells a kernel of the planes."""
        segments = self.segments or self.axis
        records: list[int] = []
        for tensor, each in enumerate(operands):
            records += each.slot, self.axis.strides[tensor], segments.strides[tensor]
            records.append(self.offsets[tensor])
            records += [loop.strides[tensor] for loop in (self.rows, *self.outer)]
        return {
            "planes": self.planes,
            "rows": self.rows.size,
            "length": self.axis.size,
            "segment": segments.size,
            "depth": len(self.outer),
            "sizes": [loop.size for loop in self.outer],
            "records": records,
        }


def operand(
    name: str, md: MemoryDesc, slot: int, dims: Sequence[int], role: Role = Role.IN
) -> Operand:
    """`md`, broadcast to `dims` if need be."""
    if md.dims == dims:
        return Operand(name, md.data_type, slot, md.strides, role, blocks=md.inner_blocks)
    require_plain(name, md)
    strides = [stride if size > 1 else 0 for size, stride in zip(md.dims, md.strides, strict=True)]
    leading = [0] * (len(dims) - md.ndims)
    return Operand(name, md.data_type, slot, (*leading, *strides), role)


def row_operand(name: str, md: MemoryDesc, slot: int, ndims: int, axis: int) -> Operand:
    """A tensor whose leading dims are the rows', or a scalar for all of them."""
    strides = require_plain(name, md).strides[: ndims - 1] or (0,) * (ndims - 1)
    return Operand(name, md.data_type, slot, (*strides[:axis], 0, *strides[axis:]), Role.ROW)


def require_plain(name: str, md: MemoryDesc) -> MemoryDesc:
    if md.inner_blocks:
        raise Unimplemented(f"{name} is blocked but not of the data's full shape")
    return md


def shared_cuts(operands: Sequence[Operand], dim: int) -> list[int]:
    cuts = sorted({cut for each in operands for cut in block_cuts(each.blocks, dim)})
    if any(outer % inner for inner, outer in itertools.pairwise(cuts)):
        raise Unimplemented(f"the blocks of {cuts[1:]} in dimension {dim} do not nest")
    return cuts


def boxes(dims: Sequence[int], operands: Sequence[Operand], axis: int | None = None) -> list[Box]:
    """Cover all the dimensions except `axis`. Without blocks one box does it."""
    covered = [dim for dim in range(len(dims)) if dim != axis]
    if not any(each.blocks for each in operands):
        loops = [Loop(dims[d], tuple([each.strides[d] for each in operands])) for d in covered]
        return [Box([each.offset for each in operands], _merged(loops))]
    choices = [list(runs(shared_cuts(operands, dim), 0, dims[dim])) for dim in covered]
    if math.prod(map(len, choices)) > _MAX_BOXES:
        raise Unimplemented("too many dimensions end in a partial block")
    found = []
    for choice in itertools.product(*choices):
        parts = list(zip(covered, choice, strict=True))
        offsets = [
            each.offset + sum(each.index_offset(dim, run.start) for dim, run in parts)
            for each in operands
        ]
        loops = [
            Loop(size, tuple(each.index_offset(dim, weight) for each in operands))
            for dim, run in parts
            for size, weight in zip(run.sizes, run.weights, strict=True)
        ]
        found.append(Box(offsets, _merged(loops)))
    return found


def first_or_longest(loops: Sequence[Loop], enough: int) -> int:
    """The place of the first loop that is long enough, or else of the longest."""
    for place, loop in enumerate(loops):
        if loop.size >= enough:
            return place
    return max(range(len(loops)), key=lambda place: loops[place].size)


def _merged(loops: list[Loop]) -> list[Loop]:
    """Sort the loops, and join those that continue one another in every tensor."""
    loops = [loop for loop in loops if loop.size != 1]
    loops.sort(key=lambda loop: (loop.strides[0] == 0, loop.strides[0]))
    merged = loops[:1]
    for loop in loops[1:]:
        inner = merged[-1]
        if loop.strides == tuple([stride * inner.size for stride in inner.strides]):
            merged[-1] = Loop(loop.size * inner.size, inner.strides)
        else:
            merged.append(loop)
    return merged
