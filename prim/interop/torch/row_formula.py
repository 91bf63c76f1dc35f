"""A row function in plain PyTorch, from its traced program."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from prim.codegen.programs.operations import OPERATIONS
from prim.desc.data_type import DataType
from prim.desc.ops.rowwise.program import CASTS, Extent, Node
from prim.interop.torch.formulas import arithmetic_type
from prim.interop.torch.row_passes import RowCall


def _rounded(to: DataType, x: Tensor) -> Tensor:
    """The gradient passes through unrounded."""
    zero = torch.where(x.isfinite(), x - x.detach(), 0)
    return x.detach().to(getattr(torch, to.numpy_name)).to(x.dtype) + zero


def _norm_root(x: Tensor) -> Tensor:
    """Its gradient at 0 is 0."""
    return x.masked_fill(x == 0, 1).sqrt().masked_fill(x == 0, 0)


ON_ELEMENTS: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "divide": torch.div,
    "power": torch.pow,
    "array_power": torch.pow,
    "negative": torch.neg,
    "positive": torch.clone,
    "absolute": torch.abs,
    "square": lambda x: x * x,
    "sqrt": torch.sqrt,
    "norm_root": _norm_root,
    "exp": torch.exp,
    "exp2": torch.exp2,
    "expm1": torch.expm1,
    "log": torch.log,
    "log2": torch.log2,
    "log1p": torch.log1p,
    "xlogy": torch.xlogy,
    "tanh": torch.tanh,
    "erf": torch.erf,
    "expit": torch.sigmoid,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "clip_below": torch.clamp_min,
    "clip_above": torch.clamp_max,
    "clip": torch.clamp,
    "where": torch.where,
    "rint": torch.round,
    **{op: functools.partial(_rounded, to) for op, to in CASTS.items()},
    "detach": torch.detach,
    "less": torch.lt,
    "less_equal": torch.le,
    "greater": torch.gt,
    "greater_equal": torch.ge,
    "equal": torch.eq,
    "not_equal": torch.ne,
    "isfinite": torch.isfinite,
    "isnan": torch.isnan,
    "bitwise_and": torch.logical_and,
    "bitwise_or": torch.logical_or,
    "invert": torch.logical_not,
}
ON_ROWS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
}


def results(call: RowCall, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> list[Tensor]:
    evaluation = _Evaluation(call, tensors, numbers)
    return [evaluation.result(number) for number in range(len(call.traced.program.results))]


class _Evaluation:
    """A per-row value keeps the axis, with size 1. Numbers are f64, as in the kernels."""

    def __init__(self, call: RowCall, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> None:
        self._program = call.traced.program
        self._first = tensors[0]
        self._axis = call.options["axis"]
        self._dtype = call.options["dtype"]
        self._tensors = dict(zip(call.names, tensors, strict=True))
        self._numbers = dict(zip(call.op.definition.numbers, numbers, strict=True))
        widens = self._dtype == torch.float64 or any(
            node.op == "to_f64" and node.extent is not Extent.NUMBER for node in self._program.nodes
        )
        self._real = torch.float64 if widens else arithmetic_type(*tensors)
        self._values: list[Tensor] = []
        for node in self._program.nodes:
            self._values.append(self._value(node))

    def _number(self, value: Any) -> Tensor:
        return torch.ones((), dtype=torch.float64, device=self._first.device) * value

    def _value(self, node: Node) -> Tensor:
        if node.op == "tensor":
            tensor = self._tensors[node.label]
            return tensor.to(torch.bool if node.is_bool else self._real).expand_as(self._first)
        if node.op == "number":
            return self._number(self._numbers[node.label])
        if node.op == "constant":
            return self._number(float.fromhex(node.label))
        if node.op == "length":
            return self._number(self._first.shape[self._axis])
        real = torch.float64 if node.extent is Extent.NUMBER else self._real
        conditions = OPERATIONS[node.op].conditions
        operands = [
            self._values[place].to(torch.bool if position < conditions else real)
            for position, place in enumerate(node.arguments)
        ]
        if node.op == "spread":
            return operands[0].expand_as(self._first)
        if node.op in ON_ROWS:
            return ON_ROWS[node.op](operands[0].expand_as(self._first), self._axis, keepdim=True)
        return ON_ELEMENTS[node.op](*operands)

    def result(self, number: int) -> Tensor:
        value = self._values[self._program.results[number]]
        if self._program.is_per_element(number):
            return value.to(self._dtype or self._first.dtype).contiguous()
        shape = list(self._first.shape)
        shape[self._axis] = 1
        per_row = value.expand(shape).squeeze(self._axis)
        return per_row.to(self._dtype or arithmetic_type(self._first)).contiguous()
