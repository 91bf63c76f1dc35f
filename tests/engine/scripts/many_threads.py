import concurrent.futures
import multiprocessing
import os

import numpy as np
from common import BIG, check

import prim
from prim.engine import pool


def job(number):
    with prim.using(prim.Engine(threads=10**6 if number % 2 else 2)):
        return check(BIG if number % 4 < 2 else (number, 10 + number))


with concurrent.futures.ThreadPoolExecutor(8) as threads:
    assert all(name.startswith("simd") for name in threads.map(job, range(24)))
asked = os.environ["NUMBA_THREADING_LAYER"].replace("workqueue", "python")
assert asked in ("default", pool.get_pool().layer)
assert multiprocessing.get_start_method(allow_none=True) is None

x = np.random.default_rng(0).normal(0, 3, BIG).astype("f")
results = set()
for count in range(1, 8):
    with prim.using(prim.Engine(threads=count)):
        results.add(prim.softmax(x).tobytes() + prim.softmax(x, None).tobytes())
assert len(results) == 1
