"""Lazy softmax, log_softmax and logsumexp.

When the axis is split, each chunk reports its maximum and the log of its sum. They are kept as two
numbers, because adding them would lose digits. A softmax over the chunks then gives each chunk's
share of the row.
"""

import functools
import math
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

import prim
from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.desc.layout.strides import without_axes
from prim.desc.ops.row_options import TEMPERATURE
from prim.functions.arguments import as_floats, is_per_row, per_row
from prim.functions.axes import Axis, axes_of
from prim.interop.dask.blocks import blockwise, lazy, one_per_block, sample


def softmax(
    x: Any,
    axis: Axis = -1,
    *,
    temperature: Any = 1.0,
    mask: Any = None,
    causal: bool = False,
    masked_rows: str = "nan",
    dtype: Any = None,
) -> Any:
    """`prim.softmax`, with its arguments but `out`, as a lazy array with x's chunks.

    Bad options raise InvalidArguments at once. With a temperature for each row, the axis is
    first rechunked into one piece.
    """
    return _normalise(prim.softmax, x, axis, temperature, mask, causal, masked_rows, dtype)


def log_softmax(
    x: Any,
    axis: Axis = -1,
    *,
    temperature: Any = 1.0,
    mask: Any = None,
    causal: bool = False,
    masked_rows: str = "nan",
    dtype: Any = None,
) -> Any:
    """`prim.log_softmax`, with its arguments but `out`, as a lazy array with x's chunks.

    Bad options raise InvalidArguments at once. With a temperature for each row, the axis is
    first rechunked into one piece.
    """
    return _normalise(prim.log_softmax, x, axis, temperature, mask, causal, masked_rows, dtype)


def logsumexp(
    x: Any, axis: Axis = -1, *, keepdims: bool = False, temperature: float = 1.0, mask: Any = None
) -> Any:
    """`prim.logsumexp`, with its arguments but `out`, as a lazy array.

    Bad options raise InvalidArguments at once.
    """
    x = lazy("x", x)
    mask = None if mask is None else _spread(lazy("mask", mask), x)
    masking: dict[str, Any] = {"mask": None if mask is None else sample(mask)}
    real = prim.logsumexp(
        sample(x), axis, keepdims=keepdims, temperature=temperature, **masking
    ).dtype
    axes = axes_of(axis, x.ndim)
    x, temperature = _masked(x, mask, checks.real("temperature", temperature), real)
    if _is_split(x, axes):
        merge = functools.partial(_merged_logsumexp, real=real, temperature=temperature)
        parts = _statistics(x, axes, temperature, real)
    else:
        merge = functools.partial(prim.logsumexp, keepdims=True, temperature=temperature)
        parts = x
    result = blockwise(merge, parts, axis=axes, result=real, chunks=one_per_block(parts, axes))
    return result if keepdims else result.squeeze(axes)


def _is_split(x: Any, axes: tuple[int, ...]) -> bool:
    return any(x.numblocks[axis] > 1 for axis in axes)


def _normalise(
    function: Any,
    x: Any,
    axis: Axis,
    temperature: Any,
    mask: Any,
    causal: bool,
    masked_rows: str,
    dtype: Any,
) -> Any:
    x = lazy("x", x)
    mask = None if mask is None else _spread(lazy("mask", mask), x)
    number = 1.0 if is_per_row(temperature) else checks.real("temperature", temperature)
    masking = {"mask": None if mask is None else sample(mask), "causal": causal}
    result = function(
        sample(x), axis, temperature=number, masked_rows=masked_rows, dtype=dtype, **masking
    ).dtype
    wide = np.float64 in (result, as_floats("x", sample(x)).dtype)
    axes = axes_of(axis, x.ndim)
    real = np.dtype(np.float64 if wide else np.float32)
    if causal:
        visible = _visible(x)
        x = blockwise(_kept, x, visible, result=real, real=real)
        if mask is not None:  # what is hidden has no effect, even a NaN in the mask
            mask = da.where(visible, mask, np.zeros((), mask.dtype))
    whole = functools.partial(function, axis=axes, masked_rows=masked_rows, dtype=result)
    if is_per_row(temperature):
        return _with_row_temperature(whole, x, axes, temperature, mask, result)
    x, temperature = _masked(x, mask, number, real)
    if not _is_split(x, axes):
        return blockwise(whole, x, result=result, temperature=temperature)
    options = {"using": function, "axis": axes, "temperature": temperature}
    statistics = _statistics(x, axes, temperature, real)
    shares = blockwise(_shares, statistics, result=np.float64, masked_rows=masked_rows, **options)
    shares = shares.rechunk(one_per_block(x, axes))
    scale = functools.partial(_scaled, real=real, result=result, **options)
    return blockwise(scale, x, shares, result=result, chunks=x.chunks)


def _visible(x: Any) -> Any:
    """What a causal mask keeps."""
    rows, cols = (1, *x.shape)[-2:]
    lead = da.arange(cols, chunks=x.chunks[-1:])
    if x.ndim > 1:
        lead = lead - da.arange(rows, chunks=x.chunks[-2:-1])[:, None]
    return _spread(lead <= cols - rows, x)


class _Logits(NamedTuple):
    """z = x / temperature."""

    x: Any
    temperature: float


