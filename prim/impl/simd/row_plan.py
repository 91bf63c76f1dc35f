"""Chooses how a kernel walks the rows along an axis.

Vectors run *along* a row when it is contiguous and long enough. Otherwise they run *across*
rows, one row to a lane, and tensors whose rows are not neighbours in memory are *staged*:
transposed through a tile in scratch.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from prim.desc.data_type import DataType
from prim.desc.errors import Unimplemented
from prim.impl.jit.lanes import vector_lanes
from prim.impl.jit.work import count_workers
from prim.impl.simd.base import Simd, Stage, aligned_size
from prim.impl.simd.geometry import Box, Loop, Operand, boxes, describe, shared_cuts

SHORTEST_ALONG = 16
BLOCK = 32
"""The vectors that are summed in their own precision before the sum moves on to f64."""
MAX_SUMS = 4

_GROUP_BYTES = 8 << 10  # the rows that go through each pass together stay in L1
_KEPT_BYTES = 1 << 20  # past this, computing again beats keeping values between passes
_TILE_BYTES = 4 << 20
_PREFETCH_FROM = 1 << 16


class RowLayout(NamedTuple):
    """The part of a plan that the kernel is compiled for."""

    along: bool
    real: DataType
    """The type of the arithmetic."""
    tensors: tuple[tuple[str, str, str, str], ...]
    """Name, data type, role, and access: "unit", "broadcast", "strided" or "staged"."""
    keep: str
    """Where values wait for the next pass: "scratch", an output's name, or "" for nowhere."""
    width: int = 1
    """Across rows, the vectors that go together."""


class RowProblem(NamedTuple):
    """An op along an axis. The first operand leads the choice of the walk."""

    kernel: str
    options: tuple[Any, ...]
    values: dict[str, Any]
    operands: Sequence[Operand]
    real: DataType
    reductions: int = 0
    """The reductions that threads sharing a row meet after; 0 keeps a row on one thread."""
    kept: int = 0
    """The values per element that are costly to compute twice."""
    reread: int = 0
    """The values per element that are worth copying when the axis is strided."""
    keep_in: str = ""
    """An output of type `real` that may hold the kept value."""
    cost: float = 1.0


def plan_rows(impl: Simd, problem: RowProblem, dims: Sequence[int], axis: int) -> list[Stage]:
    operands, length = problem.operands, dims[axis]
    segment, segment_strides = length, None
    if any([each.blocked for each in operands]):
        cuts = shared_cuts(operands, axis)
        if len(cuts) > 2:
            raise Unimplemented(f"the axis has more than one level of blocks: {cuts[1:]}")
        if len(cuts) == 2 and cuts[1] < length:
            segment, segment_strides = cuts[1], [o.index_offset(axis, cuts[1]) for o in operands]
        steps = tuple([each.index_offset(axis, 1) for each in operands])
    else:
        steps = tuple([each.strides[axis] for each in operands])
    if length == 1:
        steps = (1,) * len(operands)
    stages = []
    for box in boxes(dims, operands, axis):
        if segment_strides is None and _runs_along(impl, problem, box, (length, steps)):
            stages += _plan_along(impl, problem, box, (length, steps))
        else:
            stages.append(
                plan_across(impl, problem, box, (length, steps), segment, segment_strides)
            )
    return stages


def _runs_along(impl: Simd, problem: RowProblem, box: Box, axis: Loop) -> bool:
    length, steps = axis
    if length < SHORTEST_ALONG or steps[0] == 1:
        return length >= SHORTEST_ALONG  # by length alone: a row's bits never depend on its batch
    lanes = vector_lanes(impl.tier, problem.real)
    if not box.loops or box.loops[0][1][0] != 1 or box.loops[0][0] < lanes:
        return True
    size, strides = box.loops[0]
    staged = [
        o for o, s in zip(problem.operands, strides, strict=True) if s > 1 and o.role != "row"
    ]
    return len(staged) * length * lanes * problem.real.itemsize > _TILE_BYTES


