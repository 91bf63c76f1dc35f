"""The rounding and flushing mode of the thread that runs a kernel."""

from typing import Any

from prim.codegen.vector import arm, x86
from prim.codegen.vector.emitter import can, current
from prim.codegen.vector.value import Value, as_value
from prim.engine import isa
from prim.engine.tiers import TIERS, Can, Family

_INTRINSICS: dict[Family | None, Any] = {Family.X86: x86, Family.ARM: arm}


def _intrinsics() -> Any:
    """None on a CPU of another family, whose mode is left alone."""
    return _INTRINSICS.get(TIERS[current().tier].family or isa.host_family())


def set_default() -> Value:
    """Round to nearest and keep subnormals. It gives the s64 value that `restore` takes."""
    if _intrinsics() is None:
        return as_value(0)
    return _intrinsics().swap_float_mode(as_value(_intrinsics().DEFAULT_FLOAT_MODE))


def restore(mode: Value) -> None:
    if _intrinsics() is not None:
        _intrinsics().swap_float_mode(mode)


def flush_results() -> None:
    if can(Can.FLUSH_RESULTS):
        x86.swap_float_mode(as_value(x86.DEFAULT_FLOAT_MODE | x86.FLUSH_TO_ZERO))
