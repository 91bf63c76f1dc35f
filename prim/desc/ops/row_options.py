"""Options that may have a value for each row."""

import math
from typing import Any, NamedTuple

import numpy as np

from prim.desc import checks
from prim.desc.data_type import FLOATS, DataType
from prim.desc.errors import InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc


class RowOption(NamedTuple):
    """An option's name and its range, which includes both ends."""

    name: str
    low: float
    high: float
    expected: str
    """The range in words."""
    allows_zero: bool = False
    """Whether 0 is allowed too, below `low`."""
    is_count: bool = False
    off: float | None = None
    """The value that has no effect, which None stands for, as in a generation config."""

    @property
    def data_types(self) -> tuple[DataType, ...]:
        """Those that a tensor of its values may have."""
        return (DataType.s32, DataType.s64) if self.is_count else FLOATS

    def checked(self, value: Any) -> Any:
        """A number in its canonical form. The md of a tensor of values passes as it is."""
        if isinstance(value, MemoryDesc):
            return value
        if value is None and self.off is not None:
            return self.off
        number = (
            checks.integer(self.name, value) if self.is_count else checks.real(self.name, value)
        )
        if not (self.low <= number <= self.high or (self.allows_zero and number == 0)):
            raise InvalidArguments(f"{self.name}: expected {self.expected}, got {number}")
        return max(number, 0)

    def check_rows(self, values: np.ndarray, origin: Any = 0) -> None:
        """If `values` is a part of a larger array, `origin` is the index at which it starts."""
        wide = values.astype(np.float64)
        is_good = (wide >= self.low) & (wide <= self.high) | (wide == 0) & self.allows_zero
        if not is_good.all():
            index = np.unravel_index(np.argmin(is_good), is_good.shape)
            raise InvalidArguments(
                f"{self.name}: expected {self.expected}, "
                f"got {values[index]} in {checks.row_name(np.add(index, origin))}"
            )


# Its inverse must fit in f32, with room to spare.
TEMPERATURE = RowOption(
    "temperature", 1e-30, 1e30, "a positive number, from 1e-30 to 1e30", off=1.0
)
TEMPERATURE_OR_ZERO = TEMPERATURE._replace(expected="0, or 1e-30 to 1e30", allows_zero=True)
TOP_K = RowOption("top_k", -1, math.inf, "0 or more, or -1", is_count=True, off=0)
TOP_P = RowOption("top_p", 0, 1, "0 to 1", off=1.0)
MIN_P = RowOption("min_p", 0, 1, "0 to 1", off=0.0)
UNIFORMS = RowOption("uniforms", 0, math.nextafter(1, 0), "a number in [0, 1)")