def _plan_along(impl: Simd, problem: RowProblem, box: Box, axis: Loop) -> list[Stage]:
    operands, real, length = problem.operands, problem.real, axis[0]
    lanes, row_bytes = vector_lanes(impl.tier, real), length * real.itemsize
    rows = box.loops[0] if box.loops else (1, (0,) * len(operands))
    values, planes = describe(operands, box.offsets, box.loops[1:], rows, axis)
    tensors, keep = [], "scratch" if problem.kept and row_bytes <= _KEPT_BYTES else ""
    for each, step in zip(operands, axis[1], strict=True):
        access = "unit" if step == 1 else "strided" if step else "broadcast"
        tensors.append((each.name, each.data_type, each.role, access))
        if step == 1 and each.name == problem.keep_in:
            keep = each.name
    group = max(1, min(lanes, _GROUP_BYTES // row_bytes))
    elements = planes * rows[0] * length
    tasks, work, slices = planes * -(-rows[0] // group), elements * problem.cost, 1
    if problem.reductions and group == 1 and 2 * tasks <= impl.threads:
        # The threads of one row meet after each reduction, so each stage must repay them.
        share = work / tasks / (problem.reductions + 1)
        slices = count_workers(impl.threads // tasks, length // (BLOCK * lanes), share)
    workers = tasks * slices if slices > 1 else count_workers(impl.threads, tasks, work)
    blocks = length // (BLOCK * lanes) + 1
    kept_bytes = aligned_size(row_bytes + 64) if keep == "scratch" else 0
    area = aligned_size(blocks * lanes * real.itemsize * (MAX_SUMS + 1)) + group * kept_bytes
    values |= problem.values
    values |= {
        "group": group,
        "slices": slices,
        "phase": -1,
        "blocks": blocks,
        "kept_pitch": kept_bytes // real.itemsize,
        "ahead": group * (elements >= _PREFETCH_FROM and slices == 1),
        "scratch": impl.scratch_slot,
        "area_start": impl.reserve(area * (workers // slices)),
        "area_bytes": area,
    }
    options = (RowLayout(True, real, tuple(tensors), keep), *problem.options)
    if slices == 1:
        return [Stage(problem.kernel, options, values, tasks, workers, work)]
    phases = range(problem.reductions + 1)
    return [
        Stage(problem.kernel, options, values | {"phase": p}, workers, workers, work / len(phases))
        for p in phases
    ]


def plan_across(
    impl: Simd,
    problem: RowProblem,
    box: Box,
    axis: Loop,
    segment: int,
    segment_strides: Sequence[int] | None = None,
) -> Stage:
    """The lanes take the first of the box's loops that fills them, or else the longest."""
    operands, real, length = problem.operands, problem.real, axis[0]
    lanes, outer = vector_lanes(impl.tier, real), list(box.loops)
    rows = max(outer, key=lambda loop: min(loop[0], lanes), default=(1, (0,) * len(operands)))
    if outer:
        outer.remove(rows)
    values, planes = describe(operands, box.offsets, outer, rows, axis, segment_strides)
    tensors, tile_bytes, direct = [], 0, False
    for each, stride in zip(operands, rows[1], strict=True):
        access = "staged"
        if segment_strides is None and length > 1 and each.role in ("in", "out"):
            if stride == 1 and rows[0] >= lanes:
                access, direct = "unit", True
            elif stride == 0 and rows[0] > 1:
                access = "broadcast"
        if access == "staged" and each.role in ("in", "out"):
            tile_bytes += DataType(each.data_type).itemsize
        tensors.append((each.name, each.data_type, each.role, access))
    kept = max(problem.kept, problem.reread * direct)
    strips = planes * -(-rows[0] // (4 * lanes))
    if direct:  # at least two vectors, so that one can overlap the other at the end of the rows
        width = 4 if rows[0] > 2 * lanes and strips >= impl.threads else 2
    else:
        width = 2 if length <= 256 else 1
    elements = length * width * lanes
    if elements * kept * real.itemsize > _KEPT_BYTES:
        kept = 0
    area = aligned_size(elements * (tile_bytes + kept * real.itemsize))
    tasks, work = planes * -(-rows[0] // (width * lanes)), planes * rows[0] * length * problem.cost
    workers = count_workers(impl.threads, tasks, work)
    values |= problem.values
    values |= {
        "segment": segment,
        "scratch": impl.scratch_slot,
        "area_start": impl.reserve(area * workers),
        "area_bytes": area,
    }
    layout = RowLayout(False, real, tuple(tensors), "scratch" if kept else "", width)
    return Stage(problem.kernel, (layout, *problem.options), values, tasks, workers, work)
