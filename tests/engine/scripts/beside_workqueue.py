"""Workqueue aborts when two calls meet, so prim must leave it to the user's `prange`."""

import threading

import numba
import numpy as np
from common import BIG, check

import prim


@numba.njit(parallel=True, nogil=True)
def total(x):
    found = 0.0
    for index in numba.prange(len(x)):
        found += x[index]
    return found


def add_up_until_done():
    while not done.is_set():
        sums.add(total(ones))


ones = np.ones(10**6)
sums = {total(ones)}
assert numba.threading_layer() == "workqueue"
done = threading.Event()
user = threading.Thread(target=add_up_until_done, daemon=True)
user.start()
assert check().startswith("simd")

x = np.zeros(BIG, np.float32)
for name in ("simd", "numba"):
    pd = prim.Engine().primitive_desc(prim.SoftmaxForward(prim.MemoryDesc.of(x)), impl=name)
    for _ in range(10):
        y = np.empty_like(x)
        prim.Primitive(pd).execute(src=x, dst=y)
        np.testing.assert_allclose(y, 1 / BIG[1], 1e-6)
done.set()
user.join()
assert sums == {10**6}
assert any(thread.name.startswith("prim") for thread in threading.enumerate())
