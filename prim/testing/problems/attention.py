"""Problems for attention. A shape's axis gives the keys, and the rest of it the queries."""

import math
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np
from numpy.random import Generator

from prim.desc.data_type import FLOATS, DataType, arithmetic_type
from prim.desc.errors import InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.layout.strides import Dims
from prim.desc.ops.attention.descriptors import Attention, AttentionBackward, AttentionForward
from prim.desc.primitive_desc import Problem
from prim.testing.problems.base import CAUSAL, MASK, Option, Problems, Request, Tolerance
from prim.testing.problems.draws import Draws

_MOST_SCORES_FOR_SEVERAL_HEADS = 20_000
_INDICES = DataType.s32, DataType.s64


def _shared_fields(draws: Draws) -> dict[str, Any]:
    keys = draws.dims[draws.axis]
    queries = math.prod(draws.row_dims)
    leading = draws.pick("leading dims", [(2,), (), (2, 1), (3,)])
    kv_heads, group = draws.pick("heads", [(2, 1), (1, 1), (1, 4), (2, 3)])
    is_ragged = draws.uses("query_starts") and draws.pick("ragged", (False, True))
    has_key_starts = is_ragged and draws.uses("key_starts")
    if is_ragged:
        leading = ()
        queries = queries if has_key_starts else min(queries, keys)
        keys = keys if has_key_starts else queries
    if keys * queries > _MOST_SCORES_FOR_SEVERAL_HEADS:
        leading = (1,) * len(leading)
    head_size, value_size = draws.pick("sizes", [(32, 32), (64, 16), (7, 19), (80, 80)])
    is_broadcast = "strided" in draws.supports and draws.pick("broadcast", (False, False, True))
    kv_dims = (*(() if is_broadcast else leading), kv_heads, keys)
    rows = (*leading, kv_heads * group, queries)
    query = draws.tensor("query", FLOATS, (*rows, head_size))
    kv_types = [query.data_type]
    if query.data_type is DataType.f32:
        kv_types += DataType.bf16, DataType.f16
    fields = draws.options(
        scale=[0.2, -0.1, 0.0],
        causal=[True],
        window=[(5, 0), (70, None), (None, 3), (20, 20)],
        query_offset=[0, -2, 9],
        softcap=[2.0, 30.0],
    )
    fields["query"] = query
    fields["key"] = draws.tensor("key", kv_types, (*kv_dims, head_size))
    fields["value"] = draws.tensor("value", kv_types, (*kv_dims, value_size))
    sequences = leading
    if is_ragged:
        count = draws.pick("sequences", (3, 1, 9))
        sequences = (count,)
        for name in ("query_starts", "key_starts") if has_key_starts else ("query_starts",):
            fields[name] = draws.tensor(name, _INDICES, (count + 1,))
    elif draws.uses("mask"):
        rng = draws.rng("mask dims")
        dims = tuple(extent if rng.random() < 0.7 else 1 for extent in (*rows, keys))
        fields["mask"] = draws.tensor("mask", [DataType.bool, query.data_type], dims)
    if draws.uses("key_lengths"):
        fields["key_lengths"] = draws.tensor("key_lengths", _INDICES, sequences)
    if draws.uses("sinks"):
        fields["sinks"] = draws.tensor("sinks", FLOATS, (kv_heads * group,))
    if draws.uses("dropout") and "seed" in draws.supports:
        fields |= {"dropout": 0.25, "seed": draws.seed}
    return fields


def _starts(tokens: int, sequences: int) -> np.ndarray:
    """They follow from the sizes alone, so that `key_lengths` can be drawn to fit them."""
    cuts = np.random.default_rng([tokens, sequences]).integers(0, tokens + 1, sequences - 1)
    if sequences > 3:
        cuts[0] = cuts[1]  # an empty sequence
    return np.array([0, *np.sort(cuts), tokens])


def _result_dims(fields: Mapping[str, Any]) -> Dims:
    return (*fields["query"].dims[:-1], fields["value"].dims[-1])


