"""Runs a row function's forward and backward passes on tensors."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from prim.codegen.programs.backward import Wanted, derive, grad_name, input_name
from prim.desc.errors import InvalidArguments
from prim.desc.layout.strides import Dims, with_rank
from prim.desc.ops.rowwise.definition import Traced
from prim.desc.ops.rowwise.descriptor import descriptor_class
from prim.engine.torch_data import numpy_dtype
from prim.functions.rowwise import signature_of
from prim.functions.signature import Arguments
from prim.interop.torch import bridge


class RowCall(NamedTuple):
    """All of a call but its data."""

    op: Any
    traced: Traced
    names: list[str]
    """Of the tensors that are present, in the order in which the methods take them."""
    options: Arguments
    """The function's flags, "dtype", and "axis", which is counted from the front."""

    @classmethod
    def of(cls, op: Any, tensors: Arguments, options: Arguments) -> "RowCall":
        definition = op.definition
        types = _numpy_types(op, tuple(tensors), *[tensor.dtype for tensor in tensors.values()])
        length = tensors[definition.tensors[0]].shape[options["axis"]]
        traced = definition.traced(types, definition.checked_flags(options), length)
        return cls(op, traced, list(tensors), options)

    def forward(
        self, run: bridge.Run, tensors: Iterable[Tensor], numbers: Sequence[float]
    ) -> tuple[Tensor, ...]:
        """`bridge.allocate` needs no numbers."""
        arguments = self.options.copy()
        arguments.update(zip(self.names, tensors))  # noqa: B905 (its keyword is slow to parse)
        arguments.update(zip(self.op.definition.numbers, numbers))  # noqa: B905
        results = run(signature_of(self.op, self.traced), arguments)
        return results if type(results) is tuple else (results,)

    def backward(
        self,
        tensors: Sequence[Tensor],
        numbers: Sequence[float],
        grads: Sequence[Tensor | None],
        needs: Sequence[bool],
    ) -> list[Tensor]:
        """The gradient of each tensor that needs one, from those of the results that have one."""
        first = tensors[0]
        axis = self.options["axis"]
        given = dict(zip(self.names, tensors, strict=True))
        needed = [*itertools.compress(given, needs)]
        results = tuple([number for number, grad in enumerate(grads) if grad is not None])
        if not (first.numel() and results):
            return [gradient_like(given[name]).zero_() for name in needed]

        inputs = dict(zip(map(input_name, given), tensors, strict=True))
        for number in results:
            grad: Any = grads[number]
            is_per_row = grad.dim() < first.dim()
            inputs[grad_name(number)] = grad.unsqueeze(axis) if is_per_row else grad

        found = {}
        shapes = tuple([(name, given[name].shape) for name in needed])
        for wanted in _kernels(first.shape, axis, shapes):
            op = _backward_op(self.op, self.traced, results, wanted)
            call = RowCall.of(op, inputs, {"axis": axis, "dtype": None})
            gradients = call.forward(bridge.run, inputs.values(), numbers)
            for (name, per_row), gradient in zip(wanted, gradients, strict=True):
                found[name] = _summed(gradient, axis, given[name]) if per_row else gradient
        return [found[name] for name in needed]


def gradient_like(tensor: Tensor) -> Tensor:
    """Unwritten, with the layout that `RowCall.backward` gives."""
    return tensor.new_empty(tensor.shape)


@functools.lru_cache(256)
def _numpy_types(op: Any, names: tuple[str, ...], *dtypes: torch.dtype) -> tuple[Any, ...]:
    """For each of the function's tensors, with None for one that is absent."""
    present = dict(zip(names, map(_numpy_type, names, dtypes), strict=True))
    return tuple(map(present.get, op.definition.tensors))


def _numpy_type(name: str, dtype: torch.dtype) -> np.dtype:
    try:
        return numpy_dtype(dtype)
    except TypeError as error:
        raise InvalidArguments(f"{name}: its data type is not supported: {error}") from error


@functools.lru_cache(256)
def _kernels(
    data: torch.Size, axis: int, shapes: tuple[tuple[str, torch.Size], ...]
) -> list[tuple[Wanted, ...]]:
    """The gradients that each run gives. One run's sums over rows must all have the same shape."""
    unsummed = []
    by_shape: dict[Dims, list[Wanted]] = {}
    for name, shape in shapes:
        padded = with_rank(shape, len(data))
        if shape == data or padded[axis] == 1:
            unsummed.append(Wanted(name, per_row=shape != data))
        else:
            by_shape.setdefault(padded, []).append(Wanted(name, per_row=False))
    summed, *others = by_shape.values() or [[]]
    return [(*unsummed, *summed), *map(tuple, others)]


@functools.lru_cache(256)
def _backward_op(
    forward: Any, traced: Traced, results: tuple[int, ...], wanted: tuple[Wanted, ...]
) -> Any:
    return descriptor_class(derive(forward.definition, traced.program, results, wanted))


def _summed(per_row: Tensor, axis: int, like: Tensor) -> Tensor:
    """By NumPy, because the bits of PyTorch's sums depend on its thread count."""
    terms = np.expand_dims(per_row.numpy(), axis)
    dims = tuple(dim for dim, size in enumerate(with_rank(like.shape, terms.ndim)) if size == 1)
    with np.errstate(all="ignore"):
        total = terms.sum(dims, np.float64, keepdims=True)
    return gradient_like(like).copy_(torch.from_numpy(total.reshape(like.shape)))
