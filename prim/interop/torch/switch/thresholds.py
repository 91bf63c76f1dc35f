"""The smallest calls that prim makes faster. Below them, the Python around a kernel costs more.

They are for one thread, and leave a margin, since a served call may also have to compile.
"""

from typing import NamedTuple


class Threshold(NamedTuple):
    inference: int
    training: int
    """Higher, because autograd calls back into Python for the backward pass."""

    def is_met(self, size: int, is_training: bool) -> bool:
        return size >= (self.training if is_training else self.inference)


# In elements of the input.
SOFTMAX = Threshold(65_536, 131_072)  # PyTorch's backward pass is as quick as prim's
CROSS_ENTROPY = Threshold(65_536, 131_072)  # training pays for a copy of the logits
LOGSUMEXP = Threshold(16_384, 16_384)  # PyTorch makes several passes

# In scores, for all heads.
ATTENTION = Threshold(131_072, 131_072)  # PyTorch's fused f32 kernel is nearly as quick
ATTENTION_16_BIT = Threshold(65_536, 16_384)  # its backward pass is several times slower
ATTENTION_WITH_DROPOUT = Threshold(8_192, 8_192)
"""PyTorch has no fused kernel for it. The two must be equal: checkpointing runs a call with and
without autograd, and both runs must drop the same entries."""

MULTI_HEAD = 65_536
"""For evaluation mode, where PyTorch makes the whole matrix."""

FEW_QUERIES = 8
"""Reading the keys takes as long as this many queries do. With fewer, a call counts as having so
many; but in f32, reading masked keys once more to look for NaN would cost all that prim gains."""
WIDE_HEAD = 256
"""From this head size on, the time goes to matrix products, and in f32 PyTorch's are as quick."""
