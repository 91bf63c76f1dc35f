"""Tells ordinary eager execution from tracing and transforms. PyTorch's private API is here.

An eager call goes straight to prim. If a release of PyTorch lacks a private name that `is_eager`
uses, every call goes through a custom op, which costs tens of microseconds more.
"""

import contextlib
import ctypes
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from prim.engine.torch_data import TorchApi, api_table

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_C: Any = torch._C
_HAS_NAMES = hasattr(Tensor, "names")
_READERS = (
    Tensor.is_neg,
    operator.attrgetter("is_nested"),
    Tensor.data_ptr,
    operator.attrgetter("_cdata"),
)
"""The first functions of a `TorchApi`. They must live for good."""


def is_eager(tensors: Iterable[Any]) -> bool:
    """Whether these are plain CPU tensors or None, and nothing watches the operations on them."""
    try:
        for tensor in tensors:
            if tensor is None:
                continue
            if not (type(tensor) in _PLAIN_TYPES and tensor.is_cpu and _C._has_storage(tensor)):
                return False
        return not (
            _C._len_torch_dispatch_stack()
            or _C._is_torch_function_mode_enabled()
            or _C._are_functorch_transforms_active()
            or _C._is_tracing()
            or forward_ad._current_level >= 0
        )
    except AttributeError:
        return False


def is_recorded(tensors: Iterable[Tensor | None]) -> bool:
    """Whether autograd records an op on these."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def is_transformed() -> bool:
    """Whether a transform of `torch.func` is running."""
    try:
        return bool(_C._are_functorch_transforms_active())
    except AttributeError:
        return False


def is_under_grad_or_vmap() -> bool:
    """`functionalize` is the one transform that takes a custom op, but no autograd.Function."""
    if not is_transformed():
        return False
    kinds = [each.key() for each in _C._functorch.get_interpreter_stack()]
    return _C._functorch.TransformType.Functionalize not in kinds


def is_forward_mode() -> bool:
    return getattr(forward_ad, "_current_level", -1) >= 0


def has_batched_grads(tensors: Iterable[Any]) -> bool:
    """Whether one comes from `is_grads_batched`, whose older vmap takes no rules of ours."""
    try:
        is_batched = _C._functorch.is_legacy_batchedtensor
    except AttributeError:
        return False
    return any([tensor is not None and is_batched(tensor) for tensor in tensors])


def is_onnx_export() -> bool:
    if torch.compiler.is_dynamo_compiling():
        return False
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def replace_for_onnx(custom_op: Any, formula: Callable[..., Any]) -> None:
    """The ONNX exporter traces a given program once more, in this mode, and then meets the op."""

    def rule(mode: Any, op: Any, types: Any, values: Any, named: Any) -> Any:
        if not is_onnx_export():
            return mode.__torch_dispatch__(op, types, values, named)
        with mode:
            return formula(*values)

    with contextlib.suppress(AttributeError):
        mode = torch._subclasses.functional_tensor.FunctionalTensorMode
        custom_op.register_torch_dispatch(mode, rule)


def keeps_graph() -> bool:
    """In a backward pass, whether it has `retain_graph`."""
    try:
        return bool(_C._autograd._get_current_graph_task_keep_graph())
    except AttributeError:
        return True


def version(tensor: Tensor | None) -> int:
    """It rises with each change in place."""
    return 0 if tensor is None or tensor.is_inference() else getattr(tensor, "_version", 0)


def resolved(tensor: Tensor) -> Tensor:
    """With its values in memory. PyTorch may leave a negation pending, and store no zeros."""
    try:
        if tensor._is_zerotensor():
            return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    except AttributeError:
        pass
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def load_c_api() -> None:
    """Let the launcher read tensors."""
    # Outside Windows, a symbol is also found in the libraries that this one depends on.
    library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else _C.__file__)
    getters = [library[f"aoti_torch_get_{name}"] for name in TorchApi._fields[len(_READERS) :]]
    api_table[:] = [*map(id, _READERS), *[ctypes.cast(each, ctypes.c_void_p) for each in getters]]


def _empty_strided(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


empty_strided = getattr(_C._dynamo.guards, "_empty_strided_cpu", _empty_strided)
"""What compiled graphs call. It takes a third of the public function's time."""


def applier(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without its Python preamble for the transforms."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def is_plain(tensors: Sequence[Any]) -> bool:
    """Whether a call is eager, and its tensors are dense and have no names for their dims."""
    if not is_eager(tensors):
        return False
    for tensor in tensors:
        if tensor is not None and (tensor.is_nested or (_HAS_NAMES and any(tensor.names))):
            return False
    return True


def ragged_dim(jagged: Any) -> int:
    return int(jagged._ragged_idx)


def jagged_like(jagged: Any, values: Tensor) -> Tensor:
    """A view of the values with that tensor's own ragged size, so that the two can be added."""
    from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths

    bounds = jagged._maybe_min_seqlen, jagged._maybe_max_seqlen
    return nested_view_from_values_offsets_lengths(
        values, jagged.offsets(), None, ragged_dim(jagged), *bounds
    )


def has_fused_attention(*arguments: Any, **named: Any) -> bool:
    """Whether PyTorch would run this attention in its fused kernel, and not op by op."""
    choice = torch._fused_sdp_choice(*arguments, **named)
    return bool(choice == _C._SDPBackend.FLASH_ATTENTION.value)


def _aten(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def own_kernel(name: str, is_composite: bool) -> Callable[..., Any]:
    """PyTorch's kernel for all devices, which stays in place beside one for the CPU."""
    keys = _C.DispatchKey
    key = keys.CompositeImplicitAutograd if is_composite else keys.CompositeExplicitAutograd
    return functools.partial(_aten(name)._op_dk, key)


def cross_entropy_by_parts(input: Tensor, *others: Any) -> Tensor:
    """What PyTorch's runs for a matrix and class indices, but without its call of `log_softmax`."""
    return _C._nn.nll_loss_nd(torch._log_softmax(input, 1, False), *others)


def below_backend_select(name: str) -> Callable[..., Any]:
    """The op's next kernel. It takes the call's dispatch keys first."""
    op, key = _aten(name), _C.DispatchKey.BackendSelect
    return lambda keys, *arguments: op.redispatch(keys.remove(key), *arguments)


def hide_from_compiler(function: Callable[..., Any]) -> None:
    """As `torch.compiler.disable`, which would take seconds to load the compiler."""
    frames = _C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, strategy)


def forget_dispatch(name: str) -> None:
    """The compiler's dispatcher remembers each op's kernels, and never notices a change."""
    _aten(name)._dispatch_cache.clear()


def destroy(library: torch.library.Library) -> None:
    library._destroy()
