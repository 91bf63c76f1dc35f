"""Runs a row function on stand-ins for its arguments, and records what it does with them."""

import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsInt

import numpy as np

from prim.desc.errors import InvalidArguments
from prim.desc.float_mode import default_float_mode
from prim.desc.ops.rowwise import value_types, vocabulary
from prim.desc.ops.rowwise.call_types import CallTypes
from prim.desc.ops.rowwise.program import REDUCTIONS, Extent, Node, Program
from prim.desc.ops.rowwise.refusals import refuse, refusing
from prim.desc.ops.rowwise.value_types import RowValue, Types, ValueType

_ARITHMETIC = (
    *("add", "subtract", "multiply", "divide", "power", "negative", "positive", "absolute"),
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "tanh", "square", "erf", "expit"),
    *("maximum", "minimum", "clip_below", "clip_above", "rint", "xlogy"),
)
TESTS = (
    "less",
    "less_equal",
    "greater",
    "greater_equal",
    "equal",
    "not_equal",
    "isfinite",
    "isnan",
)
_LOGIC = {"bitwise_and": "&", "bitwise_or": "|", "invert": "~"}
# What NumPy makes of arithmetic when all the arguments are booleans.
_ON_BOOLEANS = {
    "add": "bitwise_or",
    "maximum": "bitwise_or",
    "clip_below": "bitwise_or",
    "multiply": "bitwise_and",
    "clip_above": "bitwise_and",
    "minimum": "bitwise_and",
}
_OPERATORS = {"floor_divide": "//", "remainder": "%", "bitwise_xor": "^"}


