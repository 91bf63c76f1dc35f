"""Derives an op's PyTorch wiring, eager and traced, from its schema and one function."""

import ast
import functools
import itertools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from prim.desc.errors import InvalidArguments, Unimplemented
from prim.functions.signature import Arguments, tuple_getter
from prim.interop.torch import bridge, eager

Compute = Callable[[bridge.Run, Arguments], Any]
"""Gives the op's outputs. It may change the dict of arguments."""
Save = Callable[..., Arguments]
"""From the arguments and then each output, the outputs that the backward pass needs, by name.

The backward pass also gets the arguments, as this function leaves them.
"""
Gradients = Callable[[Arguments, Collection[str], Tensor], Arguments]
"""From what was saved, the names that need a gradient, and the first output's: those gradients."""

_PARAMETER = re.compile(r"(?P<type>[^\s,]+) (?P<name>\w+)(=(?P<default>[^,]+))?")


def operator(
    parameters: str, returns: str = "Tensor", **renames: str
) -> Callable[[Compute], "Operator"]:
    """Makes a function the custom op `prim_dnn::<its name>(<parameters>) -> <returns>`.

    `renames` has prim's name for each parameter that the schema calls something else.
    """
    return lambda compute: Operator(compute, parameters, returns, renames)


class Operator:
    """An op that runs at once in eager mode, and otherwise through its custom op.

    If some parameters are floats, the schema ends in `numbers`, a tensor that overrides them: a
    compiled graph would fix the value of a float.
    """

    def __init__(
        self, compute: Compute, parameters: str, returns: str, renames: dict[str, str]
    ) -> None:
        self.parameters = parameters
        self.renames = renames
        self._compute = compute
        self._name = compute.__name__.lstrip("_")
        parsed = {renames.get(p["name"], p["name"]): p for p in _PARAMETER.finditer(parameters)}
        self._names = list(parsed)
        self._defaults = {n: ast.literal_eval(p["default"] or "None") for n, p in parsed.items()}
        self._tensors = {n: p["name"] for n, p in parsed.items() if "Tensor" in p["type"]}
        """From prim's name for each to the schema's."""
        self._tensors_of = tuple_getter(self._tensors)
        self._floats = [name for name, p in parsed.items() if "float" in p["type"]]
        numbers = ", Tensor? numbers=None" if self._floats else ""
        self._op = torch.library.custom_op(
            f"prim_dnn::{self._name}",
            lambda *values: compute(bridge.run, self._by_name(values, Tensor.tolist)),
            mutates_args=(),
            device_types="cpu",
            schema=f"({parameters}{numbers}) -> {returns}",
        )
        self._op.register_fake(lambda *values: compute(bridge.allocate, self._by_name(values)))
        self._apply_with_autograd: Callable[..., Any] = lambda given, *_: self._through_op(given)

    def __call__(self, arguments: Arguments) -> Any:
        """It needs every argument and ignores other names. It may change the dict, and keep it."""
        if torch.compiler.is_compiling():
            return self._through_op(arguments)
        tensors = self._tensors_of(arguments)
        if not eager.is_eager(tensors):
            return self._through_op(arguments)
        if torch.is_grad_enabled():
            for tensor in tensors:
                if tensor is not None and tensor.requires_grad:
                    return self._apply_with_autograd(arguments, *tensors)
        return self._compute(bridge.run, arguments)

    def _through_op(self, given: Arguments) -> Any:
        arguments = {name: given[name] for name in self._names}
        check_traceable({own: given[name] for name, own in self._tensors.items()})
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

    def backward(self, compute: Compute) -> "Operator":
        """Decorates the gradient of the op's first tensor, from `grad` and the op's arguments."""
        op = Operator(compute, f"Tensor grad, {self.parameters}", "Tensor", self.renames)

        def gradients(saved: Arguments, _needed: Collection[str], grad: Tensor) -> Arguments:
            saved["grad"] = grad.contiguous()  # a broadcast one would need a kernel of its own
            return {self._names[0]: op(saved)}

        self.differentiate(gradients)
        return op

    def differentiate(self, gradients: Gradients, save: Save = lambda *_: {}) -> None:
        """Give the op autograd. Only its first output is differentiable."""

        def keep(ctx: Any, arguments: Arguments, output: Any) -> Any:
            outputs = output if type(output) is tuple else (output,)
            if len(outputs) > 1:
                ctx.mark_non_differentiable(*outputs[1:])
                ctx.set_materialize_grads(False)  # or each of those would get a tensor of zeros
            saved = save(arguments, *outputs)
            for name in self._tensors:
                if arguments.get(name) is not None:
                    saved[name] = savable(arguments.pop(name))
            ctx.save_for_backward(*saved.values())
            ctx.kept = arguments, tuple(saved)
            return output

        def backward(inputs: Sequence[str], ctx: Any, grad: Tensor | None, *_: Any) -> Any:
            needs = ctx.needs_input_grad
            if grad is None:
                return (None,) * len(needs)
            arguments, names = ctx.kept
            saved = arguments.copy()
            saved.update(zip(names, ctx.saved_tensors))  # noqa: B905
            found = gradients(saved, [*itertools.compress(inputs, needs)], grad)
            return (*map(found.get, inputs[: len(needs)]),)

        def forward(ctx: Any, arguments: Arguments, *_tensors: Tensor | None) -> Any:
            return keep(ctx, arguments, self._compute(bridge.run, arguments))

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            keep(ctx, self._by_name(inputs, _split), output)

        methods = {
            "forward": staticmethod(forward),
            "backward": staticmethod(functools.partial(backward, ["arguments", *self._tensors])),
        }
        name = self._name.title().replace("_", "")
        self._apply_with_autograd = eager.applier(type(name, (torch.autograd.Function,), methods))
        of_op = functools.partial(backward, [*self._names, "numbers"])
        self._op.register_autograd(of_op, setup_context=setup_context)


def _split(numbers: Tensor) -> Sequence[Any]:
    return numbers.tolist() if eager.is_eager([numbers]) else numbers.unbind()


def savable(tensor: Tensor) -> Tensor:
    """Autograd refuses to save a tensor that was made in inference mode."""
    return tensor.clone() if tensor.is_inference() else tensor


def as_tensor(numbers: Sequence[Any]) -> Tensor:
    """Of the ways to make a tensor from floats, only arithmetic leaves them open in a graph."""
    one = torch.ones((), dtype=torch.float64, device="cpu")
    return torch.stack([one * number for number in numbers]) if numbers else one.new_empty(0)


def check_traceable(tensors: Arguments) -> None:
    first = next(iter(tensors.values()))
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if tensor.is_meta != first.is_meta:
            raise InvalidArguments(
                f"{name}: expected a tensor on {first.device}, got {tensor.device}"
            )
        if not torch.compiler.is_compiling() and forward_ad.unpack_dual(tensor).tangent is not None:
            # A custom op would drop the tangent without a word.
            raise Unimplemented(f"{name}: forward-mode differentiation is not supported")
