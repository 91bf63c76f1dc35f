"""Plans for filtering and sampling. A task is a row, which stays on one thread."""

from typing import Any, TypeVar

from prim.codegen.compiler.kernel import Kernel
from prim.codegen.compiler.work import count_workers
from prim.codegen.planning.geometry import Loop, Operand, Planes, boxes
from prim.codegen.planning.launch_plan import Stage
from prim.codegen.planning.scratch import Region, lay_out
from prim.codegen.planning.tensors import Access, Role
from prim.codegen.vector.widths import BLOCK, UNROLL, vector_lanes
from prim.desc.data_type import DataType, arithmetic_type
from prim.desc.ops.sampling import (
    FILTER_OPTIONS,
    FilteringPrimitiveDesc,
    FilterLogits,
    FilterLogitsPrimitiveDesc,
    Sample,
    SamplePrimitiveDesc,
)
from prim.engine.registry import register
from prim.impl.simd.base import FLOAT_TYPES, WIDE_INTEGER_TYPES
from prim.impl.simd.sampling import kernel
from prim.impl.simd.sampling.selection import MOST_BIN_BITS
from prim.impl.simd.shared.axis_plan import SimdAlongAxis

_SUPPORTS = {
    *(*FLOAT_TYPES, *WIDE_INTEGER_TYPES, DataType.bool, "strided", "scratchpad"),
    *("temperature", "top_k", "top_p", "min_p", "mask"),
}
_COST = 3  # in softmaxes
_LARGEST_COUNT = 2**53
FilteringPD = TypeVar("FilteringPD", bound=FilteringPrimitiveDesc[Any])


class _SimdFiltering(SimdAlongAxis[FilteringPD]):
    def start_plan(self, data_name: str) -> None:
        """Each option is a number and a tensor, so that one kernel serves whichever is given."""
        super().start_plan(data_name)
        for option in self.pd.row_options:
            if option.name in self.arguments:
                self.check_range(option, option.name)
        for option in FILTER_OPTIONS:
            is_tensor = option.name in self.arguments
            self.launch.values[f"{option.name}_is_tensor"] = is_tensor
            value = 0.0 if is_tensor else getattr(self.pd.op_desc, option.name)
            self.launch.add_scalars(
                option.name, float(min(value, _LARGEST_COUNT) if option.is_count else value)
            )
            self.add_optional(option.name, DataType.s64 if option.is_count else DataType.f64)

    def add_optional(self, name: str, data_type: DataType) -> None:
        """Add a per-row argument, or if the pd lacks it a stand-in that the kernel leaves alone."""
        stand_in = Operand(name, data_type, 0, (0,) * len(self.dims), Role.ROW)
        self.operands.append(self.per_row(name) if name in self.arguments else stand_in)

    def plan_tasks(self, body: Kernel, real: DataType) -> None:
        operands = self.operands
        (box,) = boxes(self.dims, operands, self.pd.axis)
        rows, *outer = box.loops or [Loop(1, (0,) * len(operands))]
        steps = tuple(each.strides[-1] for each in operands)
        planes = Planes(box.offsets, outer, rows, Loop(self.dims[-1], steps))
        tensors = tuple(
            each.spec(Access.UNIT if step == 1 else Access.STRIDED)
            for each, step in zip(operands, steps, strict=True)
        )
        tasks = planes.planes * rows.size
        work = self.pd.src_md.size * _COST
        workers = count_workers(self.launch.threads, tasks, work)
        values = planes.values(operands) | lay_out(self.launch, self._regions(real), workers)
        layout = kernel.Layout(real, tensors)
        self.launch.stages.append(Stage(body, (layout,), values, tasks, workers, work))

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
        self.start_plan("src")
        self.add_per_element("dst", "mask")
        real = arithmetic_type(self.pd.src_md.data_type, self.pd.dst_md.data_type)
        self.plan_tasks(kernel.filter_logits, real)


@register
class SimdSample(_SimdFiltering[SamplePrimitiveDesc]):
    op = Sample
    supports = _SUPPORTS | {"return_log_probs"}

    def plan(self) -> None:
        self.start_plan("src")
        self.launch.values["wants_log_probs"] = self.pd.op_desc.return_log_probs
        real = arithmetic_type(self.pd.src_md.data_type)
        self.add_per_row("uniforms", "tokens")
        self.add_optional("log_probs", real)
        self.add_per_element("mask")
        self.plan_tasks(kernel.sample, real)
