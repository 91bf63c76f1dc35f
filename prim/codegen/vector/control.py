"""Run-time loops, branches and variables. Python's own `for` and `if` act at compile time."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from prim.codegen.vector.carried import refusing_carried_values
from prim.codegen.vector.emitter import I64, builder, current
from prim.codegen.vector.value import (
    Value,
    ValueLike,
    as_scalar,
    as_value,
    check_condition,
    maximum,
    minimum,
)


class Var:
    """A Value that a loop or a branch may change. The `initial` one fixes its type."""

    def __init__(self, initial: ValueLike) -> None:
        self._first = as_value(initial)
        self._slots = [current().allocate(part.type) for part in self._first.parts]
        self.value = self._first

    @property
    def value(self) -> Value:
        """What it holds here. Assigning another type raises TypeError."""
        part_type = self._first.parts[0].type
        return Value(*(builder().load(slot, typ=part_type) for slot in self._slots))

    @value.setter
    def value(self, new: Value) -> None:
        parts = self.value.like(new).parts
        if parts[0].type != self._first.parts[0].type or len(parts) != len(self._slots):
            raise TypeError(f"cannot assign {new} to a Var that holds {self._first}")
        for part, slot in zip(parts, self._slots, strict=True):
            builder().store(part, slot)


def loop(start: ValueLike, stop: ValueLike, step: ValueLike = 1) -> Iterator[Value]:
    """`range(start, stop, step)` at run time, for a positive step.

    The body is run once, to emit it, and must not `break`.
    """
    b = builder()
    if not isinstance(step, Value) and step < 1:
        raise ValueError(f"loop: expected a step of at least 1, got {step}")
    first, last, stride = (as_scalar("loop", bound).to(I64) for bound in (start, stop, step))
    before = b.block
    body = b.append_basic_block()
    after = b.append_basic_block()
    b.cbranch((first < last).ir, body, after)
    b.position_at_end(body)
    index = b.phi(I64)
    index.add_incoming(first.ir, before)
    with refusing_carried_values():
        yield Value(index)
    following = Value(b.add(index, stride.ir, flags=["nsw"]))
    index.add_incoming(following.ir, b.block)
    b.cbranch((following < last).ir, body, after)
    b.position_at_end(after)


def loop_while(test: Callable[[], Value]) -> Iterator[None]:
    """`while test():` at run time. Use it as `for _ in loop_while(test):`."""
    b = builder()
    start, body, after = (b.append_basic_block() for _ in range(3))
    b.branch(start)
    b.position_at_end(start)
    b.cbranch(test().ir, body, after)
    b.position_at_end(body)
    yield
    b.branch(start)
    b.position_at_end(after)


def spans(first: Value, last: Value, size: Value) -> Iterator[tuple[Value, Value, Value]]:
    """Cut [first, last) at the multiples of `size`: each piece's number, and its range within."""
    for number in loop(first // size, (last + size - 1) // size):
        start = number * size
        yield number, maximum(first - start, 0), minimum(last - start, size)


@contextlib.contextmanager
def when(condition: Value, *, likely: bool | None = None) -> Iterator[None]:
    """`if` at run time, on a scalar condition. `likely` is a hint for the code's layout."""
    check_condition("when", condition)
    if condition.lanes:
        raise TypeError(f"when: expected a scalar, got {condition}: where() chooses lane by lane")
    with builder().if_then(condition.ir, likely):
        yield


def either(condition: Value, *, likely: bool | None = None) -> Any:
    """`with either(c) as (then, otherwise):`, followed by a `with` block for each."""
    return builder().if_else(condition.ir, likely)
