"""Derives an op's PyTorch wiring from its schema, its kernels' function and its formula.

| a call                                      | runs                           |
|---------------------------------------------|--------------------------------|
| eager                                       | the kernels                    |
| under `grad` and `vmap`                     | the kernels, a level at a time |
| compiled, exported or watched by a mode     | the custom op                  |
| in forward mode, traced, or bound for ONNX  | the formula                    |

An op that has no kernels for its gradients, such as a backward op, gets them from its formula.
"""

import ast
import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from prim.desc.errors import InvalidArguments
from prim.functions.signature import Arguments, tuple_getter
from prim.interop.torch import batching, bridge, derived, eager
from prim.interop.torch.derived import Formula
from prim.interop.torch.places import Place, places_in_list, tensor_at, with_tensors
from prim.interop.torch.recording import Gradients, Recorder, Save

Compute = Callable[[bridge.Run, Arguments], Any]
"""Gives the op's outputs. It may change the options in the dict, but not the tensors."""

_PARAMETER = re.compile(r"(?P<type>[^\s,]+) (?P<name>\w+)(=(?P<default>[^,]+))?")


def operator(parameters: str, *others: Any, **named: Any) -> Callable[[Compute], "Operator"]:
    """`Operator` as a decorator."""
    return lambda compute: Operator(compute, parameters, *others, **named)


