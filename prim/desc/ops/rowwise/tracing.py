"""Runs a row function on stand-ins for its arguments, and records what it does with them."""

import numbers
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from prim.desc.errors import InvalidArguments
from prim.desc.float_mode import default_float_mode
from prim.desc.ops.rowwise.program import REDUCTIONS, Extent, Node, Program

_ARITHMETIC = (
    *("add", "subtract", "multiply", "divide", "power", "negative", "positive", "absolute"),
    *("exp", "expm1", "log", "log1p", "sqrt", "tanh", "square", "maximum", "minimum"),
)
_TESTS = (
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
    "multiply": "bitwise_and",
    "minimum": "bitwise_and",
}
_OPERATORS = {"floor_divide": "//", "remainder": "%", "bitwise_xor": "^", "matmul": "@"}
_ALLOWED = (
    "a row function may use + - * / **, comparisons, & | ~, abs, np.exp expm1 log log1p sqrt tanh "
    "square maximum minimum where clip isfinite isnan, and max min sum mean"
)


def _refuse(what: str, advice: str = _ALLOWED) -> NoReturn:
    raise InvalidArguments(f"rowwise: {what} is not supported; {advice}")


def _refusing(what: str, advice: str = _ALLOWED) -> Callable[..., Any]:
    return lambda *_, **__: _refuse(what, advice)


class _Graph:
    def __init__(self) -> None:
        self.places: dict[Node, int] = {}  # equal nodes are one, so nothing is computed twice

    def add(self, node: Node, is_array: bool = False) -> "Symbol":
        """`is_array` tells an array of one element from a scalar."""
        self.places.setdefault(node, len(self.places))
        if is_array or node.extent is Extent.ELEMENT:
            return Symbol(self, node)
        return _Scalar(self, node)

    def symbol(self, value: Any) -> "Symbol":
        if isinstance(value, Symbol):
            if value.graph is not self:
                _refuse("a value from an earlier run of a row function", "do not store its values")
            return value
        if isinstance(value, np.ndarray | list | tuple) and np.ndim(value):
            _refuse("an array that is not a parameter", "pass it as a positional argument")
        is_bool = np.asarray(value).dtype == bool
        if not (isinstance(value, numbers.Real) or np.asarray(value).dtype.kind in "fiub"):
            _refuse(f"the value {value!r}", "expected a real number")
        return self.add(Node("constant", (), Extent.NUMBER, is_bool, float(value).hex()))

    def apply(self, op: str, *operands: Any, is_bool: bool = False) -> "Symbol":
        nodes = [self.symbol(operand).node for operand in operands]
        extent = Extent.ROW if op in REDUCTIONS else max(node.extent for node in nodes)
        node = Node(op, tuple(self.places[node] for node in nodes), extent, is_bool)
        return self.add(node, is_array=op == "where" or any(map(_is_array, operands)))

    def are_bool(self, *operands: Any) -> bool:
        return all(self.symbol(operand).node.is_bool for operand in operands)

    def ufunc(self, name: str, *operands: Any) -> "Symbol":
        if name == "absolute" and self.are_bool(*operands):
            return self.add(operands[0].node, _is_array(operands[0]))
        if name == "power" and any(map(_is_array, operands)):
            if self.symbol(operands[1]).node.extent is not Extent.ELEMENT:
                return self.apply("array_power", *operands)
        if self.are_bool(*operands):
            name = _ON_BOOLEANS.get(name, name)
        elif name in _LOGIC:
            _refuse(f"{_LOGIC[name]} on numbers", "it is for comparisons and bool tensors")
        if name not in (*_ARITHMETIC, *_TESTS, *_LOGIC):
            _refuse(f"{_OPERATORS[name]} (np.{name})" if name in _OPERATORS else f"np.{name}")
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
        return Program(tuple(kept), tuple(moved[r] for r in results), isinstance(returned, tuple))


