"""Applies NumPy's rules for types to the calls of a traced body."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from prim.desc.data_type import DataType
from prim.desc.ops.rowwise import value_types, vocabulary
from prim.desc.ops.rowwise.value_types import Held, ValueType
from prim.desc.rounding import cast

Symbol = Any
"""A `tracing.Symbol`. That module lies above this one, so the class cannot be named here."""


class CallTypes:
    """Gives each call's result its NumPy type. With `rounds`, it also rounds it to that type."""

    def __init__(self, graph: Any, rounds: bool) -> None:
        self._graph = graph
        self._rounds = rounds
        self._is_within_call = False

    @contextlib.contextmanager
    def within_call(self) -> Iterator[None]:
        """The steps that make up one call are not rounded."""
        before, self._is_within_call = self._is_within_call, True
        try:
            yield
        finally:
            self._is_within_call = before

    def cast(self, x: Symbol, dtype: np.dtype) -> Symbol:
        self._graph.casts = self._graph.reads_types = True
        number = self._graph.apply("positive", x) if x.node.is_bool else x
        return self.rounded(number, dtype).of_type(ValueType(dtype, dtype))

    def rounded(self, x: Symbol, held: Held) -> Symbol:
        data_type = value_types.float_type(held) if self._rounds else None
        if data_type is None or x.node.is_bool or x.node.op == f"to_{data_type}":
            return x
        if x.node.op == "constant" and not x.is_array:
            return self._graph.symbol(float(cast(np.array(float.fromhex(x.node.label)), data_type)))
        return self._graph.apply(f"to_{data_type}", x)

    def ufunc(self, ufunc: np.ufunc, operands: Sequence[Any]) -> Symbol:
        if self._is_within_call:
            return self._graph.ufunc(ufunc.__name__, *operands)
        symbols = [self._graph.symbol(each) for each in operands]
        result_type = self._result_type(ufunc, symbols)
        are_numbers = all(isinstance(each.type.held, type) for each in symbols)
        if are_numbers and ufunc.__name__ in value_types.OPERATORS:
            result_type = ValueType()
        elif self._rounds and len(symbols) == 2 and not ufunc.__name__.startswith("logical"):
            common = self._result_type(np.add, symbols).held  # NumPy converts the operands first
            symbols = [s if s.type.held is common else self.rounded(s, common) for s in symbols]
        with self.within_call():
            return self._finished(self._graph.ufunc(ufunc.__name__, *symbols), result_type)

    def function(self, function: Any, name: str, /, *arguments: Any, **options: Any) -> Any:
        """One of NumPy's functions, by the `name` that the body used for it."""
        own = vocabulary.FUNCTIONS[function.__name__]
        given = vocabulary.bind(name, own, *arguments, **options)
        if function in (np.round, np.around):  # NumPy rounds each of its steps too
            return own(**given)
        is_typed = function is np.astype or given.get("dtype") is not None
        if self._is_within_call or is_typed or function in (np.size, np.shape):
            with self.within_call():
                return own(**given)
        rule, operands = vocabulary.type_rule(function, given)
        result_type = self._result_type(rule, [self._graph.symbol(each) for each in operands])
        if function.__name__.endswith("_like"):  # it keeps an integer type too
            result_type = result_type._replace(shown=operands[0].type.shown)
        with self.within_call():
            return self._finished(own(**given), result_type)

    def _result_type(self, function: Any, operands: Sequence[Symbol]) -> ValueType:
        shown = value_types.shown_type(each.type.shown for each in operands)
        if not self._rounds:
            return ValueType(shown)
        return ValueType(shown, value_types.held_type(function, *(s.type.held for s in operands)))

    def _finished(self, result: Symbol, result_type: ValueType) -> Symbol:
        if result.node.is_bool:
            return result.of_type(ValueType(held=np.dtype(bool)))
        return self.rounded(result, result_type.held).of_type(result_type)

    def fused(
        self, x: Symbol, compute: Callable[[], Symbol], rule: Callable[[np.dtype], np.dtype]
    ) -> Symbol:
        held = rule((value_types.float_type(x.type.held) or DataType.f64).numpy)
        with self.within_call():
            return self._finished(
                compute(), ValueType(value_types.shown_type([x.type.shown]), held)
            )
