"""Softmax and cross entropy on 3.3 GB of logits, with two workers limited to 700 MB each.

Each row's classes are split over four chunks. Needs the `dask` extra.
"""

import dask
import dask.array as da
import numpy as np
from dask.distributed import Client, LocalCluster

from prim.interop import dask as prim_dask

ROWS = 16384
CLASSES = 50000
WORKER_BYTES = 700_000_000


def main() -> None:
    rng = da.random.default_rng(0)
    logits = rng.standard_normal((ROWS, CLASSES), dtype=np.float32, chunks=(128, CLASSES // 4))
    labels = rng.integers(0, CLASSES, ROWS, chunks=128)
    row_sums = prim_dask.softmax(logits).sum(1, dtype=np.float64)
    loss = prim_dask.cross_entropy(logits, labels)
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        LocalCluster(n_workers=2, memory_limit=WORKER_BYTES, **options) as cluster,
        Client(cluster),
    ):
        row_sums, loss = dask.compute(row_sums, loss)
    print(
        f"{logits.nbytes / 1e9:.1f} GB of logits, {2 * WORKER_BYTES / 1e9:.1f} GB for the workers"
    )
    print(f"largest error of a row's sum: {np.abs(row_sums - 1).max():.1e}")
    print(f"loss {loss:.3f}; for standard normal logits expect {np.log(CLASSES) + 0.5:.3f}")


if __name__ == "__main__":
    main()
