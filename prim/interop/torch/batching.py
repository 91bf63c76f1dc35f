"""Runs an op's kernels under `vmap`: in one call if the op has a rule, and else for each sample."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prim.desc.layout.tags import MAX_NDIMS
from prim.functions.signature import Arguments
from prim.interop.torch.places import Place, with_tensors


class Batch(NamedTuple):
    """The tensors of a call. Each has the samples along its first dim, broadcast if need be."""

    size: int
    tensors: dict[Place, Tensor]

    @classmethod
    def of(cls, size: int, tensors: dict[Place, Any], dims: list[int | None]) -> "Batch":
        moved = {}
        for (place, tensor), dim in zip(tensors.items(), dims, strict=True):
            if tensor is not None:
                is_shared = dim is None
                moved[place] = (
                    tensor.expand(size, *tensor.shape) if is_shared else tensor.movedim(dim, 0)
                )
        return cls(size, moved)

    def rank(self, place: Place) -> int:
        """That of one sample."""
        return self.tensors[place].dim() - 1

    def whole(self, arguments: Arguments, ranks: dict[Place, int]) -> Arguments | None:
        """The arguments of one call for all samples, or None if the kernels take no such rank.

        `ranks` has, for each tensor that broadcasts, the rank that a sample broadcasts to.
        """
        tensors = self.tensors.copy()
        for place in tensors:
            rank = ranks.get(place, self.rank(place))
            if not self.rank(place) <= rank < MAX_NDIMS:
                return None
            for _ in range(rank - self.rank(place)):
                tensors[place] = tensors[place].unsqueeze(1)
        return with_tensors(arguments, tensors, tensors.values())


Rule = Callable[[Batch, Arguments], Arguments | None]
"""The arguments of one call whose outputs have the samples first. None asks for a call each.

The arguments that it is given have None for their tensors, which are in the batch.
"""


def each_sample(_batch: Batch, _arguments: Arguments) -> None:
    """The rule of an op that mixes its rows, as a mean does."""


def along_axis(data: str, *broadcast: str) -> Rule:
    """The rule of an op on each row along "axis". The `broadcast` tensors do so to the `data`."""

    def rule(batch: Batch, arguments: Arguments) -> Arguments | None:
        rank, axis = batch.rank(data), arguments["axis"]
        has_rows = rank >= (2 if arguments.get("causal") else 1)
        if not (has_rows and -rank <= axis < rank):
            return None
        return batch.whole(arguments | {"axis": axis % rank + 1}, dict.fromkeys(broadcast, rank))

    return rule


def run(op: Callable[[Arguments], Any], rule: Rule, batch: Batch, arguments: Arguments) -> Any:
    """The op's outputs, each with the samples first."""
    if (whole := rule(batch, arguments)) is not None:
        return op(whole)
    tensors = batch.tensors.values()
    if batch.size:
        samples = zip(*[tensor.unbind() for tensor in tensors], strict=True)
    else:  # a sample of zeros shows the outputs' shapes
        samples = zip(*[[tensor.sum(0).to(tensor.dtype)] for tensor in tensors], strict=True)
    outputs = [op(with_tensors(arguments, batch.tensors, sample)) for sample in samples]
    if isinstance(outputs[0], Tensor):
        return torch.stack(outputs)[: batch.size]
    return [torch.stack(each)[: batch.size] for each in zip(*outputs, strict=True)]
