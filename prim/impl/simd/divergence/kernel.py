"""The divergences of q, the softmax of "src", from p, that of "target".

For nearly equal rows, a difference of two cross entropies is mostly rounding error. So for such
rows the kernel sums terms that are never negative. In that form, an error in either softmax's
denominator cancels to first order.
"""

import math
from typing import NamedTuple

from prim.codegen.rows.base import Rows, Step, Term
from prim.codegen.rows.kernel import row_kernel
from prim.codegen.rows.layout import Passes
from prim.codegen.rows.reductions import MAX, SUM
from prim.codegen.vector import maths
from prim.codegen.vector.value import Value, is_nan, maximum, muladd, where
from prim.desc.data_type import DataType
from prim.impl.simd.shared.loss_stages import reduction_factor
from prim.impl.simd.shared.normaliser import half_distance, narrowing, skip_ignored_rows, times

_CANCELS_BELOW = 0.1
"""A plain KL that is below this share of its terms has lost too many digits to cancellation."""
_LOWEST_LOG_RATIO = -80.0


class Options(NamedTuple):
    algorithm: str
    is_reduced: bool
    has_row_mask: bool
    writes_gradient: bool


def _passes(options: Options) -> Passes:
    return Passes(
        reductions=(2, 2, 2) if options.algorithm == "js" else (2, 3, 1),
        writes=options.writes_gradient,
        limits=options.has_row_mask,
        cost=4.0 if options.algorithm == "js" else 2.0,
        strip=1,
    )


class _Logits(NamedTuple):
    """One of the two tensors, with each row's maximum."""

    name: str
    row_max: Value
    inverse_temperature: Value

    def distance(self, at: Step) -> Value:
        return at.load(self.name) - at[self.row_max]

    def exponential(self, at: Step) -> Value:
        return maths.exp_nonpositive(self.distance(at), self.inverse_temperature)

    def log_ratio(self, other: "_Logits", at: Step) -> Value:
        """The logarithm of the ratio of their exponentials."""
        return (self.distance(at) - other.distance(at)) * self.inverse_temperature

    def half_distance(self, at: Step) -> Value:
        return half_distance(at.load(self.name), at[self.row_max] * 0.5)


class _Result(NamedTuple):
    divergence: Value
    gradient: Term
    """With respect to src / temperature."""


@row_kernel(_passes)
def divergence(rows: Rows, options: Options) -> None:
    if options.has_row_mask:
        indices = rows.load("indices", DataType.s32)
        skip_ignored_rows(rows, indices)
    inverse_temperature = 1.0 / rows.number("temperature")
    p_max, q_max = rows.reduce(lambda at: [at.load("target"), at.load("src")], [MAX, MAX])
    p = _Logits("target", p_max, inverse_temperature)
    q = _Logits("src", q_max, inverse_temperature)
    if options.algorithm == "js":
        result = _jensen_shannon(rows, p, q)
    elif options.algorithm == "kl":
        kl = _RelativeEntropy(rows, p, q)
        result = _Result(kl.value, kl.gradient_of_second)
    else:
        kl = _RelativeEntropy(rows, q, p)
        result = _Result(kl.value, kl.gradient_of_first)

    losses = maximum(0.0, result.divergence)
    if options.has_row_mask:
        losses = where(indices >= 0, losses, 0.0)
    rows.store("losses", losses * 0.5 if options.is_reduced else losses)
    if not options.writes_gradient:
        return
    incoming = rows.load("diff_loss") if "diff_loss" in rows.tensors else rows.full(1.0)
    scale = incoming * (reduction_factor(rows.frame, options.has_row_mask) * inverse_temperature)
    scale = where(is_nan(losses), losses, scale)  # NaN must reach even a class of probability 0

    def write(at: Step) -> None:
        at.store("diff_src", at.visible(result.gradient(at) * at[scale], 0.0), narrowing(rows))

    rows.each(write)


