"""Plans the walk across rows."""

from prim.codegen.compiler.work import count_workers, work_of
from prim.codegen.planning.geometry import Box, Loop, Planes, first_or_longest
from prim.codegen.planning.launch_plan import LaunchPlan, Stage
from prim.codegen.planning.scratch import Region, lay_out
from prim.codegen.planning.tensors import STREAMING_BYTES, Access, TensorSpec
from prim.codegen.rows.layout import SPAN, WIDE, Keep, RowLayout, Walk
from prim.codegen.rows.problem import KEPT_BYTES, RowProblem, add_stages, count_slices
from prim.codegen.vector.widths import UNROLL, vector_lanes
from prim.engine.tiers import COLLIDING_STRIDE

_SHORT = 64  # the staged rows of several vectors fit in L1 up to this length


def plan_across(
    launch: LaunchPlan, problem: RowProblem, box: Box, axis: Loop, segments: Loop | None = None
) -> None:
    """The lanes take the first of the box's loops that fills them, or else the longest."""
    passes = problem.passes
    lanes = vector_lanes(launch.tier, problem.real)
    outer = box.loops.copy() or [Loop(1, (0,) * len(problem.operands))]
    rows = outer.pop(0 if problem.sums_rows else first_or_longest(outer, lanes))
    planes = Planes(box.offsets, outer, rows, axis, segments)
    tensors = tuple(
        each.spec(_access(problem, planes, number, lanes))
        for number, each in enumerate(problem.operands)
    )
    staged = [each for each in tensors if each.access is Access.STAGED and each.role.has_elements]
    is_long = axis.size > SPAN
    may_share = is_long and not staged and not problem.sums_rows
    # A long axis is shared between idle threads. A short one gives them narrower strips.
    # But the strips' width decides the bits of a sum over rows.
    strips_wanted = 1 if may_share or problem.sums_rows else -(-launch.threads // planes.planes)
    width = _strip_width(problem, planes, tensors, lanes, strips_wanted)

    tasks = planes.planes * (1 if problem.sums_rows else -(-rows.size // (width * lanes)))
    work = work_of(planes.planes * rows.size * axis.size, passes.cost)
    spans = -(-axis.size // SPAN)
    slices = count_slices(launch, passes, tasks, spans, work) if may_share else 1
    workers = tasks * slices if slices > 1 else count_workers(launch.threads, tasks, work)

    elements = axis.size * width * lanes
    per_row_bytes = width * lanes * problem.real.itemsize
    keeps = 0 < passes.kept * axis.size * per_row_bytes <= KEPT_BYTES
    regions = {
        f"tile_{each.name}": Region(1, elements * each.data_type.itemsize) for each in staged
    }
    regions["kept"] = Region(passes.kept if keeps else 0, axis.size * per_row_bytes)
    regions["partials"] = Region(sum(passes.reductions) if is_long else 0, spans * per_row_bytes)
    regions["picked"] = Region(passes.picks if is_long else 0, per_row_bytes)
    values = planes.values(problem.operands) | lay_out(launch, regions, workers // slices)
    keep = Keep.SCRATCH if keeps else Keep.NOWHERE
    layout = RowLayout(Walk.ACROSS, problem.real, tensors, keep, width, is_long)
    stage = Stage(problem.kernel, (layout, problem.options), values, tasks, workers, work)
    add_stages(launch, stage, passes, slices)


def _access(problem: RowProblem, planes: Planes, tensor: int, lanes: int) -> Access:
    if problem.operands[tensor].role.has_elements and not planes.segments and planes.axis.size > 1:
        stride = planes.rows.strides[tensor]
        if stride == 1 and planes.rows.size >= lanes:
            return Access.UNIT
        if stride == 0 and planes.rows.size > 1:
            return Access.BROADCAST
    return Access.STAGED


def _strip_width(
    problem: RowProblem,
    planes: Planes,
    tensors: tuple[TensorSpec, ...],
    lanes: int,
    strips_wanted: int,
) -> int:
    """The vectors of rows to take at once."""
    rows = planes.rows.size
    is_tall = rows * planes.axis.size * tensors[0].data_type.itemsize >= STREAMING_BYTES // 2
    preferred = WIDE if is_tall and problem.passes.widens else problem.passes.strip
    accesses = {each.access for each in tensors if each.role.has_elements}
    if Access.UNIT not in accesses:
        return min(preferred, UNROLL) if planes.axis.size <= _SHORT and rows > lanes else 1
    step_bytes = planes.axis.strides[0] * tensors[0].data_type.itemsize
    can_be_wide = (
        preferred > UNROLL
        and Access.STAGED not in accesses
        and step_bytes % COLLIDING_STRIDE == 0
        and rows % (UNROLL * lanes) == 0
    )
    width = preferred if can_be_wide else UNROLL

    def strips(vectors: int) -> int:
        return -(-rows // (vectors * lanes))

    # Rows that end within a vector need a second one in the strip, for it to overlap.
    narrowest = 2 if rows > lanes else 1
    while width > narrowest:
        saves_padding = 5 * strips(width // 2) < 9 * strips(width)
        if not saves_padding and strips(width) >= strips_wanted:
            break
        width //= 2
    return width
