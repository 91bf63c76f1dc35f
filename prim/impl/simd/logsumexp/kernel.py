"""logsumexp."""

import math

from prim.impl.rows.base import Rows, Step
from prim.impl.rows.kernel import row_kernel
from prim.impl.rows.layout import Passes
from prim.impl.rows.reductions import SUM
from prim.impl.simd.normaliser import Normaliser
from prim.impl.vector.maths import exp_nonpositive, log1p_nonnegative
from prim.impl.vector.value import minimum, where


@row_kernel(lambda _: Passes(reductions=(1, 1, 2), writes=False))
def logsumexp(rows: Rows, _: None) -> None:
    top = rows.max(lambda at: at.load("src"))
    total = rows.sum(lambda at: exp_nonpositive(at.load("src") - at[top]))
    # Few rows need more: an infinite maximum, or a result so small that the total's 1 drowns it.
    is_infinite = abs(top) == math.inf
    needs_care = is_infinite | ((total < 1.5) & (abs(top) < 1.0))
    finite_top = where(is_infinite, 0.0, top)

    def terms(at: Step) -> Normaliser:
        distance = minimum(0.0, at.load("src") - at[finite_top])  # positive only beside +inf
        return Normaliser.terms(distance, exp_nonpositive(distance))

    careful = Normaliser(*rows.reduce(terms, [SUM, SUM], only=needs_care))
    rows.store("dst", top + log1p_nonnegative(where(needs_care, careful.excess(), total - 1.0)))
