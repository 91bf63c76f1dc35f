"""Between tensors and prim's plans."""

import contextlib
import ctypes
import functools
import mmap
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from prim.desc.errors import InvalidArguments, Unimplemented
from prim.engine import cache, environment, pool
from prim.engine.engine import Engine
from prim.engine.runner import capacity
from prim.engine.threads import within_pool
from prim.engine.torch_data import from_torch, not_on_cpu
from prim.functions import engines
from prim.functions.plans import Numbers, SharedPlan, remember_shortcut

_HUGE_PAGE = 2 << 20
_CONTIGUOUS = torch.contiguous_format
# A launch reads an address from where an ndarray keeps it. A ctypes object keeps it there too.
_pointing_to = ctypes.c_char.from_address


def check_tensor(name: str, value: Any, *, floating: bool = True) -> None:
    if not isinstance(value, Tensor):
        raise InvalidArguments(f"{name}: expected a torch.Tensor, got {type(value).__name__}")
    if value.device.type != "cpu":
        raise not_on_cpu(name, value.device)
    if not torch.compiler.is_compiling() and forward_ad.unpack_dual(value).tangent is not None:
        # A custom op would drop the tangent without a word.
        raise Unimplemented(f"{name}: forward-mode differentiation is not supported")
    if floating and not value.is_floating_point():
        raise InvalidArguments(f"{name}: expected a floating-point tensor, got {value.dtype}")


def array(name: str, tensor: Tensor | None) -> Any:
    return None if tensor is None else from_torch(name, tensor)


def new_output(like: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous tensor of the same shape."""
    return with_huge_pages(torch.empty_like(like, dtype=dtype, memory_format=_CONTIGUOUS))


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
    """As many threads as PyTorch has, so that the shared team never changes size."""
    return engines.chosen() or _choice_for(torch.get_num_threads(), pool.is_lost())


@functools.cache
def _choice_for(threads: int, _pool_is_lost: bool) -> engines.Choice:
    is_set = environment.text("PRIM_NUM_THREADS")
    return engines.Choice.of(Engine(threads=None if is_set else within_pool(threads)))


def torch_threads() -> contextlib.AbstractContextManager[Engine]:
    return engines.using(_choice().engine)


def run(
    options: Hashable,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    vet_and_run: Callable[[], SharedPlan | None],
    numbers: Numbers = (),
    length: int = 0,
) -> None:
    """Fill new `outputs`, whose forms follow from those of the inputs and the `options`.

    `vet_and_run` does it through NumPy views. If it gives a plan, later calls with the same forms
    hand that plan the tensors' addresses directly. `length` is the last extent of every input, if
    the rows run along it.
    """
    key: tuple[Any, ...] | None = options, capacity(length), _choice()
    for tensor in inputs:
        if key and _is_dense(tensor):
            key += tensor.shape[:-1] if length else tensor.shape, tensor.dtype
        else:
            key = None
    if plan := cache.plans.get(key):
        addresses = tuple([_pointing_to(tensor.data_ptr()) for tensor in (*inputs, *outputs)])
        if plan.run(addresses, length, numbers):
            return
    generation = cache.generation
    with torch_threads():
        plan = vet_and_run()
    if key and plan:
        remember_shortcut(key, plan, generation)


def _is_dense(tensor: Tensor) -> bool:
    """Whether its values lie, as they are, in one run of a storage that really holds them."""
    if not tensor.is_contiguous() or tensor.is_neg():
        return False
    storage = tensor.untyped_storage()
    start = storage.data_ptr()
    return start != 0 and tensor.data_ptr() + tensor.nbytes <= start + storage.nbytes()


def are_same(views: Sequence[np.ndarray], vetted: Sequence[np.ndarray]) -> bool:
    """Whether vetting has left the views as they were, so that the plan suits the tensors."""
    return all(view is kept for view, kept in zip(views, vetted, strict=True))


def no_gradients(record: Any) -> tuple[None, ...]:
    """What a backward pass returns for the arguments that are this record's fields."""
    return (None,) * len(record._fields)
