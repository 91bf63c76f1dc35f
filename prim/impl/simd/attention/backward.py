"""The gradients of the queries, the keys and the values, in one pass over the scores.

A worker takes one key head, and adds up its gradients in scratch over all the blocks of queries
that use it. Once no head is left, it helps the others with their blocks. The blocks add to each
block of keys in turn, so the order of the sums does not depend on who computes them.
"""

import functools
from collections.abc import Iterator

from prim.codegen.compiler.frame import Frame
from prim.codegen.compiler.kernel import Kernel
from prim.codegen.compiler.native import WORD
from prim.codegen.tiles.copies import store_rows, transpose
from prim.codegen.tiles.matrix import Matrix
from prim.codegen.tiles.multipliers import MULTIPLY_ADD
from prim.codegen.tiles.product import Add, Size
from prim.codegen.tiles.sharing import Turns, give_way
from prim.codegen.vector.control import Var, loop, loop_while, when
from prim.codegen.vector.value import Value, ValueLike, as_value, maximum, minimum, where
from prim.impl.simd.attention.call import BLOCK, Call, Options, Sequence
from prim.impl.simd.attention.factors import KeyFactors
from prim.impl.simd.attention.queries import Place, Queries
from prim.impl.simd.attention.score_gradients import ScoreGradients
from prim.impl.simd.attention.scores import rows_at_once
from prim.impl.simd.attention.sequences import (
    place_of,
    query_blocks,
    sequence_at,
    sequence_count,
    sequence_of,
)
from prim.impl.simd.attention.table_gradients import TableGradients

TILES = 17
NEXT_HEAD, FINISHED_HEADS, FIRST_TICKETS = range(3)
"""The counters. A slot's tickets hold 1 + its head in the upper half, and a task in the lower."""


class _Slot:
    """The gradients of the key head that one worker has taken."""

    def __init__(self, call: Call, number: Value) -> None:
        self.tickets = call.counter(number + FIRST_TICKETS)
        self.diff_keys = call.scratch_tile("key_sums", number, call.head_size)
        self.diff_values = call.scratch_tile("value_sums", number, call.value_size)
        self.turns = Turns(call.frame, call.scratch("turns", number, WORD), call.workers)


class _Heads:
    """The key heads of all sequences. One that is broadcast serves the queries of several."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._own = call.leading.own(call.tensors["key"])
        self._sharing = call.leading.broadcast(call.tensors["key"])
        sequences = sequence_count(call) if call.options.is_ragged else self._own.volume()
        self.count = sequences * call.kv_heads

    def sequence(self, head: Value, sharer: ValueLike = 0) -> Sequence:
        call = self._call
        number = head // call.kv_heads
        if call.options.is_ragged:
            return sequence_of(call, number)
        index = call.first_index().advance(self._own, number)
        return sequence_at(call, index.advance(self._sharing, as_value(sharer)))

    def tasks(self, head: Value) -> Value:
        """How many blocks of queries use the head."""
        return self._sharing.volume() * query_blocks(self._call, self.sequence(head))

    def place(self, head: Value, task: Value) -> Place:
        call = self._call
        blocks = maximum(query_blocks(call, self.sequence(head)), 1)
        sequence = self.sequence(head, task // blocks)
        return place_of(call, sequence, head % call.kv_heads, task % blocks)

    def place_after(self, head: Value, task: Value) -> Place:
        """Where a worker that is on its own goes next."""
        is_last = task + 1 == self.tasks(head)
        next_head = minimum(head + 1, self.count - 1)
        return self.place(where(is_last, next_head, head), where(is_last, 0, task + 1))

    def open(self, slot: _Slot, head: Value) -> None:
        keys = self.sequence(head).keys
        slot.diff_keys.fill(0.0, keys, self._call.head_size)
        slot.diff_values.fill(0.0, keys, self._call.value_size)
        slot.turns.reset()
        slot.tickets.set((head + 1) << 32)

    def close(self, slot: _Slot, head: Value) -> None:
        call = self._call
        sequence = self.sequence(head)
        diff_key, diff_value = (
            call.matrix(name, sequence, head % call.kv_heads) for name in ("diff_key", "diff_value")
        )
        store_rows(slot.diff_keys, diff_key.at, sequence.keys, call.head_size, lambda _: call.scale)
        store_rows(slot.diff_values, diff_value.at, sequence.keys, call.value_size)


@Kernel
def differentiate(frame: Frame, options: Options) -> None:
    call = Call(frame, options, TILES)
    with call.multiplier.session():
        (_work_alone if options.diff_tables else _work_on_heads)(call)


def _work_alone(call: Call) -> None:
    """Nobody helps with a head, so that the tables' gradients are added up in one order."""
    heads = _Heads(call)
    tables = TableGradients(call)
    finished = call.counter(FINISHED_HEADS)
    for head in call.counter(NEXT_HEAD).take_while(heads.count.__gt__):
        slot = _Slot(call, where(heads.count <= call.workers, head, call.frame.worker))
        heads.open(slot, head)
        tables.reset(with_outputs=head == 0)
        for task in loop(0, heads.tasks(head)):
            _differentiate_block(call, heads, head, task, slot, tables)
        heads.close(slot, head)
        finished.wait_for(head, call.frame)
        tables.add_to_outputs(heads.sequence(head), head % call.kv_heads)
        finished.take()


