"""The plan for a reorder."""

from collections.abc import Sequence
from typing import Any

from prim.codegen.compiler.work import count_workers, work_of
from prim.codegen.planning.geometry import Box, Loop, Operand, Planes, boxes
from prim.codegen.planning.launch_plan import Stage
from prim.codegen.planning.scratch import Region, lay_out
from prim.codegen.planning.tensors import STREAMING_BYTES, Role
from prim.codegen.rows.plan import plan_box
from prim.codegen.rows.plan_across import plan_across
from prim.codegen.rows.problem import RowProblem
from prim.codegen.vector.widths import vector_lanes
from prim.desc.attr import runtime_values
from prim.desc.data_type import DataType, arithmetic_type
from prim.desc.layout.blocking import runs
from prim.desc.ops.reorder import Reorder, ReorderPrimitiveDesc, has_arithmetic
from prim.desc.sizes import minimum
from prim.engine.registry import register
from prim.engine.tiers import COLLIDING_STRIDE, LINE_BYTES
from prim.impl.simd.base import ALL_TYPES, LAYOUTS, Simd
from prim.impl.simd.reorder import blocks as direct
from prim.impl.simd.reorder import kernel, quantizing
from prim.impl.simd.shared.stream_plan import plan_stream

_TILE_LENGTH = 64
_TRANSPOSE_COST = 0.5
_PREFETCHED_BYTES = 4 << 20
_OPEN_RUNS_BYTES = 16 << 10  # colliding runs that span more than this push each other out of L1


def _is_better_outward(planes: Planes, lanes: int, itemsize: int) -> bool:
    """Inward, colliding runs of dst need a tile. Outward, only a vector's worth of them is open."""
    of_dst = planes.axis.strides[0] * itemsize
    of_src = planes.rows.strides[1] * itemsize
    if of_dst % COLLIDING_STRIDE != 0 or of_src % COLLIDING_STRIDE == 0:
        return False
    fits = planes.axis.size >= lanes and lanes * of_dst <= _OPEN_RUNS_BYTES
    return fits and not _is_large(planes, itemsize)


def _is_large(planes: Planes, itemsize: int) -> bool:
    return 2 * planes.elements * itemsize >= STREAMING_BYTES


@register
class SimdReorder(Simd[ReorderPrimitiveDesc]):
    op = Reorder
    supports = LAYOUTS | {
        *ALL_TYPES,
        *("runtime_scales", "runtime_zero_points", "vary_along", "post_ops", "saturate"),
    }

    def plan(self) -> None:
        dims = self.pd.dst_md.dims
        operands = [self.operand("dst", dims, Role.OUT), self.operand("src", dims)]
        problem = (
            self._quantizing(operands) if has_arithmetic(self.pd.attr) else self._plain(operands)
        )
        for box in boxes(dims, problem.operands):
            in_dst = next((loop for loop in box.loops if loop.strides[0] == 1), None)
            in_src = next((loop for loop in box.loops if loop.strides[1] == 1), None)
            if in_dst and in_src and in_dst is not in_src:
                self._plan_transpose(problem, box, in_dst, in_src)
            elif has_arithmetic(self.pd.attr):
                planes = Planes.along_innermost(box)
                plan_box(self.launch, problem, Box(box.offsets, box.loops[1:]), planes.axis)
            else:
                plan_stream(self.launch, kernel.convert, operands, box, problem.real)

    def _plain(self, operands: list[Operand]) -> RowProblem[Any]:
        is_wide = any(each.data_type.itemsize == 8 for each in operands)
        real = DataType.f64 if is_wide else DataType.f32
        return RowProblem(kernel.transpose, None, operands, real)

    def _quantizing(self, data: list[Operand]) -> RowProblem[Any]:
        dims = self.pd.dst_md.dims
        operands = data.copy()
        for name, md, axes in runtime_values(self.pd.attr, dims):
            along = dict(zip(axes, md.strides, strict=True))
            strides = tuple(along.get(dim, 0) for dim in range(len(dims)))
            operands.append(
                Operand(name, md.data_type, self.launch.slots[name], strides, Role.TABLE)
            )
        if self.pd.accumulation is not None:
            self.launch.values["accumulation"] = self.pd.accumulation
            operands.append(self.operand("dst", dims)._replace(name="old"))
        options = quantizing.Options(self.pd.attr.saturate)
        real = arithmetic_type(*(each.data_type for each in data))
        return RowProblem(quantizing.quantize, options, operands, real)

    def _plan_transpose(self, problem: RowProblem[Any], box: Box, rows: Loop, axis: Loop) -> None:
        """The tensors are contiguous along different loops: dst along `rows`, src along `axis`."""
        lanes = vector_lanes(self.launch.tier, problem.real)
        if rows.size < lanes:
            rows, axis = axis, rows
        others = [loop for loop in box.loops if loop is not rows and loop is not axis]
        keeps_type = self.pd.src_md.data_type is self.pd.dst_md.data_type
        if rows.size >= lanes and keeps_type and not has_arithmetic(self.pd.attr):
            planes = Planes(box.offsets, others, rows, axis)
            if _is_better_outward(planes, lanes, self.pd.dst_md.data_type.itemsize):
                planes = planes._replace(rows=axis, axis=rows)
            self._plan_direct_transpose(problem.operands, planes, problem.real)
            return
        tile_strides = tuple(_TILE_LENGTH * step for step in axis.strides)
        for run in runs([1, _TILE_LENGTH], 0, axis.size):
            *tiles, length = run.sizes
            moves = zip(box.offsets, axis.strides, strict=True)
            offsets = [offset + run.start * step for offset, step in moves]
            part = Box(offsets, [rows, *[Loop(count, tile_strides) for count in tiles], *others])
            plan_across(self.launch, problem, part, Loop(length, axis.strides))

    def _plan_direct_transpose(
        self, operands: Sequence[Operand], planes: Planes, real: DataType
    ) -> None:
        side = direct.SIDE
        block_length = minimum(planes.axis.size, side)
        block_rows = side * (side // block_length)
        blocks = -(-planes.rows.size // block_rows) * -(-planes.axis.size // block_length)
        tasks = planes.planes * blocks
        work = work_of(planes.elements, _TRANSPOSE_COST)
        workers = count_workers(self.launch.threads, tasks, work)

        data_type = self.pd.dst_md.data_type
        size = data_type.itemsize
        inward = planes.rows.strides[0] == 1
        prefetches = planes.elements * size >= _PREFETCHED_BYTES and block_rows == side
        line = LINE_BYTES // size
        is_large = _is_large(planes, size)
        has_whole_lines = inward and block_rows == side and planes.rows.size % line == 0
        streams = has_whole_lines and is_large and planes.axis.strides[0] % line == 0
        collides = has_whole_lines and planes.axis.strides[0] * size % COLLIDING_STRIDE == 0
        tile = Region(1 if streams or collides else 0, side * side * size)
        values = planes.values(operands) | lay_out(self.launch, {"tile": tile}, workers)
        values.update(
            blocks=blocks,
            block_rows=block_rows,
            block_length=block_length,
            prefetches=prefetches,
            streams=streams,
            collides=collides,
        )
        options = data_type, real, inward
        self.launch.stages.append(Stage(direct.transpose, options, values, tasks, workers, work))
