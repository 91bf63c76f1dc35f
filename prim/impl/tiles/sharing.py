"""Divides uneven tasks between threads, through counters in scratch that start at 0."""

from collections.abc import Callable, Iterator

import attrs

from prim.engine import isa
from prim.engine.tiers import TIERS, Family
from prim.impl.vector import x86
from prim.impl.vector.control import Var, loop, loop_while
from prim.impl.vector.emitter import I64, builder, current
from prim.impl.vector.pointer import Pointer
from prim.impl.vector.value import Value, ValueLike, as_value


@attrs.frozen(eq=False)
class Counter:
    """An s64 that threads share. Who sees a new value also sees what was written before it."""

    place: Pointer

    def read(self) -> Value:
        return Value(builder().load_atomic(self.place.address, "acquire", 8, typ=I64))

    def set(self, value: ValueLike) -> None:
        builder().atomic_rmw("xchg", self.place.address, as_value(value).ir, "release")

    def take(self) -> Value:
        """Add 1, and give what it was."""
        return Value(builder().atomic_rmw("add", self.place.address, I64(1), "acq_rel"))

    def take_while(self, test: Callable[[Value], Value]) -> Iterator[Value]:
        """Loop over the numbers that this thread takes, until one fails the test."""
        number = Var(self.take())
        for _ in loop_while(lambda: test(number.value)):
            yield number.value
            number.value = self.take()

    def wait_for(self, value: Value) -> None:
        for _ in loop_while(lambda: self.read() != value):
            pause()


def pause() -> None:
    if (TIERS[current().tier].family or isa.host_family()) is Family.X86:
        x86.pause()


def share_tasks(
    tasks: Value, worker: Value, workers: Value, counter_of: Callable[[Value], Counter]
) -> Iterator[Value]:
    """Loop over the tasks that fall to this worker.

    Each worker starts on a run of neighbouring tasks, which tend to share data. When its own are
    gone, it takes what is left of the others' runs.
    """
    for distance in loop(0, workers):
        owner = (worker + distance) % workers
        first = tasks * owner // workers
        count = tasks * (owner + 1) // workers - first
        for number in counter_of(owner).take_while(count.__gt__):
            yield first + number
