"""Runs a plugin's body once on stand-in rows, to learn its passes and to catch its mistakes.

The code that this emits is thrown away. In a real walk, per-row values and elements are vectors of
one type, so mixing them up would go unnoticed. Here their lanes differ in number.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from prim.codegen.rows.layout import Passes
from prim.codegen.vector.emitter import F64, I64, VOID, builder, emitting
from prim.codegen.vector.pointer import VectorType
from prim.codegen.vector.value import Value, ValueLike
from prim.desc.data_type import DataType
from prim.impl.simd.plugins.body import Rows, Usage, Variant, run_body

_ELEMENT_LANES = 3
_ROW_LANES = 5
_MIXING_ADVICE = "use a per-row value in a term as at[value], and elements only within their term"


class Script(NamedTuple):
    """What a body does with one variant. The kernel is compiled for this."""

    variant: Variant
    usage: Usage
    passes: Passes


@functools.lru_cache(1024)
def rehearse(body: Callable[[Rows], None], variant: Variant, _option_types: Any) -> Script:
    """The options' types are in the cache's key, since True equals 1."""
    function = ir.Function(ir.Module(), ir.FunctionType(VOID, [I64, F64]), "rehearsal")
    with emitting(function, "portable"):
        block = builder().block
        walker = _Walker(variant, *map(Value, function.args))
        try:
            usage = run_body(body, walker, variant)
        except TypeError as error:
            if all(f"<{lanes} x " in str(error) for lanes in (_ELEMENT_LANES, _ROW_LANES)):
                raise TypeError(f"rows and elements are mixed: {_MIXING_ADVICE}") from error
            raise
        if builder().block is not block or any(map(_depends_on_the_walk, block.instructions)):
            raise TypeError(
                "a body works lane by lane, without loop, when, Var, lane, sum_lanes or "
                "max_lanes: use where, rows.sum and rows.max"
            )
    written = [name for name, _ in variant.outputs if name in usage.by_element]
    # An output may be an input's memory, so it can hold a kept term only after the last load.
    keeps_in_output = written and walker.kept == 1 and not walker.loads_after_keeping
    passes = Passes(
        reductions=(1,) * walker.reductions,
        writes=bool(written),
        kept=walker.kept,
        keep_in=written[0] if keeps_in_output else "",
    )
    return Script(variant, usage, passes)


def _depends_on_the_walk(instruction: ir.Instruction) -> bool:
    """Whether it moves a value between lanes or between steps. A broadcast does neither."""
    if isinstance(instruction, ir.ShuffleVector):
        return any(pick.constant for pick in instruction.operands[2].constant)
    return isinstance(instruction, ir.ExtractElement | ir.StoreInstr)


class _Walker:
    """Stands in for `codegen.rows.base.Rows`."""

    def __init__(self, variant: Variant, length: Value, number: Value) -> None:
        self.vector = VectorType(variant.real, _ROW_LANES)
        self.length = length
        self._number = number
        self.reductions = 0
        self.kept = 0
        self.loads_after_keeping = False
        self._keeping_pass: int | None = None

    def number(self, name: str) -> Value:
        return self._number

    def full(self, scalar: ValueLike) -> Value:
        return self.vector.full(scalar)

    def load(self, name: str) -> Value:
        return self.full(self._number)

    def store(self, name: str, per_row: Value) -> None:
        """Nothing is run, so nothing is stored."""

    def reduce(self, terms: Callable[["_Step"], Any], reductions: Sequence[Any]) -> list[Value]:
        self.each(terms)
        self.reductions += 1
        return [self.full(self._number)]

    def each(self, visit: Callable[["_Step"], Any]) -> None:
        step = _Step(self.vector.data_type, len(builder().block.instructions))
        visit(step)
        if step.loads and self._keeping_pass not in (None, self.reductions):
            self.loads_after_keeping = True

    def cached(self, term: Callable[["_Step"], Value]) -> Callable[["_Step"], Value]:
        self.kept += 1
        self._keeping_pass = self.reductions
        uses: list[list[ir.Value]] = []

        def value(at: _Step) -> Value:
            # Rows that are too long to keep compute it again, which must give the same.
            apart = at.copy()
            result = term(apart)
            uses.append(apart.spread)
            if list(map(id, apart.spread)) != list(map(id, uses[0])):
                raise TypeError("a kept term uses a per-row value whose name is assigned again")
            return result

        return value


class _Step:
    """Stands in for `codegen.rows.base.Step`."""

    def __init__(self, real: DataType, start: int) -> None:
        self._vector = VectorType(real, _ELEMENT_LANES)
        self._start = start
        """Where its pass begins among the instructions."""
        self.loads = False
        self.spread: list[ir.Value] = []
        """The per-row values that it was asked for."""

    def copy(self) -> "_Step":
        """A step of the same pass, with records of its own."""
        return _Step(self._vector.data_type, self._start)

    def full(self, scalar: ValueLike) -> Value:
        return self._vector.full(scalar)

    def load(self, name: str) -> Value:
        self.loads = True
        return self.full(0.0)

    def is_true(self, name: str) -> Value:
        return self.load(name) != 0.0

    def store(self, name: str, x: Value, narrowing: Any) -> None:
        """Nothing is run, so nothing is stored."""

    def __getitem__(self, per_row: Value) -> Value:
        if any(each is per_row.ir for each in builder().block.instructions[self._start :]):
            raise TypeError("at[...]: compute the per-row value before the pass, outside the term")
        self.spread.append(per_row.ir)
        return self.full(0.0)
