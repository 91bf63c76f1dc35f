"""Between tensors and prim's plans."""

import contextlib
import ctypes
import functools
import mmap
from collections.abc import Callable, Hashable, Sequence
from typing import Any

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
from prim.functions.plans import Numbers, Ran

_HUGE_PAGE = 2 << 20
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
    if dtype is like.dtype and like.is_contiguous():  # each keyword costs a microsecond
        tensor = torch.empty_like(like)
    else:
        tensor = like.new_empty(like.shape, dtype=dtype)
    return tensor if tensor.nbytes < _HUGE_PAGE else with_huge_pages(tensor)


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


@functools.cache
def _choice_for(threads: int, _pool_is_lost: bool) -> engines.Choice:
    """As many threads as PyTorch has, so that the shared team never changes size."""
    is_set = environment.text("PRIM_NUM_THREADS")
    return engines.Choice.of(Engine(threads=None if is_set else within_pool(threads)))


def torch_threads() -> contextlib.AbstractContextManager[Engine]:
    choice = engines.chosen() or _choice_for(torch.get_num_threads(), pool.is_lost())
    return engines.using(choice.engine)


class Launch:
    """Runs an op on tensors, by their addresses if a call of the same forms has run before.

    The outputs are new, and their forms follow from those of the `inputs` and the `options`. If
    the rows run along `dim`, and it is the last, their length may differ from that earlier call's.
    """

    __slots__ = ("_addresses", "_choice", "_inputs", "_key", "_length")

    def __init__(self, options: Hashable, inputs: Sequence[Tensor], dim: int | None = None) -> None:
        self._inputs = inputs
        self._choice = engines.chosen() or _choice_for(torch.get_num_threads(), pool.is_lost())
        self._addresses = []
        self._length = 0
        self._key: tuple[Any, ...] | None = options, self._choice
        for tensor in inputs:
            address = tensor.is_contiguous() and not tensor.is_neg() and tensor.data_ptr()
            storage = tensor.untyped_storage()
            if not address or address + tensor.nbytes > storage.data_ptr() + storage.nbytes():
                self._key = None
                return
            self._addresses.append(_pointing_to(address))
            dims = [*tensor.shape]
            if tensor is inputs[0] and dims and (dim == -1 or dim == len(dims) - 1):
                self._length = dims[-1]
            if self._length and dims and dims[-1] == self._length:
                dims[-1] = -capacity(self._length)  # negative, unlike an exact extent
            self._key += *dims, tensor.dtype

    def run_as_before(self, numbers: Numbers, *outputs: Tensor) -> bool:
        """False, with nothing done, if the call must go through `vet_and_run`."""
        plan = cache.plans.get(self._key)
        if plan is None:
            return False
        for tensor in outputs:
            self._addresses.append(_pointing_to(tensor.data_ptr()))
        return plan.run(self._addresses, self._length, numbers)

    def vet_and_run(self, run: Callable[..., Ran | None], *arguments: Any) -> None:
        """`run(*arguments)` makes the call through NumPy views."""
        generation = cache.generation
        with engines.using(self._choice.engine):
            ran = run(*arguments)
        if self._key and ran and ran.length == self._length and _ran_on(ran, self._inputs):
            cache.remember_plan(self._key, ran.plan, generation, len(self._inputs))


def _ran_on(ran: Ran, inputs: Sequence[Tensor]) -> bool:
    """Whether vetting left the inputs as they were, so that the plan suits the tensors."""
    pairs = zip(inputs, ran.arrays, strict=False)
    return all(tensor.data_ptr() == array.ctypes.data for tensor, array in pairs)


def no_gradients(record: Any) -> tuple[None, ...]:
    """What a backward pass returns for the arguments that are this record's fields."""
    return (None,) * len(record._fields)


def gradients_for(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    """One for each argument of this call. PyTorch drops trailing ones that have their defaults."""
    count = len(ctx.needs_input_grad)
    return (*gradients, *[None] * count)[:count]
