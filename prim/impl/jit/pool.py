"""Numba's thread pool. All use of Numba's private API is in this module."""

import contextlib
import ctypes
import importlib
import multiprocessing
import os
import threading
from pathlib import Path
from typing import Any, NamedTuple

from prim.desc.errors import InvalidArguments
from prim.desc.locks import setup_lock

_MODULES = {"omp": "omppool", "tbb": "tbbpool", "workqueue": "workqueue"}
_PF_FORKNOEXEC = 0x40


class Pool(NamedTuple):
    layer: str
    size: int
    parallel_for: int
    """The address of the layer's C function."""


busy = ctypes.c_int64(0)
"""Nonzero while a launch has the pool; others then run on their own thread."""
_pool: Pool | None = None
_started = False


def get_pool() -> Pool | None:
    """The pool, started on first use; None where threads are unsafe."""
    global _pool, _started
    if not _started:
        with setup_lock:
            if not _started:
                _pool = None if _inherited_threads() else _start()
                _started = True
    return _pool


def _start() -> Pool:
    import numba
    from numba.np.ufunc import parallel

    config: Any = numba.config
    chosen = config.THREADING_LAYER != "default" or "NUMBA_THREADING_LAYER_PRIORITY" in os.environ
    if not chosen and not parallel._is_initialized:
        # OpenMP starts work soonest and is the pool that PyTorch uses. Taking it directly
        # leaves Numba's own choice of layer, and OpenMP's thread count, alone.
        with contextlib.suppress(ImportError):
            layer = _layer_module("omp")
            ctypes.CFUNCTYPE(None, ctypes.c_int)(layer.launch_threads)(0)  # only notes the pid
            return Pool("omp", config.NUMBA_NUM_THREADS, layer.parallel_for)
    _launch_quietly(parallel._launch_threads)
    name = parallel.threading_layer()
    return Pool(name, config.NUMBA_NUM_THREADS, _layer_module(name).parallel_for)


def _layer_module(layer: str) -> Any:
    return importlib.import_module(f"numba.np.ufunc.{_MODULES[layer]}")


def _launch_quietly(launch: Any) -> None:
    """Numba's start-up resets its caller's OpenMP thread count and pins the start method."""
    errors: list[Exception] = []

    def run() -> None:
        try:
            launch()
        except Exception as error:
            errors.append(error)

    method = multiprocessing.get_start_method(allow_none=True)
    starter = threading.Thread(target=run)
    starter.start()
    starter.join()
    multiprocessing.set_start_method(method, force=True)
    if errors:
        raise InvalidArguments(f"NUMBA_THREADING_LAYER: {errors[0]}") from errors[0]


def _inherited_threads() -> bool:
    """Whether this is a forked child that may hold a pool whose threads stayed in the parent."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        if not flags & _PF_FORKNOEXEC:
            return False
        mapped = Path("/proc/self/maps").read_bytes()
    except (OSError, ValueError, IndexError):
        return False
    return any(name in mapped for name in (b"libgomp", b"tbbpool", b"ufunc/workqueue"))


def _abandon_pool() -> None:
    global _pool
    if _started:
        _pool = None
        busy.value = 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_pool)