class Operator:
    """The custom op `prim_dnn::<name>(<parameters>) -> <returns>`, and the other ways to run it.

    The name is that of `compute` by default. If some parameters are floats, the schema ends in
    `numbers`, a tensor that overrides them, because a compiled graph would fix a float's value.

    Of a returned tuple only the first is differentiable, and `formula` gives only that one.
    `for_schema` adds the arguments that only the custom op needs, if they are slow to make.
    `if_recorded` overrides some arguments in a call that may get a backward pass.
    `renames` has prim's name for each parameter that the schema calls something else.
    """

    def __init__(
        self,
        compute: Compute,
        parameters: str,
        returns: str = "Tensor",
        *,
        formula: Formula,
        name: str = "",
        vmap: batching.Rule = batching.each_sample,
        for_schema: Callable[[Arguments], Arguments] = lambda arguments: arguments,
        if_recorded: Mapping[str, Any] = {},
        **renames: str,
    ) -> None:
        self.parameters = parameters
        self.renames: dict[str, Any] = renames
        self._compute = compute
        self._formula = formula
        self._vmap = vmap
        self._for_schema = for_schema
        self._if_recorded = if_recorded
        self._name = name or compute.__name__.lstrip("_")
        self._returns_list = returns == "Tensor[]"
        self._further_outputs = returns.count(",")
        parsed = {renames.get(p["name"], p["name"]): p for p in _PARAMETER.finditer(parameters)}
        self._names = list(parsed)
        self._schema_names = {name: p["name"] for name, p in parsed.items()}
        self._defaults = {n: ast.literal_eval(p["default"] or "None") for n, p in parsed.items()}
        self._tensors = [n for n, p in parsed.items() if p["type"] in ("Tensor", "Tensor?")]
        self._lists = [n for n, p in parsed.items() if p["type"] in ("Tensor[]", "Tensor?[]")]
        self._single_tensors_of = tuple_getter(self._tensors)
        self._tensors_of = self._all_tensors if self._lists else self._single_tensors_of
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
        eager.replace_for_onnx(self._op, self._for_onnx)
        self._op_has_autograd = False
        self._record(self._gradients_of_formula, lambda *_: {})

    def apply(self, arguments: Arguments) -> Any:
        """It needs every argument and ignores other names. It may change the dict, and keep it."""
        if torch.compiler.is_compiling():
            if eager.is_transformed() or eager.is_forward_mode() or eager.is_onnx_export():
                return self._by_formula(arguments)
            return self._through_op(arguments)
        tensors = self._tensors_of(arguments)
        if not eager.is_eager(tensors):
            arguments.update(self._if_recorded)
            return self._watched(arguments, tensors)
        if torch.is_grad_enabled():
            for tensor in tensors:
                if tensor is not None and tensor.requires_grad:
                    arguments.update(self._if_recorded)
                    return self._apply_eagerly(arguments, *tensors)
        return self._compute(bridge.run, arguments)

    def _watched(self, arguments: Arguments, tensors: Sequence[Any]) -> Any:
        if torch.jit.is_tracing() or eager.has_batched_grads(tensors):
            return self._by_formula(arguments)
        if not eager.is_forward_mode():
            return self._on_kernels(arguments)
        # Only the kernels' call checks the arguments in full.
        detached = [None if tensor is None else tensor.detach() for tensor in tensors]
        self._on_kernels(with_tensors(arguments, self._places(arguments), detached))
        return self._by_formula(arguments)

    def _on_kernels(self, arguments: Arguments) -> Any:
        tensors = self._tensors_of(arguments)
        if eager.is_eager(tensors):
            return self.apply(arguments)
        lacks_autograd = not self._op_has_autograd and eager.is_recorded(tensors)
        if eager.is_under_grad_or_vmap() or lacks_autograd:
            return self._apply_transformed(arguments, self._places(arguments))
        return self._through_op(arguments)

    def _by_formula(self, arguments: Arguments) -> Any:
        output = derived.evaluate(self._formula, arguments)
        return (output, *[None] * self._further_outputs) if self._further_outputs else output

    def _for_onnx(self, *values: Any) -> Any:
        """In place of the custom op, in a program that was exported earlier."""
        output = self._formula(self._by_name(values, Tensor.unbind))
        unused = [output.new_empty(0) for _ in range(self._further_outputs)]
        return (output, *unused) if unused else output

    def _through_op(self, given: Arguments) -> Any:
        given = self._for_schema(given)
        arguments = {name: given[name] for name in self._names}
        self._check_devices(arguments)
        floats = [name for name in self._floats if given[name] is not None]
        values = [given[name] for name in floats]
        if floats and (torch.compiler.is_dynamo_compiling() or isinstance(values[0], Tensor)):
            arguments["numbers"] = as_tensor(values)
            arguments.update(dict.fromkeys(floats, 1.0))
        return self._op(*arguments.values())

    def _check_devices(self, arguments: Arguments) -> None:
        names = [name for name in self._tensors if name != "numbers"]
        check_devices({self._schema_names[name]: arguments[name] for name in names})

    def _places(self, arguments: Arguments) -> Sequence[Place]:
        places: Sequence[Place] = self._tensors
        for name in self._lists:
            places = [*places, *places_in_list(name, len(arguments[name]))]
        return places

    def _all_tensors(self, arguments: Arguments) -> tuple[Any, ...]:
        tensors = self._single_tensors_of(arguments)
        for name in self._lists:
            tensors += tuple(arguments[name])
        return tensors

    def _by_name(
        self, values: tuple[Any, ...], unpack: Callable[[Tensor], Any] | None = None
    ) -> Arguments:
        """PyTorch drops trailing values that have their defaults. `unpack` splits `numbers`."""
        arguments = self._defaults | dict(zip(self._names, values, strict=False))
        arguments.update(self._if_recorded)
        if unpack and len(values) > len(self._names) and values[-1] is not None:
            floats = [name for name in self._floats if arguments[name] is not None]
            arguments.update(zip(floats, unpack(values[-1]), strict=True))
        return arguments

    def _gradients_of_formula(
        self, saved: Arguments, needed: Collection[Place], grad: Any
    ) -> dict[Place, Tensor]:
        grads = grad if self._returns_list else [grad]
        found = derived.gradients(self._formula, saved, list(needed), grads)
        return dict(zip(needed, found, strict=True))

    def _record(self, gradients: Gradients, save: Save) -> Recorder:
        name = self._name.title().replace("_", "")
        recorder = Recorder(name, gradients, save, self._returns_list, self._tensors, self._lists)
        compute = functools.partial(self._compute, bridge.run)
        self._apply_eagerly = recorder.for_eager_calls(compute, self._places)
        self._apply_transformed = recorder.for_transforms(self._on_kernels, self._vmap)
        return recorder

    def gradient_formula(self, name: str, grad: str = "grad") -> Formula:
        """For a backward op: the gradient of the tensor `name`, from the argument `grad`."""
        formula = self._formula
        return lambda given: derived.gradients(formula, given, [name], [given[grad]])[0]

    def backward(self, compute: Compute) -> "Operator":
        """Decorates the gradient of the op's first tensor, from `grad` and the op's arguments."""
        first = self._names[0]
        op = Operator(
            compute,
            f"Tensor grad, {self.parameters}",
            formula=self.gradient_formula(first),
            vmap=self._vmap,
            for_schema=self._for_schema,
            **self.renames,
        )

        def gradients(saved: Arguments, _needed: Collection[str], grad: Tensor) -> Arguments:
            saved["grad"] = grad.contiguous()  # a broadcast one would need a kernel of its own
            return {first: op.apply(saved)}

        self.differentiate(gradients)
        return op

    def differentiate(self, gradients: Gradients, save: Save = lambda *_: {}) -> None:
        """Put the op's first derivatives on kernels: `gradients` calls its backward ops."""
        recorder = self._record(gradients, save)

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            arguments = self._by_name(inputs, _split)
            recorder.keep(ctx, arguments, self._places(arguments), output)

        def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
            given = dict(zip([*self._names, "numbers"], ctx.needs_input_grad, strict=False))
            needs = dict.fromkeys(self._names, False) | given
            places = self._places(needs)
            needed = [place for place in places if tensor_at(needs, place)]
            found = recorder.found(ctx, needed, grads[0] if self._returns_list else grads)
            by_name = with_tensors(needs, places, map(found.get, places))
            is_tensor = {*self._tensors, *self._lists}
            return tuple([by_name[name] if name in is_tensor else None for name in given])

        self._op.register_autograd(backward, setup_context=setup_context)
        self._op_has_autograd = True


def _split(numbers: Tensor) -> Sequence[Any]:
    return numbers.tolist() if eager.is_eager([numbers]) else numbers.unbind()


def as_tensor(numbers: Sequence[Any]) -> Tensor:
    """Of the ways to make a tensor from floats, only arithmetic leaves them open in a graph."""
    one = torch.ones((), dtype=torch.float64, device="cpu")
    return torch.stack([one * number for number in numbers]) if numbers else one.new_empty(0)


def check_devices(tensors: Arguments) -> None:
    """A custom op would take a call with any meta tensor for a question about shapes."""
    present = [(name, tensor) for name, tensor in tensors.items() if tensor is not None]
    for name, tensor in present[1:]:
        first = present[0][1]
        if tensor.is_meta != first.is_meta:
            raise InvalidArguments(
                f"{name}: expected a tensor on {first.device}, got {tensor.device}"
            )
