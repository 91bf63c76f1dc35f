"""Generates problems for the built-in ops, within what an implementation says it supports."""

import random
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from prim.desc.attr import DEFAULT_ATTR, Attr, Binary, Eltwise
from prim.desc.data_type import ALL_TYPES, FLOATS, DataType
from prim.desc.logsumexp import LogSumExp
from prim.desc.loss import INDEX_TYPES, SoftmaxLossBackward, SoftmaxLossForward
from prim.desc.memory_desc import MemoryDesc
from prim.desc.op_desc import OpDesc
from prim.desc.reorder import Reorder
from prim.desc.softmax import FORWARD_TYPES, SoftmaxBackward, SoftmaxForward
from prim.desc.strides import Dims, dense_strides
from prim.desc.sum import Sum
from prim.desc.tags import format_tag

# Lengths round every vector width, with short, strided, long, many and no rows.
SHAPES: tuple[tuple[Dims, int], ...] = (
    *(((3, n), 1) for n in (1, 2, 3, 5, 8, 15, 16, 17, 31, 32, 33, 63, 64, 65, 100, 257, 1000)),
    *(((rows, n), 1) for rows, n in ((1, 40), (37, 2), (70, 3), (41, 10), (19, 70), (300, 48))),
    *(((2, 13, inner), 1) for inner in (1, 3, 8, 17, 33, 70)),
    ((7,), 0),
    ((50,), 0),
    ((40, 21), 0),
    ((2, 3, 20, 20), 3),
    ((2, 19, 4, 5), 1),
    ((1, 30011), 1),
    ((0, 4), 1),
    ((3, 0), 1),
)

# Post-ops that neither jump nor magnify an error, so that a tolerance can judge them.
_SMOOTH_ELTWISE = ("linear", "relu", "clip", "abs", "logistic", "elu", "hardsigmoid", "tanh")
_SMOOTH_BINARY = ("add", "sub", "mul", "div", "min", "max")


class Problem(NamedTuple):
    desc: OpDesc[Any]
    attr: Attr = DEFAULT_ATTR


class Unavailable(Exception):
    """The op needs a kind of data type that the implementation does not list."""


class _Draws:
    """Each choice depends on the seed and its own name only, so it holds while a shape shrinks.

    Seed 0 is the plainest problem: no option, the first types, row-major.
    """

    def __init__(self, supports: Collection[str], seed: int, dims: Dims, axis: int) -> None:
        self.supports = supports
        self.seed = seed
        self.dims = dims
        self.axis = axis

    def rng(self, name: str) -> random.Random:
        return random.Random(f"{self.seed} {name}")

    def pick(self, name: str, choices: Sequence[Any]) -> Any:
        return self.rng(name).choice(choices) if self.seed else choices[0]

    def uses(self, option: str) -> bool:
        return option in self.supports and self.pick(option, (False, False, False, True, True))

    def options(self, **choices: Sequence[Any]) -> dict[str, Any]:
        return {name: self.pick(f"{name}=", c) for name, c in choices.items() if self.uses(name)}

    def _mostly_shared(self, name: str, what: str) -> str:
        return self.pick(f"{name} shares {what}", (what, what, f"{name} {what}"))

    def data_type(self, name: str, allowed: Sequence[DataType]) -> DataType:
        if not (usable := [each for each in allowed if each in self.supports]):
            raise Unavailable(f"{name} needs one of the types {', '.join(allowed)} in supports")
        usable += [each for each in usable if each in FLOATS]
        return self.pick(self._mostly_shared(name, "type"), usable)

    def tensor(
        self, name: str, allowed: Sequence[DataType], dims: Dims | None = None
    ) -> MemoryDesc:
        data_type = self.data_type(name, allowed)
        key = self._mostly_shared(name, "layout")
        kinds = ["plain"] * 2 + ["permuted", "sliced", "stepped"] * ("strided" in self.supports)
        kind = self.pick(key, kinds + ["blocked"] * 2 * ("blocked" in self.supports))
        if dims is not None and kind == "blocked":
            kind = "plain"
        dims = self.dims if dims is None else dims
        rng = self.rng(f"{key} details")
        order = list(range(len(dims)))
        if kind == "plain" or not dims:
            return MemoryDesc(dims, data_type)
        if kind == "blocked":
            blocked = rng.sample(order, min(len(dims), rng.choice((1, 2))))
            blocks = tuple((dim, rng.choice((4, 8, 16))) for dim in blocked)
            return MemoryDesc(dims, data_type, format_tag(order, blocks))
        if kind == "permuted":
            return MemoryDesc(dims, data_type, format_tag(rng.sample(order, len(dims)), ()))
        strides = dense_strides([n + 1 for n in dims], order, 2 if kind == "stepped" else 1)
        return MemoryDesc(dims, data_type, strides=strides, offset=3)

    def output(self, name: str, allowed: Sequence[DataType]) -> MemoryDesc:
        md = self.tensor(name, allowed)
        return self.pick(f"{name} any", (MemoryDesc(md.dims, md.data_type, "any"), md))

    def broadcast(self, name: str, allowed: Sequence[DataType]) -> MemoryDesc:
        rng = self.rng(f"{name} dims")
        dims = [n if rng.random() < 0.6 else 1 for n in reversed(self.dims)]
        return self.tensor(name, allowed, tuple(reversed(dims)))

    def attr(self, **fields: Any) -> Attr:
        return Attr(**fields, **self.options(scratchpad=["user"]))


