"""Scaled dot-product attention, forward and backward."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import attrs
import numpy as np

from prim.desc.data_type import FLOATS, DataType, arithmetic_type
from prim.desc.errors import InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.layout.strides import Dims, dense_strides, stride_order
from prim.desc.op_desc import OpDesc, PD_co, fields_by_name, restore_with_defaults
from prim.desc.ops.attention import options
from prim.desc.ops.attention.modifiers import MODIFIERS, Modifier, trace_on_arrays
from prim.desc.ops.labels import checked_softcap
from prim.desc.ops.softmax import check_mask, checked_causal
from prim.desc.pd_state import flatten
from prim.desc.primitive_desc import Declared, PrimitiveDesc
from prim.desc.tensors import check_broadcast, output, tensor

Op = TypeVar("Op", bound="Attention[Any]")
_STARTS = "query_starts", "key_starts"
_INDICES = DataType.s32, DataType.s64


def heads_of(dims: Dims) -> int:
    return dims[-3] if len(dims) > 2 else 1


class AttentionPrimitiveDesc(PrimitiveDesc[Op]):
    def _shared_inputs(self) -> Declared:
        names = "query", "key", "value", "mask", "key_lengths", "sinks", *_STARTS, "tables"
        return {name: getattr(self._op_desc, name) for name in names}

    def _never_in_place(self) -> frozenset[str]:
        tables = [name for name, _ in flatten({"tables": self._op_desc.tables})]
        return frozenset({*self._shared_inputs(), *tables, "dst", "logsumexp", "diff_dst"})

    def _default_arguments(self) -> dict[str, Any]:
        arrays = self._op_desc.captured_tables()
        return {"tables": arrays} if arrays else {}

    @property
    def checked_inputs(self) -> tuple[str, ...]:
        return tuple(name for name in (*_STARTS, "key_lengths") if getattr(self._op_desc, name))

    def check_values(self, arguments: Mapping[str, np.ndarray]) -> None:
        keys: Any = self.keys
        if "query_starts" in arguments:
            _check_starts("query_starts", arguments["query_starts"], self.queries)
            key_starts = arguments.get("key_starts", arguments["query_starts"])
            _check_starts("key_starts", key_starts, self.keys)
            keys = np.diff(key_starts)
        if "key_lengths" in arguments:
            lengths, keys = np.broadcast_arrays(arguments["key_lengths"], keys)
            is_wrong = (lengths < 0) | (lengths > keys)
            if is_wrong.any():
                raise InvalidArguments(
                    f"key_lengths: expected 0 to {keys[is_wrong][0]}, got {lengths[is_wrong][0]}"
                )

    @property
    def sequences(self) -> int:
        """How many there are: along the leading dims, or between the starts."""
        op = self._op_desc
        return op.query_starts.size - 1 if op.query_starts else math.prod(op.query.dims[:-3])

    @property
    def heads(self) -> int:
        """H, the number of query heads."""
        return heads_of(self._op_desc.query.dims)

    @property
    def kv_heads(self) -> int:
        """G, the number of key and value heads."""
        return heads_of(self._op_desc.key.dims)

    @property
    def queries(self) -> int:
        """L, the number of queries in each head."""
        return self._op_desc.query.dims[-2]

    @property
    def keys(self) -> int:
        """S, the number of keys that each head has room for."""
        return self._op_desc.key.dims[-2]

    @property
    def head_size(self) -> int:
        """D, the length of a query and of a key."""
        return self._op_desc.query.dims[-1]

    @property
    def value_size(self) -> int:
        """Dv, the length of a value."""
        return self._op_desc.value.dims[-1]

    @property
    def scale(self) -> float:
        """The descriptor's, or else 1 / sqrt(D)."""
        given = self._op_desc.scale
        return max(self.head_size, 1) ** -0.5 if given is None else given

    @property
    def workspace_md(self) -> MemoryDesc | None:
        """The layout of `logsumexp`, if there is one."""
        return self._find("logsumexp")


def _check_starts(name: str, starts: np.ndarray, tokens: int) -> None:
    if starts[0] != 0 or starts[-1] != tokens:
        raise InvalidArguments(
            f"{name}: expected 0 to the {tokens} tokens, got {starts[0]} to {starts[-1]}"
        )
    for place in np.flatnonzero(starts[1:] < starts[:-1])[:1]:
        raise InvalidArguments(
            f"{name}: expected never to fall, got {starts[place + 1]} after {starts[place]} "
            f"at index {place + 1}"
        )


