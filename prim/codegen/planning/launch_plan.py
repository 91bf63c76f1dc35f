"""What a planner makes of a pd: the kernels to run in turn, and where their arguments are.

Native code gets one list, the *launch*: the pd's tensors, the scratchpad, and then the *scalars*.
Those are floats such as a temperature, which can change from run to run without a new plan.
"""

from typing import Any, NamedTuple

from prim.codegen.compiler.kernel import Kernel
from prim.codegen.compiler.parallel import CompiledStage
from prim.desc.pd_state import members
from prim.desc.primitive_desc import PrimitiveDesc, state_of
from prim.engine.runner import Range
from prim.engine.tiers import TIERS


class Stage(NamedTuple):
    """One kernel, run to its end before the next begins."""

    kernel: Kernel
    options: tuple[Any, ...]
    """What the kernel is compiled for."""
    values: dict[str, Any]
    """What it reads at run time."""
    tasks: int = 1
    workers: int = 1
    work: int = 0
    tier: str | None = None
    """If it is not the plan's."""


class LaunchPlan:
    def __init__(self, pd: PrimitiveDesc[Any]) -> None:
        self.tier = TIERS[pd.engine.isa].without_tiles or pd.engine.isa
        self.threads = pd.engine.threads
        self.reserve = state_of(pd).reserve
        """Sets so many bytes of scratch aside, and gives their offset."""
        self.slots: dict[str, int] = {}
        """The place of each argument's first array."""
        self.scratch_slot = 0
        for name, argument in state_of(pd).arguments.items():
            self.slots[name] = self.scratch_slot
            self.scratch_slot += len(members(argument))
        self.values: dict[str, Any] = {"scratch": self.scratch_slot}
        """The values that every stage may read."""
        self.stages: list[Stage] = []
        self.scalars: list[float] = []
        self.scalar_slots: dict[str, int] = {}
        self.ranges: list[Range] = []
        self.failures: dict[int, str] = {}
        """The error for each bit that a kernel may give to `report_failure`."""

    def add_scalars(self, field: str, *floats: float, name: str = "") -> None:
        """Make a field's values `number(frame, name or field, index)`.

        Nothing else in the plan may depend on them, unless `restrict` guards that.
        """
        slot = self.scratch_slot + 1 + len(self.scalars)
        self.values[name or field] = self.scalar_slots[field] = slot
        self.scalars += floats

    def restrict(self, field: str, low: float, high: float) -> None:
        self.ranges.append(Range(self.scalar_slots[field], low, high))

    def compiled_stages(self) -> list[CompiledStage]:
        return [
            CompiledStage(
                stage.kernel.compile(stage.tier or self.tier, *stage.options),
                self.values | stage.values,
                stage.tasks,
                stage.workers,
                stage.work,
            )
            for stage in self.stages
        ]
