"""Emits a traced program, pass by pass."""

import functools
from collections.abc import Sequence

from prim.codegen.programs.operations import OPERATIONS, as_number
from prim.codegen.rows.base import Rows, Step, Term
from prim.codegen.rows.kernel import row_kernel
from prim.codegen.rows.reductions import ANY_BITS, ANY_NAN, MAX, MIN, SUM
from prim.codegen.vector import maths
from prim.codegen.vector.emitter import F64
from prim.codegen.vector.value import Value, as_value, is_nan, where
from prim.desc.ops.rowwise.program import REDUCTIONS, Extent
from prim.impl.simd.rowwise.schedule import (
    SQUARE_ROOTS,
    RowwiseOptions,
    Schedule,
    result_name,
    schedule,
)

_REDUCTIONS = {"sum": [SUM], "mean": [SUM], "max": [MAX, ANY_NAN], "min": [MIN, ANY_NAN]}


@row_kernel(lambda options: schedule(options).passes, keeps_subnormals=True)
def evaluate(rows: Rows, options: RowwiseOptions) -> None:
    _Evaluation(rows, schedule(options)).run()


def _inverse_factors(divisor: Value, is_root: bool) -> list[Value]:
    """Multiplying by each in turn divides by a per-row value, several times faster."""
    if is_root:  # a square root has half the exponent, so its reciprocal is a normal number
        return [1.0 / divisor]
    # A power of two keeps the reciprocal of a huge or a tiny divisor in the normal range.
    small = where(abs(divisor) < 2.0**-100, divisor.like(2.0**64), 1.0)
    scale = where(abs(divisor) > 2.0**100, 2.0**-64, small)
    return [1.0 / (divisor * scale), scale]


class _Evaluation:
    """Numbers are f64 scalars. Per-row values are computed between the passes."""

    def __init__(self, rows: Rows, plan: Schedule) -> None:
        self._rows = rows
        self._plan = plan
        self._program = plan.program
        self._nodes = plan.program.nodes
        self._known: dict[int, Value] = {}
        """The numbers and the per-row values so far. A bool is 0 or 1."""
        self._inverses: dict[int, list[Value]] = {}
        self._kept: dict[int, Term] = {}
        self._in_step: dict[Step, dict[int, Value]] = {}

    def run(self) -> None:
        plan = self._plan
        for level, reductions in enumerate(plan.reductions):
            self._evaluate_between_passes(level)
            for place in sorted(plan.kept):
                if plan.kept[place] == level:
                    self._kept[place] = self._rows.cached(functools.partial(self._compute, place))
            is_last = level == plan.passes.number - 1
            self._reduce(reductions, stores=is_last)
        self._evaluate_between_passes(len(plan.reductions))
        for number, place in enumerate(self._program.results):
            if not self._program.is_per_element(number):
                self._rows.store(result_name(number), self._per_row(place))
        if plan.passes.writes:
            self._rows.each(self._store)

    def _evaluate_between_passes(self, level: int) -> None:
        for place in self._plan.at_level(level):
            node = self._nodes[place]
            if place in self._plan.by_reciprocal:
                divisor = node.arguments[1]
                if divisor not in self._inverses:
                    is_root = self._nodes[divisor].op in SQUARE_ROOTS
                    self._inverses[divisor] = _inverse_factors(self._known[divisor], is_root)
            elif node.extent is not Extent.ELEMENT and node.op not in REDUCTIONS:
                self._known[place] = self._between_passes(place)

    def _between_passes(self, place: int) -> Value:
        node = self._nodes[place]
        if node.op == "constant":
            return as_value(float.fromhex(node.label))
        if node.op == "length":
            return self._rows.length.to(F64)
        if node.op == "number":
            return self._rows.number(f"number {node.label}")
        if node.extent is Extent.NUMBER:
            one = as_value(1.0)
            arguments = [self._known[each] for each in node.arguments]
        else:
            one = self._rows.full(1.0)
            arguments = [self._per_row(each) for each in node.arguments]
        return as_number(self._apply(place, arguments, one), one)

    def _per_row(self, place: int) -> Value:
        value = self._known[place]
        return value if value.lanes else self._rows.full(value)

    def _reduce(self, places: Sequence[int], stores: bool) -> None:
        kinds = [_REDUCTIONS[self._nodes[place].op] for place in places]
        means = [place for place in places if place in self._plan.exact_means]

        def terms(at: Step) -> list[Value]:
            found = []
            for place, reductions in zip(places, kinds, strict=True):
                (argument,) = self._nodes[place].arguments
                found += [as_number(self._element(argument, at), at.full(1.0))] * len(reductions)
            for place in means:
                (argument,) = self._nodes[place].arguments
                x = as_number(self._element(argument, at), at.full(1.0))
                found += [x, (~x.bits).view(x.element)]
            if stores:
                self._store(at)
            return found

        reductions = [each for kind in kinds for each in kind] + [ANY_BITS] * 2 * len(means)
        results = iter(self._rows.reduce(terms, reductions))
        for place in places:
            self._known[place] = next(results)
            if self._nodes[place].op == "mean":
                self._known[place] /= self._rows.length.to(F64)
            elif self._nodes[place].op != "sum":
                any_nan = next(results)
                self._known[place] = where(is_nan(any_nan), any_nan, self._known[place])
        for place in means:
            ones, zeros = next(results), next(results)
            self._known[place] = where(ones.bits & zeros.bits == 0, ones, self._known[place])

    def _store(self, at: Step) -> None:
        for name, place in self._plan.stored.items():
            write = at.add if name in self._plan.summed else at.store
            write(name, as_number(self._element(place, at), at.full(1.0)))

    def _element(self, place: int, at: Step) -> Value:
        """Any node's value at a step, with all that it needs."""
        values = self._in_step.setdefault(at, {})
        for each in self._plan.needed_for([place], self._kept.keys() | values.keys()):
            if each in self._kept:
                values[each] = self._kept[each](at)
            elif each not in values:
                values[each] = self._compute(each, at)
        return values[place]

    def _compute(self, place: int, at: Step) -> Value:
        node = self._nodes[place]
        if node.extent is Extent.NUMBER:
            return at.full(self._known[place])
        if node.extent is Extent.ROW:
            return at[self._known[place]]
        if node.op == "tensor":
            return at.is_true(node.label) if node.is_bool else at.load(node.label)
        one = at.full(1.0)
        arguments = [self._element(each, at) for each in node.arguments]
        if place in self._plan.by_reciprocal:
            quotient = as_number(arguments[0], one)
            for factor in self._inverses[node.arguments[1]]:
                quotient = quotient * at[factor]
            return quotient
        if node.op == "exp" and self._is_below_maximum(*node.arguments):
            return maths.exp_nonpositive(arguments[0], keeps_subnormals=True)
        return self._apply(place, arguments, one)

    def _is_below_maximum(self, place: int) -> bool:
        """Whether the node is x - x.max(), whose exponential needs fewer precautions."""
        if self._nodes[place].op != "subtract":
            return False
        x, row_max = self._nodes[place].arguments
        if self._nodes[row_max].op == "detach":
            (row_max,) = self._nodes[row_max].arguments
        return self._nodes[row_max].op == "max" and self._nodes[row_max].arguments == (x,)

    def _apply(self, place: int, arguments: list[Value], one: Value) -> Value:
        node = self._nodes[place]
        if node.op in ("power", "array_power"):
            exponent = self._program.constant(node.arguments[1])
            if exponent is not None:
                return OPERATIONS[node.op].emit_on([arguments[0], exponent], one)
        return OPERATIONS[node.op].emit_on(arguments, one)
