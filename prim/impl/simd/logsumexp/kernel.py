"""logsumexp, plain and with weights."""

import math

from prim.codegen.rows.base import Rows, Step
from prim.codegen.rows.kernel import row_kernel
from prim.codegen.rows.layout import Passes
from prim.codegen.rows.reductions import SUM
from prim.codegen.vector.emitter import F32
from prim.codegen.vector.maths import exp, log, log1p, log1p_nonnegative
from prim.codegen.vector.value import Value, maximum, minimum, where
from prim.impl.simd.shared.logits import Logits
from prim.impl.simd.shared.normaliser import Normaliser


@row_kernel(lambda _: Passes(reductions=(1, 1, 2), writes=False))
def plain(rows: Rows, _: None) -> None:
    logits = Logits(rows)
    row_max = rows.max(logits)
    total = rows.sum(lambda at: logits.exponential(at, logits(at) - at[row_max]))
    # A row needs one more pass if its maximum is infinite, or if its result is so near 0 that
    # the rounding of 1 + (the other terms) would show.
    largest = logits.as_z(row_max)
    is_infinite = abs(row_max) == math.inf
    needs_care = is_infinite | ((total < 1.5) & (abs(largest) < 1.0))
    finite_max = where(is_infinite, 0.0, row_max)

    def terms(at: Step) -> Normaliser:
        distance = minimum(0.0, logits(at) - at[finite_max])  # matters if the maximum is +inf
        return Normaliser.terms(distance, logits.exponential(at, distance))

    careful = Normaliser(*rows.reduce(terms, [SUM, SUM], only=needs_care))
    rows.store("dst", largest + log1p_nonnegative(where(needs_care, careful.excess(), total - 1.0)))


@row_kernel(lambda _: Passes(reductions=(1, 2), writes=False), keeps_subnormals=True)
def weighted(rows: Rows, _: None) -> None:
    """The maxima are summed apart, so that the others survive when those cancel."""
    logits = Logits(rows)

    def counted(at: Step) -> Value:
        return where(at.load("weight") == 0.0, -math.inf, logits(at))

    row_max = rows.max(counted)
    # Infinite terms of both signs must meet as NaN, and a row of -inf must sum to 0.
    max_term = where(abs(row_max) == math.inf, maximum(row_max, 0.0), 1.0)

    def exponential(at: Step, distance: Value) -> Value:
        """A large weight can bring back what the quicker exp loses below f32's normal range."""
        if distance.element == F32:
            return exp(distance * logits.scale(at))
        return logits.exponential(at, distance)

    def terms(at: Step) -> list[Value]:
        z = counted(at)
        is_max = z == at[row_max]
        term = at.load("weight") * where(is_max, at[max_term], exponential(at, z - at[row_max]))
        return [where(is_max, term, 0.0), where(is_max, 0.0, term)]

    of_maxima, rest = rows.reduce(terms, [SUM, SUM])
    total = of_maxima + rest
    maxima_dominate = abs(rest) < abs(of_maxima) * 0.5
    log_main = log(abs(where(maxima_dominate, of_maxima, total)))
    log_size = log_main + log1p(where(maxima_dominate, rest / of_maxima, 0.0))
    result = logits.as_z(row_max) + log_size
    if "sign" in rows.tensors:
        rows.store("sign", where(total > 0.0, 1.0, where(total < 0.0, -1.0, abs(total))))
        rows.store("dst", result)
    else:
        rows.store("dst", where(total < 0.0, math.nan, result))
