"""Divides uneven tasks between threads, through counters in scratch that start at 0."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator

import attrs

from prim.codegen.compiler.frame import Frame
from prim.codegen.compiler.native import call_on_words
from prim.codegen.vector.control import Var, loop, loop_while
from prim.codegen.vector.emitter import I64, builder
from prim.codegen.vector.pointer import Pointer
from prim.codegen.vector.value import Value, ValueLike, as_value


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

    def wait_for(self, least: Value, frame: Frame) -> None:
        for _ in loop_while(lambda: self.read() < least):
            give_way(frame)


class Turns:
    """Lets numbered tasks visit some rising places each, and each place in the tasks' order.

    A task publishes how far it has come, and never overtakes the one before it. So a place that it
    skips costs nothing. Tasks must start in order, and no more than `workers` run at once.
    """

    _PLACE_BITS = 30
    _ALL_PLACES = 2**_PLACE_BITS - 1

    def __init__(self, frame: Frame, words: Pointer, workers: Value) -> None:
        """`words` has room for `workers` + 1 counters, which the tasks reuse in a ring."""
        self._frame = frame
        self._words = words
        self._size = workers + 1

    def reset(self) -> None:
        for index in loop(0, self._size):
            self._words[index] = self._ALL_PLACES  # as if a task before the first had finished

    @contextlib.contextmanager
    def at(self, task: Value, place: ValueLike) -> Iterator[None]:
        """The block runs once every earlier task has passed the place."""
        self._progress(task).wait_for(task << self._PLACE_BITS | place + 1, self._frame)
        yield
        self._progress(task + 1).set((task + 1) << self._PLACE_BITS | place + 1)

    def finish(self, task: Value) -> None:
        with self.at(task, self._ALL_PLACES - 1):
            pass

    def wait_for_tasks(self, count: Value) -> None:
        self._progress(count).wait_for(count << self._PLACE_BITS | self._ALL_PLACES, self._frame)

    def _progress(self, count: Value) -> Counter:
        """`count`, and in the low bits how many places the first `count` tasks have all passed."""
        return Counter(self._words + count % self._size)


@functools.cache
def yield_address() -> int | None:
    """Of the system's function that `give_way` calls. A plan passes it as the value "yield"."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value


def give_way(frame: Frame) -> None:
    """In a loop that waits for another thread, which may need this very core to get on."""
    call_on_words(frame.integer("yield"))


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
