"""The forward pass for few queries, as in decoding, where reading the cache takes the time.

A group's heads share each read. If there are few groups, their keys are cut into pieces for the
threads. The cuts depend on the sizes alone, and so the result does not depend on the threads.
"""

import operator

from prim.impl.compiler.frame import Frame
from prim.impl.compiler.kernel import Kernel
from prim.impl.simd.attention.call import Call, Options
from prim.impl.simd.attention.queries import Keys, Place, Queries
from prim.impl.simd.attention.running import RunningSoftmax
from prim.impl.simd.attention.scores import KeysAcross
from prim.impl.tiles.packing import load_rows
from prim.impl.tiles.prefetch import Streaming
from prim.impl.tiles.product import Size, add_to, multiply, passes_of_few_rows
from prim.impl.tiles.sharing import share_tasks
from prim.impl.vector.control import Var, loop, when
from prim.impl.vector.emitter import I32
from prim.impl.vector.lanes import constants, max_lanes, sum_lanes
from prim.impl.vector.maths import exp_nonpositive
from prim.impl.vector.value import Value, as_value, maximum, minimum, muladd, quick_maximum, where

TILES = 7
MOST_PIECES = 64
"""Of all the groups together. Each has a slot in scratch for its partial results."""
_LEAST_KEYS_IN_A_PIECE = 512


@Kernel
def attend(frame: Frame, options: Options) -> None:
    call = Call(frame, options, TILES)
    blocks = call.sequences.volume() * call.kv_heads * call.query_blocks
    worthwhile = call.most_visible.read() // _LEAST_KEYS_IN_A_PIECE
    pieces = maximum(minimum(as_value(MOST_PIECES) // blocks, worthwhile), 1)
    for task in share_tasks(blocks * pieces, frame.worker, call.workers, call.counter):
        block = task // pieces
        group = block // call.query_blocks
        first_head = group % call.kv_heads * call.group
        sequence = call.sequence(group // call.kv_heads)
        queries = Queries(call, Place(sequence, first_head, call.group, block % call.query_blocks))
        softmax = _attend_piece(call, queries, task % pieces, pieces)
        is_whole = Var(pieces == 1)
        with when(pieces > 1):
            _Piece(call, task).save(softmax, queries)
            is_whole.value = call.counter(call.workers + block).take() == pieces - 1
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
    passes = passes_of_few_rows(queries.count)
    for keys in queries.key_blocks(piece, pieces):
        scores.compute(keys)
        _exponentiate(scores, softmax, keys)
        values = all_values.starting_at(keys.start)
        following = Streaming(values.starting_at(keys.count), call.value_size, passes)
        if not (call.options.has_whole_vectors and values.has_contiguous_rows):
            load_rows(values.at, value_tile, keys.count, call.value_size)
            values = value_tile
        size = Size(queries.count, call.value_size, keys.count)
        finish = add_to(softmax.sums, lambda query, *_: softmax.shrink[query])
        multiply(scores.tile, values, size, finish, following, has_few_rows=True)
        softmax.end_block()
    softmax.end_keys()
    return softmax


def _exponentiate(scores: KeysAcross, softmax: RunningSoftmax, keys: Keys) -> None:
    """Replace the scores by exp(score - top)."""
    vector = scores.call.vector
    for query in loop(0, scores.queries.count):
        row = scores.tile.at(query)
        old_top = vector.full(softmax.top[query])
        tops = Var(old_top)
        for key in loop(0, keys.count, vector.lanes):
            tops.value = quick_maximum(tops.value, row.load(key))
        top = max_lanes(tops.value)
        total = Var(top.zeros())
        for key in loop(0, keys.count, vector.lanes):
            weights = exp_nonpositive(row.load(key) - top)
            total.value += weights
            if softmax.dropout:
                indices = constants(I32, range(vector.lanes)) + (keys.start + key)
                is_kept = softmax.dropout.keeps(indices, operator.itemgetter(query))
                weights = where(is_kept, weights, 0.0)
            row.store(key, weights)
        shrink = exp_nonpositive(old_top - top).lane(0)
        softmax.top[query] = top.lane(0)
        softmax.shrink[query] = shrink
        softmax.total[query] = muladd(softmax.total[query], shrink, sum_lanes(total.value).lane(0))


class _Piece:
    """The partial results of one piece of the keys: for each query, its sums, top and total."""

    def __init__(self, call: Call, number: Value) -> None:
        self._call = call
        self._sums = call.tile_at(call.scratch("piece_sums", number), call.value_size)
        self._tops = call.scratch("piece_tops", number)
        self._totals = call.scratch("piece_totals", number)

    def save(self, softmax: RunningSoftmax, queries: Queries) -> None:
        for query in loop(0, queries.count):
            self._tops[query] = softmax.top[query]
            self._totals[query] = softmax.total[query]
            for column in loop(0, self._call.value_size, self._call.vector.lanes):
                self._sums.at(query).store(column, softmax.sums.at(query).load(column))

    def add_to(self, softmax: RunningSoftmax, queries: Queries) -> None:
        for query in loop(0, queries.count):
            top = maximum(softmax.top[query], self._tops[query])
            shrink = exp_nonpositive(softmax.top[query] - top)
            weight = exp_nonpositive(self._tops[query] - top)
            softmax.top[query] = top
            softmax.total[query] = softmax.total[query] * shrink + self._totals[query] * weight
            sums, own = softmax.sums.at(query), self._sums.at(query)
            for column in loop(0, self._call.value_size, self._call.vector.lanes):
                sums.store(column, sums.load(column) * shrink + own.load(column) * weight)
