"""Outputs that are summed over rows, as the gradient of a broadcast tensor is.

The rows are cut into *blocks*, by their number alone. One thread adds a whole block into a row of
partial sums in scratch, and a last stage adds the blocks in order. So the bits do not depend on
the thread count.
"""

import math
from collections.abc import Sequence

from prim.codegen.compiler.frame import Frame
from prim.codegen.compiler.kernel import Kernel
from prim.codegen.compiler.work import count_workers
from prim.codegen.planning.geometry import Box, Loop, Operand, Planes, boxes, first_or_longest
from prim.codegen.planning.launch_plan import LaunchPlan, Stage
from prim.codegen.planning.records import Tensor, move_to_plane, scratch_start
from prim.codegen.planning.tensors import Access, Role, TensorSpec
from prim.codegen.rows.plan import plan_box
from prim.codegen.rows.problem import RowProblem
from prim.codegen.rows.reductions import SUM, Total
from prim.codegen.vector.control import loop
from prim.codegen.vector.widths import UNROLL, vector_lanes
from prim.desc.data_type import DataType
from prim.desc.errors import Unimplemented
from prim.desc.sizes import maximum, minimum

_BLOCKS_WANTED = 32  # enough to share between threads
_FEWEST_ROWS = 8
_MOST_ROWS = 256  # a block is summed in the arithmetic type, so its length bounds the error
_SHORT = 64  # such rows may be walked across, which takes this many at once


def plan_row_sums(launch: LaunchPlan, problem: RowProblem, dims: Sequence[int], axis: int) -> None:
    """As `plan_rows`, for a problem with SUM operands, which are all broadcast alike."""
    operands = problem.operands
    if any(each.blocks for each in operands):
        raise Unimplemented("a sum over rows needs plain layouts")
    sums = [number for number, each in enumerate(operands) if each.role is Role.SUM]
    (box,) = boxes(dims, operands, axis)
    kept = [each for each in box.loops if each.strides[sums[0]]]
    summed = [each for each in box.loops if not each.strides[sums[0]]]
    patterns = {tuple(each.strides[number] == 0 for each in box.loops) for number in sums}
    if len(patterns) > 1:
        raise Unimplemented("the sums are not all over the same rows")
    summed = summed or [Loop(1, (0,) * len(operands))]
    rows = summed.pop(first_or_longest(summed, _SHORT))
    length = dims[axis]
    steps = [each.strides[axis] for each in operands]
    planes = math.prod(each.size for each in (*summed, *kept))
    block = _block_rows(rows.size * planes, is_contiguous=steps[0] == 1 and length > _SHORT)
    blocks = -(-rows.size // block)

    # The partial sums lie densely: by block, then by the other summed loops, then by the kept ones.
    step_elements = UNROLL * vector_lanes(launch.tier, problem.real)
    pitch = -(-length // step_elements) * step_elements
    size = problem.real.itemsize
    starts = {number: launch.reserve(planes * blocks * pitch * size) // size for number in sums}
    in_scratch = [
        each._replace(data_type=problem.real, slot=launch.scratch_slot) if n in sums else each
        for n, each in enumerate(operands)
    ]

    def with_sums_at(stride: int, strides: Sequence[int]) -> tuple[int, ...]:
        return tuple(stride if number in sums else own for number, own in enumerate(strides))

    outer = []
    stride = blocks * pitch
    for each in (*summed, *kept):
        outer.append(Loop(each.size, with_sums_at(stride, each.strides)))
        stride *= each.size
    block_strides = with_sums_at(pitch, [block * own for own in rows.strides])
    whole, rest = rows.size // block, rows.size % block
    for first, count, block_rows in ((0, whole, block), (whole, 1, rest)):
        if count and block_rows:
            offsets = [starts.get(n, 0) + first * jump for n, jump in enumerate(block_strides)]
            loops = [Loop(block_rows, rows.strides), Loop(count, block_strides), *outer]
            plan_box(
                launch,
                problem._replace(operands=in_scratch),
                Box(offsets, loops),
                Loop(length, with_sums_at(1, steps)),
            )

    terms = blocks * math.prod(each.size for each in summed)
    for number in sums:
        own = [Loop(each.size, (each.strides[number],)) for each in kept]
        result = Planes([0], own, Loop(1, (0,)), Loop(length, (steps[number],)))
        values = {"partials": starts[number], "pitch": pitch, "terms": terms}
        tasks = result.planes * pitch // step_elements
        _add_last_stage(launch, problem.real, operands[number], result, values, tasks)


def _block_rows(rows: int, is_contiguous: bool) -> int:
    if not is_contiguous:
        return _MOST_ROWS
    return minimum(maximum(rows // _BLOCKS_WANTED // _FEWEST_ROWS, 1) * _FEWEST_ROWS, _MOST_ROWS)


def _add_last_stage(
    launch: LaunchPlan,
    real: DataType,
    output: Operand,
    result: Planes,
    values: dict[str, int],
    tasks: int,
) -> None:
    access = Access.UNIT if result.axis.strides == (1,) else Access.STRIDED
    spec = TensorSpec(output.name, output.data_type, Role.OUT, access)
    work = result.planes * result.axis.size * values["terms"] // 4
    workers = count_workers(launch.threads, tasks, work)
    launch.stages.append(
        Stage(_add_blocks, (real, spec), result.values([output]) | values, tasks, workers, work)
    )


@Kernel
def _add_blocks(frame: Frame, real: DataType, spec: TensorSpec) -> None:
    """A task is one step along one row of the output."""
    vector = frame.vector(real)
    output = Tensor(frame, 0, vector, spec)
    partials = scratch_start(frame, vector).cast(real) + frame.integer("partials")
    pitch = frame.integer("pitch")
    terms = frame.integer("terms")
    for task in frame.tasks():
        position = task * (UNROLL * vector.lanes)
        plane = position // pitch
        start = position % pitch
        total = Total(SUM, vector.full(0.0, UNROLL))
        for term in loop(0, terms):
            total.add(partials.load((plane * terms + term) * pitch + start, parts=UNROLL))
        move_to_plane(frame, plane, [output])
        output.along(0).store(start, total.result(), frame.integer("length") - start)
