"""What a row function computes, as a graph of plain values."""

import enum
from typing import NamedTuple

from prim.desc.data_type import DataType

REDUCTIONS = ("max", "min", "sum", "mean")
CASTS = {f"to_{each}": each for each in DataType if each.is_float}
"""The operations that round to a type. One to f64 makes the kernel compute in f64."""


class Extent(enum.IntEnum):
    """How much a value varies. An operation has the largest extent of its arguments."""

    NUMBER = 0
    ROW = 1
    ELEMENT = 2


class Node(NamedTuple):
    op: str
    """An operation, mostly by NumPy's name for it; or "tensor", "number", "constant", "length"."""
    arguments: tuple[int, ...]
    """The places of earlier nodes."""
    extent: Extent
    is_bool: bool = False
    label: str = ""
    """A parameter's name, or a constant in hexadecimal, which keeps -0.0 and NaN exact."""


class Program(NamedTuple):
    nodes: tuple[Node, ...]
    """Only those that a result depends on."""
    results: tuple[int, ...]
    returns_tuple: bool
    reads_length: bool = False
    """Whether it holds for one length of row only, which the function got as a Python integer."""
    reads_types: bool = False
    """Whether the function named a type, so that it would do something else on rows of f64."""
    casts: bool = False
    """Whether the function casts, so that each of its values is rounded to its NumPy type."""

    @property
    def needs_elements(self) -> bool:
        """Whether an empty row is an error, as it is to NumPy's max and min."""
        return any(node.op in ("max", "min") for node in self.nodes)

    def without_casts_to(self, real: DataType) -> "Program":
        """For a kernel that computes in this type. Numbers are f64 there, so their casts stay."""
        nodes: list[Node] = []
        moved: list[int] = []
        for node in self.nodes:
            arguments = tuple(moved[each] for each in node.arguments)
            if CASTS.get(node.op) is real and node.extent is not Extent.NUMBER:
                moved.append(arguments[0])
            else:
                moved.append(len(nodes))
                nodes.append(node._replace(arguments=arguments))
        return self._replace(nodes=tuple(nodes), results=tuple(moved[p] for p in self.results))

    def is_per_element(self, result: int) -> bool:
        return self.nodes[self.results[result]].extent is Extent.ELEMENT

    def constant(self, place: int) -> float | None:
        """The node's value, if it is a constant."""
        node = self.nodes[place]
        return float.fromhex(node.label) if node.op == "constant" else None
