"""prim.rowwise: NumPy code for one row, as a primitive."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from prim.desc import checks
from prim.desc.data_type import FLOATS, arithmetic_type, data_type_of
from prim.desc.errors import InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.ops.rowwise.captures import Captures
from prim.desc.ops.rowwise.definition import Definition, Traced
from prim.desc.ops.rowwise.descriptor import Rowwise, descriptor_class, per_result
from prim.desc.ops.rowwise.tracing import Symbol
from prim.functions.arguments import as_floats, as_reals
from prim.functions.axes import Axis, axes_of
from prim.functions.calls import call
from prim.functions.signature import PER_ROW, Arguments, Input, Result, Signature, one_float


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
        index = f"[{number}]" if program.returns_tuple else ""
        results[f"out{index}"] = result._replace(field=f"dst{index}")
    return Signature(
        op,
        inputs={first: Input()} | dict.fromkeys(others, Input(convert=as_reals, optional=True)),
        results=results,
        options=("axis", "dtype", *definition.flags),
        prepare=_check_type,
        scalars={
            name: one_float(functools.partial(checks.real, name)) for name in definition.numbers
        },
    )


def _check_type(arguments: Arguments) -> None:
    if (data_type := arguments["dtype"]) not in (None, *FLOATS):
        raise InvalidArguments(f"dtype: expected one of {', '.join(FLOATS)}; got {data_type!r}")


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
        self._last: tuple[Captures | None, Any] = None, None
        """Of the last call: what its trace captured, and its signature."""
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
        given = self._definition.bind(arguments, named)
        for name in self._definition.tensors:
            if type(given[name]) is not ndarray:
                given[name] = self._as_array(name, given)
        given["axis"] = axis
        given["dtype"] = dtype
        given["out"] = out
        # A plan's key covers all else that a trace depends on, so the last one is tried first.
        captures, signature = self._last
        if captures and (out is None or "out" in signature.results) and captures.are_current():
            found = call(signature, given, only_if_planned=True)
            if found is not None:
                return found
        return self._trace_and_call(given)

    def _trace_and_call(self, given: Arguments) -> Any:
        definition = self._definition
        arrays = [given[name] for name in definition.tensors]
        types = tuple([None if each is None else each.dtype for each in arrays])
        length = math.prod([arrays[0].shape[dim] for dim in axes_of(given["axis"], arrays[0].ndim)])
        traced = definition.traced(types, definition.checked_flags(given), length)
        signature = signature_of(self.op, traced)
        if len(signature.results) > 1 or not traced.program.returns_tuple:  # as `call` returns them
            self._last = traced.captures, signature
        if not traced.program.returns_tuple:
            return call(signature, given)
        outs = per_result("out", given["out"], traced.program)
        found = call(signature, given | dict(zip(signature.results, outs, strict=True)))
        return found if type(found) is tuple else (found,)

    def _as_array(self, name: str, given: Arguments) -> np.ndarray | None:
        own = self._definition.name
        first = self._definition.tensors[0]
        value = given[name]
        if isinstance(value, Symbol):
            raise InvalidArguments(f"rowwise: in another row function, call {own}.__wrapped__")
        if getattr(value, "requires_grad", False):
            raise InvalidArguments(
                f"{name}: got a tensor that requires grad; for autograd call "
                f"prim.interop.torch.rowwise({own}) instead, or else pass tensor.detach()"
            )
        if name == first:
            return as_floats(name, value)
        if type(value) in (int, float):  # as in NumPy, it does not widen the arithmetic
            data_type = data_type_of(as_floats(first, given[first]).dtype)
            return np.array(value, arithmetic_type(data_type).numpy)
        return None if value is None else as_reals(name, value)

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
