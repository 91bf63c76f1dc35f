"""What ordinary @njit code needs to be fast, and prim's functions inside it.

Importing this module makes `prim.softmax`, `log_softmax`, `logsumexp` and `cross_entropy` work
in @njit functions. Once prim is installed, Numba imports it by itself.
"""

import prim.interop.numba.overloads  # noqa: F401
from prim.interop.numba.scalars import (
    bf16_to_f32,
    enter_default_float_mode,
    exp,
    exp_nonpositive,
    f16_to_f32,
    f32_to_bf16,
    f32_to_f16,
    log,
    restore_float_mode,
    running_max,
    running_sum,
)
from prim.interop.numba.threads import prange_threads

__all__ = [
    "bf16_to_f32",
    "enter_default_float_mode",
    "exp",
    "exp_nonpositive",
    "f16_to_f32",
    "f32_to_bf16",
    "f32_to_f16",
    "log",
    "prange_threads",
    "restore_float_mode",
    "running_max",
    "running_sum",
]


def _init() -> None:
    """Numba's entry point. Importing this module has done the work."""
