"""What the head of a fused model gives in place of its logits.

It notes what the model does to the logits on their way to the loss, in this very call. It is no
tensor, so anything that it cannot note raises, and nothing is dropped unseen.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from prim.desc.errors import Unimplemented
from prim.interop.torch.linear import linear_cross_entropy


def _refuse(use: str) -> NoReturn:
    raise Unimplemented(
        f"fuse_loss makes no logits, but the model uses them outside its loss_function: {use}"
    )


@dataclasses.dataclass
class _Transform:
    """outer * tanh(inner * factor * logits), or without `outer`, just inner * factor * logits."""

    inner: float = 1.0
    outer: float | None = None
    factor: Tensor | float | None = None
    """What cannot be a temperature: a tensor, which may need its gradient, or a number <= 0."""

    def copy(self) -> "_Transform":
        return _Transform(self.inner, self.outer, self.factor)

    def scale(self, by: Any) -> None:
        if isinstance(by, int | float) and by > 0:
            if self.outer is None:
                self.inner *= by
            else:
                self.outer *= by
        elif self.outer is not None:
            _refuse("after a tanh, it scales them by other than a positive number")
        else:
            by = by.reshape(()) if isinstance(by, Tensor) else by
            self.factor = by if self.factor is None else self.factor * by


def _scalar(value: Any) -> Any:
    if not (value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, int | float)):
        _refuse("it scales them by other than one number")
    return value


def _refusal(use: str) -> Callable[..., Any]:
    return lambda *_: _refuse(use)


class PendingLogits:
    """The logits `head(hidden)`, not computed. A model may scale, cap, cast and flatten them."""

    def __init__(
        self, hidden: Tensor, head: nn.Linear, dtype: torch.dtype, transform: Any = None
    ) -> None:
        self._hidden = hidden
        self._head = head
        self._transform: _Transform = _Transform() if transform is None else transform
        self.dtype = dtype
        self.device = hidden.device
        self.shape = hidden.shape[:-1] + head.weight.shape[:1]
        self.ndim = hidden.ndim

    def cross_entropy(
        self, targets: Tensor, softcap: float | None, temperature: float, **options: Any
    ) -> Tensor:
        """That of the logits as they now stand. The options are `linear_cross_entropy`'s."""
        hidden, transform = self._hidden.flatten(0, -2), self._transform
        bias: Tensor | None = self._head.bias
        if transform.factor is not None:
            hidden = hidden * transform.factor
            bias = None if bias is None else bias * transform.factor
        if transform.outer is None:
            softcap = None if softcap is None else softcap / transform.inner
            temperature = temperature / transform.inner
        elif softcap is None:
            softcap = 1 / transform.inner
            temperature = temperature * softcap / transform.outer
        else:
            _refuse("it caps them, and so does the loss")
        return linear_cross_entropy(
            hidden,
            self._head.weight,
            targets.flatten(),
            bias,
            softcap=softcap,
            temperature=temperature,
            **options,
        )

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def clone(self) -> "PendingLogits":
        return PendingLogits(self._hidden, self._head, self.dtype, self._transform.copy())

    def contiguous(self) -> "PendingLogits":
        return self

    def view(self, *shape: Any) -> "PendingLogits":
        *rows, classes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape
        if classes != self.shape[-1]:
            _refuse("it reshapes their last axis")
        hidden = self._hidden.reshape(*rows, self._hidden.shape[-1])
        return PendingLogits(hidden, self._head, self.dtype, self._transform)  # a view shares it

    def to(self, *arguments: Any, **keywords: Any) -> "PendingLogits":
        dtype = self._hidden.new_empty(0, dtype=self.dtype).to(*arguments, **keywords).dtype
        if dtype not in (torch.float64, torch.float32, self.dtype, self._hidden.dtype):
            _refuse(f"it rounds them to {dtype}")
        if dtype == self.dtype:
            return self
        return PendingLogits(self._hidden, self._head, dtype, self._transform.copy())

    def type_as(self, other: Any) -> "PendingLogits":
        return self.to(other.dtype)

    def double(self) -> "PendingLogits":
        return self.to(torch.float64)

    def mul_(self, other: Any) -> "PendingLogits":
        self._transform.scale(_scalar(other))
        return self

    def div_(self, other: Any) -> "PendingLogits":
        return self.mul_(1 / _scalar(other))

    def tanh_(self) -> "PendingLogits":
        if self._transform.outer is not None:
            _refuse("it caps them twice")
        self._transform.outer = 1.0
        return self

    def mul(self, other: Any) -> "PendingLogits":
        return self.clone().mul_(other)

    def div(self, other: Any) -> "PendingLogits":
        return self.clone().div_(other)

    def tanh(self) -> "PendingLogits":
        return self.clone().tanh_()

    reshape = view
    __mul__ = __rmul__ = mul
    __truediv__ = div
    __imul__ = mul_
    __itruediv__ = div_
    __add__ = __radd__ = __sub__ = __rsub__ = _refusal("it adds to them")
    __getitem__ = __setitem__ = __len__ = _refusal("it indexes them")
    __neg__ = __abs__ = __pow__ = __matmul__ = __rtruediv__ = _refusal("it computes with them")
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _refusal("it compares them")
    __hash__ = object.__hash__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        _refuse(name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        if name in ("mul", "__mul__") and not kwargs:
            first, second = args
            return first.mul(second) if isinstance(first, cls) else second.mul(first)
        if name in ("div", "tanh") and not kwargs and isinstance(args[0], cls):
            return getattr(args[0], name)(*args[1:])
        _refuse(name)

    def float(self) -> "PendingLogits":  # last, since it hides the type from the lines below it
        return self.to(torch.float32)
