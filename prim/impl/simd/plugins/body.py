"""What a plugin's body is written against: the part of the row engine that is hard to misuse.

The body never sees a size, a layout or a scalar's value, so one plan can serve many calls.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from prim.codegen.rows.reductions import MAX, SUM, Reduction
from prim.codegen.vector.convert import Narrowing
from prim.codegen.vector.value import Value, ValueLike, as_value
from prim.desc.data_type import DataType

Term = Callable[["Step"], ValueLike]


class Variant(NamedTuple):
    """All that a body can learn of a problem while it is compiled."""

    inputs: tuple[tuple[str, DataType], ...]
    outputs: tuple[tuple[str, DataType], ...]
    options: tuple[tuple[str, Any], ...]
    scalars: tuple[str, ...]
    real: DataType
    """The type of the arithmetic."""


class Usage(NamedTuple):
    """The tensors that a body loads or writes."""

    by_element: tuple[str, ...]
    by_row: tuple[str, ...]


class Step:
    """Some elements of the rows, in one pass. A term gets one, and gives a value for each."""

    def __init__(self, rows: "Rows", walker_step: Any) -> None:
        self._rows = rows
        self._step = walker_step

    def load(self, name: str) -> Value:
        """The input's elements here, in the arithmetic type. A bool is 0 or 1."""
        if self._rows._use_input(name, self._rows._by_element) is DataType.bool:
            return self._step.is_true(name).to(self._rows._element, signed=False)
        return self._step.load(name)

    def __getitem__(self, per_row: Value) -> Value:
        """For each element here, its row's value, which was computed before the pass."""
        if isinstance(per_row, Value) and not per_row.lanes:
            return self._step.full(per_row)
        return self._step[self._rows._per_row("at[...]", per_row)]

    def _evaluate(self, term: Term) -> Value:
        if not callable(term):
            raise TypeError(f"expected a term, such as `lambda at: at.load('src')`, got {term!r}")
        like = self._step.full(0.0)
        return _shaped_as(like, term(self), "a term", "per element; spread one per row by at[...]")


class Rows:
    """A group of rows. `max`, `sum` and `write` are passes over their elements.

    A *per-row value* has a number for each row. A *term* is a function of a `Step`.
    """

    def __init__(self, walker: Any, variant: Variant) -> None:
        self._walker = walker
        self._variant = variant
        self._element = walker.vector.element
        self._by_element: set[str] = set()
        self._by_row: set[str] = set()
        self._is_in_pass = False
        self._is_writing = False

    @property
    def length(self) -> Value:
        """The number of elements in a row, as a run-time scalar."""
        return self._walker.length

    def scalar(self, name: str) -> Value:
        """A field that the class lists in `scalars`, as a run-time f64."""
        if name not in self._variant.scalars:
            raise TypeError(f"scalar: {name!r} must be a number, and listed in the class's scalars")
        return self._walker.number(f"scalar {name}")

    def option(self, name: str) -> Any:
        """Another field of the descriptor. The kernel is compiled for each of its values."""
        options = dict(self._variant.options)
        if name not in options:
            raise TypeError(
                f"option: expected one of {list(options)}, got {name!r}; a float may change "
                "from call to call, so list it in the class's scalars, and use rows.scalar"
            )
        return options[name]

    def type_of(self, name: str) -> DataType | None:
        """A tensor's data type, or None if this problem lacks it."""
        return dict(self._variant.inputs + self._variant.outputs).get(name)

    def load(self, name: str) -> Value:
        """An input that has one value for each row."""
        self._use_input(name, self._by_row)
        return self._walker.load(name)

    def max(self, term: Term) -> Value:
        """Each row's largest value of the term. A NaN may be lost."""
        return self._reduce(term, MAX)

    def sum(self, term: Term) -> Value:
        """Each row's sum of the term."""
        return self._reduce(term, SUM)

    def keep(self, term: Term) -> Term:
        """The same term, computed in the first pass that uses it and kept if there is room."""
        kept: Callable[[Any], Value] | None = None

        def compute(walker_step: Any) -> Value:
            return Step(self, walker_step)._evaluate(term)

        def value(at: Step) -> Value:
            nonlocal kept
            if kept is None:  # not sooner, since the walker fills it in the very next pass
                kept = compute if self._is_writing else self._walker.cached(compute)
            return kept(at._step)

        return value

    def write(self, **outputs: Term | Value | float) -> None:
        """The last pass. It takes every output: a term, or for one value a row, that value."""
        expected = [name for name, _ in self._variant.outputs]
        if sorted(outputs) != sorted(expected):
            raise TypeError(f"write: expected the outputs {expected}, got {list(outputs)}")
        terms = {name: each for name, each in outputs.items() if callable(each)}
        per_row = {n: self._per_row(n, each) for n, each in outputs.items() if n not in terms}
        self._by_element.update(terms)
        self._by_row.update(per_row)

        floats = {data_type for _, data_type in self._variant.inputs if data_type.is_float}
        narrowing = Narrowing.FROM_BF16 if floats == {DataType.bf16} else Narrowing.MAY_FLUSH

        def visit(walker_step: Any) -> None:
            for name, term in terms.items():
                walker_step.store(name, Step(self, walker_step)._evaluate(term), narrowing)

        with self._pass():
            self._is_writing = True
            for name, value in per_row.items():
                self._walker.store(name, value)
            if terms:
                self._walker.each(visit)

    def _reduce(self, term: Term, reduction: Reduction) -> Value:
        def terms(walker_step: Any) -> list[Value]:
            return [Step(self, walker_step)._evaluate(term)]

        with self._pass():
            (result,) = self._walker.reduce(terms, [reduction])
        return result

    @contextlib.contextmanager
    def _pass(self) -> Iterator[None]:
        if self._is_in_pass:
            raise TypeError("a term cannot start a pass: reduce first, and use at[...] in the term")
        if self._is_writing:
            raise TypeError("rows.write must be the last pass")
        self._is_in_pass = True
        yield
        self._is_in_pass = False

    def _use_input(self, name: str, used: set[str]) -> DataType:
        inputs = dict(self._variant.inputs)
        if name not in inputs:
            raise TypeError(f"load: expected one of the inputs {list(inputs)}, got {name!r}")
        used.add(name)
        return inputs[name]

    def _per_row(self, what: str, value: Any) -> Value:
        return _shaped_as(self._walker.full(0.0), value, what, "per row")


def _shaped_as(like: Value, value: Any, what: str, expected: str) -> Value:
    """A scalar is repeated. A vector must be of the same kind."""
    if isinstance(value, Value | float | int):
        given = as_value(value)
        if not given.lanes:
            return like.like(value)
        if (given.lanes, given.element) == (like.lanes, like.element):
            return given
    raise TypeError(f"{what}: got {value!r}, but expected a float {expected}")


def run_body(body: Callable[[Rows], None], walker: Any, variant: Variant) -> Usage:
    """Emit the body for one group of the walker's rows."""
    rows = Rows(walker, variant)
    body(rows)
    if not rows._is_writing:
        raise TypeError("the body must end with rows.write")
    if both := rows._by_element & rows._by_row:
        raise TypeError(f"{min(both)} is loaded both per element and per row")
    return Usage(tuple(sorted(rows._by_element)), tuple(sorted(rows._by_row)))
