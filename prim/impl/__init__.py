"""The three implementations, `simd`, `njit` and `ref`.

Some load LLVM or Numba, which is slow, so none is imported until the first dispatch. Each then
registers itself, as a plugin does.
"""

from prim.engine.registry import register_late

register_late(
    "prim.impl.ref.softmax",
    "prim.impl.ref.logsumexp",
    "prim.impl.ref.loss",
    "prim.impl.ref.distributions",
    "prim.impl.ref.sampling",
    "prim.impl.ref.elementwise",
    "prim.impl.ref.rowwise",
    "prim.impl.ref.attention",
    "prim.impl.simd.softmax.plan",
    "prim.impl.simd.logsumexp.plan",
    "prim.impl.simd.loss.plan",
    "prim.impl.simd.entropy.plan",
    "prim.impl.simd.divergence.plan",
    "prim.impl.simd.sampling.plan",
    "prim.impl.simd.reorder.plan",
    "prim.impl.simd.sum.plan",
    "prim.impl.simd.rowwise.plan",
    "prim.impl.simd.attention.plan",
    "prim.impl.njit.implementations",
)
