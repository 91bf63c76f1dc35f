"""Runs one pd on one set of values, and says what went wrong."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from prim.desc.data_type import DataType
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.pd_state import flatten
from prim.desc.primitive_desc import state_of
from prim.engine.context import ExecContext, execute_leaving_padding
from prim.engine.memory import Memory, storage_of
from prim.engine.primitive import Primitive, runner_of
from prim.engine.storage import without_repeats
from prim.testing.data import map_arguments
from prim.testing.scratch import poison_scratch
from prim.testing.tolerance import first_difference

Values = Mapping[str, np.ndarray]
Allocate = Callable[[int], tuple[np.ndarray, int]]
"""Takes a size in bytes. Returns a larger buffer, and the offset of the data in it."""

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
        storage_of(self.memory).zero_padding()
        self.before = self.bytes

    def fill(self, values: np.ndarray) -> None:
        md = without_repeats(self.memory.md)
        Memory(md, self.memory).write(values[tuple(map(slice, md.dims))])

    def changed_outside_elements(self) -> bool:
        changes = self.bytes ^ self.before
        start = self.memory.raw().ctypes.data - self.bytes.ctypes.data if self.memory.md.size else 0
        elements = storage_of(Memory(self.memory.md, changes[start:]))
        for piece in elements.pieces(elements.whole()):
            piece.bits[...] = 0
        return bool(changes.any())


class Alias(NamedTuple):
    """An output and an input that are the same memory."""

    output: str
    input: str


def possible_aliases(pd: Any) -> list[Alias]:
    return [
        Alias(output, name)
        for output, md in flatten(pd.outputs)
        for name, other in flatten(pd.inputs)
        if md.same_layout(other) and name not in state_of(pd).never_in_place and md.size
    ]


class Trial:
    """One execution, on scratch that is full of `poison`."""

    def __init__(
        self,
        pd: Any,
        values: Values,
        alias: Alias | None = None,
        allocate: Allocate = with_guard_bytes,
        poison: float = np.nan,
    ) -> None:
        self.pd = pd
        self._alias = alias or ()
        mds = state_of(pd).arguments
        self._tensors = {name: _Guarded(md, allocate) for name, md in flatten(mds)}
        if alias:
            self._tensors[alias.output] = self._tensors[alias.input]
        for name, given in values.items():
            self._tensors[name].fill(given)
        arguments = map_arguments(lambda name, _: self._tensors[name].memory, mds)
        scratch = self._tensors["scratchpad"] = _Guarded(
            MemoryDesc((pd.scratch_bytes,), "u8"), allocate
        )
        poison_scratch(pd, scratch.memory.raw(), poison)
        for tensor in self._tensors.values():
            tensor.before = tensor.bytes.copy()
        execute_leaving_padding(
            ExecContext(pd, runner_of(Primitive(pd)), arguments, scratch.memory)
        )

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
