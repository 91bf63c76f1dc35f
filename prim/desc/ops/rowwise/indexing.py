"""Extends the tracer for functions of one element: integer indices, and gathers from tables.

A node is an integer if its operation starts with "int_", unless it is a comparison. Where an
integer meets a float, "real_of" converts it.
"""

import functools
import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from prim.desc.data_type import data_type_of
from prim.desc.errors import InvalidArguments
from prim.desc.ops.rowwise.program import Extent, Node
from prim.desc.ops.rowwise.refusals import refuse, refusing
from prim.desc.ops.rowwise.tracing import TESTS, Graph, Symbol
from prim.desc.ops.rowwise.value_types import checked_cast_type

GATHERS = "gather", "int_gather"
"""Their arguments are the indices, and their label is the table's number."""
_ARITHMETIC = (
    *("add", "subtract", "multiply", "floor_divide", "remainder", "minimum", "maximum"),
    *("bitwise_and", "bitwise_or", "bitwise_xor"),
)
_COMPARISONS = frozenset(TESTS) - {"isfinite", "isnan"}
_FILLS = {"zeros_like": 0, "ones_like": 1}


def is_integer(node: Node) -> bool:
    return node.op.startswith("int_") and not node.is_bool


def _small_constant(what: str, x: Symbol) -> int:
    if x.node.op != "int_constant" or not 0 <= int(x.node.label) < 63:
        refuse(f"{what} on integers by anything but a number from 0 to 62", "multiply instead")
    return int(x.node.label)


_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("positive", "floor", "ceil", "rint", "trunc"), lambda x: x.copy()),
    "negative": lambda x: 0 - x,
    "invert": lambda x: -1 - x,
    "absolute": lambda x: np.maximum(x, 0 - x),
    "square": lambda x: x * x,
    "sign": lambda x: np.minimum(np.maximum(x, -1), 1),
    "clip_below": np.maximum,
    "clip_above": np.minimum,
    "left_shift": lambda x, y: x * 2 ** _small_constant("<<", y),
    "right_shift": lambda x, y: x // 2 ** _small_constant(">>", y),
}
"""NumPy's functions that are written in terms of the others."""


class Element(Symbol):
    """Stands for one float, integer or boolean."""

    graph: "IndexGraph"

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.int64) if is_integer(self.node) else super().dtype

    def astype(self, dtype: Any, *, copy: bool = True) -> Symbol:
        """A cast to a float type rounds this value alone, and one to f64 widens the whole body."""
        graph = self.graph
        dtype = np.dtype(dtype)
        if dtype == np.bool_:
            return self.copy() if self.node.is_bool else self != 0
        if dtype.kind == "i" and dtype.itemsize >= 4:
            return graph.as_integer(self).copy()
        return graph.apply(f"to_{data_type_of(checked_cast_type(dtype))}", self)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        name = function.__name__
        if name == "astype":
            return self.astype(*arguments[1:], **options)
        if is_integer(self.node) and not options and name in (*_FILLS, "full_like"):
            return self.graph.operate("int_add", self * 0, _FILLS.get(name, arguments[-1]))
        return super().__array_function__(function, types, arguments, options)

    __array__ = __index__ = refusing(
        "indexing anything but a NumPy array from outside the function, or converting a value,",
        "index an array that the function finds in a variable, an attribute or a container",
    )


