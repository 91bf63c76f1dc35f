"""The score function, and in the backward pass its derivatives."""

from typing import NamedTuple

from prim.codegen.elements.sites import Site
from prim.codegen.programs.elements import Partial
from prim.codegen.tiles.matrix import Matrix
from prim.codegen.vector.control import Var
from prim.codegen.vector.value import Value, where
from prim.impl.simd.attention.call import Call
from prim.impl.simd.attention.function_sites import FunctionSites, QueryIndices


class Gathered(NamedTuple):
    """What one gather's gradient needs of a tile."""

    partial: Partial
    derivatives: Matrix | None
    """None if they are all 1."""
    places: Matrix | None
    """None if they are the same along each diagonal."""


class ScoreFunction:
    """For one block of queries."""

    def __init__(self, call: Call, indices: QueryIndices) -> None:
        assert call.options.score_mod
        function = call.options.score_mod
        program = function.program
        self._vector = call.vector
        self._count = indices.count
        results = self._results = program.results
        self.has_slope = len(results) > 1 and program.constant(results[1]) != 1.0
        self.fault_tile = call.new_integer_tile()
        """For each score, the bits of the tables that an index was outside."""
        self.faults = Var(self.fault_tile.first.vector.full(0))
        """Those of the latest tile, all together."""
        self.gathered = [
            Gathered(
                each,
                None if program.constant(each.derivative) == 1.0 else call.new_tile(),
                None if function.facts[each.place].is_diagonal else call.new_integer_tile(),
            )
            for each in call.options.partials
        ]
        roots = [
            *results[:2],
            *(p for each in call.options.partials for p in (each.place, each.derivative)),
        ]
        self.sites = FunctionSites(call, function, indices, roots)

    def apply(
        self, site: Site, score: Value, row: Value, column: Value
    ) -> tuple[Value, Value | None]:
        """For the vector at this place of a tile: the new scores, and any slopes that are not 1."""
        site = site.extended(score=score)
        results = self._results
        new, fault = site.real(results[0], score.element), site[results[0]].fault
        if self.sites.diagonals:  # along those, the padding lanes do not repeat the last query
            is_real = self._vector.first(self._count - column)
            new = where(is_real, new, 0.0)
            fault = None if fault is None else where(is_real, fault, 0)
        if fault is not None:
            new = where(fault != 0, 0.0, new)  # so that only a hidden key ends at -inf
            self.faults.value |= fault
            self.fault_tile.at(row, column).store(0, fault)
        for partial, derivatives, places in self.gathered:
            if derivatives:
                derivatives.at(row, column).store(0, site.real(partial.derivative, score.element))
            if places:
                places.at(row, column).store(0, site[partial.place].value)
        return new, site.real(results[1], score.element) if self.has_slope else None
