"""prim.rowwise: NumPy code for one row, as a primitive."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from prim.desc import checks
from prim.desc.data_type import FLOATS, DataType, arithmetic_type, data_type_of
from prim.desc.errors import InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.ops.rowwise.definition import Definition, Traced, Variant
from prim.desc.ops.rowwise.descriptor import Rowwise, descriptor_class, per_result
from prim.desc.ops.rowwise.tracing import Symbol
from prim.functions.arguments import as_floats, as_reals
from prim.functions.axes import Axis, axes_of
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
def signature_of(op: Any, traced: Traced) -> Signature:
    definition = op.definition
    first, *others = definition.tensors
    program = traced.program
    results = {}
    for number in range(len(program.results)):
        result = Result() if program.is_per_element(number) else PER_ROW
        if definition.like:
            result = result._replace(like=first if result.per_row else definition.like[number])
        results[f"dst[{number}]" if program.returns_tuple else "dst"] = result
    flags = {name: functools.partial(checks.flag, name) for name in definition.flags}
    return Signature(
        op,
        inputs={first: Input(first)} | {n: Input(n, as_reals, optional=True) for n in others},
        results=results,
        options={"axis": unchecked, "dtype": _checked_type, **flags},
        numbers={
            name: one_number(functools.partial(checks.real, name)) for name in definition.numbers
        },
        varying="" if program.reads_length or definition.like else "last axis",
    )


def _checked_type(value: Any) -> DataType | None:
    data_type = optional_type(value)
    if data_type not in (None, *FLOATS):
        raise InvalidArguments(f"dtype: expected one of {', '.join(FLOATS)}; got {data_type!r}")
    return data_type


def _row_length(x: np.ndarray, axis: Axis) -> int:
    if type(axis) is int and -x.ndim <= axis < x.ndim:
        return x.shape[axis]
    return math.prod(x.shape[dim] for dim in axes_of(axis, x.ndim))


def pickled_by_name(wrapper: Any, decorator: Callable[..., Any], function: Any) -> Any:
    """By name, as a function is. In a script or a closure, by the function's own means."""
    name = getattr(wrapper, "__qualname__", "")
    if getattr(sys.modules.get(wrapper.__module__), name, None) is wrapper:
        return name
    return decorator, (function,)


class RowwiseFunction:
    """What `rowwise` returns. The undecorated function is `__wrapped__`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._definition = Definition(function, owner=self)
        self._defaults = self._definition.numbers | self._definition.flags
        self.op: Any = descriptor_class(self._definition)
        """The class of its descriptors: the `op` of an implementation of your own."""

    def descriptor(self, *mds: MemoryDesc, **fields: Any) -> Rowwise:
        """An op descriptor, from a MemoryDesc for each tensor, `dst`, `axis` and the keywords."""
        return self.op(*mds, **fields)

    def __call__(
        self, *arguments: Any, axis: Axis = -1, dtype: Any = None, out: Any = None, **named: Any
    ) -> Any:
        """The function's result for every row along `axis`.

        `dtype` is the type of every result. `out` is an array, or a sequence for a tuple.
        """
        definition = self._definition
        fields: Fields = self._defaults | named
        is_complete = len(fields) == len(self._defaults) and type(None) not in map(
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
        types = tuple([None if each is None else each.dtype for each in tensors.values()])
        flags = tuple([checks.flag(name, fields[name]) for name in definition.flags])
        length = _row_length(tensors[definition.tensors[0]], axis)
        traced = definition.traced(Variant(types, flags), length)
        signature = signature_of(self.op, traced)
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
        own = self._definition.name
        for name, tensor in tensors.items():
            if isinstance(tensor, Symbol):
                raise InvalidArguments(f"rowwise: in another row function, call {own}.__wrapped__")
            if getattr(tensor, "requires_grad", False):
                raise InvalidArguments(
                    f"{name}: got a tensor that requires grad; for autograd call "
                    f"prim.interop.torch.rowwise({own}) instead, or else pass tensor.detach()"
                )
        first, *others = tensors
        arrays: Tensors = {first: as_floats(first, tensors[first])}
        real = arithmetic_type(data_type_of(arrays[first].dtype)).numpy
        for name in others:
            value = tensors[name]
            if type(value) in (int, float):  # as in NumPy, it does not widen the arithmetic
                value = np.array(value, real)
            arrays[name] = None if value is None else as_reals(name, value)
        return arrays

    def __reduce__(self) -> Any:
        return pickled_by_name(self, rowwise, self._definition.function)

    def __repr__(self) -> str:
        return f"<rowwise {self._definition.name}{self._definition.signature}>"


def rowwise(function: Callable[..., Any]) -> RowwiseFunction:
    """A decorator: NumPy code for one row becomes a fused, threaded op on every row of a tensor.

        @prim.rowwise
        def rms_norm(x, weight, *, eps=1e-6):
            return x / np.sqrt((x * x).mean() + eps) * weight

        y = rms_norm(x, w, eps=1e-5)  # also takes axis=-1, dtype=None and out=None

    Positional parameters are tensors, which broadcast to the first; the others may be None.
    Keyword-only ones are numbers, passed at run time, or flags if their default is a bool. The
    function returns a value per element, a value per row, or a tuple of those. It may use:

    - `+ - * / **`, comparisons, `& | ~`, `abs`, `len(x)`, `x.size`, and `@` of two rows;
    - np.exp, exp2, expm1, log, log2, log10, log1p, logaddexp, sqrt, square, reciprocal, tanh, sign,
      fabs, floor, ceil, rint, round, maximum, minimum, clip, where, isfinite, isinf, isnan,
      nan_to_num, zeros_like, ones_like, full_like, the logical_ functions, and astype to a float;
    - max, min, sum, mean, var, std, any, all, dot, np.ptp, count_nonzero, linalg.norm, nansum,
      nanmean, nanmax, nanmin, nanvar and nanstd;
    - SciPy's erf, expit and xlogy, and prim.softmax, log_softmax and logsumexp.

    Anything else raises InvalidArguments at the first call.
    """
    return RowwiseFunction(function)
