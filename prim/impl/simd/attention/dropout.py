"""Which probabilities of a block of queries are kept."""

import operator
from collections.abc import Callable

from prim.codegen.tiles.tensor import ROWS
from prim.codegen.vector.control import loop
from prim.codegen.vector.emitter import I32, I64
from prim.codegen.vector.pointer import Pointer
from prim.codegen.vector.value import Value, as_value
from prim.desc.data_type import DataType
from prim.desc.ops.attention import dropout
from prim.impl.simd.attention.call import HEADS, Call
from prim.impl.simd.attention.queries import Queries
from prim.impl.simd.attention.scores import KEYS_AT_ONCE


class Dropout:
    def __init__(self, call: Call, queries: Queries) -> None:
        chance = call.number("dropout")
        self.gain = (1.0 / (1.0 - chance)).to(call.vector.element)
        """What the kept probabilities are multiplied by."""
        self._threshold = ((chance * 2.0**32).to(I64) - 2**31).to(I32)
        self._low = call.new_table(DataType.s32)
        self._high = call.new_table(DataType.s32)
        self._first_key = queries.sequence.first_key
        seed = call.number("seed").to(I64) | call.number("seed", 1).to(I64) << 32
        of_sequence = queries.sequence.index.weighted_sum(dropout.axis_weight)
        per_query, per_head = (dropout.axis_weight(as_value(axis)) for axis in (ROWS, HEADS))
        for row in loop(0, queries.padded):
            query = queries.sequence.first_query + queries.query[row]
            counter = of_sequence + queries.head[row] * per_head + query * per_query
            bits = dropout.row_bits(seed, counter)
            self._low[row] = bits.to(I32)
            self._high[row] = (bits >> 32).to(I32)

    def keeps(self, key: Value, of_query: Callable[[Pointer], Value]) -> Value:
        index = (key + self._first_key).to(I32)
        bits = dropout.random_bits(of_query(self._low), of_query(self._high), index)
        return bits >= self._threshold

    def keeps_of_keys(self, first: Value, query: Value) -> Value:
        """With the queries across the lanes: one part for each of a step's keys."""
        of_query = operator.methodcaller("load", query)
        return Value.join(self.keeps(first + line, of_query) for line in range(KEYS_AT_ONCE))
