"""Reference logsumexp."""

import numpy as np

from prim.desc.data_type import arithmetic_type
from prim.desc.ops.logsumexp import LogSumExp, LogSumExpPrimitiveDesc
from prim.engine.context import ExecContext
from prim.engine.registry import register
from prim.impl.ref.base import TYPES_AND_LAYOUTS, Reference
from prim.impl.ref.chunks import Chunk, RowGroup, row_groups
from prim.impl.ref.logits import Logits


@register
class RefLogSumExp(Reference[LogSumExpPrimitiveDesc]):
    op = LogSumExp
    supports = TYPES_AND_LAYOUTS | {"temperature", "mask", "weight", "return_sign"}

    def compute(self, ctx: ExecContext) -> None:
        for rows in row_groups(self.pd.src_md, self.pd.axis):
            self._compute_rows(ctx, rows)

    def _compute_rows(self, ctx: ExecContext, rows: RowGroup) -> None:
        op = self.pd.op_desc
        arithmetic = arithmetic_type(op.src.data_type, self.pd.dst_md.data_type)
        weight = ctx.get("weight")
        logits = Logits(
            rows, ctx["src"], arithmetic, op.temperature, ctx.get("mask"), weight=weight
        )
        row_max = logits.row_max
        # Infinite terms of both signs must meet as NaN, and a row of -inf must sum to 0.
        max_term = np.where(np.isinf(row_max), np.exp(row_max), 1)

        def summed(chunk: Chunk, at_max: bool) -> np.ndarray:
            terms = max_term if at_max else np.exp(logits.shifted(chunk))
            weighted = terms * chunk.read(weight) if weight else terms
            return np.where((logits.held(chunk) == row_max) == at_max, weighted, 0)

        leading = rows.sum(lambda chunk: summed(chunk, at_max=True))
        rest = rows.sum(lambda chunk: summed(chunk, at_max=False))
        total = leading + rest
        beside_leading = np.log(np.abs(leading)) + np.log1p(rest / leading)
        is_led = np.abs(rest) < np.abs(leading) / 2
        result = logits.largest_z + np.where(is_led, beside_leading, np.log(np.abs(total)))
        if op.return_sign:
            rows.reduced.write(ctx["sign"], np.sign(total))
        else:
            result = np.where(total < 0, np.nan, result)
        rows.reduced.write(ctx["dst"], result)
