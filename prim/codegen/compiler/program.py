"""Writes a plan down as a *program*: the words that the native launcher reads.

A launch copies the program's *record*, fills in its tensors' dims and strides, and runs the steps,
which check the guards, and compute the stages' values and the new tensors' dims and strides. The
launch's own items go after the record.
"""

import ctypes
import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from prim.desc.sizes import Formula, Operation, Size, Trace, simplest
from prim.engine import pool
from prim.engine.runner import Range

LARGEST_SIZE = 2**61
"""A launch declines if a step's result is beyond this, so that no sum of two overflows."""


Word = Any
"""An int or a Size as a program is written, and a Value as the launcher reads it."""


class Header(NamedTuple):
    """A program's first words. Each of its sections lies from one of these to the next."""

    pool_state: Word
    scratch_slot: Word
    """The item that must hold the scratch, or -1 if the caller has seen to that."""
    first_stage: Word
    """Where the stages start in the record. They go on to its end."""
    tensors: Word
    steps: Word
    ranges: Word
    record: Word
    end: Word


class TensorEntry(NamedTuple):
    is_new: Word
    itemsize: Word
    dims: Word
    strides: Word
    end: Word
    """Its dims, and then its strides, lie from one of these places in the record to the next."""


class Step(NamedTuple):
    """record[result] = operation(record[left], record[right]), which must be from low to high."""

    operation: Word
    result: Word
    left: Word
    right: Word
    low: Word
    high: Word


class StageHeader(NamedTuple):
    """The kernel's values follow it."""

    kernel: Word
    tasks: Word
    workers: Word
    threads: Word
    least_work: Word
    """With less work reported, it stays on one thread."""
    words: Word
    """Up to the next stage."""


SCRATCH_BYTES = 0
"""Its place in the record."""


class _Record:
    """Words that are constant, or that a launch fills in."""

    def __init__(self, trace: Trace, scratch_bytes: Any, stages: Sequence[Any]) -> None:
        self.words: list[int] = [0]
        self.steps: list[Step] = []
        self.tensors: list[TensorEntry] = []
        self._size_places: dict[int, int] = {}
        self._constant_places: dict[int, int] = {}
        results = [(SCRATCH_BYTES, simplest(scratch_bytes))]
        for tensor in trace.tensors:
            dims = len(self.words)
            for size in (*tensor.shape, *tensor.strides):
                if tensor.is_new:
                    results.append((self._add(0), simplest(size)))
                else:
                    self._size_places[size.number] = self._add(0)
            places = dims, dims + len(tensor.shape), len(self.words)
            self.tensors.append(TensorEntry(tensor.is_new, tensor.itemsize, *places))
        stages = list(map(simplest, stages))
        for size in _needed(trace, [*(size for _, size in results), *stages]):
            if size.formula:
                self._size_places[size.number] = self._add(0)
            # A dim or a stride gets a step too, for its guard.
            formula = size.formula or Formula(Operation.ADD, size, 0)
            self._compute(self._place(size), formula, size)
        self._place(0)
        self.first_stage = len(self.words)
        results += [(self._add(0), word) for word in stages]
        for place, size in results:
            self._fill(place, size)

    def _add(self, word: int) -> int:
        self.words.append(word)
        return len(self.words) - 1

    def _place(self, size: Any) -> int:
        if type(size) is Size:
            return self._size_places[size.number]
        if size not in self._constant_places:
            self._constant_places[size] = self._add(size)
        return self._constant_places[size]

    def _fill(self, place: int, size: Any) -> None:
        if type(size) is Size:
            self._compute(place, Formula(Operation.ADD, size, 0), size)
        else:
            self.words[place] = size

    def _compute(self, place: int, formula: Formula, size: Size) -> None:
        operands = self._place(formula.left), self._place(formula.right)
        bounds = max(size.low, -LARGEST_SIZE), min(size.high, LARGEST_SIZE)
        self.steps.append(Step(formula.operation, place, *operands, *bounds))


def _needed(trace: Trace, results: Iterable[Any]) -> list[Size]:
    """In order, the sizes that these results and the guards are computed from."""
    numbers = {size.number for size in results if type(size) is Size}
    needed = []
    for size in reversed(trace.sizes):
        if size.is_guarded or size.number in numbers:
            needed.append(size)
            numbers.update(each.number for each in size.formula or () if type(each) is Size)
    return needed[::-1]


def bits_of(number: float) -> int:
    (bits,) = struct.unpack("q", struct.pack("d", number))
    return bits


def write_program(
    stages: Sequence[Any], ranges: Sequence[Range], trace: Trace | None, scratch_bytes: Any
) -> np.ndarray:
    """`stages` are their words, end to end. Without a trace they are all constant."""
    record = _Record(trace or Trace(), scratch_bytes, stages)
    sections: list[Sequence[Any]] = [
        record.tensors,
        record.steps,
        [(slot, bits_of(low), bits_of(high)) for slot, low, high in ranges],
        record.words,
    ]
    arrays = [np.array(section, np.int64).ravel() for section in sections]
    starts = np.cumsum([len(Header._fields), *map(len, arrays)])
    scratch_slot = len(trace.tensors) if trace else -1
    header = Header(ctypes.addressof(pool.state), scratch_slot, record.first_stage, *starts)
    return np.concatenate([np.array(header, np.int64), *arrays])