class AttentionForwardPrimitiveDesc(AttentionPrimitiveDesc["AttentionForward"]):
    dst_md: MemoryDesc

    def declare(self) -> tuple[Declared, Declared]:
        op = self._op_desc
        outputs = {"dst": self.follow(op.dst, _nested_like(op.query, op._result_dims))}
        if op.return_logsumexp:
            outputs["logsumexp"] = MemoryDesc(op.query.dims[:-1], op._real)
        return self._shared_inputs(), outputs

    @property
    def prop_kind(self) -> str:
        """It is "forward_training" if the logsumexp is written too."""
        return "forward_training" if self._op_desc.return_logsumexp else "forward_inference"


def _nested_like(md: MemoryDesc, dims: Dims) -> MemoryDesc:
    """A dense tensor of `md`'s type, whose dimensions nest as `md`'s do."""
    order = range(md.ndims) if md.inner_blocks else stride_order(md.dims, md.strides)
    return MemoryDesc(dims, md.data_type, strides=dense_strides(dims, order))


class AttentionBackwardPrimitiveDesc(AttentionPrimitiveDesc["AttentionBackward"]):
    def declare(self) -> tuple[Declared, Declared]:
        op = self._op_desc
        saved = {"dst": op.dst, "logsumexp": op.logsumexp}
        inputs = {**self._shared_inputs(), **saved, "diff_dst": self.follow(op.diff_dst, op.dst)}
        outputs = {
            "diff_query": self.follow(op.diff_query, op.query),
            "diff_key": self.follow(op.diff_key, op.key),
            "diff_value": self.follow(op.diff_value, op.value),
            "diff_mask": op.diff_mask and op.mask and self.follow(op.diff_mask, op.mask),
            "diff_sinks": op.diff_sinks and op.sinks and self.follow(op.diff_sinks, op.sinks),
            "diff_tables": tuple(MemoryDesc(op.tables[n].dims, op._real) for n in op.diff_tables),
        }
        return inputs, outputs

    def check_hint(self, hint: PrimitiveDesc[Any]) -> None:
        forward = getattr(hint, "op_desc", None)
        if not isinstance(forward, AttentionForward):
            raise InvalidArguments(f"hint: expected the pd of an AttentionForward, got {hint!r}")
        for name in attrs.fields_dict(Attention):
            mine, theirs = (_without_layout(getattr(op, name)) for op in (self._op_desc, forward))
            if mine != theirs:
                raise InvalidArguments(f"hint: expected {name} {mine}, got {theirs}")

    @property
    def prop_kind(self) -> str:
        """It is "backward"."""
        return "backward"


def _without_layout(field: Any) -> Any:
    return field.dims if isinstance(field, MemoryDesc) else field


