"""prim's functions inside @njit code, and helpers that make your own loops fast.

Importing this module makes `prim.softmax`, `log_softmax`, `logsumexp` and `cross_entropy` work
in @njit functions. Once prim is installed, Numba imports it by itself.
"""

import prim.interop.numba.overloads  # noqa: F401
from prim.codegen.numba.bundles import buffered, bundle, scratch_for
from prim.codegen.numba.scalars import (
    as_type_of,
    bf16_to_f32,
    enter_default_float_mode,
    exp,
    exp_nonpositive,
    expm1,
    f16_to_f32,
    f32_to_bf16,
    f32_to_f16,
    in_any_row,
    lane,
    log,
    log1p,
    restore_float_mode,
    running_max,
    running_sum,
    where,
)
from prim.codegen.numba.sizes import LANES, SHORT_ROW
from prim.codegen.numba.threads import prange_threads

__all__ = [
    "LANES",
    "SHORT_ROW",
    "as_type_of",
    "bf16_to_f32",
    "buffered",
    "bundle",
    "enter_default_float_mode",
    "exp",
    "exp_nonpositive",
    "expm1",
    "f16_to_f32",
    "f32_to_bf16",
    "f32_to_f16",
    "in_any_row",
    "lane",
    "log",
    "log1p",
    "prange_threads",
    "restore_float_mode",
    "running_max",
    "running_sum",
    "scratch_for",
    "where",
]


def _init() -> None:
    """Numba's entry point. Importing this module has done the work."""
