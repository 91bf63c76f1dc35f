"""Seeded choices of types, layouts and options, within what an implementation supports."""

import random
from collections.abc import Collection, Sequence
from typing import Any

from prim.desc.attr import Attr
from prim.desc.data_type import FLOATS, DataType
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.layout.strides import Dims, dense_strides, without_axis
from prim.desc.layout.tags import format_tag


class Unavailable(Exception):
    """The op needs a kind of data type that the implementation does not list."""


class Draws:
    """Each choice depends on the seed and its own name only, so it holds while a shape shrinks.

    Seed 0 is the plainest problem: no option, the first types, row-major.
    """

    def __init__(self, supports: Collection[str], seed: int, dims: Dims, axis: int) -> None:
        self.supports = supports
        self.seed = seed
        self.dims = dims
        self.axis = axis
        self.row_dims = without_axis(dims, axis)

    def rng(self, name: str) -> random.Random:
        return random.Random(f"{self.seed} {name}")

    def pick(self, name: str, choices: Sequence[Any]) -> Any:
        return self.rng(name).choice(choices) if self.seed else choices[0]

    def uses(self, option: str) -> bool:
        return option in self.supports and self.pick(option, (False, False, False, True, True))

    def options(self, **choices: Sequence[Any]) -> dict[str, Any]:
        """A value for some of the supported options."""
        return {name: self.pick(f"{name}=", c) for name, c in choices.items() if self.uses(name)}

    def _mostly_shared(self, name: str, what: str) -> str:
        """The name of a choice that two times in three is the same for all tensors."""
        return self.pick(f"{name} shares {what}", (what, what, f"{name} {what}"))

    def data_type(self, name: str, allowed: Sequence[DataType]) -> DataType:
        usable = [each for each in allowed if each in self.supports]
        if not usable:
            raise Unavailable(f"{name} needs one of the types {', '.join(allowed)} in supports")
        usable += [each for each in usable if each in FLOATS]  # floats are twice as likely
        return self.pick(self._mostly_shared(name, "type"), usable)

    def tensor(
        self, name: str, allowed: Sequence[DataType], dims: Dims | None = None
    ) -> MemoryDesc:
        """A tensor of the problem's dims, or an unblocked one of other `dims`."""
        data_type = self.data_type(name, allowed)
        key = self._mostly_shared(name, "layout")
        kinds = ["plain", "plain"]
        if "strided" in self.supports:
            kinds += ["permuted", "sliced", "stepped"]
        if "blocked" in self.supports:
            kinds += ["blocked", "blocked"]
        kind = self.pick(key, kinds)
        if dims is None:
            dims = self.dims
        elif kind == "blocked":
            kind = "plain"
        return _laid_out(dims, data_type, kind, self.rng(f"{key} details"))

    def output(self, name: str, allowed: Sequence[DataType]) -> MemoryDesc:
        """As `tensor`, but half the time with the layout "any"."""
        md = self.tensor(name, allowed)
        return self.pick(f"{name} any", (MemoryDesc(md.dims, md.data_type, "any"), md))

    def broadcast(self, name: str, allowed: Sequence[DataType]) -> MemoryDesc:
        """A tensor with some of the problem's extents, and 1 for the others."""
        rng = self.rng(f"{name} dims")
        dims = [n if rng.random() < 0.6 else 1 for n in reversed(self.dims)]
        return self.tensor(name, allowed, tuple(reversed(dims)))

    def attr(self, **fields: Any) -> Attr:
        return Attr(**fields, **self.options(scratchpad=["user"]))


def _laid_out(dims: Dims, data_type: DataType, kind: str, rng: random.Random) -> MemoryDesc:
    order = list(range(len(dims)))
    if kind == "plain" or not dims:
        return MemoryDesc(dims, data_type)
    if kind == "blocked":
        blocked = rng.sample(order, min(len(dims), rng.choice((1, 2))))
        blocks = tuple((dim, rng.choice((4, 8, 16))) for dim in blocked)
        return MemoryDesc(dims, data_type, format_tag(order, blocks))
    if kind == "permuted":
        return MemoryDesc(dims, data_type, format_tag(rng.sample(order, len(dims)), ()))
    strides = dense_strides([n + 1 for n in dims], order, 2 if kind == "stepped" else 1)
    return MemoryDesc(dims, data_type, strides=strides, offset=3)
