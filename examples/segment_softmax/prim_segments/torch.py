"""The segment softmax for PyTorch, with autograd."""

import prim_segments
from prim.interop.torch import function

segment_softmax = function(
    prim_segments.segment_softmax, backward=function(prim_segments.segment_softmax_backward)
)
