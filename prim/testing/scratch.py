"""Fills scratch with values that spoil any result which depends on what it held."""

from typing import Any

import numpy as np

from prim.desc.data_type import DataType, arithmetic_type
from prim.desc.pd_state import flatten
from prim.desc.primitive_desc import state_of
from prim.engine.memory import aligned

POISONS = (np.nan, np.inf)
"""NaN survives a product with 0. Infinity survives a maximum, which may leave NaN out."""


def poison_scratch(pd: Any, scratch: np.ndarray, poison: float) -> None:
    """Named floats get the poison in their own type, and the rest in that of the arithmetic."""
    state = state_of(pd)
    real = arithmetic_type(*(md.data_type for _, md in flatten(state.arguments)))
    poison_bytes(scratch, poison, real)
    for offset, md in state.bookings.values():
        if md.data_type.is_float:
            poison_bytes(aligned(scratch)[offset : offset + md.nbytes], poison, md.data_type)


def poison_bytes(scratch: np.ndarray, poison: float, data_type: DataType) -> None:
    """Fill bytes from their first aligned one on, which is where an implementation starts."""
    used = aligned(scratch)
    if np.isnan(poison):
        used[:] = 0xFF  # NaN as every float type
    else:
        used[: used.size - used.size % data_type.itemsize].view(data_type.numpy)[:] = poison