@attrs.frozen(repr=False)
class Attention(OpDesc[PD_co]):
    """What the two passes have in common."""

    kind = "attention"
    optional_tensors = ("mask", "key_lengths", "sinks", "diff_mask", "diff_sinks", *_STARTS)

    query: MemoryDesc
    key: MemoryDesc
    value: MemoryDesc
    scale: float | None = attrs.field(default=None, kw_only=True, converter=options.checked_scale)
    mask: MemoryDesc | None = attrs.field(default=None, kw_only=True)
    causal: bool = attrs.field(default=False, kw_only=True, converter=checked_causal)
    window: options.Window | None = attrs.field(
        default=None, kw_only=True, converter=options.checked_window
    )
    query_offset: int | None = attrs.field(
        default=None, kw_only=True, converter=options.checked_query_offset
    )
    key_lengths: MemoryDesc | None = attrs.field(default=None, kw_only=True)
    softcap: float | None = attrs.field(default=None, kw_only=True, converter=checked_softcap)
    sinks: MemoryDesc | None = attrs.field(default=None, kw_only=True)
    dropout: float = attrs.field(default=0.0, kw_only=True, converter=options.checked_dropout)
    seed: int | None = attrs.field(default=None, kw_only=True, converter=options.checked_seed)
    query_starts: MemoryDesc | None = attrs.field(default=None, kw_only=True)
    key_starts: MemoryDesc | None = attrs.field(default=None, kw_only=True)
    score_mod: Any = attrs.field(default=None, kw_only=True)
    mask_mod: Any = attrs.field(default=None, kw_only=True)
    tables: tuple[MemoryDesc, ...] = attrs.field(default=(), kw_only=True, converter=tuple)
    """The arrays that the two functions read. Tracing those fills it in."""

    def __attrs_post_init__(self) -> None:
        query = tensor("query", self.query, FLOATS)
        _check_types(query, tensor("key", self.key, FLOATS), tensor("value", self.value, FLOATS))
        check_dims(query.dims, self.key.dims, self.value.dims)
        if self.mask is not None:
            check_mask(self.mask, (*query.dims[:-1], self.key.dims[-2]))
        is_ragged = self.query_starts is not None or self.key_starts is not None
        sequences = self._ragged_dims() if is_ragged else query.dims[:-3]
        if self.key_lengths is not None:
            check_broadcast(
                "key_lengths", tensor("key_lengths", self.key_lengths, _INDICES), sequences
            )
        if self.sinks is not None and (tensor("sinks", self.sinks, FLOATS).dims or query.ndims > 2):
            tensor("sinks", self.sinks, dims=(heads_of(query.dims),))
        if self.dropout and self.seed is None:
            raise InvalidArguments("seed: expected an integer, since there is dropout; got None")
        if self.score_mod is not None or self.mask_mod is not None or self.tables:
            self._trace_functions()

    def _trace_functions(self) -> None:
        if self.query.ndims != 4:
            raise InvalidArguments(
                "query: expected [batch, heads, length, size] with score_mod or mask_mod, "
                f"got dims {self.query.dims}"
            )
        for name in MODIFIERS:
            if not isinstance(function := getattr(self, name), Modifier | None):
                self._set(name, trace_on_arrays(name, function, self._real.numpy))
        if arrays := self.captured_tables():
            self._set("tables", tuple(map(MemoryDesc.of, arrays)))
        if len(self.tables) != self.tables_of("mask_mod").stop:
            raise InvalidArguments("tables: expected none, since tracing the functions finds them")

    def captured_tables(self) -> list[np.ndarray]:
        return [array for each in (self.score_mod, self.mask_mod) if each for array in each.tables]

    def tables_of(self, name: str) -> slice:
        """Which of the tables are read by "score_mod" or by "mask_mod"."""
        first, second = (
            each.table_count if each else 0 for each in (self.score_mod, self.mask_mod)
        )
        return slice(0, first) if name == "score_mod" else slice(first, first + second)

    def describe_bad_index(self, table: int) -> str:
        name = "score_mod" if table < self.tables_of("score_mod").stop else "mask_mod"
        return (
            f"{name}: for a visible key, an index is out of range for the array of shape "
            f"{self.tables[table].dims}"
        )

    def _ragged_dims(self) -> Dims:
        """Check the starts, and give the dims of a tensor with a value for each sequence."""
        if self.query_starts is None:
            raise InvalidArguments("key_starts: expected query_starts beside it, got None")
        dims = tensor("query_starts", self.query_starts, _INDICES).dims
        if len(dims) != 1 or dims[0] == 0:
            raise InvalidArguments(
                f"query_starts: expected a vector of each start and then the end, got dims {dims}"
            )
        if self.query.ndims > 3:
            raise InvalidArguments(
                f"query: expected [heads, tokens, size] with query_starts, got {self.query.dims}"
            )
        if self.mask is not None:
            raise InvalidArguments("mask: ragged sequences take none; use causal or window")
        if self.key_starts is not None:
            tensor("key_starts", self.key_starts, _INDICES, dims)
        elif self.key.dims[-2] != self.query.dims[-2]:
            raise InvalidArguments(
                f"key_starts: expected them, since there are {self.key.dims[-2]} keys "
                f"and {self.query.dims[-2]} queries"
            )
        return (dims[0] - 1,)

    @property
    def _result_dims(self) -> Dims:
        return (*self.query.dims[:-1], self.value.dims[-1])

    @property
    def _real(self) -> DataType:
        return arithmetic_type(self.query.data_type)


def _with_plain_functions(desc: Attention[Any]) -> dict[str, Any]:
    """A pickle holds the functions, which are traced again when it is loaded."""
    fields: dict[str, Any] = fields_by_name(desc) | {"tables": ()}
    return fields | {name: fields[name].function for name in MODIFIERS if fields[name]}


def _check_types(query: MemoryDesc, key: MemoryDesc, value: MemoryDesc) -> None:
    allowed = [query.data_type]
    if query.data_type is DataType.f32:
        allowed += DataType.bf16, DataType.f16
    for name, md in (("key", key), ("value", value)):
        if md.data_type not in allowed:
            raise InvalidArguments(
                f"{name}: expected the data type {' or '.join(allowed)} beside a query of "
                f"{query.data_type}, got {md.data_type}"
            )


