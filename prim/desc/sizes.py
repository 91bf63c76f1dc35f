"""Symbolic sizes, with which one plan serves every shape that its planner would treat alike.

Descriptors and planners take a `Size` wherever they take an int. It computes on an example's value,
and records the arithmetic in a `Trace`. Each comparison narrows the range that some size must lie
in for the outcome to be the same: a *guard*. A launch repeats the arithmetic in native code, on its
own dims and strides, and runs only if all the guards hold. So it passes every check that the
example passed.

Python's own `min` and `max` compare, and so add guards; `minimum` and `maximum` do not. Anything
that needs a real int, such as `range` or a hash, fixes the size at the example's value.
"""

import enum
import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple


class Operation(enum.IntEnum):
    ADD = 0
    SUBTRACT = 1
    MULTIPLY = 2
    DIVIDE = 3
    """It rounds down, and needs a positive divisor."""
    MINIMUM = 4
    MAXIMUM = 5


_FUNCTIONS: dict[Operation, Callable[[int, int], int]] = {
    Operation.ADD: operator.add,
    Operation.SUBTRACT: operator.sub,
    Operation.MULTIPLY: operator.mul,
    Operation.DIVIDE: operator.floordiv,
    Operation.MINIMUM: min,
    Operation.MAXIMUM: max,
}
_COMMUTATIVE = Operation.ADD, Operation.MULTIPLY, Operation.MINIMUM, Operation.MAXIMUM
_S64 = 2**63


class Formula(NamedTuple):
    operation: Operation
    left: Any
    right: Any


class TracedTensor(NamedTuple):
    itemsize: int
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    is_new: bool = False
    """If so, a launch computes the shape and strides, and allocates it. Otherwise it reads them."""


class Trace:
    def __init__(self) -> None:
        self.tensors: list[TracedTensor] = []
        """In a launch's order."""
        self.sizes: list[Size] = []
        """Each comes after those that it is computed from."""
        self._computed: dict[tuple[Any, ...], Size] = {}

    def given(self, itemsize: int, shape: Iterable[int], strides: Iterable[int]) -> TracedTensor:
        """The sizes of a tensor like this example. Its strides count elements."""
        return TracedTensor(
            itemsize,
            tuple([Size(self, extent, 0, _S64) for extent in shape]),
            tuple([Size(self, stride, -_S64, _S64) for stride in strides]),
        )

    def compute(self, operation: Operation, left: Any, right: Any) -> "Size":
        """The same formula always gives the same object."""
        operands = [(each.number,) if type(each) is Size else each for each in (left, right)]
        key = operation, frozenset(operands) if operation in _COMMUTATIVE else tuple(operands)
        if key not in self._computed:
            function = _FUNCTIONS[operation]
            # Each operation is monotonic in each operand, so its extremes lie at the corners.
            corners = [function(x, y) for x in _bounds(left) for y in _bounds(right)]
            value = function(example(left), example(right))
            formula = Formula(operation, left, right)
            self._computed[key] = Size(self, value, min(corners), max(corners), formula)
        return self._computed[key]


def _arithmetic(operation: Operation) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """An operator, and its reflection."""
    return lambda x, y: _apply(operation, x, y), lambda x, y: _apply(operation, y, x)


class Size:
    """An integer that is known only at launch."""

    __slots__ = ("formula", "high", "is_guarded", "low", "number", "same_as", "trace", "value")
    __array_ufunc__ = None

    def __init__(
        self, trace: Trace, value: int, low: int, high: int, formula: Formula | None = None
    ) -> None:
        self.trace = trace
        self.value = value
        self.low = low
        self.high = high
        self.formula = formula
        """None for a dim or a stride."""
        self.is_guarded = False
        self.same_as: Size | None = None
        """An earlier size that a guard has made equal to it."""
        self.number = len(trace.sizes)
        trace.sizes.append(self)

    def guard(self, low: float = -math.inf, high: float = math.inf) -> None:
        if low > self.low or high < self.high:
            self.low = int(max(self.low, low))
            self.high = int(min(self.high, high))
            self.is_guarded = True

    __add__, __radd__ = _arithmetic(Operation.ADD)
    __sub__, __rsub__ = _arithmetic(Operation.SUBTRACT)
    __mul__, __rmul__ = _arithmetic(Operation.MULTIPLY)
    __floordiv__, __rfloordiv__ = _arithmetic(Operation.DIVIDE)

    def __mod__(self, other: Any) -> Any:
        return _remainder(self, other)

    def __rmod__(self, other: Any) -> Any:
        return _remainder(other, self)

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return self if self.low >= 0 else maximum(self, -self)

    def __lt__(self, other: Any) -> bool:
        return _is_less(self, other)

    def __gt__(self, other: Any) -> bool:
        return _is_less(other, self)

    def __le__(self, other: Any) -> bool:
        return not _is_less(other, self)

    def __ge__(self, other: Any) -> bool:
        return not _is_less(self, other)

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Size | int) and _is_equal(self, other)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self.guard(self.value, self.value)
        return self.value

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return repr(self.value)


