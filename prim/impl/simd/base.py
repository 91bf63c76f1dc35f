"""What the SIMD implementations share: a plan is a list of kernel stages."""

from collections.abc import Collection, Sequence
from typing import Any, ClassVar

from prim.codegen.compiler.object_layout import require_known_layout
from prim.codegen.compiler.parallel import link
from prim.codegen.compiler.work import is_small
from prim.codegen.planning.geometry import Operand, operand
from prim.codegen.planning.launch_plan import LaunchPlan
from prim.codegen.planning.tensors import Role
from prim.desc.data_type import DataType, arithmetic_type
from prim.desc.errors import Unimplemented
from prim.desc.pd_state import members
from prim.desc.primitive_desc import EngineLike, state_of
from prim.desc.sizes import Trace
from prim.engine import environment
from prim.engine.implementation import PD, NativeImplementation
from prim.engine.runner import NativeRunner, Range

LAYOUTS = frozenset({"strided", "blocked", "scratchpad"})
# The types are spelt out, so that a new one is declined until the vector layer converts it.
FLOAT_TYPES = frozenset({DataType.f32, DataType.bf16, DataType.f16, DataType.f64})
BYTE_TYPES = frozenset({DataType.s8, DataType.u8, DataType.f8_e4m3, DataType.f8_e5m2})
WIDE_INTEGER_TYPES = frozenset({DataType.s32, DataType.s64})
ALL_TYPES = FLOAT_TYPES | BYTE_TYPES | WIDE_INTEGER_TYPES | {DataType.bool}

MODERATE = 1e-9, 1e9  # exp folds up to the fourth power of a temperature into f32 constants


class Simd(NativeImplementation[PD]):
    """A subclass is an op's planner, in `plan.py`. It adds stages to `launch`."""

    name = "simd"
    priority: ClassVar[float] = 100

    def __init__(self, pd: PD) -> None:
        super().__init__(pd)
        if environment.jit_disabled():
            raise Unimplemented("NUMBA_DISABLE_JIT is set")
        require_known_layout()
        self.arguments: dict[str, Any] = state_of(pd).arguments
        self.require_elements()
        self.launch = LaunchPlan(pd)
        self.plan()
        self.scalar_slots = self.launch.scalar_slots

    @classmethod
    def name_on(cls, engine: EngineLike) -> str:
        return f"simd:{engine.isa}"

    def require_elements(self) -> None:
        for name, argument in self.arguments.items():
            if not all(md.nbytes for md in members(argument)):
                raise Unimplemented(f"{name} has no elements")

    def plan(self) -> None:
        raise NotImplementedError

    def operand(self, name: str, dims: tuple[int, ...], role: Role = Role.IN) -> Operand:
        """One of the pd's arguments, broadcast to `dims`."""
        return operand(name, self.arguments[name], self.launch.slots[name], dims, role)

    def build(self, trace: Trace | None = None, ranges: Sequence[Range] = ()) -> NativeRunner:
        launch = self.launch
        stages = launch.compiled_stages()
        small = all(is_small(stage.work) for stage in stages)  # before the trace is written down
        ranges = [*launch.ranges, *ranges]
        run = link(stages, launch.threads, ranges, trace, self.pd.scratch_bytes)
        return NativeRunner(run, tuple(launch.scalars), small, launch.failures)


def arithmetic_type_with_integers(types: Collection[DataType]) -> DataType:
    """As `arithmetic_type`, but f64 also for integers that f32 cannot hold."""
    return arithmetic_type(*types) if WIDE_INTEGER_TYPES.isdisjoint(types) else DataType.f64


def require_moderate(what: str, value: float) -> None:
    low, high = MODERATE
    if not low <= value <= high:
        raise Unimplemented(f"{what} is outside {low:g} to {high:g}")


def require_s32(what: str, count: int) -> None:
    if count >= 2**31 - 64:
        raise Unimplemented(f"{what}, {count}, does not fit the 32-bit lanes that index it")
