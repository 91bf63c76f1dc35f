"""How: the built-in implementations. They register through the same door as a plugin."""

from prim.engine.registry import register
from prim.impl.ref.elementwise import RefReorder, RefSum
from prim.impl.ref.loss import RefLossBackward, RefLossForward
from prim.impl.ref.softmax import RefLogSumExp, RefSoftmaxBackward, RefSoftmaxForward
from prim.impl.simd.elementwise import SimdReorder, SimdSum
from prim.impl.simd.loss import SimdLossBackward, SimdLossForward
from prim.impl.simd.softmax import SimdLogSumExp, SimdSoftmaxBackward, SimdSoftmaxForward

for _implementation in (
    *(SimdSoftmaxForward, RefSoftmaxForward),
    *(SimdSoftmaxBackward, RefSoftmaxBackward),
    *(SimdLogSumExp, RefLogSumExp),
    *(SimdLossForward, RefLossForward),
    *(SimdLossBackward, RefLossBackward),
    *(SimdSum, RefSum),
    *(SimdReorder, RefReorder),
):
    register(_implementation)
