"""The three implementations, `simd`, `njit` and `ref`.

Some load LLVM or Numba, which is slow, so none is imported until the first dispatch. Each then
registers itself, as a plugin does.
"""

from prim.engine.registry import register_late

for _op in (
    "softmax",
    "logsumexp",
    "loss",
    "distributions",
    "sampling",
    "elementwise",
    "rowwise",
    "attention",
):
    register_late(f"prim.impl.ref.{_op}")
for _op in (
    *("softmax", "logsumexp", "loss", "entropy", "divergence"),
    *("sampling", "reorder", "sum", "rowwise", "attention"),
):
    register_late(f"prim.impl.simd.{_op}.plan")
register_late("prim.impl.njit.implementations")
