"""Plans for sum and reorder."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from prim.desc.blocking import runs
from prim.desc.data_type import ALL_TYPES, DataType, arithmetic_type
from prim.desc.errors import Unimplemented
from prim.desc.primitive_desc import aligned_size
from prim.desc.reorder import Reorder
from prim.desc.softmax import FORWARD_TYPES
from prim.desc.sum import Sum
from prim.impl.jit.lanes import vector_lanes
from prim.impl.jit.work import count_workers
from prim.impl.simd.base import LAYOUTS, Simd, Stage
from prim.impl.simd.geometry import Box, Operand, boxes, describe, operand
from prim.impl.simd.row_plan import STREAMING_BYTES, RowProblem, plan_across

CHUNK = 2048
"""The elements in one task."""
TYPE_CODES = {data_type: code for code, data_type in enumerate(ALL_TYPES)}

_TILE_LENGTH = 64
_COST_PER_TENSOR = 0.1


class StreamLayout(NamedTuple):
    """The part of a plan that the kernel is compiled for."""

    is_sum: bool
    real: DataType
    sources: tuple[DataType, ...]
    """The distinct types among the sources."""
    dst: DataType
    strided: bool
    streaming: bool


class _Elementwise(Simd):
    def plan_stream(
        self, operands: Sequence[Operand], box: Box, real: DataType, scales: Sequence[float] = ()
    ) -> Stage:
        """`operands` are dst and then the sources. Without scales the one source is converted."""
        axis, rows, *outer = box.at_least_two_loops()
        values: dict[str, Any]
        values, planes = describe(operands, box.offsets, outer, rows, axis)
        types = [each.data_type for each in operands]
        sizes = [each.itemsize for each in types]
        elements = planes * rows[0] * axis[0]
        strided = set(axis[1]) != {1}
        streaming = elements * sum(sizes) >= STREAMING_BYTES and axis[0] >= CHUNK and not strided
        tasks = planes * rows[0] * -(-axis[0] // CHUNK)
        work = elements * len(operands) * (1 if strided else _COST_PER_TENSOR)
        workers = count_workers(self.threads, tasks, work)
        area = aligned_size(16 * len(operands))
        values |= {
            "tensors": len(operands),
            "bytes": sizes,
            "types": [TYPE_CODES[each] for each in types],
            "scales": _as_words([0.0, *scales], real) if scales else (),
            "scratch": self.scratch_slot,
            "area_start": self.reserve(area * workers),
            "area_bytes": area,
        }
        sources = tuple(sorted(set(types[1:])))
        layout = StreamLayout(bool(scales), real, sources, types[0], strided, streaming)
        return Stage("elementwise.stream", (layout,), values, tasks, workers, work)


class SimdSum(_Elementwise):
    op = Sum
    supports = LAYOUTS | {*FORWARD_TYPES, "scales"}

    def plan(self) -> list[Stage]:
        dst = self.pd.dst_md
        operands = [operand("dst", dst, self.slots["dst"], dst.dims, "out")]
        operands += [operand("src", md, slot, dst.dims) for slot, md in enumerate(self.pd.src_md)]
        real = arithmetic_type(dst.data_type, *(md.data_type for md in self.pd.src_md))
        return [
            self.plan_stream(operands, b, real, self.pd.scales) for b in boxes(dst.dims, operands)
        ]


class SimdReorder(_Elementwise):
    op = Reorder
    supports = LAYOUTS | {*ALL_TYPES}

    def plan(self) -> list[Stage]:
        src = self.pd.src_md
        dst = self.pd.dst_md
        types = src.data_type, dst.data_type
        if types[0] is not types[1] and not set(types) <= {*FORWARD_TYPES, DataType.bool}:
            raise Unimplemented(f"{types[0]} to {types[1]} needs more precision than a lane has")
        real = DataType.f64 if 8 in (each.itemsize for each in types) else DataType.f32
        operands = [operand("dst", dst, 1, dst.dims, "out"), operand("src", src, 0, dst.dims)]
        return [
            stage
            for box in boxes(dst.dims, operands)
            for stage in self._plan_transpose(operands, box, real)
            or [self.plan_stream(operands, box, real)]
        ]

    def _plan_transpose(self, operands: list[Operand], box: Box, real: DataType) -> list[Stage]:
        """Nothing, unless the tensors are contiguous along different loops."""
        contiguous = [[loop for loop in box.loops if loop[1][side] == 1] for side in (0, 1)]
        if not all(contiguous) or contiguous[0] == contiguous[1]:
            return []
        (rows,), (axis,) = contiguous
        if rows[0] < vector_lanes(self.tier, real):
            rows, axis = axis, rows
        others = [loop for loop in box.loops if loop not in (rows, axis)]
        problem = RowProblem("elementwise.transpose", (), {}, operands, real, cost=0.5, width=2)
        stages = []
        for run in runs([1, _TILE_LENGTH], 0, axis[0]):
            *tiles, length = run.sizes
            tiled = [(count, tuple(_TILE_LENGTH * step for step in axis[1])) for count in tiles]
            offsets = [o + run.start * step for o, step in zip(box.offsets, axis[1], strict=True)]
            part = Box(offsets, [rows, *tiled, *others])
            stages.append(plan_across(self, problem, part, (length, axis[1])))
        return stages


def _as_words(scales: Sequence[float], real: DataType) -> list[int]:
    """Each scale, rounded to `real`, at the start of a word of its own."""
    words = np.zeros(len(scales), np.int64)
    with np.errstate(over="ignore"):
        words.view(real.storage)[:: 8 // real.itemsize] = scales
    return words.tolist()
