"""A block of queries, and the blocks of keys that it can see."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from prim.codegen.compiler.native import WORD
from prim.codegen.tiles.copies import RowFinder
from prim.codegen.tiles.matrix import Matrix, pieces, rounded_up
from prim.codegen.tiles.prefetch import PrefetchQueue
from prim.codegen.tiles.tensor import COLUMNS
from prim.codegen.vector.control import Var, loop, when
from prim.codegen.vector.emitter import I64
from prim.codegen.vector.pointer import Pointer
from prim.codegen.vector.value import Value, ValueLike, count_zeros, maximum, minimum, where
from prim.desc.data_type import DataType
from prim.impl.simd.attention.call import BLOCK, HEADS, SEQUENCES, Call, Sequence
from prim.impl.simd.attention.faint import FaintBlocks, Peaks
from prim.impl.simd.attention.function_sites import QueryIndices
from prim.impl.simd.attention.mask import MaskSummaries, Summary, within
from prim.impl.simd.attention.mask_function import MaskFunction


class Keys(NamedTuple):
    """Those of one block that some query sees, from the first to the last."""

    block: Value
    start: Value
    count: Value  # type: ignore[assignment]
    following: Value
    """How many keys after them the position rules leave, up to a block."""
    is_cut: Value
    """Whether the position rules hide some of them from some query."""
    is_masked: Value | None
    """Whether the mask changes any of their scores. None without a mask."""
    is_partial: Value | None
    """Whether the mask function has verdicts on them. None without one."""


class Place(NamedTuple):
    """Where a block of queries is, among the rows of `group` heads that share a key head."""

    sequence: Sequence
    first_head: Value
    group: Value
    block: Value

    def prefetch_rows(self, call: Call, prefetches: PrefetchQueue, *names: str) -> None:
        """Of tensors with a row for each query. Those of several heads lie too scattered."""
        first = self.block * BLOCK
        rows = where(self.group == 1, minimum(self.sequence.queries - first, BLOCK), 0)
        for name in names:
            matrix = call.matrix(name, self.sequence, self.first_head)
            prefetches.add(matrix.starting_at(first), rows, call.tensors[name].extent(COLUMNS))

    def prefetch_first_keys(self, call: Call, prefetches: PrefetchQueue) -> None:
        keys = call.matrix("key", self.sequence, self.first_head // call.group)
        prefetches.add(keys, minimum(self.sequence.length, BLOCK), call.head_size)


class Queries:
    """Up to BLOCK rows out of those of `group` heads, which share a key head.

    The heads take turns: row r is query r // group of head r % group. So a block spans few
    positions. The rows that pad it to whole vectors repeat the last.
    """

    def __init__(self, call: Call, place: Place) -> None:
        sequence, first_head, group, block = place
        self._call = call
        self.sequence = sequence
        self.kv_head = first_head // call.group
        self._first_row = block * BLOCK
        self.count = minimum(sequence.queries * group - self._first_row, BLOCK)
        self.padded = rounded_up(self.count, call.vector.lanes)
        self.query = Pointer.stack(WORD, BLOCK)
        self.head = Pointer.stack(WORD, BLOCK)
        self.first_key = call.new_table(DataType.s32)
        self.end_key = call.new_table(DataType.s32)
        length = sequence.length
        offset = call.query_offset(sequence)
        query = Var(self._first_row // group)
        head = Var(self._first_row % group)
        for row in loop(0, self.padded):
            self.query[row] = query.value
            self.head[row] = first_head + head.value
            position = query.value + offset
            with when(row < self.count - 1):  # counting on is much quicker than dividing
                is_last_head = head.value == group - 1
                query.value += is_last_head.to(I64)
                head.value = where(is_last_head, 0, head.value + 1)
            self.first_key[row] = minimum(maximum(position - call.left, 0), length)
            self.end_key[row] = minimum(maximum(position + call.right + 1, 0), length)
        self.mask_function = None
        if call.options.mask_mod:
            self.mask_function = MaskFunction(call, call.options.mask_mod, self.indices())

    def vectors(self) -> Iterator[Value]:
        """Loop over the first row of each vector of queries."""
        return loop(0, self.count, self._call.vector.lanes)

    def indices(self) -> QueryIndices:
        return QueryIndices(self.sequence.index[SEQUENCES], self.head, self.query, self.count)

    def rows_of(self, name: str) -> RowFinder:
        """Finds the block's rows in a tensor that has one for each query of each head."""
        matrix = self._call.matrix(name, self.sequence)
        head_step = self._call.tensors[name].stride(HEADS)
        return lambda row: matrix.moved(self.head[row] * head_step).at(self.query[row])

    def gather(self, name: str) -> Pointer:
        """A table of each row's one value in a tensor."""
        table = self._call.new_table()
        row_at = self.rows_of(name)
        for row in loop(0, self.padded):
            table[row] = row_at(row)[0]
        return table

    def matrix_of(self, name: str) -> Matrix:
        """The block's head of a tensor that has a row for each key."""
        return self._call.matrix(name, self.sequence, self.kv_head)

    def key_blocks(
        self, peaks: Peaks | None = None, piece: ValueLike = 0, all_pieces: ValueLike = 1
    ) -> Iterator[Keys]:
        """Loop over the blocks with a visible key, or over one piece of those."""
        last = self.count - 1
        lowest, highest = (each.to(I64) for each in (self.first_key[0], self.end_key[last]))
        first_block = lowest // BLOCK
        blocks = maximum(pieces(highest, BLOCK) - first_block, 0)
        first, end = (first_block + blocks * each // all_pieces for each in (piece, piece + 1))
        for block, summary in self._summarised(first, end, peaks):
            origin = block * BLOCK
            span = _Span(maximum(lowest - origin, 0), minimum(highest - origin, BLOCK))
            if summary:
                span.narrow_to(summary.visible)
            is_partial = _consult(self.mask_function, origin, span) if self.mask_function else None
            start, stop = span.start.value, span.stop.value
            with when(start < stop):
                yield Keys(
                    block,
                    origin + start,
                    stop - start,
                    following=minimum(highest - (origin + stop), BLOCK),
                    is_cut=(origin + start < self.first_key[last])
                    | (origin + stop > self.end_key[0]),
                    is_masked=span.has_any(summary.changed) if summary else None,
                    is_partial=is_partial,
                )

    def _summarised(
        self, first: Value, end: Value, peaks: Peaks | None
    ) -> Iterator[tuple[Value, Summary | None]]:
        call = self._call
        if "mask" not in call.tensors:
            return ((block, None) for block in loop(first, end))
        summaries = MaskSummaries(call, self.rows_of("mask"), self._first_row, self.count)
        if peaks is None or call.options.score_mod or call.options.mask_mod:
            return ((block, summaries.of(block)[0]) for block in loop(first, end))
        keys = self.matrix_of("key")
        faint = FaintBlocks(call, self.rows_of("query"), self.count, keys, self.sequence.length)
        return faint.leave_out(summaries, first, end, peaks)


class _Span:
    """The keys of a block from the first that may be visible to the last."""

    def __init__(self, start: Value, stop: Value) -> None:
        self.start = Var(start)
        self.stop = Var(stop)

    def narrow_to(self, bits: Value) -> None:
        """It must not be empty yet."""
        visible = within(bits, self.start.value, self.stop.value)
        self.start.value = count_zeros(visible, leading=False)
        self.stop.value = BLOCK - count_zeros(visible, leading=True)

    def has_any(self, bits: Value) -> Value:
        return within(bits, self.start.value, self.stop.value) != 0

    def if_any(self) -> contextlib.AbstractContextManager[None]:
        return when(self.start.value < self.stop.value)


def _consult(function: MaskFunction, origin: Value, span: _Span) -> Value:
    """Narrow the span to what the mask function leaves. Tells whether it had to be evaluated."""
    is_partial = Var(origin < 0)
    with span.if_any():
        summary = function.summary(origin)
        span.narrow_to(summary.visible)
        with span.if_any(), when(span.has_any(summary.changed)):
            is_partial.value = origin >= 0
            span.narrow_to(function.evaluate(origin, span.start.value, span.stop.value))
    return is_partial.value
