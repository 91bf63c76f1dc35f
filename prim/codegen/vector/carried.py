"""Detects the mistake of writing `s = s + x` in a run-time loop, where a `Var` is needed.

The body runs once in Python, so each pass of the compiled loop would start from the first `s`.
"""

import contextlib
import inspect
from collections.abc import Iterator
from types import FrameType

from llvmlite import ir

from prim.codegen.vector.value import Value

_LOOP_MODULES = ("prim.codegen.vector.", "contextlib")


@contextlib.contextmanager
def refusing_carried_values() -> Iterator[None]:
    """Raise TypeError if the block gives one of the caller's names a Value made from its last."""
    caller = _caller()
    before = _values_in(caller)
    yield
    after = _values_in(caller)
    for name, old in before.items():
        # If the old value still has a name, the body may have read it by that one.
        is_replaced = name in after and not any(old is value for value in after.values())
        if is_replaced and _depends_on(after[name], old):
            raise TypeError(
                f"`{name}` is computed from itself in a loop, but only a Var carries a value to "
                f"the next pass: write `{name} = Var(...)` before the loop, and use `{name}.value`"
            )


def _caller() -> FrameType | None:
    """The frame that has the `for` statement; None in prim's own kernels."""
    frame = inspect.currentframe()
    while frame and _module_of(frame).startswith(_LOOP_MODULES):
        frame = frame.f_back
    return None if frame is None or _module_of(frame).startswith("prim.") else frame


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _values_in(frame: FrameType | None) -> dict[str, Value]:
    variables = frame.f_locals if frame else {}
    return {name: value for name, value in variables.items() if isinstance(value, Value)}


def _depends_on(new: Value, old: Value) -> bool:
    """Whether `old` is among the operands of `new`, at any depth. A loop's index has none."""
    wanted = set(map(id, old.parts))
    pending = list(new.parts)
    seen = set()
    while pending:
        part = pending.pop()
        if isinstance(part, ir.Instruction) and id(part) not in seen:
            seen.add(id(part))
            if not wanted.isdisjoint(map(id, part.operands)):
                return True
            pending += part.operands
    return False
