"""Optimal transport by Sinkhorn's iteration: the same loop on SciPy's logsumexp and on prim's."""

import time
from collections.abc import Callable

import numpy as np
import scipy.special

import prim.interop.scipy

POINTS = 500
BLUR = 0.05
STEPS = 30


def transport_plan(
    cost: np.ndarray, supply: np.ndarray, demand: np.ndarray, logsumexp: Callable[..., np.ndarray]
) -> np.ndarray:
    log_kernel = -cost / BLUR
    column_potential = np.zeros(len(demand))
    for _ in range(STEPS):
        row_potential = -logsumexp(log_kernel + column_potential, axis=1, b=demand)[:, None]
        column_potential = -logsumexp(log_kernel + row_potential, axis=0, b=supply[:, None])
    return np.exp(log_kernel + row_potential + column_potential) * np.outer(supply, demand)


def main() -> None:
    rng = np.random.default_rng(0)
    sources, targets = rng.random((2, POINTS, 2))
    cost = ((sources[:, None] - targets) ** 2).sum(-1)
    supply, demand = rng.dirichlet(np.ones(POINTS), 2)
    plans = []
    for name, module in (("SciPy", scipy.special), ("prim", prim.interop.scipy)):
        transport_plan(cost, supply, demand, module.logsumexp)  # warms up, and loads the kernels
        started = time.perf_counter()
        plans.append(transport_plan(cost, supply, demand, module.logsumexp))
        milliseconds = (time.perf_counter() - started) * 1e3
        print(f"{name:6} cost {(plans[-1] * cost).sum():.6f} in {milliseconds:.0f} ms")
    print(f"largest difference {np.abs(plans[0] - plans[1]).max():.1e}")


if __name__ == "__main__":
    main()
