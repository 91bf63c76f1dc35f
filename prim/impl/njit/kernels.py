"""Loops over the rows of row-major tensors, on one thread or several.

A tensor arrives as (outer, axis), or as (outer, axis, inner) if the axis is not the last.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import prange
from numba.extending import overload

from prim.impl.njit import rows
from prim.impl.njit.rows import Real, Row, inlined, narrow, widen
from prim.interop.numba import enter_default_float_mode, prange_threads, restore_float_mode

Tensor = np.ndarray


class Task(NamedTuple):
    number: int
    thread: int


class Kernel:
    """`body(task, *arguments)` for each of some tasks, such as rows.

    The arguments are arrays and numbers, since `prange` takes no tuple within a tuple.
    Numba's disk cache is left out: processes that race on it may load the wrong variant.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        compiled_body = inlined(body)

        @numba.njit(nogil=True, _nrt=False)
        def run(first: int, last: int, thread: int, arguments: tuple[Any, ...]) -> None:
            mode = enter_default_float_mode()  # each thread has a mode of its own
            for number in range(first, last):
                compiled_body(Task(number, thread), *arguments)
            restore_float_mode(mode)

        @numba.njit(nogil=True, parallel=True)
        def share(count: int, threads: int, arguments: tuple[Any, ...]) -> None:
            for thread in prange(threads):
                part = np.int64(thread)
                run(count * part // threads, count * (part + 1) // threads, part, arguments)

        self._run = run
        self._share = share

    def __call__(self, count: int, threads: int, *arguments: Any) -> None:
        if threads > 1:
            with prange_threads(threads) as granted:
                if granted > 1:
                    self._share(count, granted, arguments)
                    return
        self._run(0, count, 0, arguments)


def row(tensor: Tensor, number: int) -> Row:
    """A row by its number. In two dimensions the compiler knows that it is contiguous."""
    raise NotImplementedError("only for @njit code")


@overload(row, inline="always", jit_options={"_nrt": True}, strict=False)
def _(tensor: Any, number: Any) -> Any:
    if tensor.ndim == 2:
        return lambda tensor, number: tensor[number]
    return lambda tensor, number: tensor[number // tensor.shape[2], :, number % tensor.shape[2]]


@Kernel
def softmax(task: Task, src: Tensor, dst: Tensor, rooms: Tensor, sharpness: Real) -> None:
    """`rooms` has a row of scratch for each thread."""
    rows.softmax_through(
        row(src, task.number), rooms[task.thread], row(dst, task.number), sharpness
    )


@Kernel
def log_softmax(task: Task, src: Tensor, dst: Tensor, sharpness: Real) -> None:
    rows.log_softmax(row(src, task.number), row(dst, task.number), sharpness)


@Kernel
def softmax_backward(task: Task, y: Tensor, gradient: Tensor, out: Tensor, sharpness: Real) -> None:
    rows.softmax_backward(
        row(y, task.number), row(gradient, task.number), row(out, task.number), sharpness
    )


@Kernel
def log_softmax_backward(
    task: Task, y: Tensor, gradient: Tensor, out: Tensor, sharpness: Real
) -> None:
    rows.log_softmax_backward(
        row(y, task.number), row(gradient, task.number), row(out, task.number), sharpness
    )


@Kernel
def losses(task: Task, src: Tensor, labels: Row, workspace: Tensor, half_losses: Row) -> None:
    """A negative label marks a row that is ignored, and gets zeros."""
    if labels[task.number] < 0:
        workspace[task.number] = 0
        half_losses[task.number] = 0
        return
    loss = rows.loss(row(src, task.number), labels[task.number], workspace.dtype.type(1))
    workspace[task.number, 0] = loss.top
    workspace[task.number, 1] = loss.log_total
    half_losses[task.number] = loss.half_loss


@Kernel
def loss_gradient(
    task: Task, src: Tensor, out: Tensor, labels: Row, workspace: Tensor, factors: Row
) -> None:
    if labels[task.number] < 0:
        row(out, task.number)[:] = 0
        return
    top = workspace[task.number, 0]
    shift = workspace[task.number, 1]
    factor = type(top)(factors[task.number])
    rows.loss_gradient(
        row(src, task.number), row(out, task.number), labels[task.number], top, shift, factor
    )


@Kernel
def loss_gradient_from_probabilities(
    task: Task, p: Tensor, out: Tensor, labels: Row, factors: Row, one: Real
) -> None:
    if labels[task.number] < 0:
        row(out, task.number)[:] = 0
        return
    factor = type(one)(factors[task.number])
    rows.loss_gradient_from_probabilities(
        row(p, task.number), row(out, task.number), labels[task.number], factor
    )


SUM_BLOCK = 4096
"""The elements that one task of the sum's kernels stands for."""


@numba.njit(inline="always")
def _block(array: Row, number: int) -> Row:
    return array[number * SUM_BLOCK : (number + 1) * SUM_BLOCK]


@Kernel
def add_scaled(task: Task, total: Row, source: Row, scale: float, is_first: bool) -> None:
    """No FMA, so that the bits are those of every other implementation."""
    partial = _block(total, task.number)
    terms = _block(source, task.number)
    factor = total.dtype.type(scale)
    for index in range(terms.size):
        term = widen(terms[index], factor) * factor
        partial[index] = term if is_first else partial[index] + term


@Kernel
def store_total(task: Task, total: Row, dst: Row) -> None:
    values = _block(total, task.number)
    out = _block(dst, task.number)
    for index in range(out.size):
        out[index] = narrow(values[index], out.dtype)