class Symbol(NDArrayOperatorsMixin):
    """Stands for an array: a row, or one number that comes from it."""

    def __init__(self, graph: _Graph, node: Node) -> None:
        self.graph = graph
        self.node = node

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__":
            _refuse(f"np.{ufunc.__name__}.{method}")
        (out,) = options.pop("out", [None])[:1]
        if options or not isinstance(out, Symbol | None):
            _refuse(f"{', '.join(options) or 'out'}= in np.{ufunc.__name__}")
        result = self.graph.ufunc(ufunc.__name__, *operands)
        return result if out is None else out._become(result, f"out= in np.{ufunc.__name__}")

    def _become(self, result: "Symbol", what: str) -> "Symbol":
        """Change in place, for every name that the array has, as `x -= 1` does."""
        if not _is_array(self):
            _refuse(f"{what} into a scalar", "assign the result instead")
        if (result.node.extent is Extent.ELEMENT) != (self.node.extent is Extent.ELEMENT):
            _refuse(f"{what} between a row and a single value", "assign the result instead")
        if self.node.is_bool and not result.node.is_bool:
            _refuse(f"{what} of numbers into booleans", "assign the result instead")
        if result.node.is_bool and not self.node.is_bool:
            result = self.graph.apply("positive", result)
        self.node = result.node
        return self

    def __array_function__(self, function: Any, _: Any, arguments: Any, options: Any) -> Any:
        name = {"amax": "max", "amin": "min"}.get(function.__name__, function.__name__)
        if name == "where" and len(arguments) == 3:
            is_bool = self.graph.are_bool(*arguments[1:])
            return self.graph.apply("where", *arguments, is_bool=is_bool)
        if name not in (*REDUCTIONS, "clip"):
            _refuse(f"np.{name}" + (" without its three arguments" if name == "where" else ""))
        first, *others = arguments or [options.pop("a")]
        return getattr(self.graph.symbol(first), name)(*others, **options)

    def _reduce(self, name: str, axis: Any = None, *others: Any, **options: Any) -> "Symbol":
        keepdims = bool(options.pop("keepdims", False))
        if others or options:
            _refuse(f"{', '.join(options) or 'a second argument'} in {name}")
        if axis not in (None, 0, -1):
            _refuse(f"axis={axis!r} in {name}", "the function gets one row, which has one axis")
        node = self.node
        if node.extent is Extent.ELEMENT:
            node = self.graph.apply(name, self, is_bool=node.is_bool and name in ("max", "min")).node
        elif node.is_bool and name in ("sum", "mean"):
            node = self.graph.apply("positive", self).node
        return self.graph.add(node, is_array=keepdims and _is_array(self))

    def max(self, *arguments: Any, **options: Any) -> "Symbol":
        return self._reduce("max", *arguments, **options)

    def min(self, *arguments: Any, **options: Any) -> "Symbol":
        return self._reduce("min", *arguments, **options)

    def sum(self, *arguments: Any, **options: Any) -> "Symbol":
        return self._reduce("sum", *arguments, **options)

    def mean(self, *arguments: Any, **options: Any) -> "Symbol":
        return self._reduce("mean", *arguments, **options)

    def clip(self, a_min: Any = None, a_max: Any = None, **options: Any) -> "Symbol":
        low = options.pop("min", a_min)
        high = options.pop("max", a_max)
        if options:
            _refuse(f"{', '.join(options)} in clip")
        result = self.graph.add(self.node, _is_array(self))
        if low is not None:
            result = self.graph.ufunc("maximum", result, low)
        return result if high is None else self.graph.ufunc("minimum", result, high)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse(f"the attribute .{name}")

    __bool__ = _refusing(
        "Python's `if` on data (as in and, or, not, while, and the built-in max and min)",
        "use np.where, & | ~, np.maximum and np.minimum",
    )
    __getitem__ = __setitem__ = _refusing("indexing or slicing a row")
    __iter__ = _refusing("iterating over a row, as the built-in sum, max and min do")
    __len__ = _refusing("len()", "x.mean() divides by the row's length")
    __round__ = _refusing("round()")
    __float__ = __int__ = __index__ = _refusing("float(), int() or a function of `math` on data")
    __array__ = _refusing("converting data to an array, as np.array and np.asarray do")

    def __repr__(self) -> str:
        return f"<traced {self.node.extent.name.lower()} value>"


class _Scalar(Symbol):
    """Stands for a NumPy scalar, which cannot change: `total += 1` makes a new one."""

    def _not_in_place(self, _: Any) -> Any:
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = __iand__ = __ior__ = _not_in_place


def _is_array(value: Any) -> bool:
    return type(value) is Symbol


def trace(
    function: Callable[..., Any],
    tensors: Sequence[str],
    bool_tensors: Collection[str],
    number_names: Sequence[str],
) -> Program:
    graph = _Graph()
    rows = [
        graph.add(Node("tensor", (), Extent.ELEMENT, name in bool_tensors, name))
        for name in tensors
    ]
    given = {
        name: graph.add(Node("number", (), Extent.NUMBER, label=name)) for name in number_names
    }
    with default_float_mode():
        return graph.program(function(*rows, **given))
