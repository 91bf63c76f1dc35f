"""What the reference implementations share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from prim.desc.data_type import DataType
from prim.desc.float_mode import default_float_mode
from prim.engine.context import ExecContext
from prim.engine.implementation import PD, Implementation
from prim.engine.memory import storage_of
from prim.impl.ref.chunks import RowGroup, row_groups

# The types are spelt out, so that a new one is declined until `rounding.cast` handles it.
TYPES_AND_LAYOUTS = frozenset(
    {
        *("f32", "bf16", "f16", "f64", "f8_e4m3", "f8_e5m2", "s8", "u8", "s32", "s64", "bool"),
        *("strided", "blocked", "scratchpad"),
    }
)

# Below this distance from the maximum, the exponential is 0 in the arithmetic type.
_UNDERFLOW = {DataType.f32: -110.0, DataType.f64: -np.inf}


class Reference(Implementation[PD]):
    name = "ref:any"
    priority = 0

    def compute(self, ctx: ExecContext) -> None:
        """An output may be an input, so a chunk is written only after its last reading."""
        raise NotImplementedError

    def build(self) -> Callable[[ExecContext], None]:
        def run(ctx: ExecContext) -> None:
            with np.errstate(all="ignore"), default_float_mode():
                self.compute(ctx)

        return run


def write_losses(ctx: ExecContext, losses_of: Callable[[RowGroup], np.ndarray]) -> None:
    """Write the losses of the rows of `src`, or their sum if the op has a reduction."""
    pd: Any = ctx.pd
    reduces = pd.op_desc.reduction != "none"
    total = np.zeros(())
    for rows in row_groups(pd.src_md, pd.axis):
        losses = losses_of(rows)
        if reduces:
            total += losses.sum()
        else:
            rows.write_per_row(ctx["loss"], losses)
    if reduces:
        storage_of(ctx["loss"]).write(total)


def exp(log_values: np.ndarray, arithmetic: DataType) -> np.ndarray:
    return np.where(log_values < _UNDERFLOW[arithmetic], 0, np.exp(log_values))
