"""Puts prim's kernels into PyTorch's dispatcher, where every spelling of an op arrives."""

import collections
import contextlib
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from prim.desc.errors import PrimError
from prim.engine import environment
from prim.interop.torch import eager
from prim.interop.torch.switch import attention, flash, jagged, multi_head, rows
from prim.interop.torch.switch.reasons import Reason

Count = Callable[[str, Reason | None], None]
"""Takes an op's name, and why its call was left to PyTorch, if it was."""


class _Override(NamedTuple):
    op: str
    """Its name in `aten`."""
    serve: Callable[..., Any]
    """Gives the result, or a Reason."""
    is_composite: bool = True
    """Whether PyTorch makes it of other ops. Then prim must record it for autograd too."""
    if_small: Callable[..., Any] | None = None
    """A quicker way to PyTorch's result for a small call. It may give None."""


OVERRIDES = {
    "scaled_dot_product_attention": _Override(
        "scaled_dot_product_attention", attention.scaled_dot_product_attention
    ),
    "softmax": _Override("softmax.int", rows.softmax),
    "log_softmax": _Override("log_softmax.int", rows.log_softmax),
    "logsumexp": _Override("logsumexp", rows.logsumexp, is_composite=False),
    "cross_entropy": _Override(
        "cross_entropy_loss", rows.cross_entropy, if_small=rows.small_cross_entropy
    ),
}
_ATTENTION = "scaled_dot_product_attention"
_MULTI_HEAD = "_native_multi_head_attention"
_JAGGED = "jagged_scaled_dot_product_attention"
_FLASH_FORWARD: dict[str, Callable[..., Any]] = {
    "_flash_attention_forward": flash.forward,
    "_flash_attention_forward_no_dropout_inplace": flash.forward_into,
}

_retired: collections.deque[list[Any]] = collections.deque(maxlen=1024)
"""Kernels outlive their removal: another thread may be inside one, waiting for the GIL."""


class _Thread(threading.local):
    is_inside = False
    """Whether an op that is already counted is running. The ops that it calls go to PyTorch."""


_thread = _Thread()


def _without_kernels(*_arguments: Any, **_named: Any) -> Reason:
    return Reason.NO_KERNELS


def _kernel(name: str, override: _Override, theirs: Callable[..., Any], count: Count) -> Any:
    serve = _without_kernels if environment.jit_disabled() else override.serve
    if_small = override.if_small

    def kernel(*arguments: Any, **named: Any) -> Any:
        if _thread.is_inside:
            return theirs(*arguments, **named)
        _thread.is_inside = True
        try:
            try:
                outcome = serve(*arguments, **named)
            except PrimError:  # if the call is wrong, PyTorch raises its own error
                outcome = Reason.ARGUMENTS
            if type(outcome) is not Reason:
                count(name, None)
                return outcome
            count(name, outcome)
            result = if_small(*arguments) if if_small and outcome is Reason.SMALL else None
            return theirs(*arguments, **named) if result is None else result
        finally:
            _thread.is_inside = False

    return kernel


def _multi_head_kernel(count: Count) -> Callable[..., Any]:
    """It stands above PyTorch's CPU kernel, which could not be called once it was replaced."""
    theirs = eager.below_backend_select(_MULTI_HEAD)
    override = _Override(_MULTI_HEAD, lambda _keys, *others: multi_head.attention(*others))
    by_name = {name: _kernel(name, override, theirs, count) for name in OVERRIDES}

    def kernel(keys: Any, *arguments: Any) -> Any:
        run = by_name[multi_head.op_name(*arguments)] if arguments[0].is_cpu else theirs
        return run(keys, *arguments)

    return kernel


def _flash_kernel(serve: Callable[..., Any], count: Count) -> Callable[..., Any]:
    def kernel(*arguments: Any, **named: Any) -> Any:
        outcome = serve(*arguments, **named)
        count(_ATTENTION, None)
        return outcome

    return kernel


def _serve_jagged(count: Count) -> Callable[[], None]:
    """Jagged attention is Python, and never reaches the dispatcher. This gives the undoing."""
    from torch.nested._internal import ops

    theirs = getattr(ops, _JAGGED)
    override = _Override(_JAGGED, jagged.scaled_dot_product_attention)
    ours = _kernel(_ATTENTION, override, theirs, count)

    def kernel(*arguments: Any, **named: Any) -> Any:
        run = ours if jagged.is_for_prim(*arguments, **named) else theirs
        return run(*arguments, **named)

    eager.hide_from_compiler(kernel)
    setattr(ops, _JAGGED, kernel)
    return lambda: setattr(ops, _JAGGED, theirs)


def install(count: Count) -> Callable[[], None]:
    """Gives the function that removes them again."""
    library = torch.library.Library("aten", "IMPL")
    in_use = []
    undoing = contextlib.ExitStack()

    def register(op: str, kernel: Callable[..., Any], key: str, **options: Any) -> None:
        eager.hide_from_compiler(kernel)
        library.impl(op, kernel, key, **options)
        eager.forget_dispatch(op)
        undoing.callback(eager.forget_dispatch, op)
        if hasattr(torch.library, "get_kernel"):
            in_use.append(torch.library.get_kernel(f"aten::{op}", key))

    def remove() -> None:
        _retired.append(in_use)
        eager.destroy(library)
        undoing.close()

    try:
        for name, override in OVERRIDES.items():
            theirs = eager.own_kernel(override.op, override.is_composite)
            for key in ("CPU", "AutogradCPU") if override.is_composite else ("CPU",):
                register(override.op, _kernel(name, override, theirs, count), key)
        register(_MULTI_HEAD, _multi_head_kernel(count), "BackendSelect", with_keyset=True)
        for op, serve in _FLASH_FORWARD.items():
            if hasattr(torch.ops.aten, op):
                register(op, _flash_kernel(serve, count), "CPU")
        register("_flash_attention_backward", flash.backward, "CPU")
        undoing.callback(_serve_jagged(count))
    except BaseException:
        remove()
        raise
    return remove
