"""Runs the row functions over whole row-major tensors, on one thread or several.

A tensor arrives as (outer, axis, inner). So does a value for each row, such as a label, with an
axis of size 1.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import prange
from numba.extending import overload

from prim.codegen.numba.bundles import bundle
from prim.codegen.numba.scalars import (
    as_type_of,
    enter_default_float_mode,
    in_any_row,
    restore_float_mode,
    where,
)
from prim.codegen.numba.threads import prange_threads
from prim.impl.njit import rows
from prim.impl.njit.rows import Real
from prim.impl.njit.walk import Row, Task, inlined, named_after, row_of, share_of, stack_of, walkers

Tensor = np.ndarray


class Kernel:
    """Calls `body(thread, threads, *arguments)` on each thread.

    The arguments are arrays and numbers, since `prange` takes no tuple within a tuple.
    Numba's disk cache is left out: processes that race on it may load the wrong variant.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        compiled_body = inlined(body)

        @numba.njit(nogil=True, _nrt=False)
        def run(thread: int, threads: int, arguments: tuple[Any, ...]) -> None:
            mode = enter_default_float_mode()  # each thread has a mode of its own
            compiled_body(thread, threads, *arguments)
            restore_float_mode(mode)

        @numba.njit(nogil=True, parallel=True)
        def run_in_parallel(threads: int, arguments: tuple[Any, ...]) -> None:
            for thread in prange(threads):
                run(np.int64(thread), threads, arguments)

        self._run = run
        self._run_in_parallel = run_in_parallel

    def __call__(self, threads: int, *arguments: Any) -> None:
        if threads > 1:
            with prange_threads(threads) as granted:
                if granted > 1:
                    self._run_in_parallel(granted, arguments)
                    return
        self._run(0, 1, arguments)


class RowKernel:
    """Calls `body(task, *arguments)` for the rows of the first argument, by either walk."""

    def __init__(self, body: Callable[..., None]) -> None:
        self.along, self.across = map(self._kernel, walkers(body))

    @staticmethod
    def _kernel(walk: Any) -> Kernel:
        @Kernel
        def run(thread: int, threads: int, *arguments: Any) -> None:
            walk(stack_of(arguments[0], arguments[0], 1), thread, threads, arguments)

        return run


def own_scratch(scratch: Tensor, thread: int) -> Row:
    """A thread's row of (threads, axis), or its bundle of (threads, axis, lanes)."""
    raise NotImplementedError("only for @njit code")


@overload(own_scratch, inline="always", jit_options={"_nrt": True}, strict=False)
def _(scratch: Any, thread: Any) -> Any:
    if scratch.ndim == 2:
        return lambda scratch, thread: scratch[thread]
    return lambda scratch, thread: bundle(scratch[thread].T, 0)


@RowKernel
def softmax(
    task: Task, src: Tensor, dst: Tensor, scratch: Tensor, inverse_temperature: Real
) -> None:
    exponentials = own_scratch(scratch, task.thread)
    rows.softmax_through(row_of(src, task), exponentials, row_of(dst, task), inverse_temperature)


@RowKernel
def log_softmax(task: Task, src: Tensor, dst: Tensor, inverse_temperature: Real) -> None:
    rows.log_softmax(row_of(src, task), row_of(dst, task), inverse_temperature)


def _backward(of_row: Callable[..., None]) -> RowKernel:
    def body(task: Task, y: Tensor, grad: Tensor, out: Tensor, inverse_temperature: Real) -> None:
        of_row(row_of(y, task), row_of(grad, task), row_of(out, task), inverse_temperature)

    return RowKernel(named_after(of_row, body))


softmax_backward = _backward(rows.softmax_backward)
log_softmax_backward = _backward(rows.log_softmax_backward)


@RowKernel
def losses(
    task: Task,
    src: Tensor,
    labels: Tensor,
    row_maxima: Tensor,
    log_totals: Tensor,
    half_losses: Tensor,
) -> None:
    """The results start as zeros, and stay so for an ignored row, whose label is negative."""
    label = row_of(labels, task)[0]
    if not in_any_row(label >= 0):
        return
    is_ignored = label < 0
    loss = rows.loss(row_of(src, task), where(is_ignored, 0, label), as_type_of(1, row_maxima))
    row_of(row_maxima, task)[0] = rows.zero_where(is_ignored, loss.row_max)
    row_of(log_totals, task)[0] = rows.zero_where(is_ignored, loss.log_total)
    row_of(half_losses, task)[0] = rows.zero_where(is_ignored, loss.half_loss)


@RowKernel
def loss_gradient(
    task: Task,
    src: Tensor,
    out: Tensor,
    labels: Tensor,
    row_maxima: Tensor,
    log_totals: Tensor,
    factors: Tensor,
) -> None:
    label = row_of(labels, task)[0]
    if not in_any_row(label >= 0):
        rows.fill_with_zeros(row_of(out, task))
        return
    row_max = row_of(row_maxima, task)[0]
    shift = row_of(log_totals, task)[0]
    factor = as_type_of(row_of(factors, task)[0], row_max)
    rows.loss_gradient(row_of(src, task), row_of(out, task), label, row_max, shift, factor)


@RowKernel
def loss_gradient_from_probabilities(
    task: Task, p: Tensor, out: Tensor, labels: Tensor, factors: Tensor, one: Real
) -> None:
    label = row_of(labels, task)[0]
    factor = as_type_of(row_of(factors, task)[0], one)
    rows.loss_gradient_from_probabilities(row_of(p, task), row_of(out, task), label, factor)


@numba.njit(inline="always")
def _own_part(array: Row, thread: int, threads: int) -> Row:
    share = share_of(array.size, thread, threads)
    return array[share.start : share.stop]


@Kernel
def add_scaled(
    thread: int, threads: int, total: Row, source: Row, scale: float, is_first: bool
) -> None:
    """No FMA, so that the bits are those of every other implementation."""
    partial = _own_part(total, thread, threads)
    terms = _own_part(source, thread, threads)
    factor = total.dtype.type(scale)
    for index in range(terms.size):
        term = as_type_of(terms[index], factor) * factor
        partial[index] = term if is_first else partial[index] + term


@Kernel
def store_total(thread: int, threads: int, total: Row, dst: Row) -> None:
    values = _own_part(total, thread, threads)
    out = _own_part(dst, thread, threads)
    for index in range(out.size):
        out[index] = as_type_of(values[index], out)
