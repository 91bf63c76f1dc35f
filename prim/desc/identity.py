"""Cache keys that tell apart what Python's `==` does not: True, 1 and 1.0, or 0.0 and -0.0."""

from typing import Any

import attrs

from prim.desc.layout.memory_desc import MemoryDesc


def identity(value: Any) -> Any:
    """A key that is equal for two values only if they have the same types and the same bits."""
    kind = type(value)
    if kind is MemoryDesc or kind is str or value is None:
        return value
    if isinstance(value, float):
        return kind, value.hex()
    if isinstance(value, tuple | list):
        return kind, *map(identity, value)
    if attrs.has(kind):
        compared = [field.name for field in attrs.fields(kind) if field.eq]
        return kind, *[identity(getattr(value, name)) for name in compared]
    return kind, value
