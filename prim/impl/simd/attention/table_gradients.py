"""The gradients of the tables that a score function reads.

Any score may add to any element. So a worker adds up a whole key head by itself, in f64, and the
heads then add to the outputs in their order. If a table's first indices are always the batch or the
head, a worker's sums cover only that part of it.
"""

from typing import NamedTuple

from prim.codegen.compiler.native import read_record
from prim.codegen.tiles.matrix import Matrix
from prim.codegen.vector.control import loop, when
from prim.codegen.vector.pointer import Pointer
from prim.codegen.vector.sweep import sweep
from prim.codegen.vector.value import Value, minimum, where
from prim.desc.data_type import DataType
from prim.impl.simd.attention.call import BLOCK, SEQUENCES, Call, Sequence
from prim.impl.simd.attention.function_sites import diagonal_of
from prim.impl.simd.attention.queries import Keys, Queries
from prim.impl.simd.attention.score_function import Gathered, ScoreFunction


class GradientLayout(NamedTuple):
    """The launch's value "gradient <table>". It counts elements of a row-major gradient."""

    slot: int
    size: int
    batch_step: int
    head_step: int
    """0 unless that index picks a part."""
    part: int
    """The size of a worker's sums."""


class _Sums:
    def __init__(self, call: Call, table: int) -> None:
        self.layout = read_record(GradientLayout, call.frame.table(f"gradient {table}"))
        wide = call.vector.of(DataType.f64)
        self.own = call.scratch(f"table_sums {table}", call.frame.worker, wide)
        self.output = call.frame.array(self.layout.slot, call.options.real, wide)


class TableGradients:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._sums = {table: _Sums(call, table) for table in call.options.diff_tables}

    def reset(self, with_outputs: Value) -> None:
        for sums in self._sums.values():
            _zero(sums.own, sums.layout.part)
            with when(with_outputs):
                _zero(sums.output, sums.layout.size)

    def add_to_outputs(self, sequence: Sequence, kv_head: Value) -> None:
        for sums in self._sums.values():
            layout = sums.layout
            start = sequence.index[SEQUENCES] * layout.batch_step
            start += kv_head * self._call.group * layout.head_step
            # An index beyond the table has added nothing.
            for index, count in sweep(sums.own.vector, minimum(layout.size - start, layout.part)):
                total = sums.output.load(start + index, count) + sums.own.load(index)
                sums.output.store(start + index, total, count)

    def add_tile(
        self, function: ScoreFunction, queries: Queries, keys: Keys, diff_scores: Matrix
    ) -> None:
        call = self._call
        lanes = call.vector.lanes
        for gathered in function.gathered:
            sums = self._sums[gathered.partial.table]
            own = sums.own + queries.head[0] % call.group * sums.layout.head_step
            terms = _terms(gathered, diff_scores, queries, keys)
            if gathered.places:
                for key in loop(0, keys.count):
                    _scatter(own, gathered.places.at(key), terms.at(key), queries.count)
                continue
            diagonals = Pointer.stack(call.vector, 2 * BLOCK + lanes)
            _zero(diagonals, 2 * BLOCK + lanes)
            # In this order a load matches a recent store exactly, and does not stall on it.
            for phase in loop(0, minimum(keys.count, lanes)):
                for key in loop(phase, keys.count, lanes):
                    for query in queries.vectors():
                        place = diagonals + diagonal_of(key, query)
                        place.store(0, place.load() + terms.at(key, query).load())
            first = diagonal_of(keys.count - 1, 0)
            places = function.sites.diagonals[gathered.partial.place].values + first
            _scatter(own, places, diagonals + first, keys.count + queries.count - 1)


def _terms(gathered: Gathered, diff_scores: Matrix, queries: Queries, keys: Keys) -> Matrix:
    """The gradients of the gathered values. They take the place of any derivatives."""
    if not gathered.derivatives:
        return diff_scores
    for key in loop(0, keys.count):
        for query in queries.vectors():
            gradient = diff_scores.at(key, query).load()
            place = gathered.derivatives.at(key, query)
            place.store(0, where(gradient == 0.0, 0.0, gradient * place.load()))
    return gathered.derivatives


def _scatter(sums: Pointer, places: Pointer, terms: Pointer, count: Value) -> None:
    for index in loop(0, count):
        sums[places[index]] += terms[index]


def _zero(values: Pointer, length: Value | int) -> None:
    for index, count in sweep(values.vector, length):
        values.store(index, 0.0, count)
