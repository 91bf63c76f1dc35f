"""Softmax, log_softmax, their backward passes, and logsumexp."""

import math

from prim.impl.jit.frame import Frame
from prim.impl.jit.kernel import Kernel
from prim.impl.simd.kernels import normaliser, post_ops
from prim.impl.simd.row_plan import RowLayout
from prim.impl.simd.rows import Step, walk
from prim.impl.vector.convert import Narrowing
from prim.impl.vector.maths import exp, exp_nonpositive, log1p_nonnegative
from prim.impl.vector.value import Operand, Value, minimum, muladd, where


@Kernel
def forward(frame: Frame, layout: RowLayout, is_log: bool, post_steps: tuple[str, ...]) -> None:
    rows = walk(frame, layout)
    finish = post_ops.chain(rows, post_steps)
    adds_mask = "mask" in rows and rows.tensors["mask"].data_type.is_float
    # Dividing after the maximum is gone cannot overflow, but an added mask needs it first.
    sharpness = frame.real("inverse_temperature")
    late_scale: Operand = 1.0 if adds_mask else sharpness
    stored_as = None if post_steps else rows.tensors["dst"].data_type
    narrowing = (
        Narrowing.MAY_FLUSH if post_steps else normaliser.narrowing(rows, estimate=not is_log)
    )

    def logits(at: Step) -> Value:
        z = at.load("src")
        if adds_mask:
            z = muladd(z, sharpness, at.load("mask"))
        elif "mask" in rows:
            z = where(at.is_true("mask"), z, -math.inf)
        return at.visible(z, -math.inf)

    for _ in rows:
        if "diagonal" in rows:
            rows.limit(rows.counter("diagonal"))
        top = rows.max(logits)
        # In an emptied row, a NaN that the maximum lost still reaches the sum.
        emptied = top == where(frame.integer("zero_masked_rows") != 0, -math.inf, math.nan)
        top = where(emptied, 0.0, top)

        def distance(at: Step) -> Value:
            return logits(at) - at[top]

        def exponential(at: Step) -> Value:
            return exp_nonpositive(distance(at), late_scale, stored_as)

        if is_log:
            total, rest = rows.sums(lambda at: normaliser.terms(distance(at), exponential(at)), 2)
            log_total = log1p_nonnegative(normaliser.excess(total, rest))
            shift = where(emptied | (total != 0.0), -log_total, math.nan)

            def result(at: Step) -> Value:
                return muladd(at.visible(distance(at), -math.inf), late_scale, at[shift])

        else:
            kept = rows.cached(exponential)
            (total,) = rows.sums(lambda at: [kept(at)], 1)
            scale = 1.0 / where(emptied & (total == 0.0), 1.0, total)

            def result(at: Step) -> Value:
                return at.visible(kept(at), 0.0) * at[scale]

        rows.each(lambda at: at.store("dst", finish(at, result(at)), narrowing))


@Kernel
def backward(frame: Frame, layout: RowLayout, is_log: bool) -> None:
    rows = walk(frame, layout)

    def term(at: Step) -> list[Value]:
        return [at.load("diff_dst") if is_log else at.load("diff_dst") * at.load("dst")]

    for _ in rows:
        correction = -rows.sums(term, 1)[0]

        def write(at: Step) -> None:
            y = at.load("dst")
            gradient = at.load("diff_dst")
            if is_log:
                result = muladd(exp(y), at[correction], gradient)
            else:
                result = y * (gradient + at[correction])
            scaled = result * frame.real("inverse_temperature")
            at.store("diff_src", scaled, normaliser.narrowing(rows))

        rows.each(write)


@Kernel
def logsumexp(frame: Frame, layout: RowLayout) -> None:
    rows = walk(frame, layout)
    for _ in rows:
        top = rows.max(lambda at: at.load("src"))
        finite_top = where(abs(top) == math.inf, 0.0, top)

        def terms(at: Step) -> list[Value]:
            distance = minimum(0.0, at.load("src") - at[finite_top])  # positive only beside +inf
            return normaliser.terms(distance, exp_nonpositive(distance))

        rows.store("dst", top + log1p_nonnegative(normaliser.excess(*rows.sums(terms, 2))))
