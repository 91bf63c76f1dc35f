"""Interval arithmetic: what a mask can give for each key, over a whole block of queries."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from prim.codegen.elements.analysis import Function, Varies
from prim.codegen.elements.sites import Site, frontier, merged
from prim.codegen.programs.elements import DECIDING
from prim.codegen.programs.integers import INTEGER_OPERATIONS
from prim.codegen.vector.control import Var
from prim.codegen.vector.emitter import I32
from prim.codegen.vector.lanes import across
from prim.codegen.vector.value import Value, is_nan, maximum, minimum

_DIRECTIONS = {
    **{op: each.directions for op, each in INTEGER_OPERATIONS.items()},
    "bitwise_and": (1, 1),
    "bitwise_or": (1, 1),
    "invert": (-1,),
}


class Bounds(NamedTuple):
    """A boolean's `low` says that it must be true, and its `high` that it may be."""

    low: Value
    high: Value
    is_unsure: Value
    """Where the two say nothing: after an operation that they cannot follow, or a bad index."""


def over_queries(function: Function, first: Site, sites: Iterator[Site]) -> dict[int, Bounds]:
    """The exact bounds of what varies with the query alone. `sites` loops over all the queries."""
    is_of_query = [facts.varies == Varies.QUERY for facts in function.facts]
    places = frontier(function, is_of_query, function.program.results)

    def as_numbers(site: Site, place: int) -> tuple[Value, Value]:
        value, fault = site[place]
        number = value.to(site.vector_of(place).element)
        is_unsure = is_nan(number) if fault is None else is_nan(number) | (fault != 0)
        return number, is_unsure.to(I32)

    states = {}
    for place in places:
        number, is_unsure = as_numbers(first, place)
        states[place] = Var(number), Var(number), Var(is_unsure)
    for site in sites:
        for place, (low, high, unsure) in states.items():
            number, is_unsure = as_numbers(site, place)
            low.value = minimum(low.value, number)
            high.value = maximum(high.value, number)
            unsure.value |= is_unsure
    found = {}
    for place, (low, high, unsure) in states.items():
        ends = [across(minimum, low.value), across(maximum, high.value)]
        if function.program.nodes[place].is_bool:
            ends = [end != 0 for end in ends]
        found[place] = Bounds(ends[0], ends[1], across(maximum, unsure.value) != 0)
    return found


class KeyBounds:
    """With one key in each lane of a site."""

    def __init__(self, site: Site, of_queries: Mapping[int, Bounds]) -> None:
        self._site = site
        self._function = site.function
        self._known = dict(of_queries)

    def __getitem__(self, place: int) -> Bounds:
        if place not in self._known:
            self._known[place] = self._bounds(place)
        return self._known[place]

    def _bounds(self, place: int) -> Bounds:
        if not self._function.facts[place].varies & Varies.QUERY:
            value, fault = self._site[place]
            zeros = self._site.vector_of(place).full(0)
            return Bounds(value, value, (zeros if fault is None else fault) != 0)
        node = self._function.program.nodes[place]
        arguments = [self[each] for each in node.arguments]
        is_unsure = merged(each.is_unsure for each in arguments)
        assert is_unsure is not None
        if node.op in DECIDING:
            for each in arguments:
                decides = each.low if DECIDING[node.op] else ~each.high
                is_unsure &= ~(decides & ~each.is_unsure)
        if not self._function.facts[place].may_wrap and (ends := self._ends(place, arguments)):
            return Bounds(*ends, is_unsure)
        # Any other operation is known only where each of its arguments has one value.
        value, fault = self._site.operate(place, [each.low for each in arguments])
        for each in arguments:
            is_unsure |= each.low != each.high
        return Bounds(value, value, is_unsure if fault is None else is_unsure | (fault != 0))

    def _ends(self, place: int, arguments: list[Bounds]) -> tuple[Value, Value] | None:
        program = self._function.program
        node = program.nodes[place]

        def at(*values: Value) -> Value:
            return self._site.operate(place, values).value

        directions = _DIRECTIONS.get(node.op)
        if node.op == "int_floor_divide":
            divisor = program.nodes[node.arguments[1]]
            directions = (1, 1) if divisor.op == "int_constant" and int(divisor.label) > 0 else None
        if directions:
            ordered = [each[:2][::way] for each, way in zip(arguments, directions, strict=True)]
            lows, highs = zip(*ordered, strict=True)
            return at(*lows), at(*highs)
        if node.op == "int_multiply":
            w, x, y, z = (
                at(left, right) for left in arguments[0][:2] for right in arguments[1][:2]
            )
            return minimum(minimum(w, x), minimum(y, z)), maximum(maximum(w, x), maximum(y, z))
        if node.op in ("int_equal", "int_not_equal"):
            left, right = arguments
            wide = self._site.vector_of(place).of("s64").element
            is_mixed = left.low.element != right.low.element
            a, b, c, d = (end.to(wide) if is_mixed else end for end in (*left[:2], *right[:2]))
            must, may = (b <= c) & (d <= a), (a <= d) & (c <= b)
            return (must, may) if node.op == "int_equal" else (~may, ~must)
        if node.op == "int_where":
            test, yes, no = arguments
            low = minimum(at(test.low, yes.low, no.low), at(test.high, yes.low, no.low))
            return low, maximum(at(test.low, yes.high, no.high), at(test.high, yes.high, no.high))
        return None
