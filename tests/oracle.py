"""The right answers in float64, from SciPy and from the definitions. Nothing here uses prim."""

import numpy as np
import scipy.special
from helpers import wide


@np.errstate(all="ignore")
def log_softmax(x, axis=-1):
    shifted = (wide(x) - wide(x).max(axis, keepdims=True)).astype(np.longdouble)
    return wide(shifted - scipy.special.logsumexp(shifted, axis, keepdims=True))


def softmax(x, axis=-1):
    return scipy.special.softmax(wide(x), axis)


def softmax_backward(y, gradient, axis=-1, algorithm="softmax"):
    y, gradient = wide(y), wide(gradient)
    if algorithm == "softmax":
        return y * (gradient - (gradient * y).sum(axis, keepdims=True))
    return gradient - np.exp(y) * gradient.sum(axis, keepdims=True)


def cross_entropy(
    x, labels, axis=-1, weight=None, reduction="mean", ignore_index=-100, label_smoothing=0.0
):
    """The loss and the gradient of its sum, row by row."""
    log_p = np.moveaxis(log_softmax(x, axis), axis, -1)
    classes = log_p.shape[-1]
    weight = np.ones(classes) if weight is None else wide(weight)
    losses, gradient, divisor = np.zeros(log_p.shape[:-1]), np.zeros(log_p.shape), 0.0
    for row in np.ndindex(losses.shape):
        if labels.dtype.kind not in "iu":
            target, share = np.moveaxis(wide(labels), axis, -1)[row], 1
        elif labels[row] == ignore_index:
            continue
        else:
            target, share = np.arange(classes) == labels[row], weight[labels[row]]
        target = weight * (target * (1 - label_smoothing) + label_smoothing / classes)
        losses[row] = -target @ log_p[row]
        gradient[row] = np.exp(log_p[row]) * target.sum() - target
        divisor += share
    divisor = divisor if reduction == "mean" else 1
    loss = losses if reduction == "none" else losses.sum() / divisor
    return loss, np.moveaxis(gradient, -1, axis) / divisor
