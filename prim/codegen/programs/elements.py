"""Runs and derives programs of one element, which may have integers and gathers."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from prim.codegen.programs.backward import Gradients, pass_back
from prim.codegen.programs.evaluation import Evaluation
from prim.codegen.programs.integers import INTEGER_OPERATIONS
from prim.codegen.programs.operations import OPERATIONS
from prim.desc.ops.rowwise.indexing import GATHERS, IndexGraph
from prim.desc.ops.rowwise.program import Node, Program

DECIDING = {"bitwise_and": False, "bitwise_or": True}
"""In a mask, an operand with this value settles the result, so a bad index in the other is moot."""


class OnArrays(Evaluation):
    """On NumPy arrays that broadcast together, in f64 and int64."""

    def __init__(
        self, program: Program, parameters: Mapping[str, Any], tables: Sequence[np.ndarray]
    ) -> None:
        self._tables = tables
        self._is_mask = "score" not in parameters
        self.faults: list[Any] = []
        """For each node: 0, or 1 + the number of a table that an index was outside on the way."""
        self.indices: dict[int, tuple[Any, ...]] = {}
        """What each gather read, with 0 for an index that was outside."""
        super().__init__(program, parameters)

    def _value(self, node: Node) -> Any:
        arguments = [self.values[place] for place in node.arguments]
        self.faults.append(self._inherited_fault(node))
        if node.op in GATHERS:
            return self._gather(node, arguments)
        if node.op in INTEGER_OPERATIONS:
            return INTEGER_OPERATIONS[node.op].evaluate(*arguments)
        if node.op == "int_index":
            return self._parameters[node.label]
        if node.op == "int_constant":
            return np.int64(node.label)
        if node.op == "int_of":
            return np.clip(np.nan_to_num(arguments[0] * 1.0), -(2**63), 2**63 - 1024).astype(
                np.int64
            )
        if node.op == "int_place":
            return 0
        if node.op in ("real_of", "spread"):
            return arguments[0] * 1.0
        return super()._value(node)

    def _inherited_fault(self, node: Node) -> Any:
        fault: Any = 0
        for place in node.arguments:
            fault = np.maximum(fault, self.faults[place])
        if self._is_mask and node.op in DECIDING:
            for place in node.arguments:
                decides = (self.values[place] == DECIDING[node.op]) & (self.faults[place] == 0)
                fault = np.where(decides, 0, fault)
        return fault

    def _gather(self, node: Node, indices: list[Any]) -> Any:
        table = self._tables[int(node.label)]
        is_inside: Any = True
        for index, extent in zip(indices, table.shape, strict=True):
            is_inside = is_inside & (index >= -extent) & (index < extent)
        self.faults[-1] = np.where(is_inside, self.faults[-1], int(node.label) + 1)
        safe = self.indices[len(self.values)] = tuple(np.where(is_inside, i, 0) for i in indices)
        found = table[safe] if table.size else np.zeros((), table.dtype)
        return found.astype(
            bool if node.is_bool else np.int64 if node.op == "int_gather" else float
        )


class Partial(NamedTuple):
    """The places of the nodes that give one gather's share of its table's gradient."""

    table: int
    gather: int
    place: int
    """The element's flat index."""
    derivative: int


class Derived(NamedTuple):
    """A program whose first result is the function's own, and whose second is its slope."""

    program: Program
    partials: tuple[Partial, ...]


class _OnSymbols(Evaluation):
    """A program's nodes, as values of a graph that can grow."""

    def __init__(self, program: Program, graph: IndexGraph) -> None:
        self._graph = graph
        super().__init__(program, {})

    def _value(self, node: Node) -> Any:
        return self._graph.add(node, is_array=True)


def derive(program: Program, tables: Collection[int]) -> Derived:
    """Add the derivatives by the score, and by each value that is read from these tables."""
    graph = IndexGraph(np.dtype(np.float64))
    values = _OnSymbols(program, graph)
    (result,) = program.results
    found: Gradients = {result: graph.symbol(1.0)}
    slope = 0.0
    gathers: list[Any] = []
    for place, node in reversed(list(enumerate(program.nodes))):
        if place not in found:
            continue
        if node.op in OPERATIONS:
            pass_back(values, place, found[place], found)
        elif node.op == "tensor":
            slope = found[place]
        elif node.op == "gather" and int(node.label) in tables:
            indices = [values.values[each] for each in node.arguments]
            flat = graph.operate("int_place", *indices, label=node.label)
            gathers += values.values[place], flat, found[place]
    derived = graph.program((values.values[result], slope, *gathers))
    triples = zip(*[iter(derived.results[2:])] * 3, strict=True)
    partials = [Partial(int(derived.nodes[each[0]].label), *each) for each in triples]
    return Derived(derived, tuple(partials))