class Graph:
    array_type: type["Symbol"] | None = None
    """A subclass of Symbol to use in its place."""

    def __init__(self, types: Types, length: SupportsInt, rounds: bool) -> None:
        self.first_type = np.dtype(next(iter(types.values())))
        self._length = length
        self.reads_length = False
        self.reads_types = False
        self.casts = False
        self.typing = CallTypes(self, rounds)
        self.places: dict[Node, int] = {}  # equal nodes are one, so nothing is computed twice

    def add(self, node: Node, is_array: bool = False) -> "Symbol":
        """`is_array` tells an array of one element from a scalar."""
        self.places.setdefault(node, len(self.places))
        if is_array or node.extent is Extent.ELEMENT:
            return (self.array_type or Symbol)(self, node)
        return _Scalar(self, node)

    def length(self) -> int:
        self.reads_length = True
        return int(self._length)

    def symbol(self, value: Any) -> "Symbol":
        if isinstance(value, Symbol):
            if value.graph is not self:
                refuse("a value from an earlier run of a row function", "do not store its values")
            return value
        if value is None:
            refuse("computing with None", "pass the tensor, or test it with `is None`")
        if isinstance(value, np.ndarray | list | tuple) and np.ndim(value):
            refuse("an array that is not a parameter", "pass it as a positional argument")
        is_bool = np.asarray(value).dtype == bool
        if not (isinstance(value, numbers.Real) or np.asarray(value).dtype.kind in "fiub"):
            refuse(f"the value {value!r}", "expected a real number")
        constant = self.add(Node("constant", (), Extent.NUMBER, is_bool, float(value).hex()))
        return constant.of_type(value_types.constant_type(value))

    def apply(self, op: str, *operands: Any, is_bool: bool = False) -> "Symbol":
        nodes = [self.symbol(operand).node for operand in operands]
        extent = Extent.ROW if op in REDUCTIONS else max(node.extent for node in nodes)
        node = Node(op, tuple(self.places[node] for node in nodes), extent, is_bool)
        return self.add(node, is_array=op == "where" or any(map(_is_array, operands)))

    def spread(self, value: "Symbol") -> "Symbol":
        """A row that has this value in each element."""
        if value.is_row:
            return value.copy()
        node = Node("spread", (self.places[value.node],), Extent.ELEMENT, value.node.is_bool)
        return self.add(node).of_type(value.type)

    def reduce(self, op: str, x: "Symbol", keepdims: bool) -> "Symbol":
        node = x.node
        is_bool = node.is_bool and op in ("max", "min")
        if node.op == "spread" and op == "sum":  # it needs no pass
            repeated = self.add(list(self.places)[node.arguments[0]])
            node = (repeated * self.add(Node("length", (), Extent.NUMBER))).node
        elif x.is_row:
            node = self.apply(op, x, is_bool=is_bool).node
        elif node.is_bool and not is_bool:
            node = self.apply("positive", x).node
        return self.add(node, is_array=bool(keepdims) and _is_array(x))

    def are_bool(self, *operands: Any) -> bool:
        return all(self.symbol(operand).node.is_bool for operand in operands)

    def ufunc(self, name: str, *operands: Any) -> "Symbol":
        if name in vocabulary.UFUNCS:
            result = vocabulary.UFUNCS[name](*map(self.symbol, operands))
            return self.add(result.node, name != "matmul" and any(map(_is_array, operands)))
        if name == "absolute" and self.are_bool(*operands):
            return operands[0].copy()
        is_array_power = name == "power" and any(map(_is_array, operands))
        if is_array_power and not self.symbol(operands[1]).is_row:
            return self.apply("array_power", *operands)
        if self.are_bool(*operands):
            name = _ON_BOOLEANS.get(name, name)
        elif name in _LOGIC:
            refuse(f"{_LOGIC[name]} on numbers", "it is for comparisons and bool tensors")
        if name not in (*_ARITHMETIC, *TESTS, *_LOGIC):
            refuse(f"{_OPERATORS[name]} (np.{name})" if name in _OPERATORS else f"np.{name}")
        return self.apply(name, *operands, is_bool=name not in _ARITHMETIC)

    def program(self, returned: Any) -> Program:
        """The nodes that the results need, renumbered."""
        values = returned if isinstance(returned, tuple) else (returned,)
        if not values or any(value is None or isinstance(value, list | tuple) for value in values):
            raise InvalidArguments(
                f"rowwise: expected the function to return a value or a tuple of values, "
                f"got {returned!r}"
            )
        results = [self.places[self.symbol(value).node] for value in values]
        nodes = list(self.places)
        needed = set(results)
        for place in reversed(range(len(nodes))):
            if place in needed:
                needed.update(nodes[place].arguments)
        moved = {old: new for new, old in enumerate(sorted(needed))}
        kept = [
            nodes[old]._replace(arguments=tuple(moved[each] for each in nodes[old].arguments))
            for old in moved
        ]
        return Program(
            nodes=tuple(kept),
            results=tuple(moved[place] for place in results),
            returns_tuple=isinstance(returned, tuple),
            reads_length=self.reads_length,
            reads_types=self.reads_types,
            casts=self.casts,
        )


