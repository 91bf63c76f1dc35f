"""Reference entropy and divergences."""

import math
from typing import Any, NamedTuple

import numpy as np

from prim.desc.data_type import DataType, arithmetic_type
from prim.desc.ops.divergence import Divergence, DivergencePrimitiveDesc
from prim.desc.ops.entropy import Entropy, EntropyPrimitiveDesc
from prim.engine.context import ExecContext
from prim.engine.memory import Memory, storage_of
from prim.engine.registry import register
from prim.impl.ref.base import TYPES_AND_LAYOUTS, Reference, exp, write_losses
from prim.impl.ref.chunks import Chunk, RowGroup, Term, remembers_last_chunk, row_groups
from prim.impl.ref.logits import Logits


class _Distribution:
    """The softmax of a group of rows."""

    def __init__(self, rows: RowGroup, src: Memory, real: DataType, temperature: float) -> None:
        self._real = real
        self._logits = Logits(rows, src, real, temperature)
        self._log_total = rows.log_total(self._logits.shifted)

    @remembers_last_chunk
    def log(self, chunk: Chunk) -> np.ndarray:
        return self._logits.shifted(chunk) - self._log_total

    def times(self, chunk: Chunk, values: np.ndarray | float = 1.0) -> np.ndarray:
        """The probabilities times `values`. A probability of 0 gives 0, even with inf or NaN."""
        p = exp(self.log(chunk), self._real)
        return np.where(p == 0, 0, p * values)


def _gradient_of_mean(rows: RowGroup, q: _Distribution, slopes: Term) -> Term:
    """The gradient in the logits of a function whose derivatives in the softmax q are `slopes`."""
    mean = rows.sum(lambda chunk: q.times(chunk, slopes(chunk)))
    return lambda chunk: q.times(chunk, slopes(chunk) - mean)


@register
class RefEntropy(Reference[EntropyPrimitiveDesc]):
    op = Entropy
    supports = TYPES_AND_LAYOUTS | {"temperature", "diff_src", "diff_dst"}

    def compute(self, ctx: ExecContext) -> None:
        for rows in row_groups(self.pd.src_md, self.pd.axis):
            self._compute_rows(ctx, rows)

    def _compute_rows(self, ctx: ExecContext, rows: RowGroup) -> None:
        op = self.pd.op_desc
        real = arithmetic_type(op.src.data_type, self.pd.dst_md.data_type)
        p = _Distribution(rows, ctx["src"], real, op.temperature)
        entropy = rows.sum(lambda chunk: p.times(chunk, -p.log(chunk)))
        if op.diff_src:
            factor: Any = 1 / op.temperature
            if op.diff_dst:
                factor = factor * rows.read_per_row(ctx["diff_dst"]).astype(np.float64)
            gradient = _gradient_of_mean(rows, p, lambda chunk: -p.log(chunk))
            rows.write(ctx["diff_src"], lambda chunk: gradient(chunk) * factor)
        rows.write_per_row(ctx["dst"], entropy)


class _Measured(NamedTuple):
    divergence: np.ndarray
    gradient: Term


def _relative_entropy(rows: RowGroup, p: _Distribution, log_q: Term) -> np.ndarray:
    """KL(p||q), as the sum of p log(p / q) - p + q, whose terms are never negative."""

    def terms(chunk: Chunk) -> np.ndarray:
        log_ratio = log_q(chunk) - p.log(chunk)
        far = np.exp(log_q(chunk)) - p.times(chunk, 1 + log_ratio)
        return np.where(np.abs(log_ratio) < 1, p.times(chunk, np.expm1(log_ratio) - log_ratio), far)

    return rows.sum(terms)


def _kl(rows: RowGroup, p: _Distribution, q: _Distribution, _beta: float) -> _Measured:
    return _Measured(_relative_entropy(rows, p, q.log), lambda c: q.times(c) - p.times(c))


def _reverse_kl(rows: RowGroup, p: _Distribution, q: _Distribution, _beta: float) -> _Measured:
    gradient = _gradient_of_mean(rows, q, lambda chunk: q.log(chunk) - p.log(chunk))
    return _Measured(_relative_entropy(rows, q, p.log), gradient)


def _js(rows: RowGroup, p: _Distribution, q: _Distribution, beta: float) -> _Measured:
    @rows.cached
    def log_m(chunk: Chunk) -> np.ndarray:
        log_p = p.log(chunk)
        log_q = q.log(chunk)
        mixed = np.logaddexp(log_p + math.log(beta), log_q + math.log1p(-beta))
        return np.where(log_p == log_q, log_p, mixed)

    of_p = _relative_entropy(rows, p, log_m)
    of_q = _relative_entropy(rows, q, log_m)
    gradient = _gradient_of_mean(rows, q, lambda chunk: (1 - beta) * (q.log(chunk) - log_m(chunk)))
    return _Measured(beta * of_p + (1 - beta) * of_q, gradient)


_DIVERGENCES = {"kl": _kl, "reverse_kl": _reverse_kl, "js": _js}


@register
class RefDivergence(Reference[DivergencePrimitiveDesc]):
    op = Divergence
    supports = TYPES_AND_LAYOUTS | {
        *("algorithm", "beta", "temperature", "reduction", "row_mask", "diff_src", "diff_loss")
    }

    def compute(self, ctx: ExecContext) -> None:
        factor = self._reduction_factor(ctx)
        write_losses(ctx, lambda rows: self._compute_rows(ctx, rows, factor) * factor)

    def _reduction_factor(self, ctx: ExecContext) -> float:
        if self.pd.op_desc.reduction != "mean":
            return 1.0
        count = math.prod(self.pd.row_dims)
        if "row_mask" in ctx:
            count = int(np.count_nonzero(storage_of(ctx["row_mask"]).read()))
        return 1 / max(count, 1)

    def _compute_rows(self, ctx: ExecContext, rows: RowGroup, factor: Any) -> np.ndarray:
        op = self.pd.op_desc
        real = arithmetic_type(op.src.data_type)
        p = _Distribution(rows, ctx["target"], real, op.temperature)
        q = _Distribution(rows, ctx["src"], real, op.temperature)
        measured = _DIVERGENCES[op.algorithm](rows, p, q, op.beta)
        counted = rows.read_per_row(ctx["row_mask"]) if op.row_mask else True
        factor = factor / op.temperature
        if op.diff_loss:
            factor = factor * rows.read_per_row(ctx["diff_loss"]).astype(np.float64)
        factor = np.where(np.isnan(measured.divergence), np.nan, factor)
        if op.diff_src:
            gradient = measured.gradient
            rows.write(
                ctx["diff_src"], lambda chunk: np.where(counted, gradient(chunk) * factor, 0)
            )
        return np.where(counted, np.maximum(measured.divergence, 0), 0)
