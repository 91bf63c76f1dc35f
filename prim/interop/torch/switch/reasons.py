"""Why a call is left to PyTorch, and the tests that several ops share."""

import enum
import math

import torch
from torch import Tensor

FLOATS = frozenset({torch.float32, torch.bfloat16, torch.float16, torch.float64})


class Reason(enum.StrEnum):
    SMALL = "too small to gain"
    SHAPE = "a shape at which prim is no faster"
    WATCHED = "traced or transformed, or not a plain tensor"
    ARGUMENTS = "arguments that prim does not take"
    SPECIAL_VALUES = "NaN, infinity or an empty result"
    BACKEND = "the program chose a backend"
    NO_KERNELS = "NUMBA_DISABLE_JIT is set"


def is_backend_chosen() -> bool:
    """Despite their module, these two hold for the CPU too."""
    return not (torch.backends.cuda.flash_sdp_enabled() and torch.backends.cuda.math_sdp_enabled())


def are_finite(*tensors: Tensor) -> bool:
    """A sum is PyTorch's quickest pass. If it overflows, the call only goes to PyTorch."""
    for tensor in tensors:
        wide = torch.float32 if tensor.dtype == torch.float16 else None
        if not math.isfinite(tensor.detach().sum(dtype=wide).item()):
            return False
    return True