class _AttentionProblems(Problems):
    command_options = (
        Option("keys", int, "how many (default: as many as the queries)"),
        Option("kv_heads", int, "how many (default: as many as the queries have)"),
        Option("window", int, "how many keys a query sees before its own"),
        Option("softcap", float, "the bound that tanh squashes the logits to"),
        Option("dropout", float, "the chance that a probability is dropped"),
        CAUSAL,
        MASK,
    )

    def fields_for(self, request: Request) -> dict[str, Any]:
        query = request.src
        if query.ndims < 2:
            raise InvalidArguments(f"shape: expected heads x queries x head size, got {query.dims}")
        fields = dict(request.options)
        *outer, queries, head_size = query.dims
        keys = fields.pop("keys", queries)
        if "kv_heads" in fields:
            outer[-1:] = [fields.pop("kv_heads")]
        key = MemoryDesc((*outer, keys, head_size), query.data_type, query.tag)
        if "window" in fields:
            fields["window"] = fields["window"], None
        if "mask" in fields:
            fields["mask"] = MemoryDesc((queries, keys), fields["mask"].data_type)
        if "dropout" in fields:
            fields["seed"] = 0
        return fields | {"query": query, "key": key, "value": key}

    def input_values(
        self, pd: Any, name: str, rng: Generator, earlier: Mapping[str, np.ndarray]
    ) -> np.ndarray | None:
        md = pd.arg_md(name)
        if name in ("query_starts", "key_starts"):
            return _starts(pd.queries if name == "query_starts" else pd.keys, pd.sequences)
        if name == "key_lengths":
            keys = np.diff(_starts(pd.keys, pd.sequences)) if pd.op_desc.query_starts else pd.keys
            return rng.integers(keys // 3, keys + 1, md.dims)
        if name == "mask":
            # Runs of hidden keys, so that whole blocks are hidden, beside scattered ones.
            in_runs = np.arange(md.dims[-1]) // 150 % 2 == 0
            keeps = in_runs & (rng.random(md.dims) < rng.choice([0.7, 1.0]))
            return (
                np.where(keeps, rng.normal(0, 1, md.dims), -np.inf)
                if md.data_type.is_float
                else keeps
            )
        return rng.normal(0, 1, md.dims)

    def tolerance(self, pd: Any, name: str) -> Tolerance:
        """Terms of both signs are summed, and for 16-bit data their factors may be rounded."""
        is_rounded = pd.op_desc.query.data_type.itemsize == 2 and name != "logsumexp"
        terms = 1.0 if name in ("dst", "logsumexp") else math.sqrt(pd.queries * pd.heads + 16)
        return Tolerance(cancelling=terms * (600 if is_rounded else 1))


class AttentionForwardProblems(_AttentionProblems):
    op = AttentionForward
    commands = ("attention",)

    def draw(self, op: Any, draws: Draws) -> Problem:
        fields = _shared_fields(draws) | draws.options(return_logsumexp=[True])
        if draws.pick("dst is given", (False, True)):
            fields["dst"] = draws.tensor("dst", FLOATS, _result_dims(fields))
        return Problem(AttentionForward(**fields), draws.attr())

    def from_command(self, request: Request) -> AttentionForward:
        return AttentionForward(**self.fields_for(request), dst=request.dst())

    def special_values(self, pd: Any, name: str) -> tuple[float, ...]:
        """None for the value tensor, which must be finite even where its key is hidden."""
        return (math.nan,) if name == "query" else ()


class AttentionBackwardProblems(_AttentionProblems):
    op = AttentionBackward
    commands = ("attention_backward",)

    def draw(self, op: Any, draws: Draws) -> Problem:
        fields = _shared_fields(draws)
        for name in ("dst", "diff_dst"):
            fields[name] = draws.tensor(name, [fields["query"].data_type], _result_dims(fields))
        for name in ("mask", "sinks"):
            if (
                name in fields
                and fields[name].data_type.is_float
                and f"diff_{name}" in draws.supports
            ):
                fields[f"diff_{name}"] = "any"
        return Problem(_backward(fields), draws.attr())

    def from_command(self, request: Request) -> AttentionBackward:
        request.refuse_dst()
        return _backward(self.fields_for(request) | {"dst": request.src})

    def forward_pass(self, desc: Any) -> AttentionForward:
        fields = {name: getattr(desc, name) for name in attrs.fields_dict(Attention)}
        return AttentionForward(**fields, return_logsumexp=True)

    def special_values(self, pd: Any, name: str) -> tuple[float, ...]:
        return ()


def _backward(fields: dict[str, Any]) -> AttentionBackward:
    query = fields["query"]
    logsumexp = MemoryDesc(query.dims[:-1], arithmetic_type(query.data_type))
    return AttentionBackward(**fields, logsumexp=logsumexp)
