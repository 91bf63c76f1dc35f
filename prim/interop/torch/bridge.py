"""Runs a signature's call on tensors."""

import contextlib
import ctypes
import functools
import mmap
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from prim.desc.data_type import DataType, data_type_of
from prim.desc.errors import InvalidArguments
from prim.desc.layout.strides import stride_order
from prim.engine import cache, environment, pool
from prim.engine.engine import Engine
from prim.engine.threads import within_pool
from prim.engine.torch_data import (
    TorchData,
    at_address,
    check_holds_values,
    extent,
    from_torch,
    not_on_cpu,
)
from prim.functions import engines
from prim.functions.calls import call
from prim.functions.plans import Plan
from prim.functions.signature import Arguments, Signature, as_returned
from prim.interop.torch.eager import resolved

Run = Callable[..., Any]
"""`run`; or `allocate`, while PyTorch only traces shapes."""
StandIn = Callable[[int], Any]
"""From a tensor's address, an object with as much of an array as the kernels read."""

_HUGE_PAGE = 2 << 20
_TORCH_TYPES = {each: getattr(torch, each.numpy_name) for each in DataType}


def check_tensor(name: str, value: Any, *, floating: bool = True) -> None:
    if not isinstance(value, Tensor):
        raise InvalidArguments(f"{name}: expected a torch.Tensor, got {type(value).__name__}")
    if type(value) is not Tensor:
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
        like = arguments[result.like or signature.leader]
        shape = result.shape(like.shape, arguments)
        dtype = arguments.get("dtype") or _TORCH_TYPES[result.data_type(data_type_of(like.dtype))]
        if like.is_contiguous() or result.per_row or not keeps_order:
            results[name] = like.new_empty(shape, dtype=dtype)
        else:
            order = stride_order(like.shape, like.stride())
            results[name] = torch.empty_permuted(shape, order, dtype=dtype, device=like.device)
    return results


def run(signature: Signature, arguments: Arguments, keeps_order: bool = False) -> Any:
    """As `call`, with new tensors for results. The options must be in their canonical forms."""
    choice = _choice()
    key: tuple[Any, ...] = signature, choice, keeps_order, signature.option_values(arguments)
    for name in signature.inputs:
        if (tensor := arguments.get(name)) is not None:
            if (plain := resolved(tensor)) is not tensor:
                tensor, arguments = plain, arguments | {name: plain}
            key += name, tensor.shape, tensor.stride(), tensor.dtype
    if (repeat := cache.plans.get(key)) and (found := repeat.run(arguments)) is not None:
        return found
    generation = cache.generation
    inputs = signature.present(arguments)
    results = _new_results(signature, arguments, keeps_order)
    views = arguments | {name: from_torch(name, tensor) for name, tensor in inputs.items()}
    views |= {name: from_torch(name, with_huge_pages(tensor)) for name, tensor in results.items()}
    call(signature, views, choice)
    plan_key, length = None, 0
    with contextlib.suppress(TypeError):  # an option may be a 0-d tensor
        plan_key, length = signature.key(views, choice)
    if (plan := cache.plans.get(plan_key)) and not plan.rivals:
        repeat = _Repeat(
            plan,
            length,
            [(n, extent(t), t.itemsize, _stand_in(signature, views[n])) for n, t in inputs.items()],
            [(n, _allocator(t), _stand_in(signature, views[n])) for n, t in results.items()],
        )
        cache.remember_plan(key, repeat, generation, len(signature.tensors))
    return as_returned(results)


def as_array(name: str, tensor: Tensor) -> np.ndarray:
    """To read an input that does not go through `run`."""
    return from_torch(name, resolved(tensor))


@attrs.frozen
class _Repeat:
    """Runs a plan on more tensors of the same layouts, without the cost of NumPy views."""

    plan: Plan
    length: int
    inputs: list[tuple[str, int, int, StandIn]]
    """Each one's name, elements from its first to its last, bytes in an element, and stand-in."""
    results: list[tuple[str, Callable[[], Tensor], StandIn]]

    def run(self, arguments: Arguments) -> Any:
        """None, if the call needs a closer look."""
        stand_ins = arguments.copy()
        for name, elements, itemsize, stand_in in self.inputs:
            tensor = arguments[name]
            address = tensor.data_ptr()
            needed_bytes = (tensor.storage_offset() + elements) * itemsize
            if not address or tensor.untyped_storage().nbytes() < needed_bytes:
                return None
            stand_ins[name] = stand_in(address)
        results = {}
        for name, allocate, stand_in in self.results:
            result = results[name] = allocate()
            stand_ins[name] = stand_in(result.data_ptr())
        return self.plan.results(results) if self.plan.run(stand_ins, self.length) else None


def _stand_in(signature: Signature, view: np.ndarray) -> StandIn:
    if signature.varying != "lengths":
        return at_address
    shape, dtype, strides = view.shape, view.dtype, view.strides
    return lambda address: np.ndarray(shape, dtype, TorchData.from_address(address), 0, strides)


def _allocator(example: Tensor) -> Callable[[], Tensor]:
    """`empty_like` is PyTorch's quickest way, and its argument need not hold any memory."""
    template = torch.empty_like(example)
    template.untyped_storage().resize_(0)
    allocate = functools.partial(torch.empty_like, template)
    return allocate if example.nbytes < _HUGE_PAGE else lambda: with_huge_pages(allocate())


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
