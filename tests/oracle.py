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


class Attention:
    """The whole score matrix. `kept` is the dropout's mask, already divided by its chance."""

    @np.errstate(all="ignore")
    def __init__(
        self,
        query,
        key,
        value,
        *,
        scale=None,
        mask=None,
        causal=False,
        window=None,
        query_offset=None,
        key_lengths=None,
        softcap=None,
        sinks=None,
        kept=1.0,
    ):
        self.shapes = [np.shape(each) for each in (query, key, value, mask, sinks)]
        q, k, v = (wide(x)[None] if np.ndim(x) == 2 else wide(x) for x in (query, key, value))
        self.group = q.shape[-3] // k.shape[-3]
        queries, keys = q.shape[-2], k.shape[-2]
        n = np.asarray(keys if key_lengths is None else key_lengths)[..., None, None, None]
        j = np.arange(keys)
        k, v = (np.where(j[:, None] < n, np.repeat(x, self.group, -3), 0) for x in (k, v))
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        scores = scale * q @ k.swapaxes(-1, -2)
        self.slope = scale
        if softcap:
            self.slope = scale / np.cosh(scores / softcap) ** 2
            scores = softcap * np.tanh(scores / softcap)
        p = np.arange(queries)[:, None] + (n - queries if query_offset is None else query_offset)
        left, right = (np.inf if side is None else side for side in window or (None, None))
        visible = (j < n) & (j >= p - left) & (j <= p + (0 if causal else right))
        if mask is not None and mask.dtype == bool:
            visible = visible & mask
        elif mask is not None:
            scores = scores + wide(mask)
        sink = np.full(1, -np.inf) if sinks is None else wide(sinks)
        sink = np.broadcast_to(sink.reshape(-1, 1, 1), (*scores.shape[:-1], 1))
        logits = np.concatenate([np.where(visible, scores, -np.inf), sink], -1)
        is_empty = (logits == -np.inf).all(-1, keepdims=True)
        shares = np.where(is_empty, 0, softmax(logits))
        self.probabilities, self.of_sink = shares[..., :-1], shares[..., -1:]
        self.q, self.k, self.v, self.kept = q, k, v, kept
        rows = np.shape(query)[:-1]
        self.dst = ((self.probabilities * kept) @ v).reshape(*rows, -1)
        self.logsumexp = scipy.special.logsumexp(logits, -1).reshape(rows)

    def gradients(self, diff_dst):
        """Of the query, key, value, mask and sinks."""
        p = self.probabilities
        diff_dst = wide(diff_dst).reshape(*p.shape[:-1], -1)
        of_p = diff_dst @ self.v.swapaxes(-1, -2) * self.kept
        mean = (p * of_p).sum(-1, keepdims=True)
        of_scores = p * (of_p - mean)
        of_products = of_scores * self.slope
        of_kv = of_products.swapaxes(-1, -2) @ self.q, (p * self.kept).swapaxes(-1, -2) @ diff_dst
        by_group = [x.reshape(*x.shape[:-3], -1, self.group, *x.shape[-2:]).sum(-3) for x in of_kv]
        whole = of_products @ self.k, *by_group, of_scores, -(self.of_sink * mean).sum((-1, -2))
        return [_sum_to(x, shape) for x, shape in zip(whole, self.shapes, strict=True)]


def _sum_to(x, shape):
    padded = (1,) * (x.ndim - len(shape)) + shape
    return x.sum(tuple(dim for dim, n in enumerate(padded) if n == 1)).reshape(shape)
