"""Chooses how a kernel walks the rows along an axis.

Vectors run *along* a row when it is contiguous and long enough. Otherwise they run *across*
rows, one row to a lane, and tensors whose rows are not neighbours in memory are *staged*:
transposed through a tile in scratch.
"""

from collections.abc import Sequence

from prim.codegen.planning.geometry import Box, Loop, Operand, boxes, shared_cuts
from prim.codegen.planning.launch_plan import LaunchPlan
from prim.codegen.rows.plan_across import plan_across
from prim.codegen.rows.plan_along import plan_along
from prim.codegen.rows.problem import RowProblem
from prim.codegen.vector.widths import vector_lanes
from prim.desc.errors import Unimplemented

_TILE_BYTES = 4 << 20


def plan_rows(launch: LaunchPlan, problem: RowProblem, dims: Sequence[int], axis: int) -> None:
    """Add the stages that run the problem's kernel on every row."""
    operands = problem.operands
    steps = tuple([each.index_offset(axis, 1) for each in operands])
    along_axis = Loop(dims[axis], steps if dims[axis] > 1 else (1,) * len(operands))
    segments = _segments(operands, axis, along_axis)
    for box in boxes(dims, operands, axis):
        plan_box(launch, problem, box, along_axis, segments)


def plan_box(
    launch: LaunchPlan, problem: RowProblem, box: Box, axis: Loop, segments: Loop | None = None
) -> None:
    """As `plan_rows`, for the rows of one box."""
    lanes = vector_lanes(launch.tier, problem.real)
    if _runs_along(problem, box, axis, segments is not None, lanes):
        plan_along(launch, problem, box, axis, segments)
    else:
        plan_across(launch, problem, box, axis, segments)


def _segments(operands: Sequence[Operand], axis: int, along_axis: Loop) -> Loop | None:
    """The blocks of the axis, unless in every tensor each follows on from the one before."""
    _, *blocks = shared_cuts(operands, axis)
    if len(blocks) > 1:
        raise Unimplemented(f"the axis has more than one level of blocks: {blocks}")
    if not blocks or blocks[0] >= along_axis.size:
        return None
    segments = Loop(blocks[0], tuple(each.index_offset(axis, blocks[0]) for each in operands))
    unbroken = tuple(step * segments.size for step in along_axis.strides)
    return None if segments.strides == unbroken else segments


def _runs_along(problem: RowProblem, box: Box, axis: Loop, is_segmented: bool, lanes: int) -> bool:
    if axis.size <= 2 * lanes + 8:
        return False
    if is_segmented:
        fills_lanes = any(loop.size >= lanes // 2 for loop in box.loops)
        staged = [each for each in problem.operands if each.role.has_elements]
    elif axis.strides[0] == 1 or not box.loops:
        return True  # whatever the batch, so that a row's bits never depend on it
    else:
        rows = box.loops[0]
        fills_lanes = rows.strides[0] == 1 and rows.size >= lanes
        pairs = zip(problem.operands, rows.strides, strict=True)
        staged = [each for each, stride in pairs if stride > 1 and each.role.has_elements]
    tile_bytes = len(staged) * axis.size * lanes * problem.real.itemsize
    return not fills_lanes or tile_bytes > _TILE_BYTES
