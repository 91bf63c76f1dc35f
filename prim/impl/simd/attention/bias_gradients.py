"""The gradients of a float mask and of the sinks. Each is a stage that owns what it writes."""

import math

from prim.codegen.compiler.frame import Frame
from prim.codegen.compiler.kernel import Kernel
from prim.codegen.tiles.copies import store_rows, transpose
from prim.codegen.tiles.matrix import Matrix, pieces
from prim.codegen.tiles.tensor import COLUMNS, ROWS
from prim.codegen.vector.control import Var, loop, when
from prim.codegen.vector.emitter import F64
from prim.codegen.vector.lanes import sum_lanes
from prim.codegen.vector.maths import exp_nonpositive
from prim.codegen.vector.value import as_value, minimum, where
from prim.impl.simd.attention.backward import TILES
from prim.impl.simd.attention.call import BLOCK, HEADS, Call, Options
from prim.impl.simd.attention.queries import Place, Queries
from prim.impl.simd.attention.score_gradients import ScoreGradients, mean_gradient
from prim.impl.simd.attention.scores import KEYS_AT_ONCE
from prim.impl.simd.attention.sequences import sequence_at, sequence_of


@Kernel
def differentiate_mask(frame: Frame, options: Options) -> None:
    """A task is a block of the mask's rows. It computes the scores of all who share them again."""
    call = Call(frame, options, TILES)
    with call.multiplier.session():
        _differentiate_mask(call)


def _differentiate_mask(call: Call) -> None:
    frame = call.frame
    mask = call.tensors["mask"]
    own_sequences = call.leading.own(mask)
    sharing_sequences = call.leading.broadcast(mask)
    own_heads = mask.extent(HEADS)
    sharing_heads = call.heads // own_heads
    own_blocks = pieces(mask.extent(ROWS), BLOCK)
    sharing_blocks = pieces(call.queries, BLOCK) // own_blocks
    sums = call.scratch_tile("mask_sums", frame.worker, BLOCK)
    tasks = own_sequences.volume() * own_heads * own_blocks
    sharers = sharing_sequences.volume() * sharing_heads * sharing_blocks
    for task in call.counter(frame.integer("mask_counter")).take_while(lambda task: task < tasks):
        block = task % own_blocks
        head = task // own_blocks % own_heads
        number = task // own_blocks // own_heads
        sums.fill(0.0, mask.extent(COLUMNS) + KEYS_AT_ONCE, minimum(call.queries, BLOCK))
        for sharer in loop(0, sharers):
            index = call.first_index().advance(own_sequences, number)
            index.advance(sharing_sequences, sharer // sharing_blocks // sharing_heads)
            sequence = sequence_at(call, index)
            sharing_head = head + sharer // sharing_blocks % sharing_heads
            queries = Queries(
                call, Place(sequence, sharing_head, as_value(1), block + sharer % sharing_blocks)
            )
            _add_score_gradients(call, queries, sums)
        _fold_queries(call, sums)
        own = sequence_at(call, call.first_index().advance(own_sequences, number))
        target = call.matrix("diff_mask", own, head)
        rows = minimum(mask.extent(ROWS) - block * BLOCK, BLOCK)
        tile = call.new_tile()
        for key in loop(0, mask.extent(COLUMNS), BLOCK):
            keys = minimum(mask.extent(COLUMNS) - key, BLOCK)
            transpose(sums.starting_at(key), tile, keys, rows)
            store_rows(tile, target.starting_at(block * BLOCK, key).at, rows, keys)


def _add_score_gradients(call: Call, queries: Queries, sums: Matrix) -> None:
    gradients = ScoreGradients(call, queries)
    # If the mask has one column, all keys add to it.
    key_step = where(call.tensors["mask"].extent(COLUMNS) == 1, 0, 1)
    for keys in queries.key_blocks(gradients.peaks):
        for step in gradients.steps(keys):
            for line, terms in enumerate(step.diff_scores.split()):
                place = sums.at((keys.start + step.key + line) * key_step, step.query)
                place.store(0, place.load() + terms)


def _fold_queries(call: Call, sums: Matrix) -> None:
    """If the mask has one row for all queries, add those up."""
    mask = call.tensors["mask"]
    queries = minimum(call.queries, BLOCK)
    with when(mask.extent(ROWS) == 1):
        for key in loop(0, mask.extent(COLUMNS)):
            total = Var(call.vector.full(0.0))
            for query in loop(0, queries, call.vector.lanes):
                total.value += sums.at(key).load(query)
            sums.at(key).store(0, sum_lanes(total.value))


@Kernel
def differentiate_sinks(frame: Frame, options: Options) -> None:
    """A sink is a score whose value is 0."""
    call = Call(frame, options)
    first = sequence_at(call, call.first_index())
    for head in call.counter(frame.integer("sinks_counter")).take_while(lambda h: h < call.heads):
        sink = call.matrix("sinks", first, head).first[0]
        total = Var(0.0)
        for number in loop(0, call.leading.volume()):
            sequence = sequence_of(call, number)
            dst, diff_dst, logsumexps = (
                call.matrix(name, sequence, head) for name in ("dst", "diff_dst", "logsumexp")
            )
            for query in loop(0, call.queries):
                share = exp_nonpositive(minimum(0.0, sink - logsumexps.at(query)[0]))
                mean = mean_gradient(call, dst.at(query), diff_dst.at(query))
                total.value -= (where(sink == -math.inf, 0.0, share) * mean).to(F64)
        call.matrix("diff_sinks", first, head).first[0] = total.value
