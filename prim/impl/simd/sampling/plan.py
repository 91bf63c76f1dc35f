"""Plans for filtering and sampling. A task is a row, which stays on one thread."""

from typing import Any, TypeVar

from prim.codegen.compiler.kernel import Kernel
from prim.codegen.compiler.work import count_workers
from prim.codegen.planning.geometry import Loop, Operand, Planes, boxes
from prim.codegen.planning.launch_plan import Stage
from prim.codegen.planning.scratch import Region, lay_out
from prim.codegen.planning.tensors import Access, Role, TensorSpec
from prim.codegen.vector.widths import BLOCK, UNROLL, vector_lanes
from prim.desc.data_type import DataType, arithmetic_type
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.ops.sampling import (
    FILTER_OPTIONS,
    FilteringPrimitiveDesc,
    FilterLogits,
    FilterLogitsPrimitiveDesc,
    Sample,
    SamplePrimitiveDesc,
)
from prim.engine.registry import register
from prim.impl.simd.base import FLOAT_TYPES, WIDE_INTEGER_TYPES, Simd
from prim.impl.simd.sampling import kernel
from prim.impl.simd.sampling.selection import MOST_BIN_BITS

_SUPPORTS = {
    *(*FLOAT_TYPES, *WIDE_INTEGER_TYPES, DataType.bool, "strided", "scratchpad"),
    *("temperature", "top_k", "top_p", "min_p", "mask"),
}
_COST = 3  # in softmaxes
_LARGEST_COUNT = 2**53
FilteringPD = TypeVar("FilteringPD", bound=FilteringPrimitiveDesc[Any])


class _SimdFiltering(Simd[FilteringPD]):
    def plan_rows(self, body: Kernel, others: list[Operand], real: DataType) -> None:
        op = self.pd.op_desc
        dims = op.src.dims
        for option in self.pd.row_options:
            if option.name in self.arguments:
                self.check_range(option)
        operands = [self.operand("src", dims), *self._options(), *others]
        if op.mask:
            operands.append(self.operand("mask", dims))
        (box,) = boxes(dims, operands, self.pd.axis)
        rows, *outer = box.loops or [Loop(1, (0,) * len(operands))]
        steps = tuple(each.strides[-1] for each in operands)
        planes = Planes(box.offsets, outer, rows, Loop(dims[-1], steps))
        tensors = tuple(
            TensorSpec(
                each.name, each.data_type, each.role, Access.UNIT if step == 1 else Access.STRIDED
            )
            for each, step in zip(operands, steps, strict=True)
        )
        tasks = planes.planes * rows.size
        work = op.src.size * _COST
        workers = count_workers(self.launch.threads, tasks, work)
        values = planes.values(operands) | lay_out(self.launch, self._regions(real), workers)
        layout = kernel.Layout(real, tensors)
        self.launch.stages.append(Stage(body, (layout,), values, tasks, workers, work))

    def _options(self) -> list[Operand]:
        """Each is both a number and a tensor, so that one kernel serves whichever is given."""
        operands = []
        for option in FILTER_OPTIONS:
            value = getattr(self.pd.op_desc, option.name)
            is_tensor = isinstance(value, MemoryDesc)
            self.launch.values[f"{option.name}_is_tensor"] = is_tensor
            if is_tensor:
                self.launch.add_scalars(option.name, 0.0)
                operands.append(self.per_row(option.name))
                continue
            self.launch.add_scalars(
                option.name, float(min(value, _LARGEST_COUNT) if option.is_count else value)
            )
            data_type = DataType.s64 if option.is_count else DataType.f64
            operands.append(Operand(option.name, data_type, 0, (0,) * self.pd.ndims, Role.ROW))
        return operands

    def per_row(self, name: str) -> Operand:
        return self.row_operand(name, self.pd.ndims, self.pd.axis)

    def _regions(self, real: DataType) -> dict[str, Region]:
        lanes = vector_lanes(self.launch.tier, real)
        padded = self.pd.axis_size + 2 * UNROLL * lanes
        return {
            "logits": Region(1, padded * real.itemsize),
            "candidates": Region(1, padded * real.itemsize),
            "histogram": Region(1, 8 << MOST_BIN_BITS),
            "block_sums": Region(1, 8 * (padded // (BLOCK * lanes) + 1)),
        }


@register
class SimdFilterLogits(_SimdFiltering[FilterLogitsPrimitiveDesc]):
    op = FilterLogits
    supports = _SUPPORTS

    def plan(self) -> None:
        dst = self.pd.dst_md
        real = arithmetic_type(self.pd.src_md.data_type, dst.data_type)
        self.plan_rows(kernel.filter_logits, [self.operand("dst", dst.dims, Role.OUT)], real)


@register
class SimdSample(_SimdFiltering[SamplePrimitiveDesc]):
    op = Sample
    supports = _SUPPORTS | {"return_log_probs"}

    def plan(self) -> None:
        wants_log_probs = self.pd.op_desc.return_log_probs
        self.launch.values["wants_log_probs"] = wants_log_probs
        real = arithmetic_type(self.pd.src_md.data_type)
        operands = [self.per_row("uniforms"), self.per_row("tokens")]
        if wants_log_probs:
            operands.append(self.per_row("log_probs"))
        else:
            operands.append(Operand("log_probs", real, 0, (0,) * self.pd.ndims, Role.ROW))
        self.plan_rows(kernel.sample, operands, real)
