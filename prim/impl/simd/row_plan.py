"""Chooses how a kernel walks the rows along an axis.

Vectors run *along* a row when it is contiguous and long enough. Otherwise they run *across*
rows, one row to a lane, and tensors whose rows are not neighbours in memory are *staged*:
transposed through a tile in scratch.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from prim.desc.data_type import DataType
from prim.desc.errors import Unimplemented
from prim.desc.primitive_desc import aligned_size
from prim.impl.jit.lanes import vector_lanes
from prim.impl.jit.work import count_workers
from prim.impl.simd.base import Simd, Stage
from prim.impl.simd.geometry import Box, Loop, Operand, boxes, describe, is_blocked, shared_cuts

UNROLL = 4
"""The vectors in one step of a pass."""
BLOCK = 32
"""The vectors that are summed in their own precision before the sum moves on to f64."""
WIDE = 32
"""The most vectors in a strip across rows."""
MAX_SUMS = 4
STREAMED_ROW_BYTES = 16 << 10
"""A shorter row streams only if it is whole cache lines: partial ones are slow to mix in."""
STREAMING_BYTES = 24 << 20
"""Data that outgrows a last-level cache, so that stores had better skip it."""

_GROUP_BYTES = 16 << 10  # the rows that go through each pass together stay in L1
_LIGHT_GROUP_BYTES = 4000  # with little arithmetic, reading and writing should alternate often
_KEPT_BYTES = 1 << 20  # past this, computing again beats keeping values between passes
_TILE_BYTES = 4 << 20
_CONFLICTING_STRIDE = 1024  # its multiples put a whole strip into a few cache sets
_PREFETCH_FROM = 1 << 16
_ELEMENTWISE = ("in", "out")


class RowLayout(NamedTuple):
    """The part of a plan that the kernel is compiled for."""

    along: bool
    real: DataType
    """The type of the arithmetic."""
    tensors: tuple[tuple[str, DataType, str, str], ...]
    """Name, data type, role, and access: "unit", "broadcast", "strided" or "staged"."""
    keep: str
    """Where values wait for the next pass: "scratch", an output's name, or "" for nowhere."""
    width: int
    """The vectors in a per-row value."""
    prefetch: bool
    long: bool = False
    """Along rows, whether one may have more than a block."""
    streamed: str = ""
    """Along rows, an output whose stores skip the cache."""


class RowProblem(NamedTuple):
    """An op along an axis. The first operand leads the choice of the walk."""

    kernel: str
    options: tuple[Any, ...]
    values: dict[str, Any]
    operands: Sequence[Operand]
    real: DataType
    reductions: int = 0
    """The reductions that threads sharing a row meet after; 0 keeps a row on one thread."""
    keeps: bool = False
    """Whether it has a value per element that is costly to compute twice."""
    keep_in: str = ""
    """An output of type `real` that may hold the kept value."""
    cost: float = 1.0
    """Per element. Below a softmax's 1 there is too little arithmetic to hide a prefetch."""
    width: int = UNROLL
    """The vectors of staged rows to take at once. Above UNROLL it allows wide strips too."""
    streams: str = ""
    """The only output, if memory sets the op's pace and the op neither keeps nor limits."""


def plan_rows(impl: Simd, problem: RowProblem, dims: Sequence[int], axis: int) -> list[Stage]:
    operands = problem.operands
    length = dims[axis]
    segments = None
    if is_blocked(operands):
        cuts = shared_cuts(operands, axis)
        if len(cuts) > 2:
            raise Unimplemented(f"the axis has more than one level of blocks: {cuts[1:]}")
        if len(cuts) == 2 and cuts[1] < length:
            segments = cuts[1], tuple(each.index_offset(axis, cuts[1]) for each in operands)
        steps = tuple([each.index_offset(axis, 1) for each in operands])
    else:
        steps = tuple([each.strides[axis] for each in operands])
    loop = length, steps if length > 1 else (1,) * len(operands)
    lanes = vector_lanes(impl.tier, problem.real)
    stages = []
    for box in boxes(dims, operands, axis):
        if segments is None and _runs_along(problem, box, loop, lanes):
            stages += _plan_along(impl, problem, box, loop, lanes)
        else:
            stages.append(plan_across(impl, problem, box, loop, segments))
    return stages


def _runs_along(problem: RowProblem, box: Box, axis: Loop, lanes: int) -> bool:
    length, steps = axis
    if length < 2 * lanes + 8:
        return False
    if steps[0] == 1:  # whatever the batch, so that a row's bits never depend on it
        return True
    if not box.loops or box.loops[0][1][0] != 1 or box.loops[0][0] < lanes:
        return True
    pairs = zip(problem.operands, box.loops[0][1], strict=True)
    staged = sum(stride > 1 and each.role in _ELEMENTWISE for each, stride in pairs)
    return staged * length * lanes * problem.real.itemsize > _TILE_BYTES


