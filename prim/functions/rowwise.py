"""prim.rowwise: NumPy code for one row, as a primitive."""

import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from prim.desc import checks
from prim.desc.data_type import FLOATS, DataType, data_type_of
from prim.desc.errors import InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.layout.strides import without_axis
from prim.desc.ops.rowwise.definition import Definition, Traced
from prim.desc.ops.rowwise.descriptor import Rowwise, descriptor_class, per_result
from prim.desc.ops.rowwise.tracing import Symbol
from prim.desc.tensors import check_broadcast
from prim.engine.binding import overlap
from prim.functions import shortcuts
from prim.functions.arguments import Destination, floats, numbers, real_type
from prim.functions.axes import Axis, Folding, is_single, last_axis_rows
from prim.functions.plans import Numbers, Ran, run
from prim.functions.shortcuts import Vetted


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
        definition = self._definition
        tensors, given_numbers = self._bind(arguments, named)
        if not all([type(tensor) is np.ndarray for tensor in tensors]):
            tensors = self._vetted(tensors)
        pairs = zip(definition.tensors[1:], tensors[1:], strict=True)  # the first becomes floats
        traced = definition.traced(tuple([name for name, x in pairs if x.dtype.kind == "b"]))
        returns_tuple = traced.program.returns_tuple
        data_type = None if dtype is None else data_type_of(dtype, "dtype")

        def vet_and_run() -> Vetted:
            return self._run(traced, self._vetted(tensors), given_numbers, axis, data_type, out)

        if type(axis) is int and (out is None or not returns_tuple):
            options = traced, axis, data_type
            results = shortcuts.run(options, tensors, out, given_numbers, axis, vet_and_run)
        else:
            results = vet_and_run().results
        return tuple(results) if returns_tuple else results[0]

    def _bind(
        self, arguments: tuple[Any, ...], named: dict[str, Any]
    ) -> tuple[tuple[Any, ...], Numbers]:
        """The tensors and the numbers, each in the order of the parameters."""
        definition = self._definition
        given = definition.numbers | named
        if len(arguments) == len(definition.tensors) and len(given) == len(definition.numbers):
            values: Any = tuple(given.values())
            if all([type(value) is float for value in values]):
                return arguments, values
        bound = definition.signature.bind(*arguments, **named)
        bound.apply_defaults()
        return bound.args, tuple([checks.real(*pair) for pair in bound.kwargs.items()])

    def _vetted(self, tensors: Sequence[Any]) -> tuple[np.ndarray, ...]:
        if any(isinstance(tensor, Symbol) for tensor in tensors):
            name = self._definition.name
            raise InvalidArguments(f"rowwise: in another row function, call {name}.__wrapped__")
        names = self._definition.tensors
        x = floats(names[0], tensors[0])
        inputs = [x]
        for name, value in zip(names[1:], tensors[1:], strict=True):
            is_number = type(value) in (int, float)  # as in NumPy, it does not widen the arithmetic
            inputs.append(np.array(value, real_type(x)) if is_number else numbers(name, value))
        return tuple(inputs)

    def _run(
        self,
        traced: Traced,
        inputs: Sequence[np.ndarray],
        given_numbers: Numbers,
        axis: Axis,
        data_type: DataType | None,
        out: Any,
    ) -> Vetted:
        x = inputs[0]
        ran = None
        if is_single(axis, x.ndim):
            call = _Call(self.op, traced, checks.axis(axis, x.ndim))
            row_dims = without_axis(x.shape, call.axis)
            destinations = _destinations(traced, inputs, row_dims, data_type, out)
            ran = _run(call, inputs, [each.array for each in destinations], given_numbers)
        else:
            folding = Folding(x, axis)
            row_dims = tuple(n for dim, n in enumerate(x.shape) if dim not in folding.axes)
            destinations = _destinations(traced, inputs, row_dims, data_type, out)
            self._run_folded(traced, folding, inputs, destinations, given_numbers)
        return Vetted([each.finish() for each in destinations], ran)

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
        return rowwise, (self._definition.function,)

    def __repr__(self) -> str:
        return f"<rowwise {self._definition.name}{self._definition.signature}>"


def _destinations(
    traced: Traced, inputs: Sequence[np.ndarray], row_dims: tuple[int, ...], dtype: Any, out: Any
) -> list[Destination]:
    if dtype not in (None, *FLOATS):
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
) -> Ran | None:
    rows = None
    if call.axis == inputs[0].ndim - 1:
        program = call.traced.program
        full = [len(inputs) + n for n in range(len(results)) if program.is_per_element(n)]
        rows = last_axis_rows(inputs, full)
    return run(call, (*inputs, *results), given, rows)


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
