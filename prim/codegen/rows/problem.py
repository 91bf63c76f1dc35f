"""What an op's planner hands to the row engine."""

from collections.abc import Sequence
from typing import Generic, NamedTuple

from prim.codegen.compiler.work import count_workers, is_small
from prim.codegen.planning.geometry import Operand
from prim.codegen.planning.launch_plan import LaunchPlan, Stage
from prim.codegen.planning.tensors import Role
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

    @property
    def passes(self) -> Passes:
        return self.kernel.passes(self.options)

    @property
    def sums_rows(self) -> bool:
        """If so, a task is a whole plane, whose rows add to the same sums."""
        return any(each.role is Role.SUM for each in self.operands)


def count_slices(launch: LaunchPlan, passes: Passes, groups: int, blocks: int, work: int) -> int:
    """Between how many threads to share the rows of each group, if the groups are too few."""
    if is_small(work) or groups > launch.threads // 2:
        return 1
    # The threads meet after each reduction, so each phase must repay them.
    work_per_phase = work // groups // (len(passes.reductions) + 1)
    return count_workers(launch.threads // groups, blocks, work_per_phase)


def add_stages(launch: LaunchPlan, stage: Stage, passes: Passes, slices: int) -> None:
    """Add the stage; or, if threads share rows, one for each phase. See `Share`."""
    if slices == 1:
        launch.stages.append(stage._replace(values=stage.values | {"slices": 1, "phase": -1}))
        return
    for phase in range(len(passes.reductions) + 1):
        values = stage.values | {"slices": slices, "phase": phase}
        work = stage.work // passes.number if phase < passes.number else 0
        launch.stages.append(stage._replace(values=values, tasks=stage.workers, work=work))
