"""The walk along rows, with the passes of neighbouring groups in one loop.

A pass that only loads, or only stores, then hides behind one that fills the arithmetic units. In
each *turn*, pass 0 works on a new group, pass 1 on the group before, and so on.

The kernel's body is traced once for each pass. That trace takes the results of the earlier passes
from memory, where the earlier turns have left them, and is cut off when it reaches its own pass.
"""

import contextlib
from collections.abc import Sequence

from prim.impl.jit.frame import Frame
from prim.impl.rows.along import Along
from prim.impl.rows.base import Body, Patch, Terms, Visit
from prim.impl.rows.contract import Contract
from prim.impl.rows.group_passes import ReducingPass, WritingPass
from prim.impl.rows.layout import Passes, RowLayout
from prim.impl.rows.one_row import Row
from prim.impl.rows.reductions import Reduction
from prim.impl.rows.sweeps import sweep_together
from prim.impl.vector.control import loop
from prim.impl.vector.pointer import Pointer
from prim.impl.vector.value import Value, where


class Overlapped(Along):
    def __init__(self, frame: Frame, layout: RowLayout, passes: Passes) -> None:
        super().__init__(frame, layout, passes)
        self.depth = passes.number
        self._per_group = (passes.picks + sum(passes.reductions)) * layout.width * self.lanes
        self._carried = Pointer.stack(self.vector, self.depth * self._per_group)

    def carried(self, place: Value, which: int) -> Pointer:
        """Where a per-row value of a group in flight waits: its picks, and then its totals."""
        return self._carried + (place * self._per_group + which * self.layout.width * self.lanes)

    def walk(self, body: Body) -> None:
        for first, last in self.planes(self.groups_per_plane()):
            for turn in loop(first, last + self.depth - 1):
                views = [_View(self, n, turn - n, first, last) for n in range(self.depth)]
                for view in views:
                    with contextlib.suppress(_Reached):
                        body(view)
                self._run_passes(views)
                ending = _View(self, self.depth, turn - (self.depth - 1), first, last)
                body(ending)
        self.contract = ending.contract
        self.finish()

    def _run_passes(self, views: Sequence["_View"]) -> None:
        for view in views:
            if view.own_pass is None:  # the body ended early, which the contract will report
                view.contract.check_complete()
            view.start_pass()
        for number in loop(0, self.frame.integer("group")):
            sweeps = [view.own_pass.sweep(view.row(number)) for view in views if view.own_pass]
            sweep_together(sweeps)
            for sweep in sweeps:
                sweep.deliver()
        for view in views:
            view.carry_results()


class _Reached(Exception):
    """Ends the trace of a body at the pass that the trace is for."""


class _View(Along):
    """One group, as the trace for one pass sees it. Outside `first` to `last` it has no rows."""

    def __init__(
        self, walker: Overlapped, pass_number: int, group: Value, first: Value, last: Value
    ) -> None:
        vars(self).update(vars(walker))
        self.contract = Contract(walker.contract.declared)
        self.own_pass: ReducingPass | WritingPass | None = None
        self._walker = walker
        self._pass_number = pass_number
        self._place = (group + walker.depth) % walker.depth
        is_present = (group >= first) & (group < last)
        self.move_to(where(is_present, group, first))
        self.stop = where(is_present, self.stop, self.start)

    def row(self, number: Value) -> Row:
        first_slot = self._place * self.frame.integer("group")
        return Row(self, number, first_slot, present=number < self.stop - self.start)

    @property
    def _is_replaying(self) -> bool:
        return self.contract.passes_done < self._pass_number

    def _totals(self, count: int) -> list[Pointer]:
        first = self.contract.declared.picks + self.contract.totals_done
        return [self._walker.carried(self._place, first + which) for which in range(count)]

    def store(self, name: str, per_row: Value) -> None:
        if not self._is_replaying:
            super().store(name, per_row)

    def _pick_once(self, which: int, name: str, indices: Value) -> Value:
        carried = self._walker.carried(self._place, which)
        if not self._is_replaying:
            carried.store(0, self._pick(name, indices))
        return carried.load(parts=self.layout.width)

    def _reduce(self, terms: Terms, reductions: Sequence[Reduction]) -> list[Value]:
        if self._pass_number < self._walker.depth and not self._is_replaying:
            self.own_pass = ReducingPass(self, terms, reductions)
            raise _Reached
        return [total.load(parts=self.layout.width) for total in self._totals(len(reductions))]

    def _each(self, visit: Visit, patch: Patch | None) -> None:
        if self._pass_number < self._walker.depth and not self._is_replaying:
            self.own_pass = WritingPass(self, visit, patch)
            raise _Reached

    def carry_results(self) -> None:
        if isinstance(self.own_pass, ReducingPass):
            results = self.own_pass.results()
            for total, result in zip(self._totals(len(results)), results, strict=True):
                total.store(0, result)
