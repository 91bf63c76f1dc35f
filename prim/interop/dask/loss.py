"""Lazy cross entropy."""

from typing import Any

import dask.array as da
import numpy as np

import prim
from prim.desc.errors import InvalidArguments
from prim.desc.layout.strides import without_axis
from prim.desc.ops.labels import (
    DEFAULT_IGNORE_INDEX,
    check_labels,
    checked_ignore_index,
    checked_label_smoothing,
    checked_reduction,
    checked_softcap,
    checked_z_loss,
    class_axis,
    warn_if_nothing_to_ignore,
)
from prim.desc.ops.loss import soft_capped
from prim.desc.ops.softmax import checked_temperature
from prim.functions.arguments import as_floats
from prim.interop.dask.activations import log_softmax, logsumexp
from prim.interop.dask.blocks import blockwise, lazy, one_per_block, sample


def cross_entropy(
    logits: Any,
    labels: Any,
    *,
    axis: int | None = None,
    weight: Any = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    z_loss: float = 0.0,
) -> Any:
    """`prim.cross_entropy`, with its arguments, as a lazy array.

    Bad options raise InvalidArguments at once, and a label out of range when it is computed.
    """
    logits = lazy("logits", logits)
    labels = lazy("labels", labels)
    axis = class_axis(axis, logits.ndim)
    is_soft = labels.dtype.kind not in "iub"
    classes = logits.shape[axis]
    rows = without_axis(logits.shape, axis)
    if labels.shape != (expected := logits.shape if is_soft else rows):
        raise InvalidArguments(f"labels: expected dims {expected}, got {labels.shape}")
    weights = None if weight is None else as_floats("weight", weight).astype(np.float64)
    if weights is not None and weights.shape != (classes,):
        raise InvalidArguments(f"weight: expected dims {(classes,)}, got {weights.shape}")
    reduction = checked_reduction(reduction)
    ignore_index = checked_ignore_index(ignore_index)
    label_smoothing = checked_label_smoothing(label_smoothing)
    softcap = checked_softcap(softcap)
    temperature = checked_temperature(temperature)
    z_loss = checked_z_loss(z_loss)
    if is_soft:
        warn_if_nothing_to_ignore(ignore_index, stacklevel=2)
        ignore_index = DEFAULT_IGNORE_INDEX
    real = prim.cross_entropy(sample(logits), sample(labels), axis=axis).dtype

    logits = da.moveaxis(logits, axis, -1)
    if is_soft:
        labels = da.moveaxis(labels, axis, -1).rechunk(logits.chunks)
    else:
        labels = labels[..., None].rechunk((*logits.chunks[:-1], 1))
        labels = blockwise(_checked, labels, result=np.int64, classes=classes, ignored=ignore_index)
    options: dict[str, Any] = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    options |= {"weight": weights, "chunks": one_per_block(logits, (logits.ndim - 1,))}
    capped = logits
    if softcap:
        capped = blockwise(_capped, logits, result=real, softcap=softcap, real=real)
    if logits.numblocks[-1] == 1:
        options |= {"softcap": softcap, "temperature": temperature}
        terms = blockwise(_whole_rows, logits, labels, result=np.float64, **options)
    else:
        log_p = log_softmax(capped, temperature=temperature, dtype=real)
        terms = blockwise(_partial_rows, log_p, labels, result=np.float64, **options)
    counted = da.ones(rows, dtype=bool) if is_soft else labels[..., 0] != ignore_index
    row_weights = counted
    if weights is not None and not is_soft:
        row_weights = blockwise(
            _row_weights, labels, result=np.float64, weight=weights, ignored=ignore_index
        )
    loss = _reduced(terms.sum(-1), reduction, row_weights)
    if z_loss:
        squares = logsumexp(capped, temperature=temperature).astype(np.float64) ** 2
        loss = loss + _reduced(da.where(counted, z_loss * squares, 0), reduction, counted)
    return loss.astype(real)


def _reduced(losses: Any, reduction: str, row_weights: Any) -> Any:
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return blockwise(_mean, losses.sum(), row_weights.sum(), result=np.float64)


def _capped(logits: np.ndarray, softcap: float, real: np.dtype) -> np.ndarray:
    return soft_capped(logits.astype(np.float64), softcap).astype(real)


def _checked(labels: np.ndarray, classes: int, ignored: int, block_info: Any = None) -> np.ndarray:
    origin = [start for start, _ in block_info[0]["array-location"][:-1]]
    check_labels(labels[..., 0], classes, ignored, origin)
    return labels.astype(np.int64)


def _whole_rows(logits: np.ndarray, labels: np.ndarray, **options: Any) -> np.ndarray:
    labels = labels[..., 0] if labels.dtype == np.int64 else labels
    losses = prim.cross_entropy(logits, labels, axis=-1, reduction="none", **options)
    return losses[..., None].astype(np.float64)


@np.errstate(invalid="ignore")
def _partial_rows(
    log_p: np.ndarray,
    labels: np.ndarray,
    weight: np.ndarray | None,
    ignore_index: int,
    label_smoothing: float,
    block_info: Any = None,
) -> np.ndarray:
    """What this chunk's classes add to each row's loss."""
    own = np.arange(*block_info[0]["array-location"][-1])
    is_index = labels.dtype == np.int64
    targets = (labels == own if is_index else labels).astype(log_p.dtype) * (1 - label_smoothing)
    targets += label_smoothing / block_info[0]["shape"][-1]
    if weight is not None:
        targets *= weight[own]
    terms = np.where((targets == 0) & (log_p == -np.inf), 0, targets * log_p)
    losses = -terms.sum(-1, keepdims=True, dtype=np.float64)
    return np.where(labels == ignore_index, 0, losses) if is_index else losses


def _row_weights(labels: np.ndarray, weight: np.ndarray, ignored: int) -> np.ndarray:
    return (labels != ignored) * weight.take(labels, mode="clip")


def _mean(total: Any, divisor: Any) -> np.ndarray:
    return np.asarray(total / divisor if divisor else 0.0)
