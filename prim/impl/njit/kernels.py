"""Runs the row functions over whole row-major tensors, on one thread or several.

A tensor's rank chooses the walk. If it arrives as (outer, axis), each task is one contiguous row.
If it arrives as (outer, axis, inner), each task is a bundle of rows. A value for each row, such as
a label, arrives in the same way, with an axis of size 1.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import prange
from numba.extending import overload

from prim.impl.njit import rows
from prim.impl.njit.rows import Real, Row, inlined
from prim.impl.njit.walk import BUNDLE_ROWS, bundles_span_inner
from prim.interop.numba import (
    as_type_of,
    bundle,
    enter_default_float_mode,
    in_any_row,
    prange_threads,
    restore_float_mode,
    where,
)

Tensor = np.ndarray

inlined(bundles_span_inner)  # lets @njit code call it too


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
    """The row of a task, or its bundle of rows."""
    raise NotImplementedError("only for @njit code")


@overload(row, inline="always", jit_options={"_nrt": True}, strict=False)
def _(tensor: Any, number: Any) -> Any:
    if tensor.ndim == 2:
        return lambda tensor, number: tensor[number]
    return lambda tensor, number: _bundle_of(tensor, number)


@inlined
def _bundle_of(tensor: Tensor, number: int) -> Row:
    outer, _, inner = tensor.shape
    if bundles_span_inner(outer, inner):
        matrix, part = divmod(number, (inner + BUNDLE_ROWS - 1) // BUNDLE_ROWS)
        return bundle(tensor[matrix].T, part * BUNDLE_ROWS)
    part, matrix = divmod(number, inner)
    return bundle(tensor[:, :, matrix], part * BUNDLE_ROWS)


@Kernel
def softmax(task: Task, src: Tensor, dst: Tensor, rooms: Tensor, sharpness: Real) -> None:
    """`rooms` has a row or a bundle of scratch for each thread."""
    room = row(rooms[task.thread : task.thread + 1], 0)
    rows.softmax_through(row(src, task.number), room, row(dst, task.number), sharpness)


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
def losses(
    task: Task, src: Tensor, labels: Tensor, tops: Tensor, log_totals: Tensor, half_losses: Tensor
) -> None:
    """The results start as zeros, and stay so for an ignored row, whose label is negative."""
    label = row(labels, task.number)[0]
    if not in_any_row(label >= 0):
        return
    is_ignored = label < 0
    loss = rows.loss(row(src, task.number), where(is_ignored, 0, label), as_type_of(1, tops))
    row(tops, task.number)[0] = rows.zero_where(is_ignored, loss.top)
    row(log_totals, task.number)[0] = rows.zero_where(is_ignored, loss.log_total)
    row(half_losses, task.number)[0] = rows.zero_where(is_ignored, loss.half_loss)


@Kernel
def loss_gradient(
    task: Task,
    src: Tensor,
    out: Tensor,
    labels: Tensor,
    tops: Tensor,
    log_totals: Tensor,
    factors: Tensor,
) -> None:
    label = row(labels, task.number)[0]
    if not in_any_row(label >= 0):
        rows.fill_with_zeros(row(out, task.number))
        return
    top = row(tops, task.number)[0]
    shift = row(log_totals, task.number)[0]
    factor = as_type_of(row(factors, task.number)[0], top)
    rows.loss_gradient(row(src, task.number), row(out, task.number), label, top, shift, factor)


@Kernel
def loss_gradient_from_probabilities(
    task: Task, p: Tensor, out: Tensor, labels: Tensor, factors: Tensor, one: Real
) -> None:
    label = row(labels, task.number)[0]
    factor = as_type_of(row(factors, task.number)[0], one)
    rows.loss_gradient_from_probabilities(row(p, task.number), row(out, task.number), label, factor)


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
        term = as_type_of(terms[index], factor) * factor
        partial[index] = term if is_first else partial[index] + term


@Kernel
def store_total(task: Task, total: Row, dst: Row) -> None:
    values = _block(total, task.number)
    out = _block(dst, task.number)
    for index in range(out.size):
        out[index] = as_type_of(values[index], out)
