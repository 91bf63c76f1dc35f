"""Row functions as PyTorch ops: the decorator, and a call's arguments."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.desc.ops.rowwise.tracing import Symbol
from prim.functions.rowwise import RowwiseFunction, pickled_by_name
from prim.functions.signature import Arguments
from prim.interop.torch import bridge, eager, formulas, row_nodes, row_operators
from prim.interop.torch.operator import as_tensor
from prim.interop.torch.row_passes import RowCall


class TorchRowwise:
    """What `rowwise` returns. The undecorated function is `__wrapped__`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if isinstance(function, TorchRowwise):
            function = function.on_arrays
        self.on_arrays: RowwiseFunction = (
            function if isinstance(function, RowwiseFunction) else RowwiseFunction(function)
        )
        """The same function, as `prim.rowwise` gives it."""
        definition = self.on_arrays.op.definition
        functools.update_wrapper(self, definition.function, updated=())
        self._definition = definition
        self._key = row_nodes.register(self, f"{self.__module__}.{definition.name}")
        # Here and not at import, because it loads the compiler.
        torch.compiler.allow_in_graph(_traced)

    def __call__(self, *arguments: Any, axis: int = -1, dtype: Any = None, **named: Any) -> Any:
        """The function's result for every row along `axis`, which may also be called `dim`."""
        if "dim" in named and "dim" not in self._definition.names:
            axis = named.pop("dim")
        given = self._definition.bind(arguments, named)
        tensors = self._as_tensors(given)
        options: Arguments = {"dtype": bridge.checked_dtype(dtype)}
        options["axis"] = checks.axis(axis, tensors[self._definition.tensors[0]].dim())
        for name in self._definition.flags:
            options[name] = checks.flag(name, given[name])
        numbers = [checks.real(name, given[name]) for name in self._definition.numbers]
        if torch.compiler.is_dynamo_compiling():
            return _traced(self._key, tensors, options, as_tensor(numbers))
        call = RowCall.of(self.on_arrays.op, tensors, options)
        values = [*tensors.values()]
        if eager.is_eager(values) and not eager.is_recorded(values):  # as the operator would
            results = call.forward(bridge.run, values, numbers)
        else:
            given = {"key": self._key, "call": call, "floats": numbers, "numbers": None}
            given["tensors"] = values
            results = row_operators.rowwise.apply(given)
        return tuple(results) if call.traced.program.returns_tuple else results[0]

    def _as_tensors(self, given: Arguments) -> Arguments:
        """Those that are present."""
        first_name, *others = self._definition.tensors
        first = given[first_name]
        if isinstance(first, Symbol):
            name = self.on_arrays.op.kind
            raise InvalidArguments(f"rowwise: in another row function, call {name}.__wrapped__")
        bridge.check_tensor(first_name, first)
        tensors = {first_name: first}
        for name in others:
            value = given[name]
            if isinstance(value, (int, float)):  # PyTorch 2.7 cannot trace a union
                real = torch.bool if isinstance(value, bool) else formulas.arithmetic_type(first)
                value = first.new_full((), value, dtype=real)
            if value is not None:
                bridge.check_tensor(name, value, floating=False)
                tensors[name] = value
        return tensors

    def __reduce__(self) -> Any:
        function = self._definition.function
        is_named = isinstance(self.on_arrays.__reduce__(), str)
        return pickled_by_name(self, rowwise, self.on_arrays if is_named else function)

    def __repr__(self) -> str:
        return f"<torch {repr(self.on_arrays)[1:]}"


def rowwise(function: Callable[..., Any]) -> TorchRowwise:
    """A decorator: NumPy code for one row becomes a fused op on CPU tensors, with autograd.

        @prim.interop.torch.rowwise
        def rms_norm(x, weight, *, eps=1e-6):
            return x / np.sqrt((x * x).mean() + eps) * weight

        rms_norm(x, w).sum().backward()  # a call also takes dim=-1 (or axis) and dtype=None

    `function` is what `prim.rowwise` takes, or what it gives. The backward pass is derived from
    it, and saves only the inputs. Bad arguments raise InvalidArguments.
    """
    return TorchRowwise(function)


def _traced(key: str, tensors: Arguments, options: Arguments, numbers: Tensor) -> Any:
    """Dynamo does not look inside this, so the row function can be traced as usual."""
    call = RowCall.of(row_nodes.function_of(key).op, tensors, options)
    arguments = {"key": key, "call": call, "numbers": numbers, "tensors": [*tensors.values()]}
    results = row_operators.rowwise.apply(arguments)
    return tuple(results) if call.traced.program.returns_tuple else results[0]
