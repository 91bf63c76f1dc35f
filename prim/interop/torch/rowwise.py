"""Row functions as PyTorch ops: their arguments, their autograd, and their custom ops."""

import collections
import functools
import json
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.desc.ops.rowwise.tracing import Symbol
from prim.functions.rowwise import RowwiseFunction, pickled_by_name
from prim.interop.torch import bridge, eager
from prim.interop.torch.operator import as_tensor, check_traceable, savable
from prim.interop.torch.row_passes import RowCall, gradient_like

_functions: "weakref.WeakValueDictionary[str, TorchRowwise]" = weakref.WeakValueDictionary()
"""By the names that graphs know them by."""
_namesakes: collections.Counter[str] = collections.Counter()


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
        name = f"{self.__module__}.{definition.name}"
        self._key = f"{name}#{_namesakes[name]}"
        _namesakes[name] += 1
        _functions[self._key] = self
        # Here and not at import, because it loads the compiler.
        torch.compiler.allow_in_graph(_through_op)

    def __call__(self, *arguments: Any, axis: int = -1, dtype: Any = None, **named: Any) -> Any:
        """The function's result for every row along `axis`, which may also be called `dim`."""
        if "dim" in named and "dim" not in self._definition.names:
            axis = named.pop("dim")
        given = self._definition.bind(arguments, named)
        tensors = self._as_tensors(given)
        axis = checks.axis(axis, tensors[0].dim())
        if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
            raise InvalidArguments(f"dtype: expected a floating-point torch.dtype, got {dtype!r}")
        flags = self._definition.checked_flags(given)
        numbers = [checks.real(name, given[name]) for name in self._definition.numbers]
        if torch.compiler.is_compiling() or not eager.is_eager(tensors):
            return _through_op(self._key, flags, axis, dtype, as_tensor(numbers), *tensors)
        call = RowCall.of(self.on_arrays.op, tensors, flags, axis, dtype)
        if torch.is_grad_enabled() and any([t is not None and t.requires_grad for t in tensors]):
            results = _apply_with_autograd(self, call, numbers, *tensors)
        else:
            results = call.forward(bridge.run, tensors, numbers)
        return results if call.traced.program.returns_tuple else results[0]

    def _as_tensors(self, given: dict[str, Any]) -> list[Any]:
        names = self._definition.tensors
        first = given[names[0]]
        if isinstance(first, Symbol):
            name = self.on_arrays.op.kind
            raise InvalidArguments(f"rowwise: in another row function, call {name}.__wrapped__")
        bridge.check_tensor(names[0], first)
        tensors = [first]
        for name in names[1:]:
            value = given[name]
            if isinstance(value, int | float):
                real = torch.bool if isinstance(value, bool) else bridge.loss_type(first)
                value = first.new_full((), value, dtype=real)
            if value is not None:
                bridge.check_tensor(name, value, floating=False)
            tensors.append(value)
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
        ctx: Any, function: TorchRowwise, call: RowCall, numbers: list[float], *tensors: Any
    ) -> tuple[Tensor, ...]:
        ctx.function, ctx.call, ctx.numbers = function, call, numbers
        _save(ctx, tensors)
        return call.forward(bridge.run, tensors, numbers)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        needs = ctx.needs_input_grad[3:]
        # Only the custom op refuses a second derivative.
        if torch.is_grad_enabled() or not eager.is_eager((*grads, *tensors)):
            node = _Node.of(ctx.function._key, ctx.call, tensors)
            found = _backward_through_op(node, as_tensor(ctx.numbers), tensors, grads, needs)
        else:
            found = ctx.call.backward(tensors, ctx.numbers, grads, needs)
        return None, None, None, *found


_apply_with_autograd = eager.applier(_Rowwise)


def _save(ctx: Any, tensors: Sequence[Any]) -> None:
    ctx.set_materialize_grads(False)  # so an unused result costs nothing
    ctx.save_for_backward(*[None if each is None else savable(each) for each in tensors])


