"""The forward pass for few queries, as in decoding, where reading the cache takes the time.

A group's heads share each read. If there are few groups, their keys are cut into pieces for the
threads. The cuts depend on the sizes alone, and so the result does not depend on the threads.
"""

import operator

from prim.codegen.compiler.frame import Frame
from prim.codegen.compiler.kernel import Kernel
from prim.codegen.tiles.multipliers import MULTIPLY_ADD
from prim.codegen.tiles.packing import Packing
from prim.codegen.tiles.prefetch import Streaming
from prim.codegen.tiles.product import Add, Size
from prim.codegen.tiles.sharing import Counter, share_tasks
from prim.codegen.vector.control import Var, loop, when
from prim.codegen.vector.lanes import max_lanes, sum_lanes
from prim.codegen.vector.maths import exp_nonpositive
from prim.codegen.vector.value import (
    Value,
    as_value,
    maximum,
    minimum,
    muladd,
    quick_maximum,
    where,
)
from prim.impl.simd.attention.call import Call, Options
from prim.impl.simd.attention.queries import Keys, Queries
from prim.impl.simd.attention.running import RunningSoftmax
from prim.impl.simd.attention.scores import KeysAcross
from prim.impl.simd.attention.sequences import QueryBlocks, place_of, query_blocks

TILES = 9
MOST_PIECES = 64
"""Of all the groups together. Each has a slot in scratch for its partial results."""
_LEAST_KEYS_IN_A_PIECE = 512


@Kernel
def attend(frame: Frame, options: Options) -> None:
    call = Call(frame, options, TILES)
    blocks = QueryBlocks(call, "decode")
    worthwhile = call.most_visible.read() // _LEAST_KEYS_IN_A_PIECE
    pieces = maximum(minimum(as_value(MOST_PIECES) // maximum(blocks.count, 1), worthwhile), 1)

    def counter(worker: Value) -> Counter:
        return call.counter(call.workers + worker)

    with call.multiplier.session():
        for task in share_tasks(blocks.count * pieces, frame.worker, call.workers, counter):
            _run_task(call, blocks, task, pieces)


def count_counters(workers: int) -> int:
    """One for each worker in prefill, the same in decoding, and one for each block that is cut."""
    return 2 * workers + MOST_PIECES // 2


def _run_task(call: Call, blocks: QueryBlocks, task: Value, pieces: Value) -> None:
    block = task // pieces
    sequence, number = blocks.find(block)
    per_head = query_blocks(call, sequence)
    place = place_of(call, sequence, number // per_head, number % per_head)
    queries = Queries(call, place)
    softmax = _attend_piece(call, queries, task % pieces, pieces)
    is_whole = Var(pieces == 1)
    with when(pieces > 1):
        _Piece(call, task).save(softmax, queries)
        is_whole.value = call.counter(2 * call.workers + block).take() == pieces - 1
        with when(is_whole.value):  # whoever finishes last merges the pieces, in their order
            softmax.reset()
            for piece in loop(block * pieces, (block + 1) * pieces):
                _Piece(call, piece).add_to(softmax, queries)
    with when(is_whole.value):
        softmax.write_results(softmax.sums)


def _attend_piece(call: Call, queries: Queries, piece: Value, pieces: Value) -> RunningSoftmax:
    scores = KeysAcross(call, queries)
    softmax = RunningSoftmax(scores, call.value_size)
    all_values = queries.matrix_of("value")
    value_tile = call.new_tile(call.value_size)
    # For so few rows, packing the values in pairs pays only beside the tile registers.
    multiplier = call.multiplier if call.multiplier.uses_tile_registers else MULTIPLY_ADD
    packing = multiplier.packing
    reads_in_place = multiplier is MULTIPLY_ADD and call.options.has_whole_vectors
    passes = multiplier.passes(queries.count)
    for keys in queries.key_blocks(softmax.peaks, piece, pieces):
        scores.compute(keys)
        _exponentiate(scores, softmax, keys, packing)
        values = all_values.starting_at(keys.start)
        following = Streaming(values.starting_at(keys.count), call.value_size, passes)
        if not (reads_in_place and values.has_contiguous_rows):
            values = packing.pack_down(values.at, value_tile, keys.count, call.value_size)
        multiplier.multiply(
            packing.words(scores.tile),
            values,
            Size(queries.count, call.value_size, keys.count),
            Add(softmax.sums, row_factors=softmax.rescale),
            following,
            has_few_rows=True,
        )
        softmax.end_block()
    softmax.end_keys()
    return softmax


def _exponentiate(
    scores: KeysAcross, softmax: RunningSoftmax, keys: Keys, packing: Packing
) -> None:
    """Replace the scores by exp(score - row_max), as the second product's factor."""
    vector = scores.call.vector
    for query in loop(0, scores.queries.count):
        row = scores.tile.at(query)
        old_max = vector.full(softmax.row_max[query])
        maxima = Var(old_max)
        for key in loop(0, keys.count, vector.lanes):
            maxima.value = quick_maximum(maxima.value, row.load(key))
        row_max = max_lanes(maxima.value)
        total = Var(row_max.zeros())
        for key in loop(0, keys.count, vector.lanes):
            weights = exp_nonpositive(row.load(key) - row_max)
            total.value += weights
            if softmax.dropout:
                indices = scores.call.lane_numbers + (keys.start + key)
                is_kept = softmax.dropout.keeps(indices, operator.itemgetter(query))
                weights = where(is_kept, weights, 0.0)
            packing.store_along(scores.tile, query, key, weights)
        rescale = exp_nonpositive(old_max - row_max).lane(0)
        softmax.row_max[query] = row_max.lane(0)
        softmax.rescale[query] = rescale
        softmax.row_sum[query] = muladd(
            softmax.row_sum[query], rescale, sum_lanes(total.value).lane(0)
        )
    packing.pad_along(scores.tile, scores.queries.count, keys.count)


class _Piece:
    """The partial results of one piece of the keys: for each query, its sums and maximum."""

    def __init__(self, call: Call, number: Value) -> None:
        self._call = call
        self._sums = call.scratch_tile("piece_sums", number, call.value_size)
        self._maxima = call.scratch("piece_maxima", number)
        self._totals = call.scratch("piece_totals", number)

    def save(self, softmax: RunningSoftmax, queries: Queries) -> None:
        for query in loop(0, queries.count):
            self._maxima[query] = softmax.row_max[query]
            self._totals[query] = softmax.row_sum[query]
            for column in loop(0, self._call.value_size, self._call.vector.lanes):
                self._sums.at(query).store(column, softmax.sums.at(query).load(column))

    def add_to(self, softmax: RunningSoftmax, queries: Queries) -> None:
        for query in loop(0, queries.count):
            row_max = maximum(softmax.row_max[query], self._maxima[query])
            rescale = exp_nonpositive(softmax.row_max[query] - row_max)
            weight = exp_nonpositive(self._maxima[query] - row_max)
            softmax.row_max[query] = row_max
            softmax.row_sum[query] = softmax.row_sum[query] * rescale + self._totals[query] * weight
            sums, own = softmax.sums.at(query), self._sums.at(query)
            for column in loop(0, self._call.value_size, self._call.vector.lanes):
                sums.store(column, sums.load(column) * rescale + own.load(column) * weight)
