"""Lets several threads work on the same rows, each on a part of the axis."""

from typing import NamedTuple

from prim.codegen.compiler.frame import Frame
from prim.codegen.vector.control import Var, when
from prim.codegen.vector.value import Value, as_value


class Blocks(NamedTuple):
    first: Value
    last: Value
    """One past the end."""


class Share:
    """This thread's part in long rows that it may share with others.

    Each takes a *slice* of the rows' blocks. The kernel then runs once for each reduction (that
    run's *phase*), which leaves a partial result per block in scratch, and a last time to its end.
    Unshared rows are one slice, with the phase -1. Blocks merge in one order either way.
    """

    def __init__(self, frame: Frame, is_long: bool) -> None:
        self._frame = frame
        # For short rows these are constants, and all that depends on them folds away.
        self._slices = frame.integer("slices") if is_long else as_value(1)
        self._phase = frame.integer("phase") if is_long else as_value(-1)
        self._slice = frame.first % self._slices
        self.is_shared = self._phase >= 0
        self.is_last = self._slice == self._slices - 1
        self.area = frame.worker // self._slices
        """The scratch area. The threads of a group have the same."""
        self.first_group = frame.first // self._slices
        self.last_group = (frame.last - 1) // self._slices + 1

    def of(self, blocks: Value) -> Blocks:
        first = Var(0)
        last = Var(blocks)
        with when(self._slices > 1, likely=False):
            first.value = blocks * self._slice // self._slices
            last.value = blocks * (self._slice + 1) // self._slices
        return Blocks(first.value, last.value)

    def runs(self, pass_number: int) -> Value:
        """Whether this run makes the pass, rather than taking up its results."""
        return ~self.is_shared | (self._phase == pass_number)

    def stop_after(self, pass_number: int) -> None:
        with when(self._phase == pass_number):
            self._frame.stop()
