"""`prim.logsumexp` in an @njit loop, beside the same loop on np.exp."""

from collections.abc import Iterator

import numba
import numpy as np

import prim
import prim.interop.numba
from benchmarks.problem import normal
from benchmarks.timing import take_turns


@numba.njit
def _with_prim(x: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(x)):
        out[row] = prim.logsumexp(x[row])


@numba.njit
def _with_numpy(x: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(x)):
        top = x[row, 0]
        for value in x[row]:
            top = max(top, value)
        total = x.dtype.type(0)
        for value in x[row]:
            total += np.exp(value - top)
        out[row] = top + np.log(total)


def _compared(x: np.ndarray) -> str:
    ours, theirs = np.empty((2, len(x)), x.dtype)
    runs = {"prim": lambda: _with_prim(x, ours), "np.exp": lambda: _with_numpy(x, theirs)}
    seconds = take_turns(runs)
    np.testing.assert_allclose(ours, theirs, 1e-5, 1e-5)
    mine, other = (seconds[name] / len(x) * 1e9 for name in runs)
    return f"{mine:.0f} ns a row (np.exp: {other:.0f} ns; {other / mine:.2f}x)"


def lines() -> Iterator[tuple[str, str]]:
    for data_type in ("f32", "f64"):
        for length in (8, 1000):
            x = normal((2**16 // length, length), data_type)
            yield f"`logsumexp` on rows of {length}, {data_type}", _compared(x)
