"""Runs a signature's call on tensors."""

import contextlib
import ctypes
import functools
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prim.desc.data_type import DataType, data_type_of
from prim.desc.errors import InvalidArguments
from prim.desc.layout.strides import Dims, stride_order
from prim.engine import cache, environment, pool
from prim.engine.engine import Engine
from prim.engine.threads import within_pool
from prim.engine.torch_data import check_holds_values, from_torch, not_on_cpu
from prim.functions import engines
from prim.functions.calls import CachedCall, call
from prim.functions.signature import Arguments, Signature, as_returned, same_shape
from prim.interop.torch.eager import resolved

Run = Callable[..., Any]
"""`run`; or `allocate`, while PyTorch only traces shapes."""

_HUGE_PAGE = 2 << 20
_TORCH_TYPES = {each: getattr(torch, each.numpy_name) for each in DataType}


def check_tensor(name: str, value: Any, *, floating: bool = True) -> None:
    if type(value) is not Tensor:
        if not isinstance(value, Tensor):
            raise InvalidArguments(f"{name}: expected a torch.Tensor, got {type(value).__name__}")
        check_holds_values(name, value)
    if not (value.is_cpu or value.is_meta):
        raise not_on_cpu(name, value.device)
    if floating and not value.is_floating_point():
        raise InvalidArguments(f"{name}: expected a floating-point tensor, got {value.dtype}")


def checked_dtype(dtype: Any) -> torch.dtype | None:
    if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
        raise InvalidArguments(f"dtype: expected a floating-point torch.dtype, got {dtype!r}")
    return dtype


def allocate(signature: Signature, arguments: Arguments, keeps_order: bool = False) -> Any:
    """The call's results, unwritten. They are contiguous unless it `keeps_order` as NumPy does."""
    return as_returned(_new_results(signature, arguments, keeps_order))


def _new_results(signature: Signature, arguments: Arguments, keeps_order: bool) -> Arguments:
    results = {}
    for name, result in signature.wanted_results(arguments).items():
        like = arguments[signature.like(name)]
        shape = result.shape(like.shape, arguments)
        dtype = arguments.get("dtype") or _TORCH_TYPES[result.data_type(data_type_of(like.dtype))]
        results[name] = _new_result(like, shape, dtype, keeps_order and not result.per_row)
    return results


def _new_result(like: Tensor, shape: Dims, dtype: torch.dtype, keeps_order: bool) -> Tensor:
    if not keeps_order or like.is_contiguous():
        return like.new_empty(size=shape, dtype=dtype)  # by keyword, PyTorch parses it sooner
    strides = like.stride()
    if shape == like.shape and 0 not in strides:  # it would put broadcast dimensions elsewhere
        return torch.empty_like(like, dtype=dtype)
    order = stride_order(like.shape, strides)
    return torch.empty_permuted(shape, order, dtype=dtype, device=like.device)


def _allocator(
    signature: Signature, name: str, arguments: Arguments, dtype: torch.dtype, keeps_order: bool
) -> Callable[[Arguments], Tensor]:
    """Makes that result in the other calls that have this one's key."""
    like = signature.like(name)
    keeps_order = keeps_order and not signature.results[name].per_row

    def as_input(arguments: Arguments) -> Tensor:
        tensor = arguments[like]
        if tensor.is_contiguous():
            return torch.empty_like(tensor)  # PyTorch's quickest way
        return _new_result(tensor, tensor.shape, dtype, keeps_order)

    if signature.results[name].shape is same_shape and arguments[like].dtype is dtype:
        return as_input
    shape_of = signature.shape_getter(name, arguments)
    if not keeps_order:
        return lambda arguments: arguments[like].new_empty(size=shape_of(arguments), dtype=dtype)
    return lambda arguments: _new_result(arguments[like], shape_of(arguments), dtype, keeps_order)


def run(signature: Signature, arguments: Arguments, keeps_order: bool = False) -> Any:
    """As `call`, with new tensors for results. The options must be in their canonical forms."""
    engine = _engine()
    described: Arguments = {}
    for name in signature.inputs:
        if (tensor := arguments.get(name)) is not None:
            if (plain := resolved(tensor)) is not tensor:
                tensor, arguments = plain, arguments | {name: plain}
            described[name] = (
                tensor.data_ptr(),
                tensor.shape,
                tensor.stride(),
                tensor.storage_offset(),
                tensor.untyped_storage().nbytes(),
            )
    try:
        key = signature.key(arguments, engine), keeps_order
    except TypeError:  # an option may be a 0-d tensor
        key = None
    if (cached := cache.get(key)) is not None:
        results = {}
        for name, allocate in cached.new_results:
            result = results[name] = allocate(arguments)
            described[name] = result.data_ptr(), result.shape, result.stride()
            if result.nbytes >= _HUGE_PAGE:
                with_huge_pages(result)
        if cached.plan.run(described, arguments, engine):
            results_of = cached.results_of  # slower called as a method
            return results_of(results)
    generation = cache.generation
    results = _new_results(signature, arguments, keeps_order)
    tensors = signature.present(arguments) | {n: with_huge_pages(t) for n, t in results.items()}
    views = arguments | {name: from_torch(name, tensor) for name, tensor in tensors.items()}
    call(signature, views, engine)
    if key and (of_views := cache.get(signature.key(views, engine))):
        new_results = [
            (name, _allocator(signature, name, arguments, result.dtype, keeps_order))
            for name, result in results.items()
        ]
        cached = CachedCall(of_views.plan, tuple(new_results), of_views.results_of)
        cache.put(key, cached, len(signature.tensors), generation)
    return as_returned(results)


def as_array(name: str, tensor: Tensor) -> np.ndarray:
    """To read an input that does not go through `run`."""
    return from_torch(name, resolved(tensor))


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


def _engine() -> engines.EngineKey:
    return engines.chosen() or _engine_for(torch.get_num_threads(), pool.is_lost())


@functools.cache
def _engine_for(threads: int, _pool_is_lost: bool) -> engines.EngineKey:
    """As many threads as PyTorch has, so that the shared team never changes size."""
    is_set = environment.text("PRIM_NUM_THREADS")
    return engines.EngineKey.of(Engine(threads=None if is_set else within_pool(threads)))


def torch_threads() -> contextlib.AbstractContextManager[Engine]:
    return engines.using(_engine().engine)
