"""Row functions as PyTorch ops: their arguments, their autograd, and their custom ops."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.desc.ops.rowwise.tracing import Symbol
from prim.functions.rowwise import RowwiseFunction, pickled_by_name
from prim.functions.signature import Arguments
from prim.interop.torch import bridge, eager, row_nodes
from prim.interop.torch.operator import as_tensor, check_traceable, savable
from prim.interop.torch.row_passes import RowCall, gradient_like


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
        torch.compiler.allow_in_graph(_through_op)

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
        if torch.compiler.is_compiling() or not eager.is_eager(tensors.values()):
            return _through_op(self._key, tensors, options, as_tensor(numbers))
        call = RowCall.of(self.on_arrays.op, tensors, options)
        if torch.is_grad_enabled() and any([each.requires_grad for each in tensors.values()]):
            results = _apply_with_autograd(self, call, numbers, *tensors.values())
        else:
            results = call.forward(bridge.run, tensors.values(), numbers)
        return results if call.traced.program.returns_tuple else results[0]

    def _as_tensors(self, given: Arguments) -> Arguments:
        """Those that are present."""
        leader, *others = self._definition.tensors
        first = given[leader]
        if isinstance(first, Symbol):
            name = self.on_arrays.op.kind
            raise InvalidArguments(f"rowwise: in another row function, call {name}.__wrapped__")
        bridge.check_tensor(leader, first)
        tensors = {leader: first}
        for name in others:
            value = given[name]
            if isinstance(value, (int, float)):  # PyTorch 2.7 cannot trace a union
                real = torch.bool if isinstance(value, bool) else bridge.loss_type(first)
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
    it, and saves only the inputs. Bad arguments raise InvalidArguments, and a second derivative
    raises too.
    """
    return TorchRowwise(function)


class _Rowwise(torch.autograd.Function):
    """The eager path, which keeps the very program that the forward pass ran."""

    @staticmethod
    def forward(
        ctx: Any, function: TorchRowwise, call: RowCall, numbers: list[float], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.function, ctx.call, ctx.numbers = function, call, numbers
        _save(ctx, tensors)
        return call.forward(bridge.run, tensors, numbers)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        needs = ctx.needs_input_grad[-len(tensors) :]
        # Only the custom op refuses a second derivative.
        if torch.is_grad_enabled() or not eager.is_eager((*grads, *tensors)):
            node = row_nodes.node_of(ctx.function._key, ctx.call)
            found = _backward_op(list(tensors), as_tensor(ctx.numbers), node, list(grads), needs)
        else:
            found = ctx.call.backward(tensors, ctx.numbers, grads, needs)
        return None, None, None, *_in_places(found, needs)


_apply_with_autograd = eager.applier(_Rowwise)


def _save(ctx: Any, tensors: Sequence[Tensor]) -> None:
    ctx.set_materialize_grads(False)  # so an unused result costs nothing
    ctx.save_for_backward(*map(savable, tensors))


def _in_places(gradients: list[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    remaining = iter(gradients)
    return [next(remaining) if is_needed else None for is_needed in needs]


def _through_op(key: str, tensors: Arguments, options: Arguments, numbers: Tensor) -> Any:
    """Dynamo does not look inside this, so the row function can be traced as usual."""
    check_traceable(tensors)
    call = RowCall.of(row_nodes.function_of(key).op, tensors, options)
    results = _forward_op(list(tensors.values()), numbers, row_nodes.node_of(key, call))
    return tuple(results) if call.traced.program.returns_tuple else results[0]


@torch.library.custom_op("prim_dnn::rowwise", mutates_args=(), device_types="cpu")
def _forward_op(tensors: list[Tensor], numbers: Tensor, node: str) -> list[Tensor]:
    return list(row_nodes.call_of(node, tensors).forward(bridge.run, tensors, numbers.tolist()))


@_forward_op.register_fake
def _forward_shapes(tensors: list[Tensor], _numbers: Tensor, node: str) -> list[Tensor]:
    return list(row_nodes.call_of(node, tensors).forward(bridge.allocate, tensors, ()))


@torch.library.custom_op("prim_dnn::rowwise_backward", mutates_args=(), device_types="cpu")
def _backward_op(
    tensors: list[Tensor], numbers: Tensor, node: str, grads: list[Tensor | None], needs: list[bool]
) -> list[Tensor]:
    return row_nodes.call_of(node, tensors).backward(tensors, numbers.tolist(), grads, needs)


@_backward_op.register_fake
def _backward_shapes(
    tensors: list[Tensor], _numbers: Tensor, _node: str, _grads: Any, needs: list[bool]
) -> list[Tensor]:
    return [gradient_like(tensor) for tensor in itertools.compress(tensors, needs)]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    tensors, numbers, ctx.node = inputs
    _save(ctx, [numbers, *tensors])


def _gradients(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    numbers, *tensors = ctx.saved_tensors
    needs, *_ = ctx.needs_input_grad
    return _in_places(_backward_op(tensors, numbers, ctx.node, grads, needs), needs), None, None


_forward_op.register_autograd(_gradients, setup_context=_setup_context)
