"""Puts a program's nodes into as few passes as its reductions allow."""

import functools
from collections.abc import Collection, Iterable
from typing import NamedTuple

from prim.codegen.programs.operations import OPERATIONS
from prim.codegen.rows.layout import Passes
from prim.desc.ops.rowwise.program import CASTS, REDUCTIONS, Extent, Program

SQUARE_ROOTS = ("sqrt", "norm_root")
_ROOTS = (*SQUARE_ROOTS, "power", "array_power")
_ROUNDINGS = ("rint", *CASTS)
_COST_BY_RECIPROCAL = 2
_WORTH_KEEPING = 5
_COST_OF_SOFTMAX = 12


class RowwiseOptions(NamedTuple):
    program: Program
    tables: tuple[str, ...]
    """The tensors that never share memory with an output."""
    summed: tuple[int, ...]
    """The results that are summed over rows."""


def result_name(number: int) -> str:
    return f"dst[{number}]"


def _cycles(op: str) -> int:
    return OPERATIONS[op].cost if op in OPERATIONS else 1


class Schedule:
    def __init__(self, options: RowwiseOptions) -> None:
        self.program = program = options.program
        self.summed = {result_name(number) for number in options.summed}
        self._tested = self._find_tested()
        self.by_reciprocal = self._find_reciprocal_divisions()
        self.exact_means = self._find_exact_means()
        self.levels: list[int] = []
        """For each node, how many passes must come before it is known."""
        self._costs: list[int] = []
        for place, node in enumerate(program.nodes):
            level = max((self.levels[each] for each in node.arguments), default=0)
            self.levels.append(level + 1 if node.op in REDUCTIONS else level)
            own_cost = _cycles(node.op) if node.arguments else 0
            if place in self.by_reciprocal:
                own_cost = _COST_BY_RECIPROCAL
            cost = own_cost + sum(self._costs[each] for each in set(node.arguments))
            self._costs.append(cost if node.extent is Extent.ELEMENT else 0)
        self.reductions = [
            [place for place in self.at_level(level) if program.nodes[place].op in REDUCTIONS]
            for level in range(1, max(self.levels) + 1)
        ]
        """For each reducing pass, the nodes that it gives."""
        self.stored = {
            result_name(number): place
            for number, place in enumerate(program.results)
            if program.is_per_element(number)
        }
        """The per-element results. All are stored in the last pass, as one may replace an input."""
        writes = any(self.levels[place] == len(self.reductions) for place in self.stored.values())
        roots = [[program.nodes[p].arguments[0] for p in places] for places in self.reductions]
        if writes:
            roots.append([])
        if roots:
            roots[-1] += self.stored.values()
        self.kept: dict[int, int] = {}
        """The nodes that are too costly to compute again, each with the pass that computes it."""
        self._choose_kept(roots)
        self.passes = Passes(
            reductions=tuple(sum(map(self._accumulators, places)) for places in self.reductions),
            writes=writes,
            kept=len(self.kept),
            keep_in=self._output_to_keep_in(roots, options.tables) if writes else "",
            cost=self._cost(roots),
        )

    def at_level(self, level: int) -> list[int]:
        return [place for place, own in enumerate(self.levels) if own == level]

    def needed_for(self, roots: Iterable[int], known: Collection[int] = ()) -> list[int]:
        """The nodes that a step evaluates, in order. It loads per-row values and `known` ones."""
        needed = set(roots)
        for place in range(max(needed, default=-1), -1, -1):
            node = self.program.nodes[place]
            if place in needed and node.extent is Extent.ELEMENT and place not in known:
                needed.update(node.arguments)
        return sorted(needed)

    def _find_tested(self) -> set[int]:
        """The nodes on which some boolean or rounded value depends."""
        tested: set[int] = set()
        for place, node in reversed(list(enumerate(self.program.nodes))):
            if node.is_bool or node.op in _ROUNDINGS or place in tested:
                tested.update(node.arguments)
            elif node.op == "where":
                tested.add(node.arguments[0])
        return tested

    def _find_reciprocal_divisions(self) -> set[int]:
        """The divisions of a row by a per-row value that may multiply by the reciprocal instead.

        The divisor must come from a sum, which has rounded it anyway, so x / x.max() stays exact.
        The quotient must not be compared or rounded, where its last place can decide.
        """
        nodes = self.program.nodes
        rounded: set[int] = set()
        found = set()
        for place, node in enumerate(nodes):
            if node.op in ("sum", "mean") or rounded.intersection(node.arguments):
                rounded.add(place)
            if node.op == "divide" and node.extent is Extent.ELEMENT:
                _, divisor = node.arguments
                if nodes[divisor].extent is Extent.ROW and divisor in rounded:
                    found.add(place)
        return found - self._tested

    def _find_exact_means(self) -> set[int]:
        """The means that must be exact for a constant row: all but those only used under a root."""
        nodes = self.program.nodes
        exposed = self._tested | set(self.program.results)
        for place, node in reversed(list(enumerate(nodes))):
            adds_number = node.op == "add" and nodes[node.arguments[1]].extent is Extent.NUMBER
            if node.op not in _ROOTS and (place in exposed or not adds_number):
                exposed.update(node.arguments)
        return {place for place in exposed if nodes[place].op == "mean"}

    def _accumulators(self, reduction: int) -> int:
        """Extra ones find NaNs for a max or min, and detect a constant row for a mean."""
        if reduction in self.exact_means:
            return 3
        return 2 if self.program.nodes[reduction].op in ("max", "min") else 1

    def _choose_kept(self, roots: list[list[int]]) -> None:
        first_pass: dict[int, int] = {}
        for number, own_roots in enumerate(roots):
            costly = {
                place
                for place in first_pass
                if self._costs[place] >= _WORTH_KEEPING and not self.program.nodes[place].is_bool
            }
            for place in self.needed_for(own_roots, costly):
                if place in costly:
                    self.kept[place] = first_pass[place]
                first_pass.setdefault(place, number)

    def _evaluated_in(self, number: int, roots: list[list[int]]) -> list[int]:
        """The per-element nodes that a pass computes."""
        known = [place for place, first in self.kept.items() if first < number]
        return [
            place
            for place in self.needed_for(roots[number], known)
            if self.program.nodes[place].extent is Extent.ELEMENT and place not in known
        ]

    def _output_to_keep_in(self, roots: list[list[int]], tables: Collection[str]) -> str:
        if len(self.kept) != 1:
            return ""
        (first,) = self.kept.values()
        for number in range(first + 1, len(roots)):
            for node in map(self.program.nodes.__getitem__, self._evaluated_in(number, roots)):
                if node.op == "tensor" and node.label not in tables:
                    return ""
        return next((name for name in self.stored if name not in self.summed), "")

    def _cost(self, roots: list[list[int]]) -> float:
        places = [place for n in range(len(roots)) for place in self._evaluated_in(n, roots)]
        cycles = sum(_cycles(self.program.nodes[place].op) for place in places)
        return max(cycles / _COST_OF_SOFTMAX, 0.25)


schedule = functools.lru_cache(256)(Schedule)
