"""The entropy, as log(sum(exp(d))) - sum(p * d), with d = z - max(z) and p the softmax.

The first term is never negative and the second sum never positive, so no digits cancel.
"""

from typing import NamedTuple

from prim.codegen.rows.base import Rows, Step
from prim.codegen.rows.kernel import row_kernel
from prim.codegen.rows.layout import Passes
from prim.codegen.rows.reductions import SUM
from prim.codegen.vector.maths import exp_nonpositive
from prim.codegen.vector.value import Value
from prim.impl.simd.shared.normaliser import Normaliser, narrowing, times


class Options(NamedTuple):
    writes_gradient: bool


def _passes(options: Options) -> Passes:
    return Passes(reductions=(1, 3), writes=options.writes_gradient, strip=2)


@row_kernel(_passes)
def entropy(rows: Rows, options: Options) -> None:
    inverse_temperature = 1.0 / rows.number("temperature")
    row_max = rows.max(lambda at: at.load("src"))

    def terms(at: Step) -> list[Value]:
        distance = at.load("src") - at[row_max]
        exponential = exp_nonpositive(distance, inverse_temperature)
        weighted = times(exponential, distance * inverse_temperature)
        return [*Normaliser.terms(distance, exponential), weighted]

    total, below_max, weighted_distance = rows.reduce(terms, [SUM] * 3)
    mean = weighted_distance / total
    rows.store("dst", Normaliser(total, below_max).log() - mean)
    if not options.writes_gradient:
        return
    incoming = rows.load("diff_dst") if "diff_dst" in rows.tensors else rows.full(1.0)
    scale = incoming * inverse_temperature / total

    def write(at: Step) -> None:
        distance = at.load("src") - at[row_max]
        exponential = exp_nonpositive(distance, inverse_temperature)
        gradient = times(exponential, at[mean] - distance * inverse_temperature)
        at.store("diff_src", gradient * at[scale], narrowing(rows))

    rows.each(write)
