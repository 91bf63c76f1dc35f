"""oneDNN's descriptor / primitive-descriptor / primitive model, on SIMD kernels."""

import prim.impl  # noqa: F401  Registers the built-in implementations.
from prim.caches import clear_caches, warm_up
from prim.desc.attr import Accumulate, Attr, Binary, Eltwise, Select
from prim.desc.axis_desc import AxisPrimitiveDesc
from prim.desc.data_type import DataType
from prim.desc.errors import DataNotBound, InvalidArguments, PrimError, Unimplemented
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.op_desc import OpDesc
from prim.desc.ops.attention.descriptors import AttentionBackward, AttentionForward
from prim.desc.ops.divergence import Divergence
from prim.desc.ops.entropy import Entropy
from prim.desc.ops.logsumexp import LogSumExp
from prim.desc.ops.loss import SoftmaxLossBackward, SoftmaxLossForward
from prim.desc.ops.reorder import Reorder
from prim.desc.ops.sampling import FilterLogits, Sample
from prim.desc.ops.softmax import SoftmaxBackward, SoftmaxForward
from prim.desc.ops.sum import Sum
from prim.desc.primitive_desc import PrimitiveDesc
from prim.engine.cache import cache_info
from prim.engine.context import ExecContext
from prim.engine.engine import Engine
from prim.engine.implementation import Implementation
from prim.engine.memory import Memory
from prim.engine.primitive import Primitive
from prim.engine.registry import implementations, register, unregister
from prim.functions.attention import attention, attention_backward
from prim.functions.distributions import divergence, divergence_with_grad, entropy
from prim.functions.elementwise import convert, scaled_sum
from prim.functions.engines import using
from prim.functions.for_new_ops import function
from prim.functions.logsumexp import logsumexp
from prim.functions.loss import cross_entropy, cross_entropy_with_grad
from prim.functions.quantization import dequantize, quantize
from prim.functions.rowwise import rowwise
from prim.functions.sampling import filter_logits, sample
from prim.functions.softmax import log_softmax, softmax, softmax_backward
from prim.pickling import use_public_paths as _use_public_paths

__version__ = "0.4.0"

__all__ = [
    "Accumulate",
    "AttentionBackward",
    "AttentionForward",
    "Attr",
    "AxisPrimitiveDesc",
    "Binary",
    "DataNotBound",
    "DataType",
    "Divergence",
    "Eltwise",
    "Engine",
    "Entropy",
    "ExecContext",
    "FilterLogits",
    "Implementation",
    "InvalidArguments",
    "LogSumExp",
    "Memory",
    "MemoryDesc",
    "OpDesc",
    "PrimError",
    "Primitive",
    "PrimitiveDesc",
    "Reorder",
    "Sample",
    "Select",
    "SoftmaxBackward",
    "SoftmaxForward",
    "SoftmaxLossBackward",
    "SoftmaxLossForward",
    "Sum",
    "Unimplemented",
    "attention",
    "attention_backward",
    "cache_info",
    "clear_caches",
    "convert",
    "cross_entropy",
    "cross_entropy_with_grad",
    "dequantize",
    "divergence",
    "divergence_with_grad",
    "entropy",
    "filter_logits",
    "function",
    "implementations",
    "log_softmax",
    "logsumexp",
    "quantize",
    "register",
    "rowwise",
    "sample",
    "scaled_sum",
    "softmax",
    "softmax_backward",
    "unregister",
    "using",
    "warm_up",
]

_use_public_paths({name: globals()[name] for name in __all__})
