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

from prim.desc.data_type import DataType
from prim.desc.errors import InvalidArguments
from prim.desc.layout.strides import Dims, dense_strides, stride_order
from prim.engine import cache, environment, pool
from prim.engine.engine import Engine
from prim.engine.threads import within_pool
from prim.engine.torch_data import check_holds_values, from_torch, not_on_cpu
from prim.functions import engines
from prim.functions.calls import call
from prim.functions.libraries import Allocator, Library
from prim.functions.signature import Arguments, Signature, as_returned
from prim.interop.torch import eager

Run = Callable[..., Any]
"""`run`; or `allocate`, while PyTorch only traces shapes."""

_HUGE_PAGE = 2 << 20
_TORCH_TYPES = {each: getattr(torch, each.numpy_name) for each in DataType}


def check_tensor(name: str, value: Any, floating: bool = True) -> None:
    if type(value) is not Tensor:
        if not isinstance(value, Tensor):
            raise InvalidArguments(f"{name}: expected a torch.Tensor, got {type(value).__name__}")
        check_holds_values(name, value)
    if not (value.is_cpu or value.is_meta):
        raise not_on_cpu(name, value.device)
    if floating and not value.dtype.is_floating_point:
        raise InvalidArguments(f"{name}: expected a floating-point tensor, got {value.dtype}")


def checked_dtype(dtype: Any) -> torch.dtype | None:
    if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
        raise InvalidArguments(f"dtype: expected a floating-point torch.dtype, got {dtype!r}")
    return dtype


class _Torch(Library):
    def allocator(self, data_type: DataType) -> Allocator:
        dtype = _TORCH_TYPES[data_type]

        def allocate(shape: Dims, strides: Dims) -> Tensor:
            tensor = eager.empty_strided(shape, strides, dtype)
            return tensor if tensor.nbytes < _HUGE_PAGE else with_huge_pages(tensor)

        return allocate

    def strides(self, shape: Dims, order: list[int], itemsize: int) -> Dims:
        return dense_strides(shape, order)

    def as_array(self, name: str, tensor: Tensor) -> np.ndarray:
        return from_torch(name, tensor)


_IN_ORDER, _CONTIGUOUS = _Torch(keeps_order=True), _Torch(keeps_order=False)
eager.load_c_api()


def run(signature: Signature, arguments: Arguments, keeps_order: bool = False) -> Any:
    """As `call`, on tensors. The results are contiguous unless it `keeps_order` as NumPy does."""
    engine = _engine()
    library = _IN_ORDER if keeps_order else _CONTIGUOUS
    results = call(signature, arguments, engine, library, only_if_planned=True)
    if results is not None:
        return results
    generation = cache.generation
    views = arguments | {n: as_array(n, each) for n, each in signature.present(arguments).items()}
    results = call(signature, views, engine, library)
    # A launch reads tensors as well as their views, so the two can share a plan.
    with contextlib.suppress(TypeError):  # an option may be a 0-d tensor, and then there is no key
        if plan := cache.get(signature.key(views, engine, library)):
            key = signature.key(arguments, engine, library)
            cache.put(key, plan, len(signature.tensors), generation)
    return results


# A compiler that has given up on a caller, as after an error, would still try what that calls.
with contextlib.suppress(AttributeError):
    eager.hide_from_compiler(run)


def allocate(signature: Signature, arguments: Arguments, keeps_order: bool = False) -> Any:
    """What `run` gives, unwritten."""
    results = {}
    for name, result in signature.wanted_results(arguments).items():
        like = arguments[signature.like(name)]
        shape = result.shape(like.shape, arguments)
        order = list(range(len(shape)))
        if keeps_order and not (result.per_row or like.is_contiguous()):
            order = stride_order(like.shape, like.stride())
        dtype = _TORCH_TYPES[signature.result_type(name, arguments)]
        results[name] = torch.empty_permuted(shape, order, dtype=dtype, device=like.device)
    return as_returned(results)


def as_array(name: str, tensor: Tensor) -> np.ndarray:
    """A view of an input's values."""
    check_holds_values(name, tensor)
    return from_torch(name, eager.resolved(tensor))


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
