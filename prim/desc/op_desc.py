"""The base of op descriptors."""

import functools
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import attrs

from prim.desc.memory_desc import MemoryDesc

if TYPE_CHECKING:
    from prim.desc.primitive_desc import PrimitiveDesc

PD_co = TypeVar("PD_co", bound="PrimitiveDesc[Any]", covariant=True)


class OpDesc(Generic[PD_co]):
    """What to compute. A subclass is a frozen attrs class that validates itself when made."""

    __slots__ = ()

    kind: ClassVar[str]
    """The op's name in logs and queries."""
    pd_class: ClassVar[type["PrimitiveDesc[Any]"]]
    optional_tensors: ClassVar[tuple[str, ...]] = ()
    """The tensor fields that change the op by their presence, and so count as options."""

    def options(self) -> dict[str, Any]:
        """The fields, the axis aside, that differ from their defaults and so need support."""
        return {
            name: value
            for name, value in changed_fields(self).items()
            if name != "axis"
            and (name in self.optional_tensors or not isinstance(value, MemoryDesc))
        }

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        cls: Any = type(self)
        defaults = _defaults(cls)
        changed = changed_fields(self)
        shown = [
            f"{field.name}={getattr(self, field.name)!r}"
            for field in attrs.fields(cls)
            if field.name in changed or field.name not in defaults
        ]
        return f"{type(self).__name__}({', '.join(shown)})"


def changed_fields(instance: Any) -> dict[str, Any]:
    """The fields of an attrs instance that have a default and differ from it."""
    changed = {}
    for name, default in _defaults(instance.__class__).items():
        value = getattr(instance, name)
        if value is not default and (default is None or value != default):
            changed[name] = value
    return changed


@functools.cache
def _defaults(cls: type) -> dict[str, Any]:
    return {
        field.name: field.default
        for field in attrs.fields(cls)
        if field.default is not attrs.NOTHING
    }
