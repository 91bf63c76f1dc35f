"""The forward pass for many queries, which lie across the lanes."""

import operator

from prim.codegen.compiler.frame import Frame
from prim.codegen.compiler.kernel import Kernel
from prim.codegen.tiles.copies import transpose
from prim.codegen.tiles.product import Add, Size
from prim.codegen.tiles.sharing import share_tasks
from prim.codegen.tiles.tensor import ROWS
from prim.codegen.vector.control import Var
from prim.codegen.vector.lanes import pairwise
from prim.codegen.vector.maths import exp_nonpositive
from prim.codegen.vector.value import Value, minimum, muladd, where
from prim.impl.simd.attention.call import BLOCK, HEADS, Call, Options, Sequence
from prim.impl.simd.attention.factors import KeyFactors
from prim.impl.simd.attention.queries import Keys, Place, Queries
from prim.impl.simd.attention.running import RunningSoftmax
from prim.impl.simd.attention.scores import QueriesAcross
from prim.impl.simd.attention.sequences import QueryBlocks, place_of, query_blocks

TILES = 9


@Kernel
def attend(frame: Frame, options: Options) -> None:
    call = Call(frame, options, TILES)
    blocks = QueryBlocks(call, "prefill")
    with call.multiplier.session():
        for task in share_tasks(blocks.count, frame.worker, call.workers, call.counter):
            following = blocks.find(minimum(task + 1, blocks.count - 1))
            _attend_block(
                call, _task_place(call, *blocks.find(task)), _task_place(call, *following)
            )


def _task_place(call: Call, sequence: Sequence, number: Value) -> Place:
    """Neighbouring tasks share their keys; or their part of the mask, if the heads share that."""
    blocks = query_blocks(call, sequence)
    kv_head = number // blocks
    block = number % blocks
    if mask := call.tensors.get("mask"):
        heads_take_turns = (mask.stride(HEADS) == 0) & (mask.stride(ROWS) != 0)
        kv_head = where(heads_take_turns, number % call.kv_heads, kv_head)
        block = where(heads_take_turns, number // call.kv_heads, block)
    # Late causal queries see the most, so they go first, and the threads end together.
    return place_of(call, sequence, kv_head, blocks - 1 - block)


def _attend_block(call: Call, place: Place, next_place: Place) -> None:
    queries = Queries(call, place)
    scores = QueriesAcross(call, queries)
    next_place.prefetch_first_keys(call, scores.prefetches)
    next_place.prefetch_rows(call, scores.prefetches, "query")
    place.prefetch_rows(call, scores.prefetches, "dst")
    softmax = RunningSoftmax(scores, BLOCK)
    value_tile = call.new_tile(call.value_size)
    values = KeyFactors(call, queries, "value", value_tile)
    for keys in queries.key_blocks(softmax.peaks):
        scores.compute(keys)
        _exponentiate(scores, softmax, keys)
        call.multiplier.multiply(
            values.columns(keys),
            call.packing.words(scores.tile),
            Size(call.value_size, queries.count, keys.count),
            Add(softmax.sums, column_factors=softmax.rescale),
            scores.prefetches,
        )
        softmax.end_block()
    softmax.end_keys()
    transpose(softmax.sums, value_tile, call.value_size, queries.count)
    softmax.write_results(value_tile)


def _exponentiate(scores: QueriesAcross, softmax: RunningSoftmax, keys: Keys) -> None:
    """Replace the scores by exp(score - row_max), as the second product's factor."""
    call = scores.call
    for query in scores.queries.vectors():
        old_max = softmax.row_max.load(query)
        row_max = scores.maximum(keys, query, old_max)
        total = Var(row_max.zeros())
        for key, weights in scores.exponentials(keys, query, row_max, is_bounded=True):
            total.value += pairwise(operator.add, weights.split())
            if softmax.dropout:
                is_kept = softmax.dropout.keeps_of_keys(keys.start + key, query)
                weights = where(is_kept, weights, 0.0)
            call.packing.store_down(scores.tile, key, query, weights)
        rescale = exp_nonpositive(old_max - row_max)
        softmax.row_max.store(query, row_max)
        softmax.rescale.store(query, rescale)
        softmax.row_sum.store(query, muladd(softmax.row_sum.load(query), rescale, total.value))
    call.packing.pad_down(scores.tile, keys.count, scores.queries.count)
