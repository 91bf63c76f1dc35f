"""Reference filtering and sampling: it sorts one row after another."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from prim.desc.data_type import DataType, arithmetic_type
from prim.desc.ops.sampling import (
    FILTER_OPTIONS,
    FilterLogits,
    FilterLogitsPrimitiveDesc,
    Sample,
    SamplePrimitiveDesc,
)
from prim.engine.context import ExecContext
from prim.engine.registry import register
from prim.impl.ref.base import TYPES_AND_LAYOUTS, Reference
from prim.impl.ref.chunks import RowGroup, row_groups
from prim.impl.ref.logits import Logits

_SUPPORTS = TYPES_AND_LAYOUTS | {"temperature", "top_k", "top_p", "min_p", "mask"}


class _Filtered(NamedTuple):
    """Some rows. Each array has the last axis whole, but for `is_greedy`, where it has size 1."""

    rows: RowGroup
    z: np.ndarray
    shifted: np.ndarray
    """z - max(z)."""
    is_kept: np.ndarray
    is_greedy: np.ndarray


def _filtered(ctx: ExecContext, arithmetic: DataType) -> Iterator[_Filtered]:
    src = ctx["src"]
    for rows in row_groups(src.md, src.md.ndims - 1):
        temperature, top_k, top_p, min_p = (
            _per_row(ctx, rows, each.name) for each in FILTER_OPTIONS
        )
        is_greedy = temperature == 0
        logits = Logits(rows, src, arithmetic, np.where(is_greedy, 1, temperature), ctx.get("mask"))
        z, held, shifted = map(rows.whole, (logits.z, logits.held, logits.shifted))
        is_kept = np.empty(held.shape, bool)
        for row in np.ndindex(held.shape[:-1]):
            options = top_k[row].item(), top_p[row].item(), min_p[row].item()
            is_kept[row] = _kept(held[row], shifted[row], *options)
        yield _Filtered(rows, z, shifted, is_kept, is_greedy)


def _per_row(ctx: ExecContext, rows: RowGroup, name: str) -> np.ndarray:
    if name in ctx:
        return rows.read_per_row(ctx[name]).astype(np.float64)
    return np.full(rows.reduced.shape, float(min(getattr(ctx.pd.op_desc, name), 1e300)))


def _kept(held: np.ndarray, shifted: np.ndarray, top_k: float, top_p: float, min_p: float) -> Any:
    is_kept = held > -np.inf
    order = np.argsort(-held)
    if 0 < top_k < held.size:
        is_kept &= held >= held[order[int(top_k) - 1]]
    if top_p < 1:
        mass = np.cumsum(np.where(is_kept, np.exp(shifted), 0)[order])
        is_kept &= held >= held[order[np.argmax(mass >= top_p * mass[-1])]]
    return is_kept & (shifted >= np.log(min_p))


@register
class RefFilterLogits(Reference[FilterLogitsPrimitiveDesc]):
    op = FilterLogits
    supports = _SUPPORTS

    def compute(self, ctx: ExecContext) -> None:
        arithmetic = arithmetic_type(self.pd.src_md.data_type, self.pd.dst_md.data_type)
        for filtered in _filtered(ctx, arithmetic):
            is_invalid = np.isnan(filtered.shifted).any(-1, keepdims=True)
            result = np.where(is_invalid, np.nan, np.where(filtered.is_kept, filtered.z, -np.inf))
            filtered.rows.all_of_it.write(ctx["dst"], result)


@register
class RefSample(Reference[SamplePrimitiveDesc]):
    op = Sample
    supports = _SUPPORTS | {"return_log_probs"}

    def compute(self, ctx: ExecContext) -> None:
        for filtered in _filtered(ctx, arithmetic_type(self.pd.src_md.data_type)):
            rows = filtered.rows
            running = np.cumsum(np.where(filtered.is_kept, np.exp(filtered.shifted), 0), -1)
            total = running[..., -1:]
            target = np.minimum(rows.read_per_row(ctx["uniforms"]) * total, np.nextafter(total, 0))
            is_reached = np.where(filtered.is_greedy, filtered.shifted == 0, running > target)
            tokens = is_reached.argmax(-1, keepdims=True)
            rows.write_per_row(ctx["tokens"], tokens)
            if "log_probs" in ctx:
                log_probs = np.take_along_axis(filtered.shifted, tokens, -1) - np.log(total)
                rows.write_per_row(ctx["log_probs"], np.where(filtered.is_greedy, 0, log_probs))
