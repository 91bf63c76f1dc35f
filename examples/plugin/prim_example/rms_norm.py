"""A new op: its descriptor, its pd, and an implementation."""

from collections.abc import Callable
from typing import Any

import attrs

import prim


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


class VectorRMSNorm(prim.Implementation):
    name = "example:rms_norm"
    op = RMSNorm
    supports = {"f32", "bf16", "f16", "epsilon"}

    def build(self) -> Callable[[prim.ExecContext], None]:
        from prim.kernel import parallel
        from prim_example.kernels import rms_norm

        pd = self.pd
        names = ("src", "weight", "dst")
        length = pd.src_md.dims[-1]
        launch = parallel(
            rms_norm.compile(pd.engine.isa, *(pd.arg_md(name).data_type for name in names)),
            pd.src_md.size // max(length, 1),
            threads=pd.engine.threads,
            work=pd.src_md.size,
            length=length,
            epsilon=pd.op_desc.epsilon,
        )
        return lambda ctx: launch(*(ctx[name].raw() for name in names))
