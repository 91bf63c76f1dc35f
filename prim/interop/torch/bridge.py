"""Runs a signature's call on tensors."""

import contextlib
import ctypes
import functools
import mmap
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from prim.desc.data_type import DataType, data_type_of
from prim.desc.errors import InvalidArguments
from prim.desc.layout.strides import stride_order
from prim.engine import environment, pool
from prim.engine.engine import Engine
from prim.engine.threads import within_pool
from prim.engine.torch_data import from_torch, not_on_cpu
from prim.functions import engines
from prim.functions.calls import call
from prim.functions.signature import Fields, Signature, Tensors, same_shape

Run = Callable[..., Tensors]
"""`run`; or `allocate`, while PyTorch only traces shapes."""

_HUGE_PAGE = 2 << 20
_TORCH_TYPES = {each: getattr(torch, each.numpy_name) for each in DataType}
_DATA_TYPES = {dtype: each for each, dtype in _TORCH_TYPES.items()}


def check_tensor(name: str, value: Any, *, floating: bool = True) -> None:
    if not isinstance(value, Tensor):
        raise InvalidArguments(f"{name}: expected a torch.Tensor, got {type(value).__name__}")
    if not (value.is_cpu or value.is_meta):
        raise not_on_cpu(name, value.device)
    if floating and not value.is_floating_point():
        raise InvalidArguments(f"{name}: expected a floating-point tensor, got {value.dtype}")


def allocate(
    signature: Signature, tensors: Tensors, fields: Fields, keeps_order: bool = False
) -> Tensors:
    """The call's results, unwritten. They are contiguous unless it `keeps_order` as NumPy does."""
    results = {}
    for name, result in signature.wanted_results(fields).items():
        like = tensors[result.like or signature.leader]
        shape = result.shape(like.shape, tensors, fields)
        own_type = _DATA_TYPES.get(like.dtype) or data_type_of(like.dtype)
        dtype = fields.get("dtype") or _TORCH_TYPES[result.data_type(own_type)]
        if like.is_contiguous() or result.per_row or not keeps_order:
            # Each keyword costs a microsecond.
            is_alike = dtype is like.dtype and result.shape is same_shape and like.is_contiguous()
            results[name] = (
                torch.empty_like(like) if is_alike else like.new_empty(shape, dtype=dtype)
            )
        else:
            order = stride_order(like.shape, like.stride())
            results[name] = torch.empty_permuted(shape, order, dtype=dtype, device=like.device)
    return results


def run(
    signature: Signature, tensors: Tensors, fields: Fields, keeps_order: bool = False
) -> Tensors:
    """The call's results, as new tensors."""
    results = allocate(signature, tensors, fields, keeps_order)
    arrays = {}
    for name, tensor in tensors.items():
        if tensor is not None:
            arrays[name] = from_torch(signature.inputs[name].label, tensor)
    for name, tensor in results.items():
        arrays[name] = from_torch(
            name, tensor if tensor.nbytes < _HUGE_PAGE else with_huge_pages(tensor)
        )
    call(signature, arrays, fields, _choice(), results_are_new=True)
    return results


def with_huge_pages(tensor: Tensor) -> Tensor:
    """A large new tensor asks for huge pages, as NumPy's own arrays do.

    Faulting in small pages would take longer than the kernel that fills them.
    """
    if tensor.nbytes >= 4 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        start = tensor.data_ptr() + -tensor.data_ptr() % _HUGE_PAGE
        length = (tensor.data_ptr() + tensor.nbytes - start) & -_HUGE_PAGE
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE
        )
    return tensor


def loss_type(logits: Tensor) -> torch.dtype:
    return torch.float64 if logits.dtype == torch.float64 else torch.float32


def _choice() -> engines.Choice:
    return engines.chosen() or _choice_for(torch.get_num_threads(), pool.is_lost())


@functools.cache
def _choice_for(threads: int, _pool_is_lost: bool) -> engines.Choice:
    """As many threads as PyTorch has, so that the shared team never changes size."""
    is_set = environment.text("PRIM_NUM_THREADS")
    return engines.Choice.of(Engine(threads=None if is_set else within_pool(threads)))


def torch_threads() -> contextlib.AbstractContextManager[Engine]:
    return engines.using(_choice().engine)
