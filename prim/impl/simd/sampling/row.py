"""One row's logits, copied to scratch. Later passes then see one type, and only whole vectors."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from prim.codegen.vector.control import Var, loop, when
from prim.codegen.vector.emitter import F64
from prim.codegen.vector.lanes import any_lane, max_lanes, pairwise, sum_lanes
from prim.codegen.vector.maths import exp_nonpositive
from prim.codegen.vector.pointer import Pointer
from prim.codegen.vector.sweep import sweep
from prim.codegen.vector.value import (
    Value,
    either_is_nan,
    is_nan,
    minimum,
    muladd,
    quick_maximum,
    where,
)
from prim.codegen.vector.widths import BLOCK, UNROLL
from prim.desc.data_type import DataType
from prim.impl.simd.shared.logits import headroom


class Run(NamedTuple):
    """Values in scratch. After `size` of them comes -inf, up to a whole step."""

    values: Pointer
    size: Value

    def pad(self) -> None:
        self.values.store(self.size, self.values.vector.full(-math.inf, UNROLL))

    def steps(self, start: Value | int = 0, stop: Value | None = None) -> Iterator[Value]:
        stop = self.size if stop is None else minimum(stop, self.size)
        for position in loop(start, stop, UNROLL * self.values.vector.lanes):
            yield self.values.load(position, parts=UNROLL)


class HeldRow:
    """Holds z / `scale`. Without a float mask that is src itself, so no rounding makes a tie."""

    def __init__(
        self, buffer: Pointer, src: Pointer, mask: Pointer | None, length: Value, temperature: Value
    ) -> None:
        self.vector = buffer.vector
        self.run = Run(buffer, length)
        self.block_size = BLOCK * self.vector.lanes
        self._src = src
        self._mask = mask
        self._inverse_temperature = 1.0 / temperature
        self.adds_mask = mask is not None and mask.data_type is not DataType.bool
        self.scale = self._inverse_temperature
        if self.adds_mask:
            self.scale = headroom(self._inverse_temperature)
        self._lane_maxima = Var(self.vector.full(-math.inf))
        self._nans = Var(self.vector.full(0.0))
        self._copy(length)
        self.row_max = max_lanes(self._lane_maxima.value).lane(0)
        self.is_invalid = any_lane(is_nan(self._nans.value)) | (abs(self.row_max) == math.inf)
        """Whether it holds NaN or +inf, or only -inf."""

    def _copy(self, length: Value) -> None:
        stride = UNROLL * self.vector.lanes
        whole = length & -stride
        for position in loop(0, whole, stride):
            self._take(
                position, self._held(lambda tensor, at=position: tensor.load(at, parts=UNROLL))
            )
        for offset, count in sweep(self.vector, length - whole):
            z = self._held(lambda tensor, at=whole + offset, n=count: tensor.load(at, n))
            self._take(
                whole + offset,
                z if count is None else where(self.vector.first(count), z, -math.inf),
            )
        self.run.pad()

    def _held(self, load: Callable[..., Value]) -> Value:
        z = load(self._src)
        if self._mask is not None and self.adds_mask:
            src_factor = self._inverse_temperature / self.scale
            z = muladd(z, src_factor, load(self._mask) * (1.0 / self.scale))
        elif self._mask is not None:
            z = where(load(self._mask) != 0.0, z, -math.inf)
        return z + 0.0  # makes -0 into 0, so that equal values have equal bits

    def _take(self, position: Value, z: Value) -> None:
        self.run.values.store(position, z)
        largest = pairwise(quick_maximum, z.split())
        self._lane_maxima.value = quick_maximum(largest, self._lane_maxima.value)
        self._nans.value = either_is_nan(pairwise(either_is_nan, z.split()), self._nans.value)

    def weight(self, z: Value) -> Value:
        """The unnormalised probability."""
        return exp_nonpositive((z - self.row_max) * self.scale)

    def below_max(self, distance: Value | float) -> Value:
        """The lowest held value whose z is at most `distance` below the maximum."""
        exact = self.row_max.to(F64) - distance / self.scale
        nearest = exact.to(self.vector.element)
        step_up = where(nearest < 0.0, nearest.bits.like(-1), 1)
        return where(
            nearest.to(F64) < exact, (nearest.bits + step_up).view(nearest.element), nearest
        )

    def block_sums(
        self, start: Value, floor: Value, terms: Callable[[Value], Sequence[Value]], count: int
    ) -> list[Value]:
        """Each term's f64 sum over a block. Terms must be 0 below `floor`, which it may skip."""
        partials = [Var(self.vector.full(0.0)) for _ in range(count)]
        for z in self.run.steps(start, start + self.block_size):
            with when(any_lane(z >= floor)):
                for partial, term in zip(partials, terms(z), strict=True):
                    partial.value += pairwise(Value.__add__, term.split())
        return [sum_lanes(partial.value).lane(0).to(F64) for partial in partials]


class Found(NamedTuple):
    place: Value
    rest: Value
    """The target, less all that comes before that place."""


def find_target(
    amounts: Pointer, size: Value, target: Value, goes_on: Callable[[Value, Value], Value]
) -> Found:
    """The last positive amount for which `goes_on(the sum before it, target)` holds."""
    place = Var(0)
    before = Var(0.0)
    passed = Var(0.0)
    for index in loop(0, size):
        is_later = (amounts[index] > 0.0) & goes_on(passed.value, target)
        place.value = where(is_later, index, place.value)
        before.value = where(is_later, passed.value, before.value)
        passed.value += amounts[index]
    return Found(place.value, target - before.value)
