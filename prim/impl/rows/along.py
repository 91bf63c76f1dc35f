"""Vectors run along each row."""

from collections.abc import Iterator, Sequence

from prim.impl.rows.base import Body, Patch, Rows, Terms, Visit
from prim.impl.rows.group_passes import ReducingPass, WritingPass
from prim.impl.rows.one_row import Row
from prim.impl.rows.reductions import Reduction
from prim.impl.rows.sweeps import sweep_together
from prim.impl.vector.control import loop, when
from prim.impl.vector.pointer import fence
from prim.impl.vector.value import Value, maximum, minimum


class Along(Rows):
    """A group's rows go through each pass one after another, and are reduced together.

    So the maths between two passes, such as a logarithm, runs once for a vector of rows.
    """

    def walk(self, body: Body) -> None:
        for first, last in self.planes(self.groups_per_plane()):
            for group in loop(first, last):
                self.move_to(group)
                body(self)
        self.finish()

    def groups_per_plane(self) -> Value:
        size = self.frame.integer("group")
        return (self.frame.integer("rows") + size - 1) // size

    def move_to(self, group: Value) -> None:
        size = self.frame.integer("group")
        self.start = group * size
        self.stop = minimum(self.start + size, self.frame.integer("rows"))

    def finish(self) -> None:
        self.contract.check_complete()
        if self.layout.streamed:
            fence()

    def _each_row(self) -> Iterator[Row]:
        self.start_pass()
        return (Row(self, number) for number in loop(0, self.stop - self.start))

    def _reduce(self, terms: Terms, reductions: Sequence[Reduction]) -> list[Value]:
        reducing = ReducingPass(self, terms, reductions)
        for row in self._each_row():
            sweep = reducing.sweep(row)
            with when(self.share.runs(self.contract.passes_done)):
                sweep_together([sweep])
            self.share.stop_after(self.contract.passes_done)
            sweep.deliver()
        return reducing.results()

    def _each(self, visit: Visit, patch: Patch | None) -> None:
        writing = WritingPass(self, visit, patch)
        for row in self._each_row():
            sweep = writing.sweep(row)
            sweep_together([sweep])
            sweep.deliver()

    def _pick(self, name: str, indices: Value) -> Value:
        found = self.buffer(self.tensors[name].data_type)
        for row in self._each_row():
            index = maximum(row.own(indices), 0)
            found.write(row.number, row.element(name, index).read(0, 0))
        return found.load(parts=self.layout.width)
