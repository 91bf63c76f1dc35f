"""prim.rowwise: NumPy code for one row, as a primitive."""

import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import prim.desc.rowwise.samples  # noqa: F401  Gives the test kit its problems.
from prim.desc import checks
from prim.desc.data_type import FLOATS, data_type_of
from prim.desc.errors import InvalidArguments
from prim.desc.memory_desc import MemoryDesc
from prim.desc.rowwise.definition import Definition, Traced
from prim.desc.rowwise.descriptor import Rowwise, descriptor_class, per_result
from prim.desc.strides import without_axis
from prim.desc.tensors import check_broadcast
from prim.engine.binding import overlap
from prim.functions.arguments import Destination, floats, numbers, real_type
from prim.functions.axes import Axis, Folding, is_single, last_axis_rows
from prim.functions.plans import Numbers, run


class _Call(NamedTuple):
    op: type[Rowwise]
    traced: Traced
    axis: int

    def describe(self, mds: Sequence[MemoryDesc], numbers: Numbers) -> Rowwise:
        definition = self.op.definition
        count = len(definition.tensors)
        fields: dict[str, Any] = dict(zip(definition.tensors, mds[:count], strict=True))
        fields.update(zip(definition.numbers, numbers, strict=True))
        fields["dst"] = mds[count:] if self.traced.program.returns_tuple else mds[count]
        fields["axis"] = self.axis
        return self.op(**fields)


class RowwiseFunction:
    """What `rowwise` returns. The undecorated function is `__wrapped__`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._definition = Definition(function, owner=self)
        self.op = descriptor_class(self._definition)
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
        inputs, given_numbers = self._bind(arguments, named)
        pairs = zip(self._definition.tensors, inputs, strict=True)
        traced = self._definition.traced(tuple([name for name, x in pairs if x.dtype.kind == "b"]))
        x = inputs[0]
        if is_single(axis, x.ndim):
            call = _Call(self.op, traced, checks.axis(axis, x.ndim))
            row_dims = without_axis(x.shape, call.axis)
            destinations = _destinations(traced, inputs, row_dims, dtype, out)
            _run(call, inputs, [each.array for each in destinations], given_numbers)
        else:
            folding = Folding(x, axis)
            row_dims = tuple(n for dim, n in enumerate(x.shape) if dim not in folding.axes)
            destinations = _destinations(traced, inputs, row_dims, dtype, out)
            self._run_folded(traced, folding, inputs, destinations, given_numbers)
        results = tuple([each.finish() for each in destinations])
        return results if traced.program.returns_tuple else results[0]

    def _bind(
        self, arguments: Sequence[Any], named: dict[str, Any]
    ) -> tuple[list[np.ndarray], Numbers]:
        definition = self._definition
        given = definition.numbers | named
        counts_match = len(arguments) == len(definition.tensors) and len(given) == len(
            definition.numbers
        )
        if not counts_match or any([value is None for value in given.values()]):
            bound = definition.signature.bind(*arguments, **named)
            bound.apply_defaults()
            arguments = bound.args
            given = bound.kwargs
        x = floats(definition.tensors[0], arguments[0])
        inputs = [x]
        for name, value in zip(definition.tensors[1:], arguments[1:], strict=True):
            is_number = type(value) in (int, float)  # as in NumPy, it does not widen the result
            inputs.append(np.array(value, real_type(x)) if is_number else numbers(name, value))
        return inputs, tuple([checks.real(name, given[name]) for name in definition.numbers])

    def _run_folded(
        self,
        traced: Traced,
        folding: Folding,
        inputs: Sequence[np.ndarray],
        destinations: Sequence[Destination],
        given_numbers: Numbers,
    ) -> None:
        for name, array in zip(self._definition.tensors, inputs, strict=True):
            check_broadcast(name, MemoryDesc.of(array), inputs[0].shape)
        is_per_element = map(traced.program.is_per_element, range(len(destinations)))
        results = [
            folding.fold(each.array) if is_full else each.array
            for each, is_full in zip(destinations, is_per_element, strict=True)
        ]
        folded = [folding.fold(array) for array in inputs]
        _run(_Call(self.op, traced, folded[0].ndim - 1), folded, results, given_numbers)
        for each, result in zip(destinations, results, strict=True):
            if result is not each.array:
                folding.unfold_into(each.array, result)

    def __reduce__(self) -> Any:
        """By name, as a function is. In a script or a closure, by the function's own means."""
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return RowwiseFunction, (self._definition.function,)

    def __repr__(self) -> str:
        return f"<rowwise {self._definition.name}{self._definition.signature}>"


def _destinations(
    traced: Traced, inputs: Sequence[np.ndarray], row_dims: tuple[int, ...], dtype: Any, out: Any
) -> list[Destination]:
    if dtype is not None and data_type_of(dtype, "dtype") not in FLOATS:
        raise InvalidArguments(f"dtype: expected one of {', '.join(FLOATS)}; got {dtype!r}")
    x = inputs[0]
    destinations = []
    for number, own_out in enumerate(per_result("out", out, traced.program)):
        if traced.program.is_per_element(number):
            destinations.append(Destination(own_out, dtype, inputs))
        else:
            like = np.empty(row_dims, real_type(x))
            destinations.append(Destination(own_out, dtype, [like], never_in_place=inputs))
    if out is not None:
        for a, b in itertools.combinations(destinations, 2):
            if overlap(a.final, b.final):
                raise InvalidArguments("out: two of the results overlap in memory")
    return destinations


def _run(
    call: _Call, inputs: Sequence[np.ndarray], results: Sequence[np.ndarray], given: Numbers
) -> None:
    rows = None
    if call.axis == inputs[0].ndim - 1:
        program = call.traced.program
        full = [len(inputs) + n for n in range(len(results)) if program.is_per_element(n)]
        rows = last_axis_rows(inputs, full)
    run(call, (*inputs, *results), given, rows)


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
