"""GNU OpenMP, whose threads prim shares with PyTorch and Numba, and which a fork breaks.

The library is loaded with prim, because threadpoolctl limits only what is loaded already.
"""

import contextlib
import ctypes
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from prim.engine import environment

_NAME = "libgomp.so.1"
_PAUSE_SOFT = 1
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC


class _Process(NamedTuple):
    parent: int
    is_fork: bool
    threads: int
    stack: int
    """Where the main stack starts. A forked child has its parent's."""


def _process(pid: int | str) -> _Process:
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return _Process(
        parent=int(fields[1]),
        is_fork=bool(int(fields[6]) & _FORKED_WITHOUT_EXEC),
        threads=int(fields[17]),
        stack=int(fields[25]),
    )


def _loaded_copies(pid: int | str) -> set[str]:
    """The paths of the library in a process. Wheels often bring a copy of their own."""
    maps = os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes())
    return set(re.findall(r" (/.*/libgomp[^/\s]*)$", maps, re.MULTILINE))


def is_forked() -> bool:
    try:
        return _process("self").is_fork
    except OSError:  # not Linux
        return False


def _may_have_lost_threads() -> bool:
    """Whether this process was forked from one that ran OpenMP threads and had no prim yet.

    The library would then wait for ever for threads that stayed behind.
    """
    if not (is_forked() and _loaded_copies("self")):
        return False
    try:
        process = _process("self")
        while process.is_fork:
            parent = _process(process.parent)
            if parent.stack != process.stack:  # the real parent has gone, so there is no telling
                return True
            if parent.threads > 1 and _loaded_copies(process.parent):
                return True
            process = parent
    except OSError:
        return True
    return False


has_lost_threads = _may_have_lost_threads()
library: Any = None
if sys.platform == "linux":
    with contextlib.suppress(OSError):
        library = ctypes.PyDLL(_NAME)


def usable_cores() -> int:
    if library:  # with OMP_PROC_BIND this thread is tied to one core, and OpenMP knows the rest
        return library.omp_get_num_procs()
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


_UNLIMITED = environment.foreign_count("OMP_NUM_THREADS") or usable_cores()


def lowered_limit() -> int:
    """This thread's limit if threadpoolctl or PyTorch has lowered it, else 0."""
    if not library:
        return 0
    limit = library.omp_get_max_threads()
    return limit if limit < _UNLIMITED else 0


@contextlib.contextmanager
def settings_kept() -> Iterator[None]:
    """Undo the block's changes to this thread's OpenMP thread count and nesting."""
    if not library:
        yield
        return
    threads = library.omp_get_max_threads()
    levels = library.omp_get_max_active_levels()
    try:
        yield
    finally:
        library.omp_set_num_threads(threads)
        library.omp_set_max_active_levels(levels)


def end_threads() -> bool:
    """End this thread's team, so that a forked child starts its own. False if that fails."""
    if sys.platform != "linux":
        return True
    try:
        copies = [ctypes.CDLL(path, os.RTLD_NOLOAD) for path in _loaded_copies("self")]
        return not any([copy.omp_pause_resource_all(_PAUSE_SOFT) for copy in copies])
    except (AttributeError, OSError):  # the function came with GCC 9
        return False
