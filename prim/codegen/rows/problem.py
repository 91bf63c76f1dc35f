"""What an op's planner hands to the row engine."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple

from prim.codegen.planning.geometry import Operand, Planes
from prim.codegen.planning.launch_plan import LaunchPlan, Stage
from prim.codegen.planning.tensors import Role
from prim.codegen.planning.work import count_workers
from prim.codegen.rows.kernel import Options, RowKernel
from prim.codegen.rows.layout import Passes
from prim.desc.data_type import DataType

KEPT_BYTES = 1 << 20
"""Past this, computing again beats keeping values between passes."""


class RowProblem(NamedTuple, Generic[Options]):
    """A row kernel on some tensors. The first operand leads the choice of the walk."""

    kernel: RowKernel[Options]
    options: Options
    operands: Sequence[Operand]
    real: DataType
    """The type of the arithmetic."""
    may_shrink: bool = True
    """False if the planner has made values of its own from the rows' length."""

    @property
    def passes(self) -> Passes:
        return self.kernel.passes(self.options)

    @property
    def sums_rows(self) -> bool:
        """If so, a task is a whole plane, whose rows add to the same sums."""
        return any(each.role is Role.SUM for each in self.operands)


def plane_values(launch: LaunchPlan, problem: RowProblem, planes: Planes) -> dict[str, Any]:
    """The values that describe the planes. Dense rows may be shorter than planned."""
    in_rows = [
        number
        for number, each in enumerate(problem.operands)
        if problem.may_shrink and each.role.has_elements and planes.has_dense_rows(number)
    ]
    launch.shrinks.update(problem.operands[number].slot for number in in_rows)
    return planes.values(problem.operands, in_rows)


def count_slices(launch: LaunchPlan, passes: Passes, groups: int, blocks: int, work: float) -> int:
    """Between how many threads to share the rows of each group, if the groups are too few."""
    # The threads meet after each reduction, so each phase must repay them.
    work_per_phase = work / groups / (len(passes.reductions) + 1)
    return count_workers(launch.threads // groups, blocks, work_per_phase)


def add_stages(launch: LaunchPlan, stage: Stage, passes: Passes, slices: int) -> None:
    """Add the stage; or, if threads share rows, one for each phase. See `Share`."""
    if slices == 1:
        launch.stages.append(stage._replace(values=stage.values | {"slices": 1, "phase": -1}))
        return
    for phase in range(len(passes.reductions) + 1):
        values = stage.values | {"slices": slices, "phase": phase}
        work = stage.work / passes.number if phase < passes.number else 0
        launch.stages.append(stage._replace(values=values, tasks=stage.workers, work=work))
