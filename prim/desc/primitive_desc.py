"""The base of primitive descriptors."""

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

import numpy as np

from prim.desc.attr import DEFAULT_ATTR, Attr, Binary
from prim.desc.data_type import DataType
from prim.desc.errors import InvalidArguments, Unimplemented
from prim.desc.memory_desc import MemoryDesc
from prim.desc.op_desc import OpDesc, changed_fields
from prim.desc.tensors import tensor, writable

SCRATCH_ALIGNMENT = 64

Argument = MemoryDesc | tuple[MemoryDesc, ...]
Declared = Mapping[str, Argument | None]
Op = TypeVar("Op", bound=OpDesc[Any])


class EngineLike(Protocol):
    """What a pd knows of its engine."""

    @property
    def isa(self) -> str: ...

    @property
    def threads(self) -> int: ...

    def _next_primitive_desc(self, pd: Any) -> Any: ...


class PrimitiveDesc(Generic[Op]):
    """An op, its attributes, the implementation that accepted them, and the settled layouts.

    Get one from `Engine.primitive_desc`. The pd of a new op overrides `declare`.
    """

    takes_post_ops: ClassVar[bool] = False
    """Whether `declare` accounts for run-time scales and post-ops."""
    _never_in_place: ClassVar[tuple[str, ...]] = ()

    def __init__(self, op_desc: Op, attr: Attr, engine: EngineLike) -> None:
        self._op_desc = op_desc
        self._attr = attr
        self._engine = engine
        self._impl: Any = None
        self._impl_name = ""
        self._later_impls: tuple[Any, ...] = ()
        self._scratch: dict[str, tuple[int, MemoryDesc]] = {}
        self._scratch_end = 0
        if (attr.post_ops or attr.runtime_scales) and not self.takes_post_ops:
            raise Unimplemented(f"attr: {self.kind} takes no post_ops or runtime_scales")
        inputs, outputs = self.declare()
        self._inputs = {name: md for name, md in inputs.items() if md}
        self._outputs = {name: md for name, md in outputs.items() if md}
        self._arguments = self._inputs | self._outputs
        for name, md in self._outputs.items():
            for each in md if isinstance(md, tuple) else (md,):
                writable(name, each)

    def declare(self) -> tuple[Declared, Declared]:
        """The inputs and the outputs, each in order and with concrete layouts. None is absent."""
        raise NotImplementedError(f"{type(self).__name__} must override declare()")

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
    def follow(md: MemoryDesc | None, leader: MemoryDesc) -> MemoryDesc:
        """`md` if its layout is concrete, else `leader`'s dense layout (and type, for None)."""
        if md is None:
            return leader.dense()
        return leader.dense(md.data_type) if md.is_any else md

    @property
    def op_desc(self) -> Op:
        return self._op_desc

    @property
    def attr(self) -> Attr:
        return self._attr

    @property
    def engine(self) -> EngineLike:
        return self._engine

    @property
    def impl_name(self) -> str:
        return self._impl_name

    @property
    def kind(self) -> str:
        return self._op_desc.kind

    @property
    def inputs(self) -> Mapping[str, Any]:
        """Name to md, in order. An argument that is a sequence has a tuple of mds."""
        return MappingProxyType(self._inputs)

    @property
    def outputs(self) -> Mapping[str, Any]:
        return MappingProxyType(self._outputs)

    @property
    def n_inputs(self) -> int:
        return len(list(flatten(self._inputs)))

    @property
    def n_outputs(self) -> int:
        return len(list(flatten(self._outputs)))

    def arg_md(self, name: str) -> Any:
        """The md of an execution argument; None if this pd does not take it."""
        return self.scratchpad_md if name == "scratchpad" else self._arguments.get(name)

    @property
    def src_md(self) -> Any:
        return self._arguments.get("src")

    @property
    def dst_md(self) -> Any:
        return self._arguments.get("dst")

    @property
    def diff_src_md(self) -> Any:
        return self._arguments.get("diff_src")

    @property
    def diff_dst_md(self) -> Any:
        return self._arguments.get("diff_dst")

    @property
    def workspace_md(self) -> Any:
        return self._arguments.get("workspace")

    @property
    def scratch_bytes(self) -> int:
        """The scratch of one context, with room to align it."""
        return self._scratch_end and self._scratch_end + SCRATCH_ALIGNMENT

    @property
    def scratchpad_md(self) -> MemoryDesc | None:
        """What to pass as `scratchpad=` in user mode; None in library mode."""
        if self._attr.scratchpad != "user":
            return None
        return MemoryDesc((self.scratch_bytes,), DataType.u8)

    @property
    def has_zero_dim_memory(self) -> bool:
        return any(0 in md.dims for _, md in flatten(self._arguments))

    @property
    def info(self) -> str:
        """oneDNN's fields: engine, kind, impl, propagation, tensors, attributes, options, shape."""
        tensors = [self._tensor_info(name, md) for name, md in flatten(self._arguments)]
        options = {"axis": getattr(self.op_desc, "axis", None)} | self.op_desc.options()
        fields = (
            "cpu",
            self.kind,
            self.impl_name,
            getattr(self, "prop_kind", "undef"),
            " ".join(tensors),
            " ".join(f"attr-{k}:{_brief(v)}" for k, v in changed_fields(self.attr).items()),
            " ".join(
                f"{name}:{_brief(value)}"
                for name, value in options.items()
                if name != "prop_kind" and not isinstance(value, MemoryDesc | None)
            ),
            next(("x".join(map(str, md.dims)) for _, md in flatten(self._arguments)), ""),
        )
        return ",".join(fields)

    def _tensor_info(self, name: str, md: MemoryDesc) -> str:
        flags = (
            "a" * self._was_any(name) + "p" * (md.padded_dims != md.dims) + "0" * (md.offset > 0)
        )
        strides = "" if md.same_layout(md.dense()) else "x".join(map(str, md.strides))
        return f"{name}:{md.data_type}:{flags}:blocked:{md.tag}:{strides}"

    def query(self, name: str) -> Any:
        """Any of the pd's properties, by name."""
        if isinstance(name, str) and isinstance(getattr(type(self), name, None), property):
            return getattr(self, name)
        known = [key for key in dir(self) if isinstance(getattr(type(self), key, None), property)]
        raise InvalidArguments(f"query: {self.kind} answers {', '.join(known)}; got {name!r}")

    def next_impl(self) -> Self | None:
        """The pd of the next implementation that accepts this problem, if there is one."""
        return self._engine._next_primitive_desc(self)

    def _was_any(self, name: str) -> bool:
        given = getattr(self._op_desc, name, False)
        return given is None or (isinstance(given, MemoryDesc) and given.is_any)

    def _choose_layout(self, name: str, md: MemoryDesc) -> None:
        current = self._arguments.get(name)
        if not isinstance(current, MemoryDesc):
            raise InvalidArguments(f"choose_layout: {self.kind} has no tensor {name!r} here")
        tensor(f"choose_layout({name!r})", md, (current.data_type,), current.dims)
        if not self._was_any(name):
            if not md.same_layout(current):
                raise Unimplemented(f"{name} must be {md}")
            return
        side = self._inputs if name in self._inputs else self._outputs
        if side is self._outputs:
            writable(name, md)
        side[name] = self._arguments[name] = md

    def _book_scratch(self, name: str, md: MemoryDesc) -> None:
        if name in self._scratch:
            raise InvalidArguments(f"book_scratch: {name!r} is booked already")
        self._scratch[name] = self._reserve(tensor(f"book_scratch({name!r})", md).nbytes), md

    def _reserve(self, nbytes: int) -> int:
        """Set scratch aside, and return its offset in bytes."""
        start = self._scratch_end
        self._scratch_end += aligned_size(nbytes)
        return start

    def _needs(self) -> set[str]:
        """What an implementation must list in `supports` to be offered this problem."""
        op = self._op_desc
        attr = self._attr
        needs = set(op.options())
        if attr is not DEFAULT_ATTR:
            needs.update(changed_fields(attr))
        for name, argument in self._arguments.items():
            # The type of a tensor that the op derives, such as the loss, is not the user's choice.
            if hasattr(op, name) or name == "post_op_src":
                for md in argument if isinstance(argument, tuple) else (argument,):
                    needs.add(md.data_type)
                    if md.inner_blocks:
                        needs.add("blocked")
                    elif md.offset or not md.is_row_major:
                        needs.add("strided")
        return needs

    def __repr__(self) -> str:
        tensors = ", ".join(f"{name}={md!r}" for name, md in self._arguments.items())
        return f"<{type(self).__name__} {self.impl_name}: {tensors}>"


def aligned_size(nbytes: int) -> int:
    return -(-nbytes // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT


def flatten(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each tensor with its name; the members of a sequence are called name[0], name[1]..."""
    for name, value in arguments.items():
        if isinstance(value, tuple):
            yield from ((f"{name}[{i}]", member) for i, member in enumerate(value))
        else:
            yield name, value


def _brief(value: Any) -> str:
    if isinstance(value, tuple):
        return "+".join(map(_brief, value))
    if isinstance(value, Binary):
        return f"binary_{value.algorithm}:{value.md.data_type}"
    if hasattr(value, "alpha"):
        return f"eltwise_{value.algorithm}:{value.alpha:g}:{value.beta:g}"
    return str(value).replace(",", ";")
