"""logsumexp."""

import math

from prim.impl.rows.base import Rows, Step
from prim.impl.rows.kernel import row_kernel
from prim.impl.rows.layout import Passes
from prim.impl.rows.reductions import SUM
from prim.impl.simd.normaliser import Normaliser
from prim.impl.vector.maths import exp_nonpositive
from prim.impl.vector.value import minimum, where


@row_kernel(lambda _: Passes(reductions=(1, 2), writes=False))
def logsumexp(rows: Rows, _: None) -> None:
    top = rows.max(lambda at: at.load("src"))
    finite_top = where(abs(top) == math.inf, 0.0, top)

    def terms(at: Step) -> Normaliser:
        distance = minimum(0.0, at.load("src") - at[finite_top])  # positive only beside +inf
        return Normaliser.terms(distance, exp_nonpositive(distance))

    rows.store("dst", top + Normaliser(*rows.reduce(terms, [SUM, SUM])).log())
