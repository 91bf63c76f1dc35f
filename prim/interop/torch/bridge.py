"""Runs a signature's call on tensors."""

import contextlib
import ctypes
import functools
import mmap
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prim.desc.data_type import DataType, data_type_of
from prim.desc.errors import InvalidArguments
from prim.desc.layout.strides import stride_order
from prim.engine import cache, environment, pool
from prim.engine.engine import Engine
from prim.engine.threads import within_pool
from prim.engine.torch_data import at_address, extent, from_torch, not_on_cpu
from prim.functions import engines
from prim.functions.calls import call
from prim.functions.plans import Plan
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
    """The call's results, as new tensors. The options must be in their canonical forms."""
    choice = _choice()
    layouts = [
        (name, each.shape, each.stride(), each.dtype)
        for name, each in tensors.items()
        if each is not None
    ]
    key = signature, choice, keeps_order, signature.option_values(fields), *layouts
    if (repeat := cache.plans.get(key)) and (results := repeat.run(tensors, fields)):
        return results
    generation = cache.generation
    results = allocate(signature, tensors, fields, keeps_order)
    arrays = {}
    for name, tensor in tensors.items():
        if tensor is not None:
            arrays[name] = from_torch(signature.inputs[name].label, tensor)
    for name, tensor in results.items():
        arrays[name] = from_torch(name, with_huge_pages(tensor))
    call(signature, arrays, fields, choice, results_are_new=True)
    if signature.varying != "lengths":  # such kernels read more than the address from an array
        plan_key, length = signature.key(arrays, fields, choice)
        if (plan := cache.plans.get(plan_key)) and not plan.rivals:
            repeat = _Repeat.of(plan, length, tensors, results)
            cache.remember_plan(key, repeat, generation, len(arrays))
    return results


class _Repeat(NamedTuple):
    """Runs a plan on more tensors of the same layouts, without the cost of NumPy views."""

    plan: Plan
    length: int
    inputs: list[tuple[str, int]]
    """Each one's name, and the number of elements from its first to its last."""
    templates: list[tuple[str, Tensor]]
    """Each result's name, and a tensor of its layout that holds no memory."""

    @classmethod
    def of(cls, plan: Plan, length: int, tensors: Tensors, results: Tensors) -> "_Repeat":
        inputs = [(name, extent(each)) for name, each in tensors.items() if each is not None]
        templates = [(name, torch.empty_like(each)) for name, each in results.items()]
        for _, template in templates:
            template.untyped_storage().resize_(0)
        return cls(plan, length, inputs, templates)

    def run(self, tensors: Tensors, fields: Fields) -> Tensors | None:
        """None, if the call needs a closer look."""
        addresses = {}
        for name, elements in self.inputs:
            tensor = tensors[name]
            address = tensor.data_ptr()
            needed_bytes = (tensor.storage_offset() + elements) * tensor.itemsize
            if not address or tensor.untyped_storage().nbytes() < needed_bytes:
                return None
            addresses[name] = at_address(address)
        results = {}
        for name, template in self.templates:
            result = results[name] = with_huge_pages(torch.empty_like(template))
            addresses[name] = at_address(result.data_ptr())
        return results if self.plan.run(addresses, fields, self.length) else None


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
