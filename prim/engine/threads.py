"""An engine's default number of threads."""

import contextlib
import functools
import math
from collections.abc import Iterator
from pathlib import Path

from prim.engine import environment, openmp, pool

_MEMBERSHIPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def run_time_limit() -> int:
    """The limit that threadpoolctl, PyTorch or Numba has set for this thread; 0 if none."""
    by_openmp = openmp.lowered_limit()
    by_numba = pool.lowered_limit()
    if by_openmp and by_numba:
        return min(by_openmp, by_numba)
    return by_openmp or by_numba


def default_threads() -> int:
    threads = environment.count("PRIM_NUM_THREADS", 1)
    if threads is None:
        threads = environment.foreign_count("OMP_NUM_THREADS") or _cores_within_quota()
        threads = min(threads, run_time_limit() or threads)
    return within_pool(threads)


def within_pool(threads: int) -> int:
    """`threads`, or fewer if the pool has been set up with fewer or lost in a fork."""
    if pool.is_lost():
        return 1
    caps = map(environment.foreign_count, ("NUMBA_NUM_THREADS", "OMP_THREAD_LIMIT"))
    return min(filter(None, (threads, *caps)))


def _cores_within_quota() -> int:
    return min([openmp.usable_cores(), *_quotas()])


@functools.cache
def _quotas() -> tuple[int, ...]:
    """The CPU quota, in whole cores, of each control group that this process is within."""
    quotas = []
    for folder in _cpu_cgroups():
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # versions 2 and 1
            with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                text = " ".join((folder / name).read_text() for name in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    quotas.append(math.ceil(quota / period))
    return tuple(quotas)


def _cpu_cgroups() -> Iterator[Path]:
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = Path(path.lstrip("/"))
                # A container sees its own group as the root, whatever the path says.
                yield from (_CGROUPS / controllers / each for each in (group, *group.parents))
