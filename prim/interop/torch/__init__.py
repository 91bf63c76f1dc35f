"""prim's softmaxes and losses for PyTorch, with autograd."""

try:
    import torch  # noqa: F401
except ImportError as error:
    raise ImportError(
        "prim.interop.torch needs PyTorch: pip install torch (prim-dnn's extra 'torch')"
    ) from error

from prim.interop.torch.activations import log_softmax, softmax
from prim.interop.torch.attention import scaled_dot_product_attention
from prim.interop.torch.distributions import divergence, entropy, logsumexp
from prim.interop.torch.flex.attention import flex_attention
from prim.interop.torch.for_new_ops import function
from prim.interop.torch.linear import linear_cross_entropy
from prim.interop.torch.losses import causal_lm_loss, cross_entropy
from prim.interop.torch.rowwise import rowwise
from prim.interop.torch.switch.served import accelerate
from prim.interop.torch.varlen import varlen_attn

__all__ = [
    "accelerate",
    "causal_lm_loss",
    "cross_entropy",
    "divergence",
    "entropy",
    "flex_attention",
    "function",
    "linear_cross_entropy",
    "log_softmax",
    "logsumexp",
    "rowwise",
    "scaled_dot_product_attention",
    "softmax",
    "varlen_attn",
]
