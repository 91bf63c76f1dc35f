"""Attention, sampling and a fused training loss for Hugging Face Transformers.

Importing this registers `attn_implementation="prim"`.
"""

try:
    import torch  # noqa: F401
    import transformers
except ImportError as error:
    raise ImportError(
        "prim.interop.transformers needs PyTorch and Transformers: pip install torch transformers "
        "(prim-dnn's extra 'transformers')"
    ) from error

from prim.interop.transformers.attention import attention as _attention
from prim.interop.transformers.fused_attention import fuse_attention
from prim.interop.transformers.fused_loss import fuse_loss
from prim.interop.transformers.mask import make_mask as _make_mask
from prim.interop.transformers.sampler import Sampler

__all__ = ["Sampler", "fuse_attention", "fuse_loss"]

# Pickles name the public path.
Sampler.__module__ = fuse_attention.__module__ = fuse_loss.__module__ = __name__

transformers.AttentionInterface.register("prim", _attention)
transformers.AttentionMaskInterface.register("prim", _make_mask)
