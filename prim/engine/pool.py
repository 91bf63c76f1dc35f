"""Chooses the kernels' threads, and keeps them usable across forks.

They are those of Numba's OpenMP or TBB layer, reached through its private API, or else
`python_pool`'s. Numba's third layer, workqueue, aborts the process when two calls meet on it.
"""

import ctypes
import importlib
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from prim.desc.errors import InvalidArguments
from prim.desc.locks import setup_lock
from prim.engine import cache, environment, openmp

_PARALLEL = "numba.np.ufunc.parallel"
_LAYERS = {"omp": "numba.np.ufunc.omppool", "tbb": "numba.np.ufunc.tbbpool"}
# Elsewhere, as on macOS, Numba's OpenMP layer may load a second libomp beside PyTorch's, and crash.
_PLATFORMS_WITH_SAFE_OPENMP = ("linux", "win32")


class Pool(NamedTuple):
    layer: str
    """One of "omp", "tbb" and "python"."""
    size: int


class SharedState(ctypes.Structure):
    """What all launches of the process share. Native code reads and writes it."""

    _fields_ = (
        ("busy", ctypes.c_int64),  # while a launch has the pool, others run on their own thread
        ("quiet_until", ctypes.c_int64),  # after losing time, launches do without threads
        ("parallel_for", ctypes.c_int64),  # the addresses of the layer's C functions
        ("get_num_threads", ctypes.c_int64),
        ("set_num_threads", ctypes.c_int64),
        ("clock", ctypes.c_void_p),  # the address of clock_gettime
    )


state = SharedState()
_pool: Pool | None = None
_is_lost = False
_is_safe_to_fork = False


def is_lost() -> bool:
    """Whether this is a forked child whose threads stayed in the parent."""
    return _is_lost


def get_pool() -> Pool | None:
    """The pool, started on first use; None where threads are unsafe."""
    global _pool
    if _pool is None and not _is_lost:
        with setup_lock:
            _pool = _pool or _start()
    return _pool


def lowered_limit() -> int:
    """This thread's limit if `numba.set_num_threads` has lowered it, else 0."""
    parallel = _running_numba()
    if parallel is None:
        return 0
    limit = parallel._get_num_threads()
    return limit if 0 < limit < parallel.NUM_THREADS else 0


def _running_numba() -> Any:
    parallel = sys.modules.get(_PARALLEL)
    return parallel if getattr(parallel, "_is_initialized", False) else None


def _start() -> Pool:
    config = importlib.import_module("numba").config
    chosen = config.THREADING_LAYER != "default" or "NUMBA_THREADING_LAYER_PRIORITY" in os.environ
    if chosen or _running_numba():
        return _pool_on(start_numba(), config)
    # Taking a layer directly leaves Numba's own choice, and OpenMP's thread count, alone.
    if sys.platform not in _PLATFORMS_WITH_SAFE_OPENMP:
        return Pool("python", config.NUMBA_NUM_THREADS)
    try:
        _claim_openmp()  # it starts work soonest, and is the pool that PyTorch uses
    except ImportError:
        return _pool_on(start_numba(), config)
    return _pool_on("omp", config)


def _pool_on(layer: str, config: Any) -> Pool:
    if layer == "workqueue":
        return Pool("python", config.NUMBA_NUM_THREADS)
    functions = importlib.import_module(_LAYERS[layer])
    state.parallel_for = functions.parallel_for
    state.get_num_threads = functions.get_num_threads
    state.set_num_threads = functions.set_num_threads
    if hasattr(time, "clock_gettime"):
        state.clock = ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p)
    if layer != "omp":
        return Pool(layer, config.NUMBA_NUM_THREADS)
    # Numba counts the cores of this thread, which OMP_PROC_BIND has tied to one.
    return Pool(layer, environment.foreign_count("NUMBA_NUM_THREADS") or openmp.usable_cores())


def _claim_openmp() -> None:
    """Tell Numba's OpenMP layer, which kills a forked child, that it belongs to this process."""
    functions = importlib.import_module(_LAYERS["omp"])
    ctypes.CFUNCTYPE(None, ctypes.c_int)(functions.launch_threads)(0)


def start_numba() -> str:
    """Start Numba's own choice of layer, as `prange` needs, and return its name."""
    with setup_lock:
        parallel = importlib.import_module(_PARALLEL)
        if not _running_numba():
            _launch_quietly(parallel._launch_threads)
        return parallel.threading_layer()


def _launch_quietly(launch: Callable[[], None]) -> None:
    """Numba's start-up resets its caller's OpenMP settings and pins the start method.

    It must run on the calling thread all the same: TBB survives only that thread's forks.
    """
    import multiprocessing

    method = multiprocessing.get_start_method(allow_none=True)
    try:
        with openmp.settings_kept():
            launch()
    except ValueError as error:
        raise InvalidArguments(f"NUMBA_THREADING_LAYER: {error}") from error
    finally:
        multiprocessing.set_start_method(method, force=True)


def _before_fork() -> None:
    global _is_safe_to_fork
    _is_safe_to_fork = not _is_lost and openmp.end_threads()


def _in_forked_child() -> None:
    _take_over(_is_safe_to_fork)
    cache.forget_plans()


def _take_over(has_working_openmp: bool) -> None:
    """Make a forked child the owner of its parent's pool, or else give up threads for good."""
    global _pool, _is_lost
    _is_lost = not has_working_openmp or _runs_tbb()
    state.busy = _is_lost  # a pool that stays busy keeps the existing primitives on one thread
    if _is_lost:
        _pool = None
    elif _LAYERS["omp"] in sys.modules:
        _claim_openmp()


def _runs_tbb() -> bool:
    parallel = _running_numba()
    return parallel is not None and parallel.threading_layer() == "tbb"


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_forked_child)
if openmp.is_forked():  # the fork came before prim's first import
    _take_over(not openmp.has_lost_threads)
