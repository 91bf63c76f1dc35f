"""What the custom ops share."""

import contextlib
import ctypes
import functools
import mmap
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from prim.desc.errors import InvalidArguments, Unimplemented
from prim.engine import environment
from prim.engine.dlpack import from_tensor, not_on_cpu
from prim.engine.engine import Engine
from prim.functions.plans import chosen_engine, using

_HUGE_PAGE = 2 << 20


def check_tensor(name: str, value: Any, *, floating: bool = True) -> None:
    if not isinstance(value, torch.Tensor):
        raise InvalidArguments(f"{name}: expected a torch.Tensor, got {type(value).__name__}")
    if value.device.type != "cpu":
        raise not_on_cpu(name, value.device)
    if not torch.compiler.is_compiling() and forward_ad.unpack_dual(value).tangent is not None:
        # A custom op would drop the tangent without a word.
        raise Unimplemented(f"{name}: forward-mode differentiation is not supported")
    if floating and not value.is_floating_point():
        raise InvalidArguments(f"{name}: expected a floating-point tensor, got {value.dtype}")


def array(name: str, tensor: torch.Tensor | None) -> Any:
    return None if tensor is None else from_tensor(name, tensor.detach())


def output(tensor: torch.Tensor) -> np.ndarray:
    """A new tensor as an array. A large one asks for huge pages, as NumPy's own do.

    Faulting in small pages would take longer than the kernel that fills them.
    """
    if tensor.nbytes >= 4 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        start = tensor.data_ptr() + -tensor.data_ptr() % _HUGE_PAGE
        length = (tensor.data_ptr() + tensor.nbytes - start) & -_HUGE_PAGE
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE
        )
    return array("out", tensor)


def loss_type(logits: torch.Tensor) -> torch.dtype:
    return torch.float64 if logits.dtype == torch.float64 else torch.float32


@functools.cache
def _engine(threads: int) -> Engine:
    return Engine(threads=None if environment.text("PRIM_NUM_THREADS") else threads)


def torch_threads() -> contextlib.AbstractContextManager[Engine]:
    """Use as many threads as PyTorch does, so that the shared team never changes size."""
    return using(chosen_engine() or _engine(torch.get_num_threads()))
