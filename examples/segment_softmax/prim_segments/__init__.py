"""Softmax over ragged segments, such as each node's incoming edges in graph attention.

`prim_segments.torch.segment_softmax` is the same for PyTorch, with autograd.
"""

import prim
from prim_segments.implementations import VectorBackward, VectorForward
from prim_segments.ops import SegmentSoftmax, SegmentSoftmaxBackward

# Whoever uses a new op imports its package, so it needs no entry point.
prim.register(VectorForward)
prim.register(VectorBackward)

segment_softmax = prim.function(SegmentSoftmax, inputs=("src", "offsets"), outputs={"dst": "src"})
segment_softmax_backward = prim.function(
    SegmentSoftmaxBackward, inputs=("dst", "diff_dst", "offsets"), outputs={"diff_src": "dst"}
)

__all__ = [
    "SegmentSoftmax",
    "SegmentSoftmaxBackward",
    "segment_softmax",
    "segment_softmax_backward",
]
