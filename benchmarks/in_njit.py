"""prim's functions inside @njit code, beside plain loops on np.exp."""

from collections.abc import Callable, Iterator

import numba
import numpy as np

import prim
import prim.interop.numba
from benchmarks.problem import normal
from benchmarks.timing import take_turns

Loop = Callable[[np.ndarray, np.ndarray], None]


@numba.njit
def _logsumexp_by_row(x: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(x)):
        out[row] = prim.logsumexp(x[row])


@numba.njit
def _plain_logsumexp(x: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(x)):
        top = x[row, 0]
        for value in x[row]:
            top = max(top, value)
        total = x.dtype.type(0)
        for value in x[row]:
            total += np.exp(value - top)
        out[row] = top + np.log(total)


@numba.njit
def _logsumexp_of_matrix(x: np.ndarray, out: np.ndarray) -> None:
    prim.logsumexp(x, out=out)


@numba.njit
def _softmax_of_matrix(x: np.ndarray, out: np.ndarray) -> None:
    prim.softmax(x, out=out)


@numba.njit
def _plain_softmax(x: np.ndarray, out: np.ndarray) -> None:
    rows, length = x.shape
    for row in range(rows):
        top = x[row, 0]
        for index in range(1, length):
            top = max(top, x[row, index])
        total = x.dtype.type(0)
        for index in range(length):
            out[row, index] = np.exp(x[row, index] - top)
            total += out[row, index]
        for index in range(length):
            out[row, index] /= total


def _compared(with_prim: Loop, plain: Loop, x: np.ndarray, out_shape: tuple[int, ...]) -> str:
    ours, theirs = np.empty((2, *out_shape), x.dtype)
    runs = {"prim": lambda: with_prim(x, ours), "np.exp": lambda: plain(x, theirs)}
    seconds = take_turns(runs)
    np.testing.assert_allclose(ours, theirs, 1e-5, 1e-5)
    mine, other = (seconds[name] / len(x) * 1e9 for name in runs)
    return f"{mine:.0f} ns a row (np.exp: {other:.0f} ns; {other / mine:.2f}x)"


def lines() -> Iterator[tuple[str, str]]:
    for data_type in ("f32", "f64"):
        for length in (8, 1000):
            x = normal((2**16 // length, length), data_type)
            measured = _compared(_logsumexp_by_row, _plain_logsumexp, x, x.shape[:1])
            yield f"`logsumexp` on rows of {length}, {data_type}", measured
    for length in (2, 3, 5, 8, 12):
        x = normal((2**16 // length, length), "f64")
        matrix = f"a matrix with rows of {length}, f64"
        yield f"`softmax` of {matrix}", _compared(_softmax_of_matrix, _plain_softmax, x, x.shape)
        measured = _compared(_logsumexp_of_matrix, _plain_logsumexp, x, x.shape[:1])
        yield f"`logsumexp` of {matrix}", measured
