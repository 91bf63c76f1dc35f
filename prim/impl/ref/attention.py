"""Reference attention, in f64, a bounded block of scores at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from prim.codegen.programs.elements import Derived, OnArrays, derive
from prim.desc.data_type import arithmetic_type
from prim.desc.errors import InvalidArguments
from prim.desc.ops.attention import dropout
from prim.desc.ops.attention.descriptors import (
    AttentionBackward,
    AttentionBackwardPrimitiveDesc,
    AttentionForward,
    AttentionForwardPrimitiveDesc,
    AttentionPrimitiveDesc,
)
from prim.desc.ops.attention.modifiers import INDICES, MODIFIERS
from prim.desc.ops.attention.options import COARSE_LOGSUMEXP, window_sides
from prim.desc.ops.rowwise.program import Program
from prim.desc.pd_state import flatten
from prim.engine.context import ExecContext
from prim.engine.memory import storage_of
from prim.engine.registry import register
from prim.impl.ref.base import TYPES_AND_LAYOUTS, Reference
from prim.impl.ref.chunks import Chunk, Window, cut

_QUERIES_AT_ONCE = 128
_KEYS_AT_ONCE = 1024
_SUPPORTS = TYPES_AND_LAYOUTS | {
    *("scale", "mask", "causal", "window", "query_offset", "key_lengths"),
    *("softcap", "sinks", "dropout", "seed", "query_starts", "key_starts", *MODIFIERS),
}


class _Scores(NamedTuple):
    """Those of some queries and some keys."""

    keys: range
    capped: np.ndarray
    """Before the score function and the mask."""
    masked: np.ndarray
    function: OnArrays | None
    """The score function's values, and in the backward pass its derivatives."""


class _Sequence(NamedTuple):
    queries: range
    keys: range
    """Those that exist."""


