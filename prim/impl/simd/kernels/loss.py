"""The softmax loss and its gradient. The loss of a row is -sum(targets * log(p))."""

from collections.abc import Callable

from prim.desc.data_type import DataType
from prim.impl.jit.frame import Frame
from prim.impl.jit.kernel import Kernel
from prim.impl.simd.kernels import normaliser
from prim.impl.simd.kernels.labels import FACTOR, TOTAL_WEIGHT, summary
from prim.impl.simd.row_plan import RowLayout
from prim.impl.simd.rows import Patch, Rows, Step, walk
from prim.impl.vector.convert import Narrowing
from prim.impl.vector.maths import exp_nonpositive, expm1_nonpositive, log1p_nonnegative
from prim.impl.vector.value import Value, muladd, where


class _Targets:
    """The smoothed and weighted targets of a group of rows.

    With class indices they are `own` at the label, plus `spread` everywhere if smoothed.
    With probabilities they are all `spread`.
    """

    def __init__(self, rows: Rows, smoothed: bool) -> None:
        frame = rows.frame
        self._rows = rows
        self._kept = frame.real("kept_share")
        self._shared = frame.real("class_share")
        self.is_spread = smoothed or "labels" in rows
        self.indices = rows.load("indices", DataType.s32) if "indices" in rows else None
        if self.indices is None:
            self.factor = frame.real("factor")
            return
        self.factor = summary(frame)[FACTOR]
        self.counted = self.indices >= 0
        if "probabilities" not in rows:  # the only output that an ignored row has a part in
            rows.limit(where(self.counted, self.indices.like(rows.length), 0))
        weight = rows.vector.full(1.0, rows.layout.width)
        if "weight" in rows:
            weight = rows.pick("weight", self.indices)
        self.own = weight * self._kept
        self.spread_at_label = weight * self._shared
        self.spread_total = weight.like(summary(frame)[TOTAL_WEIGHT] * self._shared)

    def spread(self, at: Step, shape: Value) -> Value:
        share = shape.like(self._shared)
        if self.indices is None:
            share = muladd(at.load("labels"), self._kept, share)
        return share * at.load("weight") if "weight" in self._rows else share


def _times(target: Value, log_value: Value) -> Value:
    """A target of 0 adds nothing, even to a logit of -inf."""
    return where(target == 0.0, 0.0, target * log_value)


def _write_gradient(
    rows: Rows,
    targets: _Targets,
    numerator: Callable[[Step], Value],
    inverse_total: Value,
    mass: Value,
    at_label: Callable[[], tuple[Value, Value]],
) -> None:
    """diff_src = (p * mass - targets) * factor, where p is numerator * inverse_total.

    `at_label` gives p and p - 1 there, so that a dominant class keeps its tiny gradient.
    """
    factor = mass.like(targets.factor * rows.frame.real("loss_weight"))
    if "diff_loss" in rows:
        factor *= rows.load("diff_loss")
    scale = mass * inverse_total * factor
    narrowing = _narrowing(rows, targets)

    negated = -factor
    counted = None
    if "probabilities" in rows and targets.indices is not None:  # else the rows' limits serve
        counted = where(targets.counted, mass.like(1.0), 0.0)

    def write(at: Step) -> None:
        e = numerator(at)
        gradient = e * at[scale]
        if targets.is_spread:
            gradient = muladd(targets.spread(at, e), at[negated], gradient)
        if "probabilities" in rows:
            at.store("probabilities", e * at[inverse_total])
        if counted is not None:
            gradient = where(at[counted] != 0.0, gradient, 0.0)
        at.store("diff_src", at.visible(gradient, 0.0), narrowing)

    patch = None
    if targets.indices is not None:
        p, p_less_one = at_label()
        own = targets.own * p_less_one + (p * targets.spread_total - targets.spread_at_label)
        patch = Patch("diff_src", targets.indices, own * factor)
    rows.each(write, patch)


def _narrowing(rows: Rows, targets: _Targets) -> Narrowing:
    """Only a forward pass has the approximate exponential as a factor of every element."""
    return normaliser.narrowing(rows, estimate="losses" in rows and not targets.is_spread)


@Kernel
def forward(frame: Frame, layout: RowLayout, smoothed: bool) -> None:
    rows = walk(frame, layout)
    for _ in rows:
        targets = _Targets(rows, smoothed)
        top = rows.max(lambda at: at.load("src"))
        if targets.indices is not None:  # before an in-place pass overwrites it
            own_distance = rows.pick("src", targets.indices) - top
        exponential = rows.cached(lambda at: exp_nonpositive(at.load("src") - at[top]))

        def terms(at: Step) -> list[Value]:
            distance = at.load("src") - at[top]
            found = normaliser.terms(distance, exponential(at))
            if targets.is_spread:
                spread = targets.spread(at, distance)
                found += [_times(spread, distance), spread][: 1 + (targets.indices is None)]
            return found

        total, rest, *spread_sums = rows.sums(terms, 2 + targets.is_spread + ("labels" in rows))
        excess = normaliser.excess(total, rest)
        inverse_total = 1.0 / total
        log_total = log1p_nonnegative(excess)
        mass = spread_sums[1] if targets.indices is None else targets.own + targets.spread_total
        loss = mass * log_total - (spread_sums[0] if spread_sums else 0.0)
        saved = {"losses": loss, "row_max": top, "log_total": log_total}
        if targets.indices is not None:
            saved["losses"] = loss - _times(targets.own, own_distance)
            saved = {name: where(targets.counted, value, 0.0) for name, value in saved.items()}
        for name, value in saved.items():
            if name in rows:
                rows.store(name, value)

        def at_label() -> tuple[Value, Value]:
            p = exp_nonpositive(own_distance) * inverse_total
            return p, where(own_distance == 0.0, -excess * inverse_total, p - 1.0)

        if "diff_src" in rows:
            _write_gradient(rows, targets, exponential, inverse_total, mass, at_label)
        elif "probabilities" in rows:
            rows.each(lambda at: at.store("probabilities", exponential(at) * at[inverse_total]))


@Kernel
def backward(frame: Frame, layout: RowLayout, smoothed: bool) -> None:
    rows = walk(frame, layout)
    for _ in rows:
        targets = _Targets(rows, smoothed)
        if targets.indices is None:
            (mass,) = rows.sums(lambda at: [targets.spread(at, at.load("labels"))], 1)
        else:
            mass = targets.own + targets.spread_total
        if "src" in rows:
            top = rows.load("row_max")
            log_total = rows.load("log_total")

        def numerator(at: Step) -> Value:
            return exp_nonpositive(at.load("src") - at[top]) if "src" in rows else at.load("dst")

        def at_label() -> tuple[Value, Value]:
            assert targets.indices is not None
            if "dst" in rows:
                p = rows.pick("dst", targets.indices)
                return p, p - 1.0
            log_p = rows.pick("src", targets.indices) - top - log_total
            return exp_nonpositive(log_p), expm1_nonpositive(log_p)

        inverse_total = exp_nonpositive(-log_total) if "src" in rows else mass.like(1.0)
        _write_gradient(rows, targets, numerator, inverse_total, mass, at_label)