def _masked(x: Any, mask: Any, temperature: float, real: np.dtype) -> _Logits:
    if mask is None:
        return _Logits(x, temperature)
    if mask.dtype == bool:
        return _Logits(blockwise(_kept, x, mask, result=real, real=real), temperature)
    # The sum is scaled down by a power of two, so that it cannot overflow.
    rescale = math.ldexp(1.0, min(math.frexp(temperature)[1] - 2, -1))
    scales = rescale / temperature, rescale
    return _Logits(blockwise(_added, x, mask, result=real, real=real, scales=scales), rescale)


def _with_row_temperature(
    function: Any, x: Any, axes: tuple[int, ...], temperature: Any, mask: Any, result: np.dtype
) -> Any:
    """The axis is rechunked into one piece, so each block holds whole rows."""
    temperatures = lazy("temperature", temperature)
    row_dims = without_axes(x.shape, axes)
    per_row(TEMPERATURE, np.broadcast_to(sample(temperatures), temperatures.shape), row_dims)
    x = x.rechunk(dict.fromkeys(axes, -1))
    temperatures = da.expand_dims(temperatures, axes).rechunk(one_per_block(x, axes))
    masks = [] if mask is None else [mask.rechunk(x.chunks)]
    on_block = functools.partial(_at_row_temperatures, function=function, axes=axes)
    return blockwise(on_block, x, temperatures, *masks, result=result, chunks=x.chunks)


def _at_row_temperatures(
    x: np.ndarray,
    temperatures: np.ndarray,
    mask: Any = None,
    *,
    function: Any,
    axes: Any,
    block_info: Any = None,
) -> np.ndarray:
    of_rows = temperatures.squeeze(axes)
    starts = [start for start, _ in block_info[0]["array-location"]]
    TEMPERATURE.check_rows(of_rows, origin=np.delete(starts, axes))
    return function(x, temperature=of_rows[()], mask=mask)


def _spread(mask: Any, x: Any) -> Any:
    """The mask in x's chunks. Each block is a broadcast view."""
    pairs = list(zip(mask.shape[::-1], x.shape[::-1], x.chunks[::-1], strict=False))
    if mask.ndim > x.ndim or any(own not in (1, size) for own, size, _ in pairs):
        raise InvalidArguments(f"mask: expected dims that broadcast to {x.shape}, got {mask.shape}")
    aligned = mask.rechunk(tuple(c if own == size else (1,) for own, size, c in pairs)[::-1])
    return da.broadcast_to(aligned, x.shape, chunks=x.chunks)


def _kept(x: np.ndarray, mask: np.ndarray, real: np.dtype) -> np.ndarray:
    return np.where(mask, prim.convert(x, real), real.type(-np.inf))


def _added(x: np.ndarray, mask: np.ndarray, real: np.dtype, scales: Any) -> np.ndarray:
    return prim.scaled_sum([prim.convert(x, real), prim.convert(mask, real)], scales)


def _statistics(x: Any, axes: tuple[int, ...], temperature: float, real: np.dtype) -> Any:
    """Each chunk's maximum and log-sum as one complex number, with a row's in one block."""
    options = {"axis": axes, "temperature": temperature, "real": real}
    chunks = one_per_block(x, axes)
    parts = blockwise(_chunk_statistics, x, result=np.complex128, chunks=chunks, **options)
    return parts.rechunk(dict.fromkeys(axes, -1))


def _chunk_statistics(x: np.ndarray, axis: Any, temperature: float, real: np.dtype) -> np.ndarray:
    x = x if x.dtype == real else prim.convert(x, real)
    log_p = prim.log_softmax(x, axis, temperature=temperature, masked_rows="zero")
    statistics = x.max(axis, keepdims=True, initial=-np.inf).astype(np.complex128)
    statistics.imag = -log_p.max(axis, keepdims=True, initial=-np.inf)
    return statistics


@np.errstate(invalid="ignore", over="ignore")
def _log_masses(statistics: np.ndarray, axis: Any, temperature: float) -> tuple[Any, Any]:
    """Each row's maximum, and each chunk's log-sum relative to that."""
    chunk_maxima = statistics.real
    row_max = chunk_maxima.max(axis, keepdims=True)
    # Halved, because the whole difference may overflow.
    distances = (chunk_maxima / 2 - row_max / 2) / temperature * 2
    return row_max, np.where(chunk_maxima == -np.inf, -np.inf, distances + statistics.imag)


def _shares(
    statistics: np.ndarray, using: Any, axis: Any, temperature: float, **options: Any
) -> Any:
    return using(_log_masses(statistics, axis, temperature)[1], axis, **options)


@np.errstate(over="ignore")
def _merged_logsumexp(
    statistics: np.ndarray, axis: Any, real: np.dtype, temperature: float
) -> np.ndarray:
    row_max, masses = _log_masses(statistics, axis, temperature)
    finite = row_max / temperature + prim.logsumexp(masses, axis, keepdims=True)
    return np.where(np.isinf(row_max), row_max, finite).astype(real)


@np.errstate(over="ignore")
def _scaled(
    x: np.ndarray, share: np.ndarray, using: Any, real: np.dtype, result: np.dtype, **options: Any
) -> np.ndarray:
    values = using(x, masked_rows="zero", dtype=real, **options)
    combine = np.multiply if using is prim.softmax else np.add
    combine(values, share.astype(real), out=values)
    return values if result == real else prim.convert(values, result)
