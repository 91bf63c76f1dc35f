"""The softmax loss and its gradient. The loss of a row is -sum(targets * log(p))."""

from typing import NamedTuple

from prim.impl.rows.base import Patch, Rows, Step, Term
from prim.impl.rows.kernel import row_kernel
from prim.impl.rows.layout import Passes
from prim.impl.rows.reductions import SUM
from prim.impl.simd.loss.targets import Label, TargetOptions, Targets, skip_ignored_rows, times
from prim.impl.simd.normaliser import Normaliser, half_distance, narrowing
from prim.impl.vector.maths import exp_nonpositive, expm1_nonpositive
from prim.impl.vector.value import Value, muladd, where


class ForwardOptions(NamedTuple):
    targets: TargetOptions
    halves_losses: bool
    """A mean may be in range when one of its terms is not, so `total` takes them halved."""
    writes_probabilities: bool
    writes_gradient: bool
    writes_workspace: bool

    @property
    def skips_ignored_rows(self) -> bool:
        """The probabilities are the only output that an ignored row has a part in."""
        return self.targets.has_indices and not self.writes_probabilities

    @property
    def sums(self) -> int:
        """The normaliser's two; then that of the spread times the logits; then of the spread."""
        if not self.targets.has_indices:
            return 4
        return 3 if self.targets.smoothed else 2


def _forward_passes(options: ForwardOptions) -> Passes:
    passes = Passes(
        reductions=(1, options.sums),
        writes=False,
        picks=options.targets.picks,
        limits=options.skips_ignored_rows,
        strip=2,
    )
    if not (options.writes_gradient or options.writes_probabilities):
        return passes
    keep_in = "diff_src" if options.writes_gradient else "dst"
    if not options.targets.has_indices:  # they may be the output, and the last pass reads them
        keep_in = ""
    return passes._replace(writes=True, kept=1, keep_in=keep_in)


class Probabilities(NamedTuple):
    """p = numerator * inverse_total."""

    numerator: Term
    inverse_total: Value


@row_kernel(_forward_passes)
def forward(rows: Rows, options: ForwardOptions) -> None:
    targets = Targets(rows, options.targets, "src")
    label = targets.label
    if label and options.skips_ignored_rows:
        skip_ignored_rows(rows, label)
    top = rows.max(lambda at: at.load("src"))
    half_top = top * 0.5

    def uncached(at: Step) -> Value:
        return exp_nonpositive(at.load("src") - at[top])

    writes = options.writes_gradient or options.writes_probabilities
    exponential = rows.cached(uncached) if writes else uncached

    def terms(at: Step) -> list[Value]:
        x = at.load("src")
        found = list(Normaliser.terms(x - at[top], exponential(at)))
        if options.targets.is_spread:
            found.append(times(targets.spread(at), half_distance(x, at[half_top])))
        if label is None:
            found.append(targets.spread(at))
        return found

    sums = rows.reduce(terms, [SUM] * options.sums)
    normaliser = Normaliser(*sums[:2])
    log_total = normaliser.log()
    mass = label.mass if label else sums[3]
    half_loss = mass * log_total * 0.5
    if options.targets.is_spread:
        half_loss -= sums[2]
    if label:
        half_loss -= times(label.own, half_distance(label.data, half_top))

    def store(name: str, per_row: Value) -> None:
        rows.store(name, where(label.is_counted, per_row, 0.0) if label else per_row)

    store("losses", half_loss if options.halves_losses else half_loss * 2.0)
    if options.writes_workspace:
        store("row_max", top)
        store("log_total", log_total)

    p = Probabilities(exponential, 1.0 / normaliser.total)
    if options.writes_gradient:
        gradient = _Gradient(rows, targets, p, mass, incoming=rows.full(1.0))
        if label:
            distance = label.data - top
            p_here = exp_nonpositive(distance) * p.inverse_total
            at_top = -normaliser.excess() * p.inverse_total
            gradient.set_label(label, p_here, where(distance == 0.0, at_top, p_here - 1.0))
        gradient.write(with_probabilities=options.writes_probabilities)
    elif options.writes_probabilities:
        rows.each(lambda at: at.store("dst", p.numerator(at) * at[p.inverse_total]))


class BackwardOptions(NamedTuple):
    targets: TargetOptions
    has_logits: bool
    """Whether it starts from the logits and the workspace, rather than from probabilities."""
    has_diff_loss: bool


def _backward_passes(options: BackwardOptions) -> Passes:
    return Passes(
        reductions=() if options.targets.has_indices else (1,),
        picks=options.targets.picks,
        limits=options.targets.has_indices,
        cost=1.0 if options.has_logits else 0.3,
        strip=2,
    )


@row_kernel(_backward_passes)
def backward(rows: Rows, options: BackwardOptions) -> None:
    targets = Targets(rows, options.targets, "src" if options.has_logits else "dst")
    label = targets.label
    if label:
        skip_ignored_rows(rows, label)
    mass = label.mass if label else rows.sum(targets.spread)
    incoming = rows.load("diff_loss") if options.has_diff_loss else rows.full(1.0)
    if options.has_logits:
        top = rows.load("row_max")
        log_total = rows.load("log_total")
        inverse_total = exp_nonpositive(-log_total)
        p = Probabilities(lambda at: exp_nonpositive(at.load("src") - at[top]), inverse_total)
    else:
        p = Probabilities(lambda at: at.load("dst"), rows.full(1.0))
    gradient = _Gradient(rows, targets, p, mass, incoming)
    if label and options.has_logits:
        log_p = label.data - top - log_total
        gradient.set_label(label, exp_nonpositive(log_p), expm1_nonpositive(log_p))
    elif label:
        gradient.set_label(label, label.data, label.data - 1.0)
    gradient.write()


class _Gradient:
    """diff_src = (p * mass - targets) * factor."""

    def __init__(
        self, rows: Rows, targets: Targets, p: Probabilities, mass: Value, incoming: Value
    ) -> None:
        self._rows = rows
        self._targets = targets
        self._p = p
        self._factor = incoming * (targets.factor * rows.number("loss_weight"))
        self._scale = mass * p.inverse_total * self._factor
        self._patch: Patch | None = None

    def set_label(self, label: Label, p: Value, p_less_one: Value) -> None:
        """The label's element has a formula of its own, which keeps a tiny gradient exact."""
        own = label.own * p_less_one + (p * label.spread_total - label.spread_here)
        self._patch = Patch("diff_src", label.indices, own * self._factor)

    def write(self, with_probabilities: bool = False) -> None:
        targets = self._targets
        negated = -self._factor

        def visit(at: Step) -> None:
            numerator = self._p.numerator(at)
            gradient = numerator * at[self._scale]
            if targets.options.is_spread:
                gradient = muladd(targets.spread(at), at[negated], gradient)
            if with_probabilities:
                at.store("dst", numerator * at[self._p.inverse_total])
                if targets.label:  # the ignored rows were not skipped
                    gradient = where(at[counted] != 0.0, gradient, 0.0)
            at.store("diff_src", at.visible(gradient, 0.0), narrowing(self._rows))

        if targets.label:
            counted = where(targets.label.is_counted, self._rows.full(1.0), 0.0)
        self._rows.each(visit, self._patch)