class Symbol(RowValue):
    """Stands for an array: a row, or one number that comes from it."""

    is_array = True

    def __init__(self, graph: Graph, node: Node) -> None:
        self.graph = graph
        self.node = node
        self.type = ValueType()

    def of_type(self, value_type: ValueType) -> "Symbol":
        """A copy that has this type."""
        copy = type(self)(self.graph, self.node)
        copy.type = value_type
        return copy

    def fused(
        self, compute: Callable[..., Any], *others: Any, result_type: Callable[[np.dtype], np.dtype]
    ) -> "Symbol":
        return self.graph.typing.fused(self, lambda: compute(self, *others), result_type)

    @property
    def is_row(self) -> bool:
        return self.node.extent is Extent.ELEMENT

    @property
    def ndim(self) -> int:
        return int(self.is_row)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.graph.length(),) if self.is_row else ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        if self.node.is_bool:
            return np.dtype(bool)
        self.graph.reads_types = True
        return self.graph.first_type if self.type.shown is None else self.type.shown

    def copy(self) -> "Symbol":
        return self.of_type(self.type)

    def __len__(self) -> int:
        if not self.is_row:
            refuse("len() of a single value", "take that of a row")
        return self.size

    def __round__(self, ndigits: int | None = None) -> "Symbol":
        return self.round(ndigits or 0)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__":
            refuse(f"np.{ufunc.__name__}.{method}")
        (out,) = options.pop("out", [None])[:1]
        if options or not isinstance(out, Symbol | None):
            refuse(f"{', '.join(options) or 'out'}= in np.{ufunc.__name__}")
        result = self.graph.typing.ufunc(ufunc, operands)
        return result if out is None else out._become(result, f"out= in np.{ufunc.__name__}")

    def _become(self, result: "Symbol", what: str) -> "Symbol":
        """Change in place, for every name that the array has, as `x -= 1` does."""
        if not _is_array(self):
            refuse(f"{what} into a scalar", "assign the result instead")
        if result.is_row != self.is_row:
            refuse(f"{what} between a row and a single value", "assign the result instead")
        if self.node.is_bool and not result.node.is_bool:
            refuse(f"{what} of numbers into booleans", "assign the result instead")
        if result.node.is_bool and not self.node.is_bool:
            result = self.graph.apply("positive", result)
        self.node = self.graph.typing.rounded(result, self.type.held).node
        return self

    def __array_function__(self, function: Any, _: Any, arguments: Any, options: Any) -> Any:
        name = function.__name__
        if name not in vocabulary.FUNCTIONS:
            refuse(f"np.{name}")
        if name == "where" and len(arguments) != 3:
            refuse("np.where without its three arguments")
        if arguments:
            arguments = self.graph.symbol(arguments[0]), *arguments[1:]
        for first in options.keys() & {"a", "x"}:
            options[first] = self.graph.symbol(options[first])
        return self.graph.typing.function(function, f"np.{name}", *arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in vocabulary.METHODS:
            refuse(f"the attribute .{name}")
        return functools.partial(self.graph.typing.function, getattr(np, name), name, self)

    __bool__ = refusing(
        "Python's `if` on data (as in and, or, not, while, and the built-in max and min)",
        "use np.where, & | ~, np.maximum and np.minimum",
    )
    __getitem__ = __setitem__ = refusing("indexing or slicing a row")
    __iter__ = refusing("iterating over a row, as the built-in sum, max and min do")
    __float__ = __int__ = __index__ = refusing("float(), int() or a function of `math` on data")
    __array__ = refusing("converting data to an array, as np.array and np.asarray do")

    def __repr__(self) -> str:
        return f"<traced {self.node.extent.name.lower()} value>"


class _Scalar(Symbol):
    """Stands for a NumPy scalar, which cannot change: `total += 1` makes a new one."""

    is_array = False

    def _not_in_place(self, _: Any) -> Any:
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = __iand__ = __ior__ = _not_in_place


def _is_array(value: Any) -> bool:
    return isinstance(value, Symbol) and value.is_array


def trace(
    function: Callable[..., Any],
    types: Types,
    number_names: Sequence[str],
    flags: Mapping[str, bool],
    length: SupportsInt,
) -> Program:
    """Only a body that casts has its values rounded, so such a one is run a second time."""

    def run(rounds: bool) -> Program:
        graph = Graph(types, length, rounds)
        rows: dict[str, Symbol | None] = dict.fromkeys(types)
        for name, value_type in value_types.tensor_types(types).items():
            node = Node("tensor", (), Extent.ELEMENT, value_type.shown == np.bool_, name)
            rows[name] = graph.add(node).of_type(value_type)
        given = {
            name: graph.add(Node("number", (), Extent.NUMBER, label=name)) for name in number_names
        }
        with default_float_mode():
            return graph.program(function(*rows.values(), **given, **flags))

    first, first_type = next(iter(types.items()))
    if np.dtype(first_type).kind in "iub":  # the first tensor is converted to floats
        types = {**types, first: np.dtype(np.float64)}
    program = run(rounds=False)
    return run(rounds=True) if program.casts else program
