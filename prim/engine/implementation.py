"""The base of implementations, built-in or plugged in."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from prim.desc.errors import InvalidArguments, Unimplemented
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.op_desc import OpDesc
from prim.desc.pd_state import Booking, PdState
from prim.desc.primitive_desc import EngineLike, PrimitiveDesc, state_of
from prim.desc.sizes import Trace
from prim.desc.tensors import tensor, writable
from prim.engine.context import ExecContext
from prim.engine.runner import NativeRunner, Range

if TYPE_CHECKING:
    import typing_extensions

    PD = typing_extensions.TypeVar("PD", bound=PrimitiveDesc[Any], default=PrimitiveDesc[Any])
else:
    PD = TypeVar("PD")


class Implementation(Generic[PD]):
    """One way to run one op. Subclass it, and pass the class to `prim.register`.

    `__init__` is cheap: it accepts the pd, or raises `Unimplemented` with the reason. For a type
    checker, name the pd's class: `Implementation[AxisPrimitiveDesc[SoftmaxForward]]`.
    """

    name: ClassVar[str]
    op: ClassVar[type[OpDesc[Any]]]
    priority: ClassVar[float] = 200
    """Higher goes first. The built-in simd has 100, numba 50 and the reference 0."""
    supports: ClassVar[Collection[str]] = frozenset({"f32"})
    """The data types, non-default options and attributes, and layouts that it handles."""

    def __init__(self, pd: PD) -> None:
        self.pd = pd

    @classmethod
    def name_on(cls, engine: EngineLike) -> str:
        """The name that pds report; it may say more than `name`, such as the tier."""
        return cls.name

    def choose_layout(self, name: str, md: MemoryDesc) -> None:
        """Set the layout of a tensor left as "any". Declines if the user fixed another layout."""
        state = self._open_state("choose_layout")
        current = state.arguments.get(name)
        if not isinstance(current, MemoryDesc):
            raise InvalidArguments(f"choose_layout: {self.pd.kind} has no tensor {name!r} here")
        tensor(f"choose_layout({name!r})", md, (current.data_type,), current.dims)
        if not state.was_any(name):
            if not md.same_layout(current):
                raise Unimplemented(f"{name} must be {md}")
        elif name in state.inputs:
            state.inputs[name] = md
        else:
            writable(name, md)
            state.outputs[name] = md

    def book_scratch(self, name: str, md: MemoryDesc) -> None:
        """Reserve `ctx.scratch(name)`. It is 64-byte aligned and holds anything at first."""
        state = self._open_state("book_scratch")
        if name in state.bookings:
            raise InvalidArguments(f"book_scratch: {name!r} is booked already")
        nbytes = tensor(f"book_scratch({name!r})", md).nbytes
        state.bookings[name] = Booking(state.reserve(nbytes), md)

    def _open_state(self, action: str) -> PdState:
        state = state_of(self.pd)
        if state.impl is not None:
            raise RuntimeError(f"{action} belongs in __init__, before the pd is handed out")
        return state

    def build(self) -> Callable[[ExecContext], object] | NativeRunner:
        """Do the costly work, once, and return the function that runs on a context."""
        raise NotImplementedError("an implementation must override build()")


class NativeImplementation(Implementation[PD]):
    """One whose machine code reads the temperature, the scales and the like at run time."""

    scalar_slots: Mapping[str, int]
    """For each such field of the descriptor, where its floats start in a launch."""

    def build(self, trace: Trace | None = None, ranges: Sequence[Range] = ()) -> NativeRunner:
        """A pd with symbolic sizes needs their trace. `ranges` restrict the scalars further."""
        raise NotImplementedError
