"""The base of op descriptors."""

import functools
from collections.abc import Collection
from typing import Any, ClassVar, Generic, TypeVar

import attrs

from prim.desc.data_type import DataType
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.layout.strides import Dims
from prim.desc.tensors import output, writable

PD_co = TypeVar("PD_co", covariant=True)
_Factory: Any = attrs.Factory  # a class, though its stubs call it a function


class OpDesc(Generic[PD_co]):
    """What to compute. A subclass is a frozen attrs class that validates itself when made.

    Its tensor fields hold MemoryDescs. The class sets `kind` and `pd_class`.
    """

    __slots__ = ()

    kind: ClassVar[str]
    """The op's name in logs and queries."""
    pd_class: ClassVar[Any]
    """The op's subclass of PrimitiveDesc."""
    optional_tensors: ClassVar[tuple[str, ...]] = ()
    """The tensor fields that change the op by their presence, and so count as options."""

    def options(self) -> dict[str, Any]:
        """The fields, the axis aside, that differ from their defaults and so need support."""
        return {
            name: value
            for name, value in changed_fields(self).items()
            if name != "axis" and (name in self.optional_tensors or not _names_tensors(value))
        }

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _set_output(
        self, name: str, types: Collection[DataType], dims: Dims, default_type: DataType
    ) -> None:
        """Check the field of an output, and put an md of `default_type` in place of "any"."""
        md = output(name, getattr(self, name), types, dims, default_type)
        self._set(name, writable(name, md))

    def __repr__(self) -> str:
        cls: Any = type(self)
        defaults = _defaults(cls)
        changed = changed_fields(self)
        shown = [
            f"{field.name}={getattr(self, field.name)!r}"
            for field in attrs.fields(cls)
            if field.repr and (field.name in changed or field.name not in defaults)
        ]
        return f"{type(self).__name__}({', '.join(shown)})"


def _names_tensors(value: Any) -> bool:
    first = value[0] if isinstance(value, tuple) and value else value
    return isinstance(first, MemoryDesc)


class OpFamily(OpDesc[PD_co]):
    """A direct subclass is a family: what implements it implements all of its own subclasses."""

    __slots__ = ()


def family_of(op: type) -> type:
    """The op's family, or else the op itself."""
    return next((base for base in op.__mro__ if OpFamily in base.__bases__), op)


def fields_by_name(desc: Any) -> dict[str, Any]:
    """A descriptor's pickled state, as attrs writes it."""
    return attrs.asdict(desc, recurse=False)


def restore_with_defaults(desc: Any, state: dict[str, Any]) -> None:
    """For a descriptor that has gained fields: an older pickle gets their defaults."""
    desc.__init__(**state)


def changed_fields(instance: Any) -> dict[str, Any]:
    """The fields of an attrs instance that have a default and differ from it."""
    changed = {}
    for name, default in _defaults(instance.__class__).items():
        value = getattr(instance, name)
        if isinstance(default, _Factory):
            default = default.factory(instance) if default.takes_self else default.factory()
        if value is not default and (default is None or value != default):
            changed[name] = value
    return changed


@functools.lru_cache(256)
def _defaults(cls: type) -> dict[str, Any]:
    fields = attrs.fields(cls)
    return {field.name: field.default for field in fields if field.default is not attrs.NOTHING}
