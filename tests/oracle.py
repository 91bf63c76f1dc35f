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
    x,
    labels,
    axis=-1,
    weight=None,
    reduction="mean",
    ignore_index=-100,
    label_smoothing=0.0,
    softcap=None,
    temperature=1.0,
    z_loss=0.0,
):
    """The loss and the gradient of its sum, row by row."""
    z = np.moveaxis(wide(x), axis, -1)
    slope = np.full(z.shape, 1 / temperature)
    if softcap:
        slope *= 1 - np.tanh(z / softcap) ** 2
        z = np.where(z == -np.inf, z, softcap * np.tanh(z / softcap))
    z = z / temperature
    log_p = log_softmax(z)
    classes = log_p.shape[-1]
    weight = np.ones(classes) if weight is None else wide(weight)
    losses, gradient, divisor = np.zeros(log_p.shape[:-1]), np.zeros(log_p.shape), 0.0
    penalties, pull, count = np.zeros_like(losses), np.zeros_like(gradient), 0
    for row in np.ndindex(losses.shape):
        if labels.dtype.kind not in "iu":
            target, share = np.moveaxis(wide(labels), axis, -1)[row], 1
        elif labels[row] == ignore_index:
            continue
        else:
            target, share = np.arange(classes) == labels[row], weight[labels[row]]
        target = weight * (target * (1 - label_smoothing) + label_smoothing / classes)
        losses[row] = -target[target != 0] @ log_p[row][target != 0]
        gradient[row] = np.exp(log_p[row]) * target.sum() - target
        if z_loss:
            penalties[row] = z_loss * scipy.special.logsumexp(z[row]) ** 2
            pull[row] = 2 * z_loss * scipy.special.logsumexp(z[row]) * np.exp(log_p[row])
        divisor += share
        count += 1
    if reduction != "mean":
        divisor = count = 1
    losses = losses / divisor + penalties / count
    gradient = (gradient / divisor + pull / count) * slope
    return losses if reduction == "none" else losses.sum(), np.moveaxis(gradient, -1, axis)


def _precise_softmax(x, axis, temperature):
    z = wide(x).astype(np.longdouble) / temperature
    exponentials = np.exp(z - z.max(axis, keepdims=True))
    return exponentials / exponentials.sum(axis, keepdims=True)


@np.errstate(all="ignore")
def _times_log(p, ratio):
    return np.where(p == 0, 0, p * np.log(ratio))


def _through_softmax(q, q_times_slope, axis, temperature):
    return wide((q_times_slope - q * q_times_slope.sum(axis, keepdims=True)) / temperature)


def entropy(x, axis=-1, temperature=1.0):
    """Each row's entropy, and its gradient."""
    p = _precise_softmax(x, axis, temperature)
    terms = -_times_log(p, p)
    return wide(terms.sum(axis)), _through_softmax(p, terms, axis, temperature)


@np.errstate(all="ignore")
def divergence(x, target, kind="kl", beta=0.5, axis=-1, temperature=1.0):
    """Each row's divergence, and its gradient."""
    q, p = (_precise_softmax(each, axis, temperature) for each in (x, target))
    if kind == "kl":
        return wide(_times_log(p, p / q).sum(axis)), wide((q - p) / temperature)
    if kind == "reverse_kl":
        terms = of_q = _times_log(q, q / p)
    else:
        m = beta * p + (1 - beta) * q
        of_q = (1 - beta) * _times_log(q, q / m)
        terms = beta * _times_log(p, p / m) + of_q
    return wide(terms.sum(axis)), _through_softmax(q, of_q, axis, temperature)