def _plan_along(impl: Simd, problem: RowProblem, box: Box, axis: Loop, lanes: int) -> list[Stage]:
    operands = problem.operands
    real = problem.real
    length = axis[0]
    row_bytes = length * real.itemsize
    long = length > BLOCK * lanes
    rows = box.loops[0] if box.loops else (1, (0,) * len(operands))
    values, planes = describe(operands, box.offsets, box.loops[1:], rows, axis)
    tensors = []
    keep = "scratch" if problem.keeps and row_bytes <= _KEPT_BYTES else ""
    for each, step in zip(operands, axis[1], strict=True):
        access = "unit" if step == 1 else "strided" if step else "broadcast"
        tensors.append((each.name, each.data_type, each.role, access))
        if step == 1 and each.name == problem.keep_in:
            keep = each.name
    width = 1 if long else 2
    count = planes * rows[0]
    group_bytes = _GROUP_BYTES if problem.cost >= 1 else _LIGHT_GROUP_BYTES
    group = max(1, min(width * lanes, group_bytes // row_bytes, count // (4 * impl.threads)))
    tasks = planes * -(-rows[0] // group)
    work = count * length * problem.cost
    slices = 1
    if long and problem.reductions and 2 * count <= impl.threads:
        # The threads of one row meet after each reduction, so each stage must repay them.
        share = work / count / (problem.reductions + 1)
        slices = count_workers(impl.threads // count, length // (BLOCK * lanes), share)
    workers = count * slices if slices > 1 else count_workers(impl.threads, tasks, work)
    blocks = length // (BLOCK * lanes) + 1
    kept_bytes = aligned_size(row_bytes + 64) if keep == "scratch" else 0
    area = aligned_size(blocks * lanes * real.itemsize * (MAX_SUMS + 1)) + group * kept_bytes
    values.update(
        problem.values,
        group=group,
        slices=slices,
        phase=-1,
        blocks=blocks,
        kept_pitch=kept_bytes // real.itemsize,
        ahead=group * (count * length >= _PREFETCH_FROM and slices == 1),
        scratch=impl.scratch_slot,
        area_start=impl.reserve(area * (workers // slices)),
        area_bytes=area,
    )
    streams = (
        (problem.streams, real, "out", "unit") in tensors
        and (row_bytes >= STREAMED_ROW_BYTES or (long and row_bytes % 64 == 0))
        and count * row_bytes * len(operands) >= STREAMING_BYTES
        and slices == 1
    )
    streamed = problem.streams if streams else ""
    layout = RowLayout(True, real, tuple(tensors), keep, width, problem.cost >= 1, long, streamed)
    options = layout, *problem.options
    if slices == 1:
        return [Stage(problem.kernel, options, values, tasks, workers, work)]
    phases = range(problem.reductions + 1)
    return [
        Stage(problem.kernel, options, values | {"phase": p}, workers, workers, work / len(phases))
        for p in phases
    ]


def plan_across(
    impl: Simd, problem: RowProblem, box: Box, axis: Loop, segments: Loop | None = None
) -> Stage:
    """The lanes take the first of the box's loops that fills them, or else the longest.

    A blocked axis comes in `segments`: their length, and each tensor's stride between them.
    """
    operands = problem.operands
    real = problem.real
    length = axis[0]
    lanes = vector_lanes(impl.tier, real)
    outer = list(box.loops)
    rows = max(outer, key=lambda loop: min(loop[0], lanes), default=(1, (0,) * len(operands)))
    if outer:
        outer.remove(rows)
    values, planes = describe(operands, box.offsets, outer, rows, axis, segments and segments[1])
    tensors = []
    tile_bytes = 0
    direct = False
    for each, stride in zip(operands, rows[1], strict=True):
        access = "staged"
        reachable = each.role in _ELEMENTWISE and not segments and length > 1
        if reachable and stride == 1 and rows[0] >= lanes:
            access = "unit"
            direct = True
        elif reachable and stride == 0 and rows[0] > 1:
            access = "broadcast"
        elif each.role in _ELEMENTWISE:
            tile_bytes += each.data_type.itemsize
        tensors.append((each.name, each.data_type, each.role, access))
    if direct:
        conflicts = axis[1][0] * operands[0].data_type.itemsize % _CONFLICTING_STRIDE == 0
        can_be_wide = conflicts and not tile_bytes and rows[0] % (UNROLL * lanes) == 0
        widest = max(problem.width, UNROLL) if can_be_wide else UNROLL
        width = _strip_width(widest, rows[0], lanes, -(-impl.threads // planes))
    else:
        width = min(problem.width, UNROLL) if length <= 64 and rows[0] > lanes else 1
    elements = length * width * lanes
    keep = "scratch" if problem.keeps and elements * real.itemsize <= _KEPT_BYTES else ""
    area = aligned_size(elements * (tile_bytes + bool(keep) * real.itemsize))
    tasks = planes * -(-rows[0] // (width * lanes))
    work = planes * rows[0] * length * problem.cost
    workers = count_workers(impl.threads, tasks, work)
    values.update(
        problem.values,
        segment=segments[0] if segments else length,
        scratch=impl.scratch_slot,
        area_start=impl.reserve(area * workers),
        area_bytes=area,
    )
    layout = RowLayout(False, real, tuple(tensors), keep, width, prefetch=True)
    return Stage(problem.kernel, (layout, *problem.options), values, tasks, workers, work)


def _strip_width(width: int, rows: int, lanes: int, strips_wanted: int) -> int:
    """Halve `width` while that saves work on padding, or gives idle threads a strip."""

    def strips(vectors: int) -> int:
        return -(-rows // (vectors * lanes))

    # Rows that end within a vector need a second one in the strip, for it to overlap.
    while width > (2 if rows > lanes else 1) and (
        strips(width // 2) < 1.8 * strips(width) or strips(width) < strips_wanted
    ):
        width //= 2
    return width
