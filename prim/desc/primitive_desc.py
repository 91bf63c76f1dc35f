"""The base of primitive descriptors."""

import copy
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

import attrs
import numpy as np

from prim.desc.attr import DEFAULT_ATTR, Accumulate, Attr, Select
from prim.desc.data_type import DataType
from prim.desc.errors import InvalidArguments, Unimplemented
from prim.desc.info import info_line
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.op_desc import OpDesc, changed_fields
from prim.desc.pd_state import SCRATCH_ALIGNMENT, Argument, PdState, flatten, members
from prim.desc.tensors import writable

Declared = Mapping[str, Argument | None]
Op = TypeVar("Op", bound=OpDesc[Any])


class Problem(NamedTuple):
    desc: OpDesc[Any]
    attr: Attr = DEFAULT_ATTR


class EngineLike(Protocol):
    """What a pd knows of its engine."""

    @property
    def isa(self) -> str: ...

    @property
    def threads(self) -> int: ...


class PrimitiveDesc(Generic[Op]):
    """An op, its attributes, the implementation that accepted them, and the final layouts.

    Get one from `Engine.primitive_desc`. The pd of a new op overrides `declare`.

    Dispatch makes it from the `op_desc`, the `attr` and the `engine`, and raises Unimplemented for
    attributes that the op does not take. Its properties are the queries.
    """

    takes_post_ops: ClassVar[bool] = False
    """Whether `declare` accounts for run-time scales and post-ops."""

    def __init__(self, op_desc: Op, attr: Attr, engine: EngineLike) -> None:
        self._op_desc = op_desc
        self._attr = attr
        self._engine = engine
        if attr is not DEFAULT_ATTR:
            self._check_attr(attr)
        inputs, outputs = self.declare()
        self._state = PdState(
            op_desc,
            inputs={name: md for name, md in inputs.items() if md},
            outputs={name: md for name, md in outputs.items() if md},
            never_in_place=self._never_in_place(),
            defaults=self._default_arguments(),
        )
        for name, argument in self._state.outputs.items():
            for md in members(argument):
                writable(name, md)

    def declare(self) -> tuple[Declared, Declared]:
        """The inputs and the outputs, each in order and with concrete layouts. None is absent."""
        raise NotImplementedError(f"{type(self).__name__} must override declare()")

    def _check_attr(self, attr: Attr) -> None:
        if (attr.post_ops or attr.runtime_scales) and not self.takes_post_ops:
            raise Unimplemented(f"attr: {self.kind} takes no post_ops or runtime_scales")
        accumulates = any(isinstance(post_op, Accumulate) for post_op in attr.post_ops)
        if accumulates or attr.runtime_zero_points or attr.vary_along or attr.saturate:
            raise Unimplemented(
                "attr: only a reorder takes Accumulate, zero points, vary_along and saturate"
            )

    def _never_in_place(self) -> frozenset[str]:
        return frozenset()

    def _default_arguments(self) -> dict[str, Any]:
        return {}

    def check_values(self, arguments: Mapping[str, np.ndarray]) -> None:
        """Raise InvalidArguments if the values of `checked_inputs` are bad; runs every time."""

    @property
    def checked_inputs(self) -> tuple[str, ...]:
        """The inputs that `check_values` looks at."""
        return ()

    def check_hint(self, hint: "PrimitiveDesc[Any]") -> None:
        """Raise InvalidArguments unless `hint` is the forward pd of this backward one."""
        raise InvalidArguments(f"hint: only a backward op takes one, got it for {self.op_desc!r}")

    @staticmethod
    def follow(md: MemoryDesc | None, like: MemoryDesc) -> MemoryDesc:
        """`md` if its layout is concrete, else `like`'s dense layout (and type, for None)."""
        if md is None:
            return like.dense()
        return like.dense(md.data_type) if md.is_any else md

    @property
    def op_desc(self) -> Op:
        """The descriptor as it was given; its layouts may still be "any"."""
        return self._op_desc

    @property
    def attr(self) -> Attr:
        """The attributes; the default `Attr()` if none were given."""
        return self._attr

    @property
    def engine(self) -> EngineLike:
        """The engine that made this pd, with the tier and the threads to run on."""
        return self._engine

    @property
    def impl_name(self) -> str:
        """The implementation that accepted, such as "simd:avx2"."""
        return self._state.impl_name

    @property
    def kind(self) -> str:
        """The op's name in the log, such as "softmax"."""
        return self._op_desc.kind

    @property
    def inputs(self) -> Mapping[str, Argument]:
        """Name to md, in order. An argument that is a sequence has a tuple of mds."""
        return MappingProxyType(self._state.inputs)

    @property
    def outputs(self) -> Mapping[str, Argument]:
        """As `inputs`, for what the op writes."""
        return MappingProxyType(self._state.outputs)

    @property
    def n_inputs(self) -> int:
        """The number of tensors read, counting each member of a sequence."""
        return sum(map(len, map(members, self._state.inputs.values())))

    @property
    def n_outputs(self) -> int:
        """The number of tensors written."""
        return sum(map(len, map(members, self._state.outputs.values())))

    def arg_md(self, name: str) -> Argument | None:
        """The md of an execution argument; None if this pd does not take it."""
        return self.scratchpad_md if name == "scratchpad" else self._find(name)

    def _find(self, name: str) -> Any:
        return self._state.inputs.get(name) or self._state.outputs.get(name)

    @property
    def src_md(self) -> MemoryDesc | None:
        """The layout of the argument `src`, if there is one."""
        return self._find("src")

    @property
    def dst_md(self) -> MemoryDesc | None:
        """The layout of the argument `dst`, if there is one."""
        return self._find("dst")

    @property
    def diff_src_md(self) -> MemoryDesc | None:
        """The layout of `diff_src`, the gradient that the op computes, if it does."""
        return self._find("diff_src")

    @property
    def diff_dst_md(self) -> MemoryDesc | None:
        """The layout of `diff_dst`, the gradient that comes in, if one does."""
        return self._find("diff_dst")

    @property
    def workspace_md(self) -> MemoryDesc | None:
        """The layout of what a forward pass saves for the backward one, if anything."""
        return self._find("workspace")

    @property
    def scratch_bytes(self) -> int:
        """The scratch of one context, with room to align it."""
        used = self._state.scratch_end
        return used + SCRATCH_ALIGNMENT if used else 0

    @property
    def scratchpad_md(self) -> MemoryDesc | None:
        """What to pass as `scratchpad=` in user mode; None in library mode."""
        if self._attr.scratchpad != "user":
            return None
        return MemoryDesc((self.scratch_bytes,), DataType.u8)

    @property
    def has_zero_dim_memory(self) -> bool:
        """Whether some argument has no elements."""
        return any(0 in md.dims for _, md in flatten(self._state.arguments))

    @property
    def info(self) -> str:
        """The log's fields: engine, kind, impl, propagation, tensors, attributes, options, dims."""
        return info_line(self._state, self._attr, getattr(self, "prop_kind", "undef"))

    def query(self, name: str) -> Any:
        """Any of the pd's properties, by name. Raises InvalidArguments for another name."""
        if isinstance(name, str) and isinstance(getattr(type(self), name, None), property):
            return getattr(self, name)
        known = [key for key in dir(self) if isinstance(getattr(type(self), key, None), property)]
        raise InvalidArguments(f"query: {self.kind} answers {', '.join(known)}; got {name!r}")

    def next_impl(self) -> Self | None:
        """The pd of the next implementation that accepts this problem, if there is one."""
        return self._state.find_next()

    def __reduce__(self) -> Any:
        raise TypeError(
            "a pd holds this process's choice of implementation; pickle its op descriptor "
            "(pd.op_desc) and pd.attr instead"
        )

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # nothing changes it after dispatch

    def __repr__(self) -> str:
        tensors = ", ".join(f"{name}={md!r}" for name, md in self._state.arguments.items())
        return f"<{type(self).__name__} {self.impl_name}: {tensors}>"


def state_of(pd: PrimitiveDesc[Any]) -> PdState:
    """The side of a pd that only prim itself works with."""
    return pd._state


def without_cycle(pd: PrimitiveDesc[Op]) -> PrimitiveDesc[Op]:
    """A copy of `pd` that takes over its implementation, which goes on referring to `pd`."""
    owner = copy.copy(pd)
    owner._state = attrs.evolve(pd._state)
    pd._state.impl = None
    return owner


def needed_support(pd: PrimitiveDesc[Any]) -> set[str]:
    """What an implementation must list in `supports` to be offered this problem."""
    needs = set(pd.op_desc.options())
    if pd.attr is not DEFAULT_ATTR:
        needs.update(changed_fields(pd.attr))
        if any(isinstance(post_op, Select) for post_op in pd.attr.post_ops):
            needs.add("select")
    for name, argument in pd._state.arguments.items():
        # The type of a tensor that the op derives, such as the loss, is not the user's choice.
        if hasattr(pd.op_desc, name) or name == "post_op_src":
            for md in members(argument):
                needs.add(md.data_type)
                if md.inner_blocks:
                    needs.add("blocked")
                elif md.offset or not md.is_row_major:
                    needs.add("strided")
    return needs
