"""A new op: its descriptor, its pd, an implementation and a function."""

from typing import Any

import attrs

import prim
from prim.kernel import RowImplementation, Rows, sqrt


class RMSNormPrimitiveDesc(prim.PrimitiveDesc["RMSNorm"]):
    def declare(self) -> tuple[dict[str, Any], dict[str, Any]]:
        op = self.op_desc
        return {"src": op.src, "weight": op.weight}, {"dst": self.follow(op.dst, op.src)}


@attrs.frozen
class RMSNorm(prim.OpDesc[RMSNormPrimitiveDesc]):
    """dst = src / sqrt(mean(src ** 2) + epsilon) * weight, along the last axis."""

    kind = "rms_norm"
    pd_class = RMSNormPrimitiveDesc

    src: prim.MemoryDesc
    weight: prim.MemoryDesc
    dst: prim.MemoryDesc | None = None
    epsilon: float = attrs.field(default=1e-6, kw_only=True)

    def __attrs_post_init__(self) -> None:
        dims = self.src.dims
        if not dims or self.weight.dims != dims[-1:]:
            raise prim.InvalidArguments(
                f"weight: expected the last of the dims {dims}, got {self.weight.dims}"
            )
        if self.dst is not None and self.dst.dims != dims:
            raise prim.InvalidArguments(f"dst: expected dims {dims}, got {self.dst.dims}")
        if not self.epsilon >= 0:
            raise prim.InvalidArguments(f"epsilon: expected 0 or more, got {self.epsilon}")


class RowRMSNorm(RowImplementation):
    name = "example:rms_norm"
    op = RMSNorm
    supports = {"f32", "bf16", "f16", "f64", "strided", "blocked", "epsilon"}
    scalars = {"epsilon": (0.0, 1e30)}

    @staticmethod
    def body(rows: Rows) -> None:
        squares = rows.sum(lambda at: at.load("src") * at.load("src"))
        scale = 1.0 / sqrt(squares / rows.length + rows.scalar("epsilon"))
        rows.write(dst=lambda at: at.load("src") * at[scale] * at.load("weight"))


rms_norm = prim.function(RMSNorm, inputs=("src", "weight"), outputs={"dst": "src"})
