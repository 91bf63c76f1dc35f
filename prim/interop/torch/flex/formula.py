"""Attention with traced functions in plain PyTorch. It makes the whole matrix of scores."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from prim.codegen.programs.operations import OPERATIONS
from prim.desc.ops.attention.modifiers import INDICES
from prim.desc.ops.rowwise.indexing import GATHERS
from prim.desc.ops.rowwise.program import Node, Program
from prim.functions.signature import Arguments
from prim.interop.torch import attention_formula, formulas
from prim.interop.torch.flex.programs import modifiers_of
from prim.interop.torch.row_formula import ON_ELEMENTS


def _dividing(divide: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A divisor of 0 gives 0, as in the kernels. PyTorch would raise, even for a hidden key."""
    return lambda x, y: divide(x, y.masked_fill(y == 0, 1)) * (y != 0)


_ON_INTEGERS: dict[str, Callable[..., Tensor]] = ON_ELEMENTS | {
    "floor_divide": _dividing(torch.floor_divide),
    "remainder": _dividing(torch.remainder),
    "bitwise_and": torch.bitwise_and,
    "bitwise_or": torch.bitwise_or,
    "bitwise_xor": torch.bitwise_xor,
    "of": Tensor.long,
}


def attention(arguments: Arguments) -> list[Tensor]:
    """The result and the logsumexp."""
    z = scores(arguments)
    value = attention_formula.for_each_head(arguments["value"].to(z.dtype), arguments["query"])
    return [
        attention_formula.weighted_values(z, value, {**arguments, "sinks": None}),
        formulas.logsumexp({"x": z, "mask": None, "dims": [-1], "keepdim": False}),
    ]


def scores(arguments: Arguments) -> Tensor:
    """After the score function, with -inf for a hidden key."""
    query, mask = arguments["query"], arguments["mask"]
    real = formulas.arithmetic_type(query)
    key = attention_formula.for_each_head(arguments["key"].to(real), query)
    z = attention_formula.scaled_products(key, arguments)

    modifiers, tables = modifiers_of(arguments), arguments["tables"]
    is_visible = z.new_ones((), dtype=torch.bool)
    if mask is not None:
        is_visible = ~formulas.hidden_by(mask, real)
    if mask_mod := modifiers.get("mask_mod"):
        own_tables = tables[len(tables) - mask_mod.table_count :]
        is_kept = _Evaluation(mask_mod.program, own_tables, z, is_visible).result
        is_visible = is_visible & is_kept.bool()
    if score_mod := modifiers.get("score_mod"):
        z = _Evaluation(score_mod.program, tables, z, is_visible).result.to(real).expand_as(z)
    if mask is not None and mask.is_floating_point():
        z = z + mask.to(real)
    return torch.where(is_visible, z, -math.inf)


class _Evaluation:
    """A program on grids of indices, which broadcast to the scores."""

    def __init__(
        self, program: Program, tables: Sequence[Tensor], scores: Tensor, is_visible: Tensor
    ) -> None:
        self._tables = tables
        self._scores = scores
        self._is_visible = is_visible
        widens = any(node.op == "to_f64" for node in program.nodes)
        self._real = torch.float64 if widens else formulas.arithmetic_type(scores, *tables)
        values: list[Tensor] = []
        for node in program.nodes:
            values.append(self._value(node, [values[place] for place in node.arguments]))
        self.result = values[program.results[0]]

    def _value(self, node: Node, operands: list[Tensor]) -> Tensor:
        scores = self._scores
        if node.op == "tensor":
            return self._input(scores)
        if node.op in GATHERS:
            return self._gather(self._tables[int(node.label)], operands)
        if node.op == "constant":
            return scores.new_full((), float.fromhex(node.label), dtype=self._real)
        if node.op == "int_constant":
            return scores.new_full((), int(node.label), dtype=torch.int64)
        if node.op == "int_index":
            axis = INDICES.index(node.label)
            indices = torch.arange(scores.shape[axis], device=scores.device)
            return indices.view(-1, *[1] * (3 - axis))
        if node.op == "int_where":
            test, if_true, if_false = operands
            return torch.where(test.bool(), if_true, if_false)
        if node.op.startswith("int_"):
            return _ON_INTEGERS[node.op.removeprefix("int_")](*operands)
        if node.op in ("real_of", "spread"):
            return operands[0].to(self._real)
        conditions = OPERATIONS[node.op].conditions
        tests = [each.bool() for each in operands[:conditions]]
        return ON_ELEMENTS[node.op](
            *tests, *[each.to(self._real) for each in operands[conditions:]]
        )

    def _input(self, x: Tensor) -> Tensor:
        """A body may give NaN for a hidden key, which must not reach the gradients."""
        x = x.to(self._real)
        return torch.where(self._is_visible, x, x.detach())

    def _gather(self, table: Tensor, indices: list[Tensor]) -> Tensor:
        """A hidden key's index may be out of range, so each is wrapped into it."""
        wrapped = [index % extent for index, extent in zip(indices, table.shape, strict=True)]
        # PyTorch would take an index of no dims for a Python integer, which no tracer can follow.
        found = table[tuple(map(torch.atleast_1d, wrapped))] if indices else table
        if found.is_floating_point():
            return self._input(found)
        return found if found.dtype == torch.bool else found.long()
