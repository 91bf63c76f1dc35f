"""Plans the walk along rows."""

from prim.codegen.compiler.work import count_workers, work_of
from prim.codegen.planning.geometry import Box, Loop, Operand, Planes
from prim.codegen.planning.launch_plan import LaunchPlan, Stage
from prim.codegen.planning.scratch import Region, lay_out
from prim.codegen.planning.tensors import STREAMING_BYTES, Access, Role, TensorSpec
from prim.codegen.rows.layout import Keep, RowLayout, Walk
from prim.codegen.rows.problem import KEPT_BYTES, RowProblem, add_stages, count_slices
from prim.codegen.vector.widths import BLOCK, vector_lanes
from prim.desc.sizes import maximum, minimum

_GROUP_BYTES = 16 << 10  # the rows that go through each pass together stay in L1
_STREAMED_GROUP_BYTES = 4 << 10  # short bursts of stores drain behind the next rows' arithmetic
# With little arithmetic, reading and writing should alternate often.
_LIGHT_BYTES_PER_LANE = 1 << 10
_SHORTEST_STREAMED_BYTES = 1024  # in a shorter row, the ends cost more than streaming saves
_PREFETCH_FROM = 1 << 16


def plan_along(
    launch: LaunchPlan, problem: RowProblem, box: Box, axis: Loop, segments: Loop | None
) -> None:
    passes = problem.passes
    lanes = vector_lanes(launch.tier, problem.real)
    rows = box.loops[0] if box.loops else Loop(1, (0,) * len(problem.operands))
    planes = Planes(box.offsets, box.loops[1:], rows, axis, segments)
    count = planes.planes * rows.size
    row_bytes = axis.size * problem.real.itemsize
    work = work_of(count * axis.size, passes.cost)
    blocks = -(-axis.size // (BLOCK * lanes))
    slices = 1 if problem.sums_rows else count_slices(launch, passes, count, blocks - 1, work)
    layout = _layout(problem, planes, is_long=axis.size > BLOCK * lanes, is_shared=slices > 1)

    pairs = zip(problem.operands, rows.strides, strict=True)
    varying = [each for each, stride in pairs if stride and each.role.has_elements]
    if layout.streamed:
        fitting = _STREAMED_GROUP_BYTES // row_bytes
    elif passes.cost < 1:
        read = [each for each in varying if each.role.is_read]
        fitting = _LIGHT_BYTES_PER_LANE * lanes // (axis.size * _bytes_per_element(read))
    else:
        fitting = _GROUP_BYTES // (axis.size * _bytes_per_element(varying))
    largest = minimum(layout.width * lanes, fitting, count // (4 * launch.threads))
    group = maximum(largest, 1)
    tasks = planes.planes * (1 if problem.sums_rows else -(-rows.size // group))
    workers = count * slices if slices > 1 else count_workers(launch.threads, tasks, work)

    vector_bytes = lanes * problem.real.itemsize
    kept_rows = passes.kept * group if layout.keep is Keep.SCRATCH else 0
    regions = {
        "partials": Region(sum(passes.reductions), blocks * vector_bytes),
        "picked": Region(passes.picks, layout.width * vector_bytes),
        "kept": Region(kept_rows, row_bytes + vector_bytes),
    }
    prefetches = count * axis.size >= _PREFETCH_FROM and slices == 1
    values = planes.values(problem.operands) | lay_out(launch, regions, workers // slices)
    values["group"] = group
    ahead = maximum(group, _GROUP_BYTES // row_bytes) if layout.streamed else group
    values["ahead"] = ahead if prefetches else 0
    stage = Stage(problem.kernel, (layout, problem.options), values, tasks, workers, work)
    add_stages(launch, stage, passes, slices)


def _bytes_per_element(operands: list[Operand]) -> int:
    return sum(each.data_type.itemsize for each in operands) or 1


def _layout(problem: RowProblem, planes: Planes, is_long: bool, is_shared: bool) -> RowLayout:
    passes = problem.passes
    tensors = tuple(each.spec(_access(planes, n)) for n, each in enumerate(problem.operands))
    streamed = "" if is_shared else _streamed_output(problem, planes, tensors)
    row_bytes = planes.axis.size * problem.real.itemsize
    keep = Keep.NOWHERE
    if not streamed and TensorSpec(passes.keep_in, problem.real, Role.OUT, Access.UNIT) in tensors:
        keep = Keep.OUTPUT
    elif 0 < passes.kept * row_bytes <= KEPT_BYTES:
        keep = Keep.SCRATCH
    width = 1 if is_long else 2
    return RowLayout(Walk.ALONG, problem.real, tensors, keep, width, is_long, streamed)


def _access(planes: Planes, tensor: int) -> Access:
    step = planes.axis.strides[tensor]
    segments = planes.segments
    if segments and segments.strides[tensor] != step * segments.size:
        return Access.SEGMENTED
    if step == 0:
        return Access.BROADCAST
    return Access.UNIT if step == 1 else Access.STRIDED


def _streamed_output(problem: RowProblem, planes: Planes, tensors: tuple[TensorSpec, ...]) -> str:
    """The only output, if the data is too large for its lines to be worth fetching."""
    passes = problem.passes
    outputs = [each for each in tensors if each.role is Role.OUT]
    if len(outputs) != 1 or not passes.writes:
        return ""
    (output,) = outputs
    if output.access is not Access.UNIT or output.data_type is not problem.real:
        return ""
    row_bytes = planes.axis.size * problem.real.itemsize
    if row_bytes < _SHORTEST_STREAMED_BYTES:
        return ""
    if passes.kept * row_bytes > KEPT_BYTES:  # the kept values need the output's room
        return ""
    sizes = [each.data_type.itemsize for each in tensors if each.role in (Role.IN, Role.OUT)]
    is_large = planes.elements * sum(sizes) >= STREAMING_BYTES
    return output.name if is_large else ""
