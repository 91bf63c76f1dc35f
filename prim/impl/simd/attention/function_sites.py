"""Walks a score or mask function over a tile that has the queries across the lanes."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from prim.codegen.elements.analysis import Function, Varies
from prim.codegen.elements.sites import Computed, Site, frontier
from prim.codegen.vector.control import loop
from prim.codegen.vector.pointer import Pointer
from prim.codegen.vector.value import Value, ValueLike
from prim.desc.data_type import DataType
from prim.impl.simd.attention.call import BLOCK, Call


class QueryIndices(NamedTuple):
    """Those of a block of queries."""

    batch: Value
    heads: Pointer
    queries: Pointer
    """Each row's, as s64."""
    count: Value  # type: ignore[assignment]


class _Hoisted(NamedTuple):
    """A node's values for all the keys of a tile, or for all its diagonals."""

    values: Pointer
    faults: Pointer | None
    is_bool: bool

    def at(self, index: ValueLike, step: int) -> Computed:
        value = (self.values + index).every(step).load()
        fault = (self.faults + index).every(step).load() if self.faults else None
        return Computed(value != 0 if self.is_bool else value, fault)


def diagonal_of(key: ValueLike, query: ValueLike) -> Value:
    """Its number within a tile. It rises with the query, so a vector of them is one load."""
    return BLOCK - 1 - key + query  # type: ignore[return-value]


class FunctionSites:
    """What varies with the key alone, or along diagonals alone, is computed once for a tile."""

    def __init__(
        self, call: Call, function: Function, indices: QueryIndices, roots: Sequence[int]
    ) -> None:
        """`roots` are the nodes that will be asked for."""
        self._call = call
        self._function = function
        self._indices = indices
        self._roots = roots
        self.diagonals: dict[int, _Hoisted] = {}

    def site(self, across: Varies, **leaves: Value) -> Site:
        leaves = {"batch": self._indices.batch, "head": self._indices.heads[0], **leaves}
        return Site(self._call.frame, self._function, self._call.vector.lanes, leaves, across)

    def of_queries(self, query: ValueLike) -> Site:
        integers = self._call.vector.of(DataType.s32)
        head, index = (
            table.cast(DataType.s64, integers).load(query) for table in self._indices[1:3]
        )
        return self.site(Varies.QUERY, head=head, query=index)

    def of_keys(self, first: Value, **leaves: Value) -> Site:
        return self.site(Varies.KEY, key=self._call.lane_numbers + first, **leaves)

    def cells(self, first_key: Value, keys: Value) -> Iterator[tuple[Value, Value, Site]]:
        """Loop over the tile's keys and vectors of queries, giving both and their site."""
        function, indices = self._function, self._indices
        facts = function.facts
        is_hoisted = [
            (each.varies == Varies.KEY and bool(node.arguments)) or (each.is_diagonal and is_dear)
            for node, each, is_dear in zip(
                function.program.nodes, facts, _are_dear(function), strict=True
            )
        ]
        hoisted = frontier(function, is_hoisted, self._roots)
        of_keys = self._hoist(
            [place for place in hoisted if not facts[place].is_diagonal],
            range_of=(0, keys),
            site_at=lambda key: self.of_keys(first_key + key),
        )
        first_query = indices.queries[0] - (BLOCK - 1)
        self.diagonals = self._hoist(
            [place for place in hoisted if facts[place].is_diagonal],
            range_of=(diagonal_of(keys - 1, 0), diagonal_of(0, indices.count)),
            site_at=lambda diagonal: self.site(
                Varies.QUERY,
                query=self._call.lane_numbers + (first_query + diagonal),
                key=first_key,
            ),
        )
        is_outer = [
            is_own or not each.varies & (Varies.KEY | Varies.SCORE)
            for each, is_own in zip(facts, is_hoisted, strict=True)
        ]
        for query in loop(0, indices.count, self._call.vector.lanes):
            outer = self.of_queries(query)
            for place in set(frontier(function, is_outer, self._roots)).difference(hoisted):
                outer[place]
            for key in loop(0, keys):
                known = {place: each.at(key, 0) for place, each in of_keys.items()}
                known |= {
                    p: each.at(diagonal_of(key, query), 1) for p, each in self.diagonals.items()
                }
                yield key, query, outer.extended(known, key=first_key + key)

    def _hoist(
        self,
        places: list[int],
        range_of: tuple[ValueLike, Value],
        site_at: Callable[[Value], Site],
    ) -> dict[int, _Hoisted]:
        found = {}
        lanes = self._call.vector.lanes
        room = 2 * BLOCK + lanes
        for index in loop(*range_of, lanes) if places else ():
            site = site_at(index)
            for place in places:
                value, fault = site[place]
                values = Pointer.stack(site.vector_of(place), room)
                values.store(index, value.to(values.vector.element))
                faults = None
                if fault is not None:
                    faults = Pointer.stack(self._call.vector.of(DataType.s32), room)
                    faults.store(index, fault)
                found[place] = _Hoisted(values, faults, self._function.program.nodes[place].is_bool)
        return found


def _are_dear(function: Function) -> list[bool]:
    """For each node, whether computing it costs more than loading it: all but a bare i - j do."""
    nodes = function.program.nodes
    return [
        node.op != "int_subtract" or any(nodes[each].arguments for each in node.arguments)
        for node in nodes
    ]
