"""The first stage: it checks the lengths and starts, resets the counters, and weighs the work."""

from typing import Any

from prim.codegen.compiler.frame import Frame, report_work
from prim.codegen.compiler.kernel import Kernel
from prim.codegen.tiles.matrix import pieces
from prim.codegen.vector.control import Var, loop, when
from prim.codegen.vector.emitter import I64
from prim.codegen.vector.value import Value, ValueLike, maximum, minimum, where
from prim.impl.simd.attention.call import BLOCK, Call, Options
from prim.impl.simd.attention.sequences import (
    Entry,
    entry_words,
    given_length,
    most_decode_rows,
    sequence_count,
    sequence_of,
)

_PRODUCTS_PER_UNIT_OF_WORK = 32
_QUERIES_THAT_COST_AS_MUCH_AS_READING = 4


def work_of_keys(keys: Any, rows: Any, sizes: Any) -> Any:
    """Of so many keys in all, each read for so many rows, with the head's and value's `sizes`."""
    return (
        keys * sizes * (rows + _QUERIES_THAT_COST_AS_MUCH_AS_READING) // _PRODUCTS_PER_UNIT_OF_WORK
    )


@Kernel
def prepare(frame: Frame, options: Options) -> None:
    call = Call(frame, options)
    if options.is_ragged:
        _note_sequences(call)
    most_visible = Var(0)
    work = Var(0)
    for number in loop(0, sequence_count(call)):
        sequence = sequence_of(call, number)
        if "key_lengths" in call.tensors and not options.is_ragged:
            _require(call, given_length(call, sequence.index) == sequence.length)
        visible = minimum(sequence.length, call.left + call.right + sequence.queries)
        with when(_is_decoded(call, sequence.queries)):
            most_visible.value = maximum(most_visible.value, visible)
        rows = sequence.queries * call.group
        work.value += work_of_keys(visible * call.kv_heads, rows, call.head_size + call.value_size)
    call.most_visible.place[0] = most_visible.value
    for number in loop(0, frame.integer("counters")):
        call.counter(number).place[0] = 0
    report_work(frame, work.value)


def _require(call: Call, condition: Value) -> None:
    with when(~condition, likely=False):
        call.frame.stop(failed=True)


def _is_decoded(call: Call, queries: Value) -> Value:
    return queries * call.group <= most_decode_rows(call.group, maximum)


def _note_sequences(call: Call) -> None:
    """Each value is read once, so no other thread can change it between its check and its use."""

    def element(name: str, number: ValueLike) -> Value:
        return call.tensors[name].matrix(call.first_index()).at(0, number).read(0, 0).to(I64)

    def starts(number: ValueLike) -> tuple[Value, Value]:
        query = element("query_starts", number)
        return query, element("key_starts", number) if "key_starts" in call.tensors else query

    query, key = map(Var, starts(0))
    _require(call, (query.value == 0) & (key.value == 0))
    prefill_blocks, decode_blocks = Var(0), Var(0)

    def note(number: Value, length: Value) -> None:
        entry = Entry(query.value, key.value, length, prefill_blocks.value, decode_blocks.value)
        for place, word in enumerate(entry):
            entry_words(call, number)[place] = word

    count = sequence_count(call)
    for number in loop(0, count):
        next_query, next_key = starts(number + 1)
        _require(call, (next_query >= query.value) & (next_key >= key.value))
        length = keys = next_key - key.value
        if "key_lengths" in call.tensors:
            length = element("key_lengths", number)
            _require(call, (length >= 0) & (length <= keys))
        note(number, length)
        queries = next_query - query.value
        blocks = pieces(queries * call.group, BLOCK)
        decode_blocks.value += where(_is_decoded(call, queries), blocks, 0)
        prefill_blocks.value += where(_is_decoded(call, queries), 0, blocks)
        query.value, key.value = next_query, next_key
    _require(call, (query.value == call.queries) & (key.value == call.keys))
    note(count, count.zeros())
