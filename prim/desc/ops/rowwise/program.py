"""What a row function computes, as a graph of plain values."""

import enum
from typing import NamedTuple

REDUCTIONS = ("max", "min", "sum", "mean")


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

    @property
    def needs_elements(self) -> bool:
        """Whether an empty row is an error, as it is to NumPy's max and min."""
        return any(node.op in ("max", "min") for node in self.nodes)

    def is_per_element(self, result: int) -> bool:
        return self.nodes[self.results[result]].extent is Extent.ELEMENT

    def constant(self, place: int) -> float | None:
        """The node's value, if it is a constant."""
        node = self.nodes[place]
        return float.fromhex(node.label) if node.op == "constant" else None
