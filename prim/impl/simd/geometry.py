"""Reduces any set of layouts to boxes: plain nested loops with one stride per tensor."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from prim.desc.blocking import runs
from prim.desc.data_type import DataType
from prim.desc.errors import Unimplemented
from prim.desc.memory_desc import MemoryDesc

Loop = tuple[int, tuple[int, ...]]
"""A count, and how far each tensor moves with each step."""

# A tensor's record in a kernel's table: these words, then its stride in each outer loop.
SLOT, OFFSET, ROW_STRIDE, STEP, SEGMENT_STRIDE, RECORD = range(6)
_MAX_BOXES = 64


class Operand(NamedTuple):
    """A tensor as a kernel sees it, with a stride (0 to broadcast) for each of the op's dims."""

    name: str
    data_type: DataType
    slot: int
    """Its place among the arrays of a launch."""
    strides: Sequence[int]
    role: str = "in"
    """"in" or "out"; "row" for one value per row; "counter" for the row's position itself."""
    offset: int = 0
    blocked: MemoryDesc | None = None

    def cuts(self, dim: int) -> list[int]:
        return self.blocked._cuts(dim) if self.blocked else [1]

    def index_offset(self, dim: int, index: int) -> int:
        return self.blocked._index_offset(dim, index) if self.blocked else index * self.strides[dim]


class Box(NamedTuple):
    offsets: Sequence[int]
    loops: list[Loop]
    """Innermost first, by the first tensor's strides."""

    def at_least_two_loops(self) -> list[Loop]:
        once = 1, (1,) * len(self.offsets)
        return self.loops + [once] * (2 - len(self.loops))


def operand(name: str, md: MemoryDesc, slot: int, dims: Sequence[int], role: str = "in") -> Operand:
    """`md`, broadcast to `dims` if need be."""
    if md.dims == dims:
        return Operand(
            name, md.data_type, slot, md.strides, role, 0, md if md.inner_blocks else None
        )
    require_plain(name, md)
    strides = [stride * (size > 1) for size, stride in zip(md.dims, md.strides, strict=True)]
    return Operand(name, md.data_type, slot, [0] * (len(dims) - md.ndims) + strides, role)


def require_plain(name: str, md: MemoryDesc) -> MemoryDesc:
    if md.inner_blocks:
        raise Unimplemented(f"{name} is blocked but not of the data's full shape")
    return md


def is_blocked(operands: Sequence[Operand]) -> bool:
    return any(each.blocked for each in operands)


def shared_cuts(operands: Sequence[Operand], dim: int) -> list[int]:
    cuts = sorted({cut for each in operands for cut in each.cuts(dim)})
    if any(outer % inner for inner, outer in itertools.pairwise(cuts)):
        raise Unimplemented(f"the blocks of {cuts[1:]} in dimension {dim} do not nest")
    return cuts


def boxes(dims: Sequence[int], operands: Sequence[Operand], axis: int = -1) -> list[Box]:
    """Cover all the dimensions except `axis`. Without blocks one box does it."""
    if not is_blocked(operands):
        loops = list(zip(dims, zip(*[each.strides for each in operands], strict=True), strict=True))
        if axis >= 0:
            del loops[axis]
        return [Box([each.offset for each in operands], _merged(loops))]
    covered = [dim for dim in range(len(dims)) if dim != axis]
    choices = [list(runs(shared_cuts(operands, dim), 0, dims[dim])) for dim in covered]
    found: list[Box] = []
    for choice in itertools.product(*choices):
        if len(found) == _MAX_BOXES:
            raise Unimplemented("too many dimensions end in a partial block")
        parts = list(zip(covered, choice, strict=True))
        offsets = [o.offset + sum(o.index_offset(d, r.start) for d, r in parts) for o in operands]
        loops = [
            (size, tuple(each.index_offset(dim, weight) for each in operands))
            for dim, run in parts
            for size, weight in zip(run.sizes, run.weights, strict=True)
        ]
        found.append(Box(offsets, _merged(loops)))
    return found


def _merged(loops: list[Loop]) -> list[Loop]:
    """Sort the loops, and join those that continue one another in every tensor."""
    loops = [loop for loop in loops if loop[0] != 1]
    if len(loops) < 2:
        return loops
    loops.sort(key=lambda loop: loop[1][0] or float("inf"))
    merged = loops[:1]
    for size, strides in loops[1:]:
        inner_size, inner = merged[-1]
        if strides == tuple([stride * inner_size for stride in inner]):
            merged[-1] = size * inner_size, inner
        else:
            merged.append((size, strides))
    return merged


def describe(
    operands: Sequence[Operand],
    offsets: Sequence[int],
    outer: Sequence[Loop],
    rows: Loop,
    axis: Loop,
    segment_strides: Sequence[int] | None = None,
) -> tuple[dict[str, Any], int]:
    """The values that tell a kernel of `outer` loops over rows x axis planes; and the planes."""
    planes = 1
    columns = [offsets, rows[1], axis[1], segment_strides or axis[1]]
    for size, strides in outer:
        planes *= size
        columns.append(strides)
    records = zip([each.slot for each in operands], *columns, strict=True)
    return {
        "rows": rows[0],
        "length": axis[0],
        "depth": len(outer),
        "sizes": [size for size, _ in outer],
        "records": list(itertools.chain.from_iterable(records)),
    }, planes
