"""Shields NumPy arithmetic from the caller's float mode, such as `torch.set_flush_denormal`."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator

_DEFAULT_ENVIRONMENT = ctypes.c_void_p(-1)  # FE_DFL_ENV in glibc and musl
_ENVIRONMENT_BYTES = 64
_libm = ctypes.PyDLL(None) if sys.platform == "linux" else None


@contextlib.contextmanager
def default_float_mode() -> Iterator[None]:
    """Round to nearest and keep subnormals, in this thread. It acts on Linux only."""
    if _libm is None:
        yield
        return
    callers = ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
    _libm.fegetenv(callers)
    _libm.fesetenv(_DEFAULT_ENVIRONMENT)
    try:
        yield
    finally:
        _libm.fesetenv(callers)