class _Node(NamedTuple):
    """A call as a graph holds it, in JSON. The function is looked up, and traced, when it runs."""

    key: str
    present: list[bool]
    """For each of the function's tensors."""
    flags: tuple[bool, ...]
    axis: int
    dtype: str
    per_element: list[bool]
    """For each result. It keeps the compiler's disk cache from serving an edited function."""

    @classmethod
    def of(cls, key: str, call: RowCall, tensors: Sequence[Any]) -> "_Node":
        program = call.traced.program
        return cls(
            key,
            present=[tensor is not None for tensor in tensors],
            flags=call.flags,
            axis=call.axis,
            dtype=str(call.dtype or "").removeprefix("torch."),
            per_element=[program.is_per_element(number) for number in range(len(program.results))],
        )

    def call(self, tensors: Sequence[Any]) -> RowCall:
        dtype = getattr(torch, self.dtype) if self.dtype else None
        return RowCall.of(_op_of(self.key), tensors, tuple(self.flags), self.axis, dtype)


@functools.lru_cache(256)
def _parsed(node: str) -> _Node:
    return _Node(*json.loads(node))


def _op_of(key: str) -> Any:
    if key not in _functions:
        raise InvalidArguments(f"rowwise: the graph calls {key}, which is not defined; import it")
    return _functions[key].on_arrays.op


def _packed(values: Sequence[Any]) -> list[Any]:
    """A custom op's lists have no room for None."""
    return [value for value in values if value is not None]


def _unpacked(values: Sequence[Any], present: Sequence[bool]) -> list[Any]:
    remaining = iter(values)
    return [next(remaining) if is_present else None for is_present in present]


def _through_op(
    key: str, flags: tuple[bool, ...], axis: int, dtype: Any, numbers: Tensor, *tensors: Any
) -> Any:
    """Dynamo does not look inside this, so the row function can be traced as usual."""
    op = _op_of(key)
    check_traceable(dict(zip(op.definition.tensors, tensors, strict=True)))
    call = RowCall.of(op, tensors, flags, axis, dtype)
    results = _forward_op(_packed(tensors), numbers, json.dumps(_Node.of(key, call, tensors)))
    return tuple(results) if call.traced.program.returns_tuple else results[0]


def _backward_through_op(
    node: _Node,
    numbers: Tensor,
    tensors: Sequence[Any],
    grads: Sequence[Any],
    needs: Sequence[bool],
) -> list[Any]:
    has_grad = [grad is not None for grad in grads]
    found = _backward_op(
        _packed(tensors), numbers, json.dumps(node), _packed(grads), has_grad, list(needs)
    )
    return _unpacked(found, needs)


@torch.library.custom_op("prim_dnn::rowwise", mutates_args=(), device_types="cpu")
def _forward_op(tensors: list[Tensor], numbers: Tensor, node: str) -> list[Tensor]:
    tensors = _unpacked(tensors, _parsed(node).present)
    return list(_parsed(node).call(tensors).forward(bridge.run, tensors, numbers.tolist()))


@_forward_op.register_fake
def _forward_shapes(tensors: list[Tensor], numbers: Tensor, node: str) -> list[Tensor]:
    tensors = _unpacked(tensors, _parsed(node).present)
    return list(_parsed(node).call(tensors).forward(bridge.allocate, tensors, ()))


@torch.library.custom_op("prim_dnn::rowwise_backward", mutates_args=(), device_types="cpu")
def _backward_op(
    tensors: list[Tensor],
    numbers: Tensor,
    node: str,
    grads: list[Tensor],
    has_grad: list[bool],
    needs: list[bool],
) -> list[Tensor]:
    tensors = _unpacked(tensors, _parsed(node).present)
    call = _parsed(node).call(tensors)
    return _packed(call.backward(tensors, numbers.tolist(), _unpacked(grads, has_grad), needs))


@_backward_op.register_fake
def _backward_shapes(
    tensors: list[Tensor],
    numbers: Tensor,
    node: str,
    grads: list[Tensor],
    has_grad: list[bool],
    needs: list[bool],
) -> list[Tensor]:
    pairs = zip(_unpacked(tensors, _parsed(node).present), needs, strict=True)
    return [gradient_like(tensor) for tensor, is_needed in pairs if is_needed]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    tensors, numbers, node = inputs
    ctx.node = _parsed(node)
    _save(ctx, [numbers, *tensors])


def _gradients(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    numbers, *saved = ctx.saved_tensors
    present = ctx.node.present
    needs = [bool(each) for each in _unpacked(ctx.needs_input_grad[0], present)]
    found = _backward_through_op(ctx.node, numbers, _unpacked(saved, present), grads, needs)
    return [each for each, is_present in zip(found, present, strict=True) if is_present], None, None


_forward_op.register_autograd(_gradients, setup_context=_setup_context)