def _softmax_forward(d: _Draws) -> Problem:
    fields = d.options(
        algorithm=["log_softmax"],
        prop_kind=["forward_inference"],
        temperature=[0.7, 2.0],
        masked_rows=["zero"],
        causal=[d.axis == len(d.dims) - 1],
    )
    if d.uses("mask"):
        use_bool = "bool" in d.supports and d.pick("bool mask", (True, False))
        fields["mask"] = d.broadcast("mask", [DataType.bool] if use_bool else FLOATS)
    post_ops = [
        d.pick(f"post-op {n}", (Eltwise(d.pick(f"eltwise {n}", _SMOOTH_ELTWISE), 0.25, 0.75), None))
        or Binary(d.pick(f"binary {n}", _SMOOTH_BINARY), d.broadcast(f"operand {n}", FLOATS))
        for n in range(d.pick("chain", (1, 2, 3)) if d.uses("post_ops") else 0)
    ]
    attr = d.attr(post_ops=post_ops, **d.options(runtime_scales=[["src"], ["dst"], ["src", "dst"]]))
    src = d.tensor("src", FORWARD_TYPES)
    dst = d.output("dst", FORWARD_TYPES)
    return Problem(SoftmaxForward(src, dst, axis=d.axis, **fields), attr)


def _softmax_backward(d: _Draws) -> Problem:
    tensors = d.tensor("dst", FLOATS), d.output("diff_dst", FLOATS), d.output("diff_src", FLOATS)
    fields = d.options(algorithm=["log_softmax"], temperature=[0.7, 2.0])
    return Problem(SoftmaxBackward(*tensors, axis=d.axis, **fields), d.attr())


def _logsumexp(d: _Draws) -> Problem:
    dst = d.tensor("dst", FLOATS, (*d.dims[: d.axis], 1, *d.dims[d.axis + 1 :]))
    return Problem(LogSumExp(d.tensor("src", FORWARD_TYPES), dst, axis=d.axis), d.attr())


def _loss_fields(d: _Draws) -> dict[str, Any]:
    fields = d.options(
        reduction=["sum", "none"], ignore_index=[1], label_smoothing=[0.1, 1.0], loss_weight=[0.5]
    )
    has_indices = any(each in d.supports for each in INDEX_TYPES)
    if has_indices and d.pick("indices", (True, True, False)):
        fields["labels"] = d.tensor("labels", INDEX_TYPES, d.dims[: d.axis] + d.dims[d.axis + 1 :])
    else:
        fields["labels"] = d.tensor("labels", FLOATS)
    if d.uses("weight"):
        fields["weight"] = d.tensor("weight", FLOATS, (d.dims[d.axis],))
    return fields | {"axis": d.axis}


def _loss_forward(d: _Draws) -> Problem:
    fields = _loss_fields(d) | d.options(prop_kind=["forward_inference"])
    fields |= {name: d.output(name, FLOATS) for name in ("dst", "diff_src") if d.uses(name)}
    return Problem(SoftmaxLossForward(d.tensor("src", FLOATS), **fields), d.attr())


def _loss_backward(d: _Draws) -> Problem:
    if not (sources := [name for name in ("dst", "src") if name in d.supports]):
        raise Unavailable("the backward loss needs 'dst' or 'src' in supports")
    source = d.pick("source", sources)
    fields = _loss_fields(d)
    fields |= {source: d.tensor(source, FLOATS), "diff_src": d.output("diff_src", FLOATS)}
    if d.uses("diff_loss"):
        rows = d.dims[: d.axis] + d.dims[d.axis + 1 :] if fields.get("reduction") == "none" else ()
        fields["diff_loss"] = d.tensor("diff_loss", FLOATS, rows)
    return Problem(SoftmaxLossBackward(**fields), d.attr())


def _sum(d: _Draws) -> Problem:
    count = d.pick("sources", (2, 1, 3, 5, 18))
    sources = [d.tensor(f"src {n % 3}", ALL_TYPES) for n in range(count)]
    scales = d.options(scales=[[(-1) ** n * (0.3 + n / 7) for n in range(count)]])
    return Problem(Sum(sources, d.output("dst", ALL_TYPES), **scales), d.attr())


def _reorder(d: _Draws) -> Problem:
    other = _Draws(d.supports, -d.seed, d.dims, d.axis)  # here the two should differ
    return Problem(Reorder(d.tensor("src", ALL_TYPES), other.tensor("dst", ALL_TYPES)), d.attr())


GENERATORS: dict[type, Callable[[_Draws], Problem]] = {
    SoftmaxForward: _softmax_forward,
    SoftmaxBackward: _softmax_backward,
    LogSumExp: _logsumexp,
    SoftmaxLossForward: _loss_forward,
    SoftmaxLossBackward: _loss_backward,
    Sum: _sum,
    Reorder: _reorder,
}


def generate(op: type, supports: Collection[str], seed: int, dims: Dims, axis: int) -> Problem:
    """The problem with the types, layouts and options that `seed` stands for."""
    return GENERATORS[op](_Draws(supports, seed, dims, axis))
