"""A call's sequences: along its leading axes, or else ragged, end to end along the tokens."""

from typing import Any, NamedTuple

from prim.codegen.compiler.native import WORD, read_record
from prim.codegen.tiles.matrix import pieces
from prim.codegen.tiles.tensor import Index
from prim.codegen.vector.control import Var, loop_while
from prim.codegen.vector.emitter import I64
from prim.codegen.vector.pointer import Pointer
from prim.codegen.vector.value import Value, ValueLike, as_value, maximum, minimum, where
from prim.impl.simd.attention.call import BLOCK, Call, Sequence
from prim.impl.simd.attention.queries import Place

_MOST_DECODE_ROWS = 16


def most_decode_rows(group: Any, larger: Any) -> Any:
    """Up to so many queries of a group's heads are decoded. `larger` is a maximum of two."""
    return larger(2 * group, _MOST_DECODE_ROWS)


def query_blocks(call: Call, sequence: Sequence) -> Value:
    """How many the heads of one group have together."""
    return _blocks(call, sequence.queries)


def _blocks(call: Call, queries: Value) -> Value:
    return pieces(queries * call.block_heads, BLOCK) * (call.group // call.block_heads)


def place_of(call: Call, sequence: Sequence, kv_head: Value, block: Value) -> Place:
    """Of one of the `query_blocks`."""
    first_head = kv_head * call.group
    if call.options.mixes_heads:
        return Place(sequence, first_head, call.group, block)
    return Place(sequence, first_head + block % call.group, as_value(1), block // call.group)


class Entry(NamedTuple):
    """What the first stage has checked of a ragged sequence. One more follows the last."""

    first_query: Value
    first_key: Value
    length: Value
    prefill_blocks: Value
    decode_blocks: Value
    """The `query_blocks` of the earlier sequences that each walk takes."""


def entry_words(call: Call, number: ValueLike) -> Pointer:
    return call.scratch("sequences", 0, WORD) + number * len(Entry._fields)


def sequence_count(call: Call) -> Value:
    return call.frame.integer("sequences") if call.options.is_ragged else call.leading.volume()


def sequence_of(call: Call, number: Value) -> Sequence:
    if not call.options.is_ragged:
        return sequence_at(call, call.first_index().advance(call.leading, number))
    own, following = (read_record(Entry, entry_words(call, number + i)) for i in range(2))
    return Sequence(
        call.first_index(),
        own.first_query,
        following.first_query - own.first_query,
        own.first_key,
        following.first_key - own.first_key,
        own.length,
    )


def sequence_at(call: Call, index: Index) -> Sequence:
    """The one at this index of the leading axes, which has all the tokens."""
    length = call.keys
    if "key_lengths" in call.tensors:  # they were checked, but another thread may have changed them
        length = minimum(maximum(given_length(call, index), 0), call.keys)
    return Sequence(index, as_value(0), call.queries, as_value(0), call.keys, length)


def given_length(call: Call, index: Index) -> Value:
    return call.tensors["key_lengths"].matrix(index).first.read(0, 0).to(I64)


class QueryBlocks:
    """The blocks of queries that one walk takes, numbered through all sequences and key heads."""

    def __init__(self, call: Call, walk: str) -> None:
        """`walk` is "prefill" or "decode"."""
        self._call = call
        self._field = Entry._fields.index(f"{walk}_blocks")
        self.count = self._before(sequence_count(call))

    def _before(self, sequence: Value) -> Value:
        call = self._call
        if call.options.is_ragged:
            return entry_words(call, sequence)[self._field] * call.kv_heads
        return sequence * _blocks(call, call.queries) * call.kv_heads

    def find(self, block: Value) -> tuple[Sequence, Value]:
        """A block's sequence, and its number within that."""
        call = self._call
        number = (
            self._search(block) if call.options.is_ragged else block // self._before(as_value(1))
        )
        return sequence_of(call, number), block - self._before(number)

    def _search(self, block: Value) -> Value:
        """The last sequence that starts at or before the block."""
        low, high = Var(0), Var(sequence_count(self._call))
        for _ in loop_while(lambda: high.value - low.value > 1):
            middle = (low.value + high.value) // 2
            is_at_or_before = self._before(middle) <= block
            low.value = where(is_at_or_before, middle, low.value)
            high.value = where(is_at_or_before, high.value, middle)
        return low.value
