"""Plans the walk for an elementwise op, such as a sum or a conversion."""

from collections.abc import Sequence
from typing import NamedTuple

from prim.codegen.compiler.kernel import Kernel
from prim.codegen.compiler.work import count_workers, work_of
from prim.codegen.planning.geometry import Box, Operand, Planes
from prim.codegen.planning.launch_plan import LaunchPlan, Stage
from prim.codegen.planning.scratch import Region, lay_out
from prim.codegen.planning.tensors import STREAMING_BYTES
from prim.desc.data_type import DataType

TYPE_CODES = {data_type: code for code, data_type in enumerate(DataType)}

_CHUNK = 2048  # about the elements in one task
_COST_PER_TENSOR = 0.1


class StreamLayout(NamedTuple):
    """The part of a plan that the kernel is compiled for."""

    real: DataType
    sources: tuple[DataType, ...]
    """The distinct types among the sources."""
    dst: DataType
    is_strided: bool
    is_streaming: bool


def plan_stream(
    launch: LaunchPlan, kernel: Kernel, operands: Sequence[Operand], box: Box, real: DataType
) -> None:
    """`operands` are dst and then the sources."""
    planes = Planes.along_innermost(box)
    length = planes.axis.size
    rows = planes.planes * planes.rows.size
    dst_type, *source_types = types = [each.data_type for each in operands]
    itemsizes = [each.itemsize for each in types]
    is_strided = any(stride != 1 for stride in planes.axis.strides)
    is_large = rows * length * sum(itemsizes) >= STREAMING_BYTES and length >= _CHUNK
    layout = StreamLayout(
        real, tuple(sorted(set(source_types))), dst_type, is_strided, is_large and not is_strided
    )
    chunks = -(-length // _CHUNK)
    work = work_of(rows * length * len(operands), 1 if is_strided else _COST_PER_TENSOR)
    workers = count_workers(launch.threads, rows * chunks, work)
    word_each = Region(1, 8 * len(operands))
    regions = dict.fromkeys(("plane_starts", "row_starts", "factors"), word_each)
    values = planes.values(operands) | lay_out(launch, regions, workers)
    values.update(
        tensors=len(operands),
        chunks=chunks,
        itemsizes=itemsizes,
        types=[TYPE_CODES[each] for each in types],
    )
    launch.stages.append(Stage(kernel, (layout,), values, rows * chunks, workers, work))
