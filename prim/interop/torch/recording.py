"""Records an op for autograd: in eager mode, under `torch.func`, and as a custom op."""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from prim.functions.signature import Arguments
from prim.interop.torch import batching, eager
from prim.interop.torch.places import Place, tensor_at, with_tensors

Save = Callable[..., Arguments]
"""From the arguments and then each output, the outputs that the backward pass needs, by name.

The backward pass also gets the arguments, as this function leaves them.
"""
Gradients = Callable[[Arguments, Collection[Any], Any], dict[Any, Any]]
"""From what was saved, the places that need a gradient, and the output's: those gradients.

For an op that returns a list, the last is a list too, with None for each unused output.
"""


@attrs.frozen
class _Options:
    """A call without its tensors. `torch.func` would take a dict or a tuple apart."""

    arguments: Arguments
    places: Sequence[Place]

    def with_tensors(self, tensors: Sequence[Any]) -> Arguments:
        return with_tensors(self.arguments, self.places, tensors)


@attrs.frozen
class Recorder:
    """Every output of a list is differentiable. Of a tuple, only the first is."""

    name: str
    gradients: Gradients
    save: Save
    returns_list: bool
    tensors: Sequence[str]
    lists: Sequence[str]
    """The names of the arguments that are tensors, and of those that are lists of them."""

    def keep(self, ctx: Any, arguments: Arguments, places: Sequence[Place], output: Any) -> None:
        """It takes the tensors out of `arguments`, and leaves each list's length in its place."""
        outputs = (output,) if isinstance(output, Tensor) else output
        if len(outputs) > 1:
            ctx.set_materialize_grads(False)  # or each unused output would get a tensor of zeros
            if not self.returns_list:
                ctx.mark_non_differentiable(*outputs[1:])
        saved = self.save(arguments, *outputs)
        for name in self.tensors:
            if arguments.get(name) is not None:
                saved[name] = savable(arguments.pop(name))
        in_lists = []
        for name in self.lists:
            for tensor in arguments[name]:
                in_lists.append(tensor if tensor is None else savable(tensor))
            arguments[name] = len(arguments[name])
        ctx.save_for_backward(*saved.values(), *in_lists)
        ctx.kept = arguments, tuple(saved), places

    def found(self, ctx: Any, needed: Collection[Place], grads: Sequence[Any]) -> dict[Any, Any]:
        """The gradients by their places."""
        if grads[0] is None and all([each is None for each in grads]):
            return {}
        arguments, names, _ = ctx.kept
        saved, tensors = arguments.copy(), iter(ctx.saved_tensors)
        saved.update(zip(names, tensors))  # noqa: B905
        for name in self.lists:
            saved[name] = [*itertools.islice(tensors, saved[name])]
        return self.gradients(saved, needed, list(grads) if self.returns_list else grads[0])

    def _backward(self, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        places = ctx.kept[-1]
        needed = [*itertools.compress(places, ctx.needs_input_grad[1:])]
        return None, *map(self.found(ctx, needed, grads).get, places)

    def _function(self, **methods: Any) -> Any:
        methods["backward"] = self._backward
        static = {name: staticmethod(method) for name, method in methods.items()}
        return type(self.name, (torch.autograd.Function,), static)

    def for_eager_calls(
        self, compute: Callable[[Arguments], Any], places_of: Callable[[Arguments], Sequence[Place]]
    ) -> Callable[..., Any]:
        """The quickest way. It takes the arguments, and then their tensors again."""

        def forward(ctx: Any, arguments: Arguments, *_tensors: Tensor | None) -> Any:
            output = compute(arguments)
            self.keep(ctx, arguments, places_of(arguments), output)
            return tuple(output) if self.returns_list else output

        return eager.applier(self._function(forward=forward))

    def for_transforms(
        self, on_kernels: Callable[[Arguments], Any], rule: batching.Rule
    ) -> Callable[[Arguments, Sequence[Place]], Any]:
        """The way that `torch.func` follows. `on_kernels` gets the tensors of the level below."""

        def forward(options: _Options, *tensors: Tensor | None) -> Any:
            return _without_list(on_kernels(options.with_tensors(tensors)))

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            options, *tensors = inputs
            self.keep(ctx, options.with_tensors(tensors), options.places, output)

        def vmap(info: Any, dims: Any, options: _Options, *tensors: Tensor | None) -> Any:
            by_place = dict(zip(options.places, tensors, strict=True))
            batch = batching.Batch.of(info.batch_size, by_place, dims[1:])
            return _without_list(batching.run(on_kernels, rule, batch, options.arguments)), 0

        function = self._function(forward=forward, setup_context=setup_context, vmap=vmap)

        def apply(arguments: Arguments, places: Sequence[Place]) -> Any:
            options = _Options(with_tensors(arguments, places, itertools.repeat(None)), places)
            return function.apply(options, *[tensor_at(arguments, place) for place in places])

        return apply


def _without_list(output: Any) -> Any:
    return tuple(output) if isinstance(output, list) else output


def savable(tensor: Tensor) -> Tensor:
    """Autograd refuses to save a tensor that was made in inference mode."""
    return tensor.clone() if tensor.is_inference() else tensor
