"""Runs one pd on one set of values, and says what went wrong."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from prim.desc.data_type import DataType
from prim.desc.memory_desc import MemoryDesc
from prim.desc.primitive_desc import flatten
from prim.engine.context import ExecContext
from prim.engine.memory import Memory
from prim.engine.primitive import Primitive
from prim.testing.data import map_arguments
from prim.testing.tolerance import first_difference

Values = Mapping[str, np.ndarray]
Allocate = Callable[[int], tuple[np.ndarray, int]]
"""Given a size, bytes that surround that many, and where those start."""

_GUARD = 256
_FILLER = 0xFD  # as any float type, too large to be mistaken for a result


def with_guard_bytes(nbytes: int) -> tuple[np.ndarray, int]:
    return np.empty(nbytes + 2 * _GUARD, np.uint8), _GUARD


class _Guarded:
    """A tensor amid filler bytes, which fill its gaps too."""

    def __init__(self, md: MemoryDesc, allocate: Allocate) -> None:
        self.bytes, start = allocate(md.nbytes)
        self.bytes[:] = _FILLER
        self.memory = Memory(md, self.bytes[start:])
        self.memory._zero_padding()
        self.before = self.bytes

    def fill(self, values: np.ndarray) -> None:
        md = self.memory.md
        once = tuple(slice(None if stride else 1) for stride in md.strides)  # of a broadcast tensor
        window = md.submemory(values[once].shape, (0,) * md.ndims) if 0 in md.strides else md
        Memory(window, self.memory).write(values[once])

    def changed_outside_elements(self) -> bool:
        changes = self.bytes ^ self.before
        start = self.memory.raw().ctypes.data - self.bytes.ctypes.data if self.memory.md.size else 0
        for _, view in Memory(self.memory.md, changes[start:])._boxes(
            [(0, extent) for extent in self.memory.md.dims]
        ):
            view[...] = 0
        return bool(changes.any())


def in_place_pairs(pd: Any) -> list[tuple[str, str]]:
    """Each (output, input) that may be the same memory."""
    return [
        (output, name)
        for output, md in flatten(pd.outputs)
        for name, other in flatten(pd.inputs)
        if md.same_layout(other) and name not in pd._never_in_place and md.size
    ]


class Trial:
    """One execution. `alias` is a pair from `in_place_pairs`."""

    def __init__(
        self,
        pd: Any,
        values: Values,
        alias: tuple[str, str] | None = None,
        allocate: Allocate = with_guard_bytes,
    ) -> None:
        self.pd = pd
        self._alias = alias or ()
        self._tensors = {name: _Guarded(md, allocate) for name, md in flatten(pd._arguments)}
        if alias:
            self._tensors[alias[0]] = self._tensors[alias[1]]
        for name, _ in flatten(pd.inputs):
            self._tensors[name].fill(values[name])
        arguments = map_arguments(lambda name, _: self._tensors[name].memory, pd._arguments)
        scratch = self._tensors["scratchpad"] = _Guarded(
            MemoryDesc((pd.scratch_bytes,), "u8"), allocate
        )
        for tensor in self._tensors.values():
            tensor.before = tensor.bytes.copy()
        context = ExecContext(pd, Primitive(pd)._runner, arguments, scratch.memory)
        context._padded.clear()  # the context would hide a write to the padding by zeroing it
        context.execute()

    def outputs(self) -> dict[str, np.ndarray]:
        return {name: self._tensors[name].memory.numpy() for name, _ in flatten(self.pd.outputs)}

    def fault(self, expected: Values) -> str | None:
        inputs = dict(flatten(self.pd.inputs))
        for name, tensor in self._tensors.items():
            if name in inputs and name not in self._alias:
                if not np.array_equal(tensor.bytes, tensor.before):
                    return f"it changed its input {name}"
            elif tensor.changed_outside_elements():
                return f"it wrote outside {name}: to its guard bytes, gaps or padding"
        for name, got in self.outputs().items():
            data_type = DataType(got.dtype)
            if difference := first_difference(self.pd, name, data_type, got, expected[name]):
                return difference
        return None