def check_dims(query: Dims, key: Dims, value: Dims) -> None:
    for name, dims in (("query", query), ("key", key), ("value", value)):
        if len(dims) < 2:
            raise InvalidArguments(f"{name}: expected [..., heads, length, size], got dims {dims}")
        pairs = zip(reversed(dims[:-3]), reversed(query[:-3]), strict=False)
        if len(dims) > len(query) or any(own not in (1, wanted) for own, wanted in pairs):
            raise InvalidArguments(
                f"{name}: expected leading dims that broadcast to the query's, "
                f"got dims {dims} beside {query}"
            )
    if key[-1] != query[-1]:
        raise InvalidArguments(f"key: expected the query's head size {query[-1]}, got dims {key}")
    if (heads_of(value), value[-2]) != (heads_of(key), key[-2]):
        raise InvalidArguments(
            f"value: expected the heads and the length of key, got dims {value} beside {key}"
        )
    heads = heads_of(query)
    kv_heads = heads_of(key)
    if heads % kv_heads if kv_heads else heads:
        raise InvalidArguments(
            f"key: expected a number of heads that divides the query's {heads}, got {kv_heads}"
        )


@attrs.frozen(repr=False, cache_hash=True)
class AttentionForward(Attention[AttentionForwardPrimitiveDesc]):
    """dst = softmax(scale * query @ key.T + mask) @ value, for each head.

    The fields are the arguments of `prim.attention`, with MemoryDescs for its arrays. Without `dst`
    the result has the query's type and order. `return_logsumexp` adds the output `logsumexp`, which
    the backward pass needs. A bad field raises InvalidArguments.
    """

    pd_class = AttentionForwardPrimitiveDesc
    __getstate__ = _with_plain_functions
    __setstate__ = restore_with_defaults

    dst: MemoryDesc | None = None
    return_logsumexp: bool = attrs.field(
        default=False, kw_only=True, converter=options.checked_return_logsumexp
    )

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        self._set_output("dst", FLOATS, self._result_dims, self.query.data_type)


@attrs.frozen(repr=False, cache_hash=True)
class AttentionBackward(Attention[AttentionBackwardPrimitiveDesc]):
    """The gradients of attention's inputs, from its two results and the gradient `diff_dst`.

    The fields are the arguments of `prim.attention_backward`, with MemoryDescs for its arrays. Left
    out, a gradient is like its tensor. But `diff_mask` and `diff_sinks` are absent when None, and
    "any" asks for them. A bad field raises InvalidArguments.
    """

    pd_class = AttentionBackwardPrimitiveDesc
    __getstate__ = _with_plain_functions
    __setstate__ = restore_with_defaults

    dst: MemoryDesc
    logsumexp: MemoryDesc
    diff_dst: MemoryDesc | None = None
    diff_query: MemoryDesc | None = None
    diff_key: MemoryDesc | None = None
    diff_value: MemoryDesc | None = None
    diff_mask: Any = attrs.field(default=None, kw_only=True)
    diff_sinks: Any = attrs.field(default=None, kw_only=True)
    diff_tables: tuple[int, ...] = attrs.field(default=(), kw_only=True, converter=tuple)
    """The places among `tables` of those that get a gradient, which is row-major, f32 or f64."""

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        dst = tensor("dst", self.dst, FLOATS, self._result_dims)
        tensor("logsumexp", self.logsumexp, (self._real,), dst.dims[:-1])
        self._set("diff_dst", output("diff_dst", self.diff_dst, FLOATS, dst.dims, dst.data_type))
        for name in ("query", "key", "value", "mask", "sinks"):
            md = getattr(self, name)
            if md is not None and md.data_type.is_float:
                self._set_output(f"diff_{name}", FLOATS, md.dims, md.data_type)
            elif getattr(self, f"diff_{name}") is not None:
                raise InvalidArguments(f"diff_{name}: there is no {name} of a float type")
        of_scores = self.tables[self.tables_of("score_mod")]
        floats = [place for place, md in enumerate(of_scores) if md.data_type.is_float]
        if not all(
            self.diff_tables.count(place) == floats.count(place) for place in self.diff_tables
        ):
            raise InvalidArguments(
                f"diff_tables: expected some of {floats}, the float tables of score_mod, "
                f"each once; got {self.diff_tables}"
            )
