"""The plan for a reorder."""

from prim.desc.blocking import runs
from prim.desc.data_type import DataType
from prim.desc.errors import Unimplemented
from prim.desc.reorder import Reorder, ReorderPrimitiveDesc
from prim.engine.registry import register
from prim.impl.jit.lanes import vector_lanes
from prim.impl.jit.launch_plan import Stage
from prim.impl.jit.work import count_workers
from prim.impl.rows.geometry import Box, Loop, Operand, Planes, boxes
from prim.impl.rows.layout import Role
from prim.impl.rows.plan_across import plan_across
from prim.impl.rows.problem import RowProblem
from prim.impl.simd.base import BYTE_TYPES, FLOAT_TYPES, LAYOUTS, WIDE_INTEGER_TYPES, Simd
from prim.impl.simd.stream_plan import plan_stream

_TILE_LENGTH = 64
_TRANSPOSE_COST = 0.5
_PREFETCHED_BYTES = 4 << 20


@register
class SimdReorder(Simd[ReorderPrimitiveDesc]):
    op = Reorder
    supports = LAYOUTS | FLOAT_TYPES | BYTE_TYPES | WIDE_INTEGER_TYPES | {DataType.bool}

    def plan(self) -> None:
        dims = self.pd.dst_md.dims
        src_type = self.pd.src_md.data_type
        dst_type = self.pd.dst_md.data_type
        if src_type is not dst_type and {src_type, dst_type} & WIDE_INTEGER_TYPES:
            raise Unimplemented(f"{src_type} to {dst_type} needs more precision than a lane has")
        real = DataType.f64 if 8 in (src_type.itemsize, dst_type.itemsize) else DataType.f32
        operands = [self.operand("dst", dims, Role.OUT), self.operand("src", dims)]
        for box in boxes(dims, operands):
            in_dst = next((loop for loop in box.loops if loop.strides[0] == 1), None)
            in_src = next((loop for loop in box.loops if loop.strides[1] == 1), None)
            if in_dst and in_src and in_dst != in_src:
                self._plan_transpose(operands, box, real, in_dst, in_src)
            else:
                plan_stream(self.launch, self.kernels.convert, operands, box, real)

    def _plan_transpose(
        self, operands: list[Operand], box: Box, real: DataType, rows: Loop, axis: Loop
    ) -> None:
        """The tensors are contiguous along different loops: dst along `rows`, src along `axis`."""
        lanes = vector_lanes(self.launch.tier, real)
        if rows.size < lanes:
            rows, axis = axis, rows
        others = [loop for loop in box.loops if loop not in (rows, axis)]
        if rows.size >= lanes and self.pd.src_md.data_type is self.pd.dst_md.data_type:
            self._plan_direct_transpose(operands, Planes(box.offsets, others, rows, axis), real)
            return
        problem = RowProblem(self.kernels.transpose, None, operands, real, may_shrink=False)
        tile_strides = tuple(_TILE_LENGTH * step for step in axis.strides)
        for run in runs([1, _TILE_LENGTH], 0, axis.size):
            *tiles, length = run.sizes
            moves = zip(box.offsets, axis.strides, strict=True)
            offsets = [offset + run.start * step for offset, step in moves]
            part = Box(offsets, [rows, *[Loop(count, tile_strides) for count in tiles], *others])
            plan_across(self.launch, problem, part, Loop(length, axis.strides))

    def _plan_direct_transpose(
        self, operands: list[Operand], planes: Planes, real: DataType
    ) -> None:
        side = self.kernels.BLOCK_SIDE
        block_length = min(planes.axis.size, side)
        block_rows = side * (side // block_length)
        blocks = -(-planes.rows.size // block_rows) * -(-planes.axis.size // block_length)
        elements = planes.planes * planes.rows.size * planes.axis.size
        data_type = self.pd.dst_md.data_type
        values = planes.values(operands)
        values.update(
            block_rows=block_rows,
            block_length=block_length,
            prefetches=block_rows == side and elements * data_type.itemsize >= _PREFETCHED_BYTES,
        )
        tasks = planes.planes * blocks
        work = elements * _TRANSPOSE_COST
        workers = count_workers(self.launch.threads, tasks, work)
        options = data_type, real, planes.rows.strides[0] == 1
        kernel = self.kernels.transpose_directly
        self.launch.stages.append(Stage(kernel, options, values, tasks, workers, work))