class IndexGraph(Graph):
    array_type = Element

    def __init__(self, real: np.dtype) -> None:
        super().__init__({"score": real}, length=0, rounds=False)
        self.tables: list[Any] = []
        self._table_numbers: dict[Hashable, int] = {}

    def score(self) -> Symbol:
        return self.add(Node("tensor", (), Extent.ELEMENT, label="score"))

    def index(self, name: str) -> Symbol:
        return self.add(Node("int_index", (), Extent.ELEMENT, label=name))

    def length(self) -> int:
        refuse("the length or shape of a value", "the function gets one element")

    def reduce(self, op: str, x: Symbol, keepdims: bool) -> Symbol:
        refuse(f"the reduction {op}", "the function gets one element")

    def symbol(self, value: Any) -> Symbol:
        if isinstance(value, numbers.Integral) and not isinstance(value, bool):
            if not -(2**63) <= int(value) < 2**63:
                refuse(f"the integer {value}", "expected one that fits in 64 bits")
            return self.add(Node("int_constant", (), Extent.NUMBER, label=str(int(value))))
        if isinstance(value, np.ndarray):
            return self.gather(value, ())
        return super().symbol(value)

    def operate(self, op: str, *operands: Any, is_bool: bool = False, label: str = "") -> Symbol:
        """As `apply`, with the operands as they are."""
        places = tuple(self.places[self.symbol(each).node] for each in operands)
        return self.add(Node(op, places, Extent.ELEMENT, is_bool, label))

    def as_integer(self, value: Any) -> Symbol:
        """A float is truncated."""
        symbol = self.symbol(value)
        return symbol if is_integer(symbol.node) else self.operate("int_of", symbol)

    def as_real(self, value: Any) -> Symbol:
        symbol = self.symbol(value)
        if symbol.node.op == "int_constant":
            return self.symbol(float(symbol.node.label))
        return self.operate("real_of", symbol) if is_integer(symbol.node) else symbol

    def _are_integers(self, *operands: Any) -> bool:
        """Whether NumPy computes on them as integers."""
        nodes = [self.symbol(each).node for each in operands]
        return any(map(is_integer, nodes)) and all(is_integer(n) or n.is_bool for n in nodes)

    def apply(self, op: str, *operands: Any, is_bool: bool = False) -> Symbol:
        if op == "clip" and self._are_integers(*operands):
            x, low, high = operands
            return self.ufunc("minimum", self.ufunc("maximum", x, low), high)
        if op == "where" and self._are_integers(*operands[1:]):
            test = self.symbol(operands[0])
            branches = map(self.as_integer, operands[1:])
            return self.operate("int_where", test if test.node.is_bool else test != 0, *branches)
        return super().apply(op, *map(self.as_real, operands), is_bool=is_bool)

    def ufunc(self, name: str, *operands: Any) -> Symbol:
        if name == "bitwise_xor" and self.are_bool(*operands):
            return self.ufunc("logical_xor", *operands)
        if not self._are_integers(*operands):
            return super().ufunc(name, *operands)
        x, *others = integers = list(map(self.as_integer, operands))
        if name in _ON_INTEGERS:
            return _ON_INTEGERS[name](*integers)
        if name in _ARITHMETIC or name in _COMPARISONS:
            return self.operate(f"int_{name}", *integers, is_bool=name in _COMPARISONS)
        if (
            name == "power"
            and others[0].node.op == "int_constant"
            and others[0].node.label[0] != "-"
        ):
            return functools.reduce(np.multiply, [x] * _small_constant("**", *others), x * 0 + 1)
        return super().ufunc(name, *operands)

    def subscript(self, table: Any, indices: Sequence[Any]) -> Any:
        """table[indices]. With too few, the result takes the rest, as in table[head][j]."""
        if len(indices) < table.ndim:
            return _PartlyIndexed(self, table, indices)
        return self.gather(table, indices)

    def gather(self, table: Any, indices: Sequence[Any]) -> Symbol:
        if len(indices) != table.ndim:
            raise InvalidArguments(
                f"rowwise: expected {table.ndim} indices for the array of shape "
                f"{tuple(table.shape)}, got {len(indices)}"
            )
        for index in indices:
            if isinstance(index, slice) or index is None or not is_integer(self.symbol(index).node):
                refuse(f"the index {index!r}", "expected an integer for each dim")
        number = self._table_numbers.setdefault(self.identity_of(table), len(self.tables))
        if number == len(self.tables):
            self.tables.append(table)
        kind = self.kind_of(table)
        op = "int_gather" if kind in "iu" else "gather"
        return self.operate(op, *indices, is_bool=kind == "b", label=str(number))

    @staticmethod
    def identity_of(table: Any) -> Hashable:
        """Equal for all the views of the same elements."""
        return table.ctypes.data, table.shape, table.strides, table.dtype

    @staticmethod
    def kind_of(table: Any) -> str:
        """NumPy's letter for it."""
        return table.dtype.kind


class _PartlyIndexed:
    def __init__(self, graph: IndexGraph, table: Any, indices: Sequence[Any]) -> None:
        self._subscript = lambda more: graph.subscript(table, (*indices, *more))

    def __getitem__(self, index: Any) -> Any:
        return self._subscript(index if isinstance(index, tuple) else (index,))

    __array__ = __array_ufunc__ = refusing("a row of an array", "give an index for each dim")
