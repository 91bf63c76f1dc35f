"""prim.rowwise: NumPy code for one row, as a primitive."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from prim.desc import checks
from prim.desc.data_type import FLOATS, DataType, arithmetic_type, data_type_of
from prim.desc.errors import InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.ops.rowwise.definition import Definition, Traced
from prim.desc.ops.rowwise.descriptor import Rowwise, descriptor_class, per_result
from prim.desc.ops.rowwise.tracing import Symbol
from prim.functions.arguments import as_floats, as_reals
from prim.functions.axes import Axis
from prim.functions.calls import call
from prim.functions.signature import (
    PER_ROW,
    Fields,
    Input,
    Result,
    Signature,
    Tensors,
    one_number,
    optional_type,
    unchecked,
)


@functools.lru_cache(256)
def _signature(op: Any, traced: Traced) -> Signature:
    first, *others = op.definition.tensors
    program = traced.program
    results = {
        f"dst[{number}]" if program.returns_tuple else "dst": Result()
        if program.is_per_element(number)
        else PER_ROW
        for number in range(len(program.results))
    }
    return Signature(
        op,
        inputs={first: Input(first)} | {name: Input(name, as_reals) for name in others},
        results=results,
        options={"axis": unchecked, "dtype": _checked_type},
        numbers={
            name: one_number(functools.partial(checks.real, name)) for name in op.definition.numbers
        },
        varying="last axis",
    )


def _checked_type(value: Any) -> DataType | None:
    data_type = optional_type(value)
    if data_type not in (None, *FLOATS):
        raise InvalidArguments(f"dtype: expected one of {', '.join(FLOATS)}; got {data_type!r}")
    return data_type


class RowwiseFunction:
    """What `rowwise` returns. The undecorated function is `__wrapped__`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._definition = Definition(function, owner=self)
        self.op: Any = descriptor_class(self._definition)
        """The class of its descriptors: the `op` of an implementation of your own."""

    def descriptor(self, *mds: MemoryDesc, **fields: Any) -> Rowwise:
        """An op descriptor, from a MemoryDesc for each tensor, `dst`, `axis` and the numbers."""
        return self.op(*mds, **fields)

    def __call__(
        self, *arguments: Any, axis: Axis = -1, dtype: Any = None, out: Any = None, **named: Any
    ) -> Any:
        """The function's result for every row along `axis`.

        `dtype` is the type of every result. `out` is an array, or a sequence for a tuple.
        """
        definition = self._definition
        fields: Fields = definition.numbers | named
        is_complete = len(fields) == len(definition.numbers) and type(None) not in map(
            type, fields.values()
        )
        if is_complete and len(arguments) == len(definition.tensors):
            tensors = dict(zip(definition.tensors, arguments, strict=True))
        else:
            bound = definition.signature.bind(*arguments, **named)
            bound.apply_defaults()
            tensors = dict(zip(definition.tensors, bound.args, strict=True))
            fields = bound.kwargs
        if not all([type(tensor) is np.ndarray for tensor in tensors.values()]):
            tensors = self._as_arrays(tensors)
        masks = [name for name in definition.tensors[1:] if tensors[name].dtype.kind == "b"]
        traced = definition.traced(tuple(masks))
        signature = _signature(self.op, traced)
        if out is not None:
            tensors.update(
                zip(signature.results, per_result("out", out, traced.program), strict=True)
            )
        fields.update(axis=axis, dtype=dtype)
        found = call(signature, tensors, fields)
        if traced.program.returns_tuple:
            return tuple([found[name] for name in signature.results])
        return found["dst"]

    def _as_arrays(self, tensors: Tensors) -> Tensors:
        if any(isinstance(tensor, Symbol) for tensor in tensors.values()):
            name = self._definition.name
            raise InvalidArguments(f"rowwise: in another row function, call {name}.__wrapped__")
        first, *others = tensors
        arrays = {first: as_floats(first, tensors[first])}
        real = arithmetic_type(data_type_of(arrays[first].dtype)).numpy
        for name in others:
            value = tensors[name]
            is_number = type(value) in (int, float)  # as in NumPy, it does not widen the arithmetic
            arrays[name] = np.array(value, real) if is_number else as_reals(name, value)
        return arrays

    def __reduce__(self) -> Any:
        """By name, as a function is. In a script or a closure, by the function's own means."""
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return rowwise, (self._definition.function,)

    def __repr__(self) -> str:
        return f"<rowwise {self._definition.name}{self._definition.signature}>"


def rowwise(function: Callable[..., Any]) -> RowwiseFunction:
    """A decorator: NumPy code for one row becomes a fused, threaded op on every row of a tensor.

        @prim.rowwise
        def rms_norm(x, weight, *, eps=1e-6):
            return x / np.sqrt((x * x).mean() + eps) * weight

        y = rms_norm(x, w, eps=1e-5)  # also takes axis=-1, dtype=None and out=None

    Positional parameters are tensors, which broadcast to the first. Keyword-only ones are numbers,
    passed at run time. The function returns a value per element, a value per row, or a tuple of
    those. It may use arithmetic, comparisons, `& | ~`, `abs`; np.exp, expm1, log, log1p, sqrt,
    tanh, square, maximum, minimum, where, clip, isfinite and isnan; and max, min, sum and mean.
    Anything else raises InvalidArguments at the first call.
    """
    return RowwiseFunction(function)
