"""Softmax, log_softmax and their backward passes."""

import math
from typing import NamedTuple

from prim.codegen.programs.post_ops import PostStep
from prim.codegen.rows.base import Rows, Step, Term
from prim.codegen.rows.kernel import row_kernel
from prim.codegen.rows.layout import WIDE, Passes
from prim.codegen.rows.reductions import SUM
from prim.codegen.vector.convert import Narrowing
from prim.codegen.vector.maths import exp
from prim.codegen.vector.value import Value, muladd, where
from prim.desc.data_type import DataType
from prim.impl.simd.shared.logits import Logits, limit_to_diagonal, mask_type
from prim.impl.simd.shared.normaliser import Normaliser, half_distance, narrowing
from prim.impl.simd.softmax import post_ops


class ForwardOptions(NamedTuple):
    is_log: bool
    is_causal: bool
    post_steps: tuple[PostStep, ...]


def _forward_passes(options: ForwardOptions) -> Passes:
    limits = options.is_causal
    if options.is_log:
        return Passes(reductions=(1, 2), limits=limits)
    # A post-op's operand may be dst itself, which must then survive until the last pass.
    keep_in = "" if options.post_steps else "dst"
    return Passes(reductions=(1, 1), kept=1, keep_in=keep_in, limits=limits, widens=bool(keep_in))


@row_kernel(_forward_passes)
def forward(rows: Rows, options: ForwardOptions) -> None:
    logits = Logits(rows)
    row_max = rows.max(logits)
    # A fully masked row may have to give zeros. If it hides a NaN, that still reaches the sum.
    gives_zeros = row_max == where(rows.frame.integer("zero_masked_rows") != 0, -math.inf, math.nan)
    row_max = where(gives_zeros, 0.0, row_max)
    stored_as = None if options.post_steps else rows.tensors["dst"].data_type

    def exponential(at: Step) -> Value:
        return logits.exponential(at, logits(at) - at[row_max], stored_as)

    if options.is_log:
        result = _log_probabilities(rows, logits, row_max, exponential, gives_zeros)
    else:
        result = _probabilities(rows, exponential, gives_zeros)
    finish = post_ops.chain(rows, options.post_steps)
    rounding = Narrowing.MAY_FLUSH
    if not options.post_steps:
        rounding = narrowing(rows, estimate=not options.is_log)
    rows.each(lambda at: at.store("dst", finish(at, result(at)), rounding))


def _probabilities(rows: Rows, exponential: Term, gives_zeros: Value) -> Term:
    kept = rows.cached(exponential)
    total = rows.sum(kept)
    scale = 1.0 / where(gives_zeros & (total == 0.0), 1.0, total)
    return lambda at: at.visible(kept(at), 0.0) * at[scale]


def _log_probabilities(
    rows: Rows, logits: Logits, row_max: Value, exponential: Term, gives_zeros: Value
) -> Term:
    def terms(at: Step) -> Normaliser:
        return Normaliser.terms(logits(at) - at[row_max], exponential(at))

    normaliser = Normaliser(*rows.reduce(terms, [SUM, SUM]))
    shift = where(gives_zeros | (normaliser.total != 0.0), -normaliser.log(), math.nan)
    half_max = row_max * 0.5

    def result(at: Step) -> Value:
        half = at.visible(half_distance(logits(at), at[half_max]), -math.inf)
        return muladd(half, logits.scale(at) * 2.0, at[shift])

    return result


class BackwardOptions(NamedTuple):
    is_log: bool
    is_causal: bool


def _backward_passes(options: BackwardOptions) -> Passes:
    passes = Passes(reductions=(1,), limits=options.is_causal)
    return passes if options.is_log else passes._replace(cost=0.5, strip=WIDE)


@row_kernel(_backward_passes)
def backward(rows: Rows, options: BackwardOptions) -> None:
    """It works on half the gradient, so that no difference of two floats overflows."""
    if options.is_causal:
        limit_to_diagonal(rows)

    def unless_dropped(at: Step, x: Value) -> Value:
        if mask_type(rows) is DataType.bool:
            x = where(at.is_true("mask"), x, 0.0)
        elif mask_type(rows):
            x = where(at.load("mask") == -math.inf, 0.0, x)
        return at.visible(x, 0.0)

    def term(at: Step) -> Value:
        return unless_dropped(at, at.load("diff_dst") * (0.5 if options.is_log else at.load("dst")))

    half_correction = rows.sum(term) * (-1.0 if options.is_log else -0.5)
    scale = 2.0 / rows.number("temperature")

    def write(at: Step) -> None:
        y = at.load("dst")
        gradient = at.load("diff_dst")
        if options.is_log:
            half = muladd(exp(y), at[half_correction], gradient * 0.5)
        else:
            half = y * muladd(gradient, 0.5, at[half_correction])
        at.store("diff_src", unless_dropped(at, half * scale), narrowing(rows))

    rows.each(write)