class _Queries:
    """Some queries of one head."""

    def __init__(
        self, ctx: ExecContext, head: tuple[int, ...], sequence: _Sequence, queries: range
    ) -> None:
        """`head` indexes the dims before the last two."""
        self._ctx = ctx
        self._pd = cast("AttentionPrimitiveDesc[Any]", ctx.pd)
        self._op = self._pd.op_desc
        self._head = head
        self._queries = queries
        self.rows: Window = (*[range(index, index + 1) for index in head], queries)
        """Their place in a tensor that has a value for each query."""
        self.query = self.read("query")
        self.sink_chunk = Chunk(self.rows[-2:-1] or (range(1),))
        self.sink = self.sink_chunk.read(ctx["sinks"]).item() if "sinks" in ctx else -np.inf
        self._sequence = sequence

    def chunk(self, name: str, keys: range | None = None) -> Chunk:
        """Where these queries, or else those keys of their head, lie in a tensor."""
        columns = range(self._ctx[name].md.dims[-1])
        if keys is None:
            return Chunk((*self.rows, columns))
        group = self._pd.heads // self._pd.kv_heads
        kv_head = [range(head // group, head // group + 1) for head in self._head[-1:]]
        return Chunk((*self.rows[:-2], *kv_head, keys, columns))

    def read(self, name: str, keys: range | None = None) -> np.ndarray:
        chunk = self.chunk(name, keys)
        return chunk.read(self._ctx[name]).reshape(chunk.shape[-2:])

    def blocks(self, derived: Derived | None = None) -> Iterator[_Scores]:
        first, end = self._reach()
        for keys in cut(range(first.min(), end.max()), _KEYS_AT_ONCE):
            is_visible = (first <= np.array(keys)) & (np.array(keys) < end)
            capped = self._pd.scale * (self.query @ self.read("key", keys).T)
            if softcap := self._op.softcap:
                capped = softcap * np.tanh(capped / softcap)
            masked = capped
            function = None
            if self._op.score_mod:
                program = derived.program if derived else self._op.score_mod.program
                function = self._evaluate("score_mod", program, keys, score=capped)
                masked = np.broadcast_to(function.values[program.results[0]], capped.shape)
            if self._op.mask:
                mask = Chunk((*self.rows, keys)).stored(self._ctx["mask"])
                mask = mask.reshape(mask.shape[-2:])
                if self._op.mask.data_type.is_float:
                    # A large mask value absorbs the score, as it does in the kernels.
                    real = arithmetic_type(self._op.query.data_type).numpy
                    bias = mask.astype(real)
                    masked = (masked + bias).astype(real).astype(np.float64)
                    mask = bias != -np.inf
                is_visible = is_visible & mask
            if self._op.mask_mod:
                mask_function = self._evaluate("mask_mod", self._op.mask_mod.program, keys)
                self._check_indices("mask_mod", mask_function, is_visible)
                is_visible = is_visible & (mask_function.values[-1] != 0)
            if function:
                self._check_indices("score_mod", function, is_visible)
            yield _Scores(keys, capped, np.where(is_visible, masked, -np.inf), function)

    def _evaluate(self, name: str, program: Program, keys: range, **score: np.ndarray) -> OnArrays:
        indices = *map(np.int64, self._head), np.array(self._queries)[:, None], np.array(keys)
        memories = self._ctx.get("tables", ())[self._op.tables_of(name)]
        tables = [storage_of(each).read() for each in memories]
        return OnArrays(program, dict(zip(INDICES, indices, strict=True)) | score, tables)

    def _check_indices(self, name: str, function: OnArrays, is_visible: np.ndarray) -> None:
        if fault := (function.faults[function.program.results[0]] * is_visible).max():
            table = self._op.tables_of(name).start + fault - 1
            raise InvalidArguments(self._op.describe_bad_index(table))

    def _reach(self) -> tuple[np.ndarray, np.ndarray]:
        """Each query's first key, and the key after its last, by the position rules."""
        op = self._op
        queries, keys = self._sequence
        offset = len(keys) - len(queries) if op.query_offset is None else op.query_offset
        positions = np.array(self._queries)[:, None] - queries.start + offset + keys.start
        left, right = window_sides(op.window)
        right = 0 if op.causal else right
        bounds = keys.start, keys.stop
        return (positions - left).clip(*bounds), (positions + right + 1).clip(*bounds)

    def dropout_factors(self, keys: range) -> np.ndarray | float:
        """0 where an entry is dropped, and else 1 / (1 - dropout)."""
        chance = self._op.dropout
        if not chance:
            return 1.0
        counter = np.zeros((len(self._queries), 1), np.uint64)
        for axis, indices in enumerate(reversed(self.rows), 1):
            counter += np.array(indices, np.uint64)[:, None] * dropout.axis_weight(np.uint64(axis))
        row = dropout.row_bits(np.uint64(self._op.seed), counter)
        low, high = row.astype(np.uint32), (row >> 32).astype(np.uint32)
        bits = dropout.random_bits(low, high, np.array(keys).astype(np.uint32))
        return (bits.view(np.int32) >= int(chance * 2**32) - 2**31) / (1 - chance)


class _RunningSoftmax:
    """Each row's largest score so far, and its sum of exp(score - largest). The sink is a score."""

    def __init__(self, queries: _Queries) -> None:
        start = np.maximum(queries.sink, np.finfo(np.float64).min)
        self.row_max = np.full((len(queries.query), 1), start)
        self.row_sum = np.exp(queries.sink - self.row_max)

    def add(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The scores' weights, and the factor that brings earlier weights to their scale."""
        new_max = np.maximum(self.row_max, scores.max(1, keepdims=True))
        weights = np.exp(scores - new_max)
        rescale = np.exp(self.row_max - new_max)
        self.row_max = new_max
        self.row_sum = self.row_sum * rescale + weights.sum(1, keepdims=True)
        return weights, rescale


def _all_queries(ctx: ExecContext, pd: AttentionPrimitiveDesc[Any]) -> Iterator[_Queries]:
    for head in np.ndindex(pd.op_desc.query.dims[:-2]):
        for sequence in _sequences(ctx, pd, head[:-1]):
            for queries in cut(sequence.queries, _QUERIES_AT_ONCE):
                yield _Queries(ctx, head, sequence, queries)


def _sequences(
    ctx: ExecContext, pd: AttentionPrimitiveDesc[Any], index: tuple[int, ...]
) -> Iterator[_Sequence]:
    """Those at this index of the leading dims."""
    values = {name: storage_of(ctx[name]).read().copy() for name in pd.checked_inputs}
    pd.check_values(values)  # another thread may have changed them
    query_starts = values.get("query_starts", np.array([0, pd.queries]))
    key_starts = values.get("key_starts", values.get("query_starts", np.array([0, pd.keys])))
    lengths = np.diff(key_starts)
    if "key_lengths" in values:
        leading = pd.op_desc.query.dims[:-3]
        lengths[:] = np.broadcast_to(values["key_lengths"], leading or lengths.shape)[index]
    for number, (start, length) in enumerate(zip(key_starts, lengths, strict=False)):
        yield _Sequence(range(*query_starts[number : number + 2]), range(start, start + length))


@register
class RefAttentionForward(Reference[AttentionForwardPrimitiveDesc]):
    op = AttentionForward
    supports = _SUPPORTS | {"return_logsumexp"}

    def compute(self, ctx: ExecContext) -> None:
        for queries in _all_queries(ctx, self.pd):
            softmax = _RunningSoftmax(queries)
            sums = np.zeros((len(queries.query), self.pd.value_size))
            for block in queries.blocks():
                weights, rescale = softmax.add(block.masked)
                kept = weights * queries.dropout_factors(block.keys)
                sums = sums * rescale + kept @ queries.read("value", block.keys)
            total = softmax.row_sum
            queries.chunk("dst").write(ctx["dst"], np.where(total == 0, 0, sums / total))
            if "logsumexp" in ctx:
                Chunk(queries.rows).write(ctx["logsumexp"], (softmax.row_max + np.log(total))[:, 0])


def _scatter(total: np.ndarray, indices: tuple[Any, ...], terms: np.ndarray) -> None:
    if total.size:
        places = [np.broadcast_to(each, terms.shape) for each in (0, *indices)]
        np.add.at(total[None], tuple(places), terms)


def _times(gradient: np.ndarray, derivative: Any) -> np.ndarray:
    """A hidden score has no gradient, whatever the derivative there is."""
    return np.where(gradient == 0, 0, gradient * derivative)


@register
class RefAttentionBackward(Reference[AttentionBackwardPrimitiveDesc]):
    op = AttentionBackward
    supports = _SUPPORTS | {"diff_mask", "diff_sinks", "diff_tables"}

    def compute(self, ctx: ExecContext) -> None:
        op = self.pd.op_desc
        outputs = dict(flatten({name: ctx[name] for name in self.pd.outputs}))
        gradients = {name: np.zeros(memory.md.dims) for name, memory in outputs.items()}
        derived = op.score_mod and derive(op.score_mod.program, op.diff_tables)
        for queries in _all_queries(ctx, self.pd):
            self._add_terms(ctx, queries, gradients, derived)
        for name, gradient in gradients.items():
            storage_of(outputs[name]).write(gradient)

    def _add_terms(
        self,
        ctx: ExecContext,
        queries: _Queries,
        gradients: dict[str, np.ndarray],
        derived: Derived | None,
    ) -> None:
        softcap = self.pd.op_desc.softcap
        diff_dst = queries.read("diff_dst")
        mean = (diff_dst * queries.read("dst")).sum(1, keepdims=True)
        logsumexp = Chunk(queries.rows).read(ctx["logsumexp"]).reshape(-1, 1)
        logsumexp[logsumexp == -np.inf] = np.inf  # an empty row's probabilities are then 0
        offset, total = _normaliser(queries, logsumexp)
        if "diff_sinks" in gradients:
            diff_sink = -np.sum(np.exp(queries.sink - offset) / total * mean)
            queries.sink_chunk.add_to(gradients["diff_sinks"], np.array(diff_sink))
        for keys, capped, masked, function in queries.blocks(derived):
            probabilities = np.exp(masked - offset) / total
            factors = queries.dropout_factors(keys)
            of_probabilities = factors * (diff_dst @ queries.read("value", keys).T)
            of_scores = np.where(probabilities == 0, 0, probabilities * (of_probabilities - mean))
            slope = self.pd.scale * (1 - (capped / softcap) ** 2 if softcap else 1)
            if derived and function:
                slope = slope * function.values[derived.program.results[1]]
                for partial in derived.partials:
                    output = self.pd.op_desc.diff_tables.index(partial.table)
                    terms = _times(of_scores, function.values[partial.derivative])
                    indices = function.indices[partial.gather]
                    _scatter(gradients[f"diff_tables[{output}]"], indices, terms)
            of_products = _times(of_scores, slope)
            of_query = of_products @ queries.read("key", keys)
            of_value = (probabilities * factors).T @ diff_dst
            queries.chunk("query").add_to(gradients["diff_query"], of_query)
            queries.chunk("key", keys).add_to(gradients["diff_key"], of_products.T @ queries.query)
            queries.chunk("value", keys).add_to(gradients["diff_value"], of_value)
            if "diff_mask" in gradients:
                Chunk((*queries.rows, keys)).add_to(gradients["diff_mask"], of_scores)


def _normaliser(queries: _Queries, logsumexp: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
    """The offset and the sum with which a probability is exp(score - offset) / sum."""
    is_coarse = np.isfinite(logsumexp) & (abs(logsumexp) > COARSE_LOGSUMEXP)
    if not is_coarse.any():
        return logsumexp, 1.0
    softmax = _RunningSoftmax(queries)
    for block in queries.blocks():
        softmax.add(block.masked)
    is_coarse &= softmax.row_sum > 0
    return np.where(is_coarse, softmax.row_max, logsumexp), np.where(is_coarse, softmax.row_sum, 1)