def _work_on_heads(call: Call) -> None:
    heads = _Heads(call)
    finished = call.counter(FINISHED_HEADS)
    own_head = Var(-1)
    place = Var(call.frame.worker)
    for _ in loop_while(lambda: finished.read() < heads.count):
        with when(own_head.value < heads.count):
            own_head.value = call.counter(NEXT_HEAD).take()
        is_owner = own_head.value < heads.count
        own_place = where(heads.count <= call.workers, own_head.value, call.frame.worker)
        next_place = (place.value + 1) % minimum(heads.count, call.workers)
        place.value = where(is_owner, own_place, next_place)
        slot = _Slot(call, place.value)
        with when(is_owner):
            heads.open(slot, own_head.value)
        for head, task in _tasks(heads, slot):
            _differentiate_block(call, heads, head, task, slot, tables=None)
        with when(is_owner):
            slot.turns.wait_for_tasks(heads.tasks(own_head.value))
            heads.close(slot, own_head.value)
            finished.take()
        with when(~is_owner):
            give_way(call.frame)


def _tasks(heads: _Heads, slot: _Slot) -> Iterator[tuple[Value, Value]]:
    """Loop over the tasks of the slot's head that no other worker takes, each with that head."""

    def is_task(ticket: Value) -> Value:
        head = (ticket >> 32) - 1
        return (head >= 0) & (ticket & 0xFFFFFFFF < heads.tasks(maximum(head, 0)))

    with when(is_task(slot.tickets.read())):  # or a waiting worker would count on without end
        for ticket in slot.tickets.take_while(is_task):
            yield (ticket >> 32) - 1, ticket & 0xFFFFFFFF


def _differentiate_block(
    call: Call, heads: _Heads, head: Value, task: Value, slot: _Slot, tables: TableGradients | None
) -> None:
    place, next_place = heads.place(head, task), heads.place_after(head, task)
    queries = Queries(call, place)
    packing = call.packing
    gradients = ScoreGradients(call, queries)
    scores = gradients.scores
    next_place.prefetch_first_keys(call, scores.prefetches)
    next_place.prefetch_rows(call, scores.prefetches, "query", "dst", "diff_dst")
    place.prefetch_rows(call, scores.prefetches, "diff_query")
    multiply = functools.partial(call.multiplier.multiply, prefetcher=scores.prefetches)
    query_rows, diff_dst_rows = scores.query_rows, gradients.diff_dst_rows
    # Each product's second factor has the depth down its columns, and the first along its rows.
    weights, diff_products, diff_products_down = scores.tile, gradients.tile, gradients.tile
    if not packing.has_one_layout:
        query_rows = _packed_down(call, queries, "query", call.head_size)
        diff_dst_rows = _packed_down(call, queries, "diff_dst", call.value_size)
        weights, diff_products = call.new_tile(), call.new_tile()
    for tile in (weights, diff_products):
        packing.pad_along(tile, BLOCK, queries.count)
    head_tile = call.new_tile(call.head_size)
    key_factors = KeyFactors(call, queries, "key", head_tile)
    diff_queries = call.new_tile()
    diff_queries.fill(0.0, call.head_size, queries.count)
    diff_scores = tables and call.new_tile()
    for keys in queries.key_blocks(gradients.peaks):
        for step in gradients.steps(keys):
            terms = step.diff_scores
            if diff_scores:
                MULTIPLY_ADD.packing.store_along(diff_scores, step.key, step.query, terms)
            if scores.slopes:
                slopes = rows_at_once(scores.slopes, step.key, step.query)
                terms = where(terms == 0.0, 0.0, terms * slopes)
            packing.store_along(weights, step.key, step.query, step.weights)
            packing.store_along(diff_products, step.key, step.query, terms)
            if not packing.has_one_layout:
                packing.store_down(diff_products_down, step.key, step.query, terms)
        if tables and diff_scores and scores.function:
            tables.add_tile(scores.function, queries, keys, diff_scores)
        packing.pad_down(diff_products_down, keys.count, queries.count)
        multiply(
            key_factors.columns(keys, scores.key_rows),
            packing.words(diff_products_down),
            Size(call.head_size, queries.count, keys.count),
            Add(diff_queries),
        )
        with slot.turns.at(task, keys.block):
            multiply(
                packing.words(weights),
                diff_dst_rows,
                Size(keys.count, call.value_size, queries.count),
                Add(slot.diff_values.starting_at(keys.start)),
            )
            multiply(
                packing.words(diff_products),
                query_rows,
                Size(keys.count, call.head_size, queries.count),
                Add(slot.diff_keys.starting_at(keys.start)),
            )
    slot.turns.finish(task)
    transpose(diff_queries, head_tile, call.head_size, queries.count)
    diff_query = queries.rows_of("diff_query")
    store_rows(head_tile, diff_query, queries.count, call.head_size, lambda _: call.scale)


def _packed_down(call: Call, queries: Queries, name: str, size: Value) -> Matrix:
    return call.packing.pack_down(queries.rows_of(name), call.new_tile(size), queries.count, size)
