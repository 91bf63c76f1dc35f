"""Derives an op's PyTorch wiring, eager and traced, from one function."""

import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from prim.desc.errors import InvalidArguments, Unimplemented
from prim.functions.signature import Arguments
from prim.interop.torch import bridge, eager

Save = Callable[..., Arguments]
"""From the arguments and then each output, what the backward pass needs."""
Gradients = Callable[[Arguments, Collection[str], Tensor], Arguments]
"""From what was saved, the names that need a gradient, and the first output's: those gradients."""

_NUMBERS = inspect.Parameter(
    "numbers", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None, annotation=Tensor | None
)


class Operator:
    """`compute(run, ...)` as a function of keywords, and as the custom op `prim_dnn::<its name>`.

    The parameters after `run` make the op's schema. If some are floats, the schema ends in
    `numbers`, a tensor that overrides them: a compiled graph would fix the value of a float.
    """

    def __init__(self, compute: Callable[..., Any], forward: "Operator | None" = None) -> None:
        """A `compute` that ends in `**arguments` takes those of the `forward` op."""
        self._name = compute.__name__.lstrip("_")
        signature = inspect.signature(compute)
        _, *parameters = signature.parameters.values()
        if forward:
            parameters[-1:] = forward._parameters
        self._parameters: list[inspect.Parameter] = parameters.copy()
        self._names = [each.name for each in parameters]
        self._compute = compute
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._tensors = [p.name for p in parameters if p.annotation in (Tensor, Tensor | None)]
        self._floats = [p.name for p in parameters if p.annotation in (float, float | None)]
        if self._floats:
            parameters.append(_NUMBERS)

        def on_data(*values: Any) -> Any:
            return compute(bridge.run, **self._by_name(values, Tensor.tolist))

        on_data.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        name = f"prim_dnn::{self._name}"
        self._op = torch.library.custom_op(name, on_data, mutates_args=(), device_types="cpu")
        self._op.register_fake(lambda *values: compute(bridge.allocate, **self._by_name(values)))
        self._apply_with_autograd: Callable[..., Any] = lambda given, *_: self._through_op(given)

    def __call__(self, **arguments: Any) -> Any:
        """It takes all the op's arguments, those with defaults too."""
        tensors = [arguments[name] for name in self._tensors]
        if torch.compiler.is_compiling() or not eager.is_eager(tensors):
            return self._through_op(arguments)
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
                return self._apply_with_autograd(arguments, *tensors)
        return self._compute(bridge.run, **arguments)

    def _through_op(self, given: Arguments) -> Any:
        arguments = {name: given[name] for name in self._names}
        check_traceable({name: given[name] for name in self._tensors if given[name] is not None})
        floats = [name for name in self._floats if given[name] is not None]
        values = [given[name] for name in floats]
        if floats and (torch.compiler.is_dynamo_compiling() or isinstance(values[0], Tensor)):
            arguments["numbers"] = as_tensor(values)
            arguments.update(dict.fromkeys(floats, 1.0))
        return self._op(*arguments.values())

    def _by_name(
        self, values: tuple[Any, ...], unpack: Callable[[Tensor], Any] | None = None
    ) -> Arguments:
        """PyTorch drops trailing values that have their defaults. `unpack` splits `numbers`."""
        arguments = self._defaults | dict(zip(self._names, values, strict=False))
        if unpack and len(values) > len(self._names) and values[-1] is not None:
            floats = [name for name in self._floats if arguments[name] is not None]
            arguments.update(zip(floats, unpack(values[-1]), strict=True))
        return arguments

    def backward(self, compute: Callable[..., Tensor]) -> "Operator":
        """Decorates `compute(run, grad, **arguments)`, the gradient of the op's first tensor."""
        op = Operator(compute, forward=self)
        self.differentiate(lambda saved, _, grad: {self._names[0]: op(grad=grad, **saved)})
        return op

    def differentiate(
        self, gradients: Gradients, save: Save = lambda arguments, *_: arguments
    ) -> None:
        """Give the op autograd. Only its first output is differentiable."""

        def keep(ctx: Any, arguments: Arguments, output: Any) -> Any:
            outputs = output if type(output) is tuple else (output,)
            if len(outputs) > 1:
                ctx.mark_non_differentiable(*outputs[1:])
                ctx.set_materialize_grads(False)  # or each of those would get a tensor of zeros
            saved = save(arguments, *outputs)
            names = [name for name, value in saved.items() if isinstance(value, Tensor)]
            save_for_backward(ctx, map(saved.pop, names))
            ctx.saved = saved, names
            return output

        def backward(inputs: Sequence[str], ctx: Any, grad: Tensor | None, *_: Any) -> Any:
            needs = ctx.needs_input_grad
            if grad is None:
                return (None,) * len(needs)
            saved, names = ctx.saved
            saved = saved.copy()
            saved.update(zip(names, ctx.saved_tensors))  # noqa: B905
            found = gradients(saved, [*itertools.compress(inputs, needs)], grad)
            return (*map(found.get, inputs[: len(needs)]),)

        def forward(ctx: Any, arguments: Arguments, *_tensors: Tensor | None) -> Any:
            return keep(ctx, arguments, self._compute(bridge.run, **arguments))

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            keep(ctx, self._by_name(inputs, Tensor.unbind), output)

        methods = {
            "forward": staticmethod(forward),
            "backward": staticmethod(functools.partial(backward, ["arguments", *self._tensors])),
        }
        name = self._name.title().replace("_", "")
        self._apply_with_autograd = eager.applier(type(name, (torch.autograd.Function,), methods))
        of_op = functools.partial(backward, [*self._names, "numbers"])
        self._op.register_autograd(of_op, setup_context=setup_context)


def save_for_backward(ctx: Any, tensors: Iterable[Any]) -> None:
    """Autograd refuses to save a tensor that was made in inference mode, so that one is copied."""
    ctx.save_for_backward(
        *[t.clone() if t is not None and t.is_inference() else t for t in tensors]
    )


def as_tensor(numbers: Sequence[Any]) -> Tensor:
    """Of the ways to make a tensor from floats, only arithmetic leaves them open in a graph."""
    one = torch.ones((), dtype=torch.float64, device="cpu")
    return torch.stack([one * number for number in numbers]) if numbers else one.new_empty(0)


def check_traceable(tensors: dict[str, Tensor]) -> None:
    first = next(iter(tensors.values()))
    for name, tensor in tensors.items():
        if tensor.is_meta != first.is_meta:
            raise InvalidArguments(
                f"{name}: expected a tensor on {first.device}, got {tensor.device}"
            )
        if not torch.compiler.is_compiling() and forward_ad.unpack_dual(tensor).tangent is not None:
            # A custom op would drop the tangent without a word.
            raise Unimplemented(f"{name}: forward-mode differentiation is not supported")
