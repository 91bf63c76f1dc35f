"""The LLVM function that is being written, and the tier that it is for."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from llvmlite import ir

from prim.desc.float_mode import default_float_mode
from prim.engine.tiers import TIERS, Can

F32 = ir.FloatType()
F64 = ir.DoubleType()
VOID = ir.VoidType()
POINTER = ir.PointerType()
I1, I8, I16, I32, I64 = (ir.IntType(width) for width in (1, 8, 16, 32, 64))


class Emitter:
    def __init__(
        self, builder: ir.IRBuilder, prologue: ir.IRBuilder, slots: ir.IRBuilder, tier: str
    ) -> None:
        self.function = builder.function
        self.tier = tier
        self.builder = builder
        self._prologue = prologue
        self._slots = slots

    @contextlib.contextmanager
    def at_entry(self) -> Iterator[None]:
        """Emit at the start of the function, where the result is in scope everywhere."""
        builder = self.builder
        self.builder = self._prologue
        try:
            yield
        finally:
            self.builder = builder

    def allocate(self, element: ir.Type, count: int = 1) -> ir.Value:
        slot = self._slots.alloca(ir.ArrayType(element, count) if count > 1 else element)
        slot.type = POINTER
        return slot

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> Any:
        module = self.function.module
        function = module.globals.get(name) or ir.Function(
            module, ir.FunctionType(result, [argument.type for argument in arguments]), name
        )
        return self.builder.call(function, arguments)


_current: ContextVar[Emitter] = ContextVar("emitter")


@contextlib.contextmanager
def emitting(function: ir.Function, tier: str) -> Iterator[None]:
    """Write the body of a new function."""
    # Stack slots must be in the first block. The prologue follows it, and so may have loops.
    slots, prologue, body = (ir.IRBuilder(function.append_basic_block()) for _ in range(3))
    slots.position_before(slots.branch(prologue.block))
    start = body.block
    with _using(Emitter(body, prologue, slots, tier)):
        yield
    prologue.branch(start)


def emitting_into(builder: ir.IRBuilder) -> contextlib.AbstractContextManager[Emitter]:
    """Write scalar code into another compiler's function, whatever CPU that is for."""
    entry = ir.IRBuilder()
    entry.position_at_start(builder.function.entry_basic_block)
    return _using(Emitter(builder, entry, entry, "portable"))


@contextlib.contextmanager
def _using(emitter: Emitter) -> Iterator[Emitter]:
    token = _current.set(emitter)
    try:
        with default_float_mode():  # constants are computed and rounded on the way
            yield emitter
    finally:
        _current.reset(token)


def current() -> Emitter:
    try:
        return _current.get()
    except LookupError:
        raise RuntimeError("vector operations work only inside a @kernel function") from None


def builder() -> Any:
    return current().builder


def can(capability: Can) -> bool:
    """Whether the tier being compiled has it."""
    return capability in TIERS[current().tier].can


def width(element: ir.Type) -> int:
    """The bits in a scalar type."""
    return 32 if element == F32 else 64 if element == F64 else element.width


def mangled(llvm_type: ir.Type) -> str:
    """A type as it is spelled in the names of intrinsics."""
    if isinstance(llvm_type, ir.VectorType):
        return f"v{llvm_type.count}{llvm_type.element.intrinsic_name}"
    return llvm_type.intrinsic_name