class _RelativeEntropy:
    """KL(first || second)."""

    def __init__(self, rows: Rows, first: _Logits, second: _Logits) -> None:
        self._first = first
        self._second = second

        def terms(at: Step) -> list[Value]:
            exponential = first.exponential(at)
            weighted = times(exponential, first.log_ratio(second, at))
            return [exponential, second.exponential(at), weighted]

        first_total, second_total, weighted_total = rows.reduce(terms, [SUM] * 3)
        self._first_scale = 1.0 / first_total
        self._second_scale = 1.0 / second_total
        self._shift = maths.log(first_total / second_total)
        plain = weighted_total * self._first_scale - self._shift
        is_accurate = (plain > (abs(self._shift) + 1.0) * _CANCELS_BELOW) & (plain < math.inf)
        (careful,) = rows.reduce(lambda at: [self._careful_term(at)], [SUM], only=~is_accurate)
        self.value = where(is_accurate, plain, careful)

    def _probabilities(self, at: Step) -> tuple[Value, Value]:
        return (
            self._first.exponential(at) * at[self._first_scale],
            self._second.exponential(at) * at[self._second_scale],
        )

    def _times_log_ratio(self, at: Step, a: Value, less: Value) -> Value:
        """a * (log_ratio - less), in an order that overflows only if the result does."""
        twice = self._first.inverse_temperature * 2.0
        half_difference = self._first.half_distance(at) - self._second.half_distance(at)
        return times(a, muladd(less, -1.0 / twice, half_difference)) * twice

    def _careful_term(self, at: Step) -> Value:
        """a log(a / b) - a + b."""
        a, b = self._probabilities(at)
        log_ratio = self._first.log_ratio(self._second, at) - at[self._shift]
        near = a * maths.exp_beyond_linear(-log_ratio)
        far = self._times_log_ratio(at, a, less=at[self._shift]) + (b - a)
        return where(abs(log_ratio) < 0.5, near, far)

    def gradient_of_second(self, at: Step) -> Value:
        a, b = self._probabilities(at)
        return b - a

    def gradient_of_first(self, at: Step) -> Value:
        a, _ = self._probabilities(at)
        return self._times_log_ratio(at, a, less=at[self._shift] + at[self.value])


class _Mixture(NamedTuple):
    """m = beta p + (1 - beta) q, divided by p or q: the leading one, whose term is larger."""

    p_leads: Value
    other_share: Value
    log_other: Value
    """The logarithm of `other`."""
    other: Value
    """The other side's probability over the leading one's."""
    m: Value
    log_m: Value

    @property
    def log_q_over_m(self) -> Value:
        return where(self.p_leads, self.log_other, 0.0) - self.log_m


def _mixture(rows: Rows, log_p_over_q: Value) -> _Mixture:
    beta = rows.frame.real("beta")
    p_leads = log_p_over_q > -rows.frame.real("log_odds")
    leading_share = where(p_leads, log_p_over_q.like(beta), 1.0 - beta)
    other_share = where(p_leads, log_p_over_q.like(1.0 - beta), beta)
    log_other = maximum(_LOWEST_LOG_RATIO, where(p_leads, -log_p_over_q, log_p_over_q))
    other = maths.exp_and_expm1(log_other)
    m = muladd(other_share, other.exp, leading_share)
    log_m = maths.log_of_both(m, other_share * other.expm1)
    return _Mixture(p_leads, other_share, log_other, other.exp, m, log_m)


def _jensen_shannon(rows: Rows, p: _Logits, q: _Logits) -> _Result:
    p_total, q_total = rows.reduce(lambda at: [p.exponential(at), q.exponential(at)], [SUM, SUM])
    p_scale = 1.0 / p_total
    q_scale = 1.0 / q_total
    shift = maths.log(p_total / q_total)

    def terms(at: Step) -> list[Value]:
        mix = _mixture(rows, p.log_ratio(q, at) - at[shift])
        q_here = q.exponential(at) * at[q_scale]
        leading = where(mix.p_leads, p.exponential(at) * at[p_scale], q_here)
        relative = muladd(mix.other_share * mix.other, mix.log_other, -mix.m * mix.log_m)
        return [times(leading, relative), times(q_here, mix.log_q_over_m)]

    value, mean = rows.reduce(terms, [SUM, SUM])
    scale = q_scale * (1.0 - rows.frame.real("beta"))

    def gradient(at: Step) -> Value:
        mix = _mixture(rows, p.log_ratio(q, at) - at[shift])
        return times(q.exponential(at), mix.log_q_over_m - at[mean]) * at[scale]

    return _Result(where(is_nan(shift), shift, value), gradient)