def minimum(*sizes: Any) -> Any:
    return functools.reduce(functools.partial(_apply, Operation.MINIMUM), sizes)


def maximum(*sizes: Any) -> Any:
    return functools.reduce(functools.partial(_apply, Operation.MAXIMUM), sizes)


def example(size: Any) -> Any:
    """The example's value, without a guard."""
    return size.value if type(size) is Size else size


def simplest(size: Any) -> Any:
    """What the guards so far make of it: an int, an earlier size, or itself."""
    while type(size) is Size:
        if size.low == size.high:
            return size.value
        if size.same_as is None:
            break
        size = size.same_as
    return size


def _bounds(size: Any) -> tuple[Any, Any]:
    return (size.low, size.high) if type(size) is Size else (size, size)


def _apply(operation: Operation, left: Any, right: Any) -> Any:
    if operation is Operation.DIVIDE and not right > 0:
        return int(left) // int(right)
    left, right = simplest(left), simplest(right)
    if type(left) is not Size and type(right) is not Size:
        return _FUNCTIONS[operation](left, right)
    if (known := _known_result(operation, left, right)) is not None:
        return known
    trace = (left if type(left) is Size else right).trace
    return simplest(trace.compute(operation, left, right))


def _known_result(operation: Operation, left: Any, right: Any) -> Any:
    """One of the operands, if that is always the result; else None."""
    if operation in (Operation.MINIMUM, Operation.MAXIMUM):
        for lesser, greater in ((left, right), (right, left)):
            if lesser is greater or _bounds(lesser)[1] <= _bounds(greater)[0]:
                return lesser if operation is Operation.MINIMUM else greater
        return None
    neutral = 0 if operation in (Operation.ADD, Operation.SUBTRACT) else 1
    if type(right) is not Size and right == neutral:
        return left
    if type(left) is not Size and left == neutral and operation in _COMMUTATIVE:
        return right
    return 0 if left is right and operation is Operation.SUBTRACT else None


def _remainder(left: Any, right: Any) -> Any:
    remainder = left - left // right * right
    if type(remainder) is Size and right > 0:
        remainder.low = max(remainder.low, 0)  # it holds anyway, so it needs no guard
    return remainder


def _is_less(left: Any, right: Any) -> bool:
    left, right = simplest(left), simplest(right)
    is_less = example(left) < example(right)
    if _bounds(left)[1] < _bounds(right)[0] or _bounds(left)[0] >= _bounds(right)[1]:
        return is_less
    if type(right) is not Size:
        limit = math.ceil(right)
        left.guard(high=limit - 1) if is_less else left.guard(low=limit)
    elif type(left) is not Size:
        limit = math.floor(left)
        right.guard(low=limit + 1) if is_less else right.guard(high=limit)
    elif left.number < right.number:  # in one order, so that all comparisons share the difference
        _is_less(left - right, 0)
    else:
        _is_less(0, right - left)
    return is_less


def _is_equal(left: Any, right: Any) -> bool:
    """If they differ, the guard also keeps which of them is less."""
    if example(left) != example(right):
        _is_less(*sorted((left, right), key=example))
        return False
    _is_less(left, right)
    _is_less(right, left)
    left, right = simplest(left), simplest(right)
    if type(left) is type(right) is Size and left is not right:
        earlier, later = sorted((left, right), key=operator.attrgetter("number"))
        later.same_as = earlier
    return True
