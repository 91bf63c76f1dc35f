"""prim starts the TBB layer, which must then survive a fork as if Numba had started it."""

import numba
import numpy as np
from common import in_forked_child, threads_started_by

from prim.interop.numba import prange_threads


@numba.njit(parallel=True)
def total(x):
    found = 0.0
    for index in numba.prange(len(x)):
        found += x[index]
    return found


def add_up():
    assert total(np.arange(1e6)) == 499999500000


def child():
    assert threads_started_by(add_up) > 0


with prange_threads(2) as granted:
    assert granted == 2
    add_up()
in_forked_child(child)
