"""The softmax loss and its gradient. The loss of a row is -sum(targets * log(p))."""

from typing import NamedTuple

from prim.codegen.rows.base import Patch, Rows, Step, Term
from prim.codegen.rows.kernel import row_kernel
from prim.codegen.rows.layout import Passes
from prim.codegen.rows.reductions import SUM
from prim.codegen.vector.maths import exp_nonpositive, expm1_nonpositive
from prim.codegen.vector.value import Value, muladd, where
from prim.impl.simd.loss.recipe import Recipe, RecipeOptions
from prim.impl.simd.loss.targets import Label, TargetOptions, Targets
from prim.impl.simd.shared.normaliser import (
    Normaliser,
    half_distance,
    narrowing,
    skip_ignored_rows,
    times,
)


class ForwardOptions(NamedTuple):
    targets: TargetOptions
    recipe: RecipeOptions
    is_reduced: bool
    """If so, losses are stored halved: a mean may be in range when one of its terms is not."""
    writes_probabilities: bool
    writes_gradient: bool

    @property
    def skips_ignored_rows(self) -> bool:
        """An ignored row must still be computed if its probabilities are an output."""
        return self.targets.has_indices and not self.writes_probabilities

    @property
    def sums(self) -> int:
        """How many: the normaliser's two, then sum(spread * logits), then sum(spread)."""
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
    if not options.targets.has_indices:  # the last pass reads the targets, which may be dst
        keep_in = ""
    return passes._replace(writes=True, kept=1, keep_in=keep_in)


class Probabilities(NamedTuple):
    """p = numerator * inverse_total."""

    numerator: Term
    inverse_total: Value
    capped: Term | None = None
    """With a softcap, the capped logits."""


@row_kernel(_forward_passes)
def forward(rows: Rows, options: ForwardOptions) -> None:
    targets = Targets(rows, options.targets, "src")
    recipe = Recipe(rows, options.recipe)
    label = targets.label
    if label and options.skips_ignored_rows:
        skip_ignored_rows(rows, label.indices)
    row_max = recipe.capped(rows.max(lambda at: at.load("src")))
    half_max = row_max * 0.5

    def uncached(at: Step) -> Value:
        return recipe.exponential(recipe.distance(logits(at), at[row_max]))

    # One value is kept for the last pass: the one that costs most to compute again.
    logits: Term = recipe.logits
    exponential: Term = uncached
    if options.writes_gradient or options.writes_probabilities:
        if options.recipe.is_capped:
            logits = rows.cached(recipe.logits)
        else:
            exponential = rows.cached(uncached)

    def terms(at: Step) -> list[Value]:
        x = logits(at)
        found = list(Normaliser.terms(recipe.distance(x, at[row_max]), exponential(at)))
        if options.targets.is_spread:
            found.append(times(targets.spread(at), half_distance(x, at[half_max])))
        if label is None:
            found.append(targets.spread(at))
        return found

    sums = rows.reduce(terms, [SUM] * options.sums)
    normaliser = Normaliser(*sums[:2])
    log_total = normaliser.log()
    logsumexp = muladd(row_max, recipe.inverse_temperature, log_total)
    mass = label.mass if label else sums[3]
    half_loss = mass * log_total * 0.5
    if options.targets.is_spread:
        half_loss -= sums[2] * recipe.inverse_temperature
    if label:
        at_label = recipe.capped(label.data)
        half_shifted = half_distance(at_label, half_max) * recipe.inverse_temperature
        half_loss -= times(label.own, half_shifted)

    def store(name: str, per_row: Value) -> None:
        rows.store(name, where(label.is_counted, per_row, 0.0) if label else per_row)

    penalty = logsumexp * recipe.z_loss * logsumexp if options.recipe.has_z_loss else rows.full(0.0)
    store("losses", half_loss if options.is_reduced else muladd(half_loss, 2.0, penalty))
    if options.is_reduced and options.recipe.has_z_loss:
        store("penalties", penalty)
    if "row_max" in rows.tensors:
        store("row_max", row_max)
        store("log_total", log_total)

    capped = logits if options.recipe.is_capped else None
    p = Probabilities(exponential, 1.0 / normaliser.total, capped)
    if options.writes_gradient:
        gradient = _Gradient(rows, targets, recipe, p, mass, logsumexp, incoming=rows.full(1.0))
        if label:
            distance = recipe.distance(at_label, row_max)
            p_here = recipe.exponential(distance) * p.inverse_total
            at_max = -normaliser.excess() * p.inverse_total
            gradient.set_label(label, p_here, where(distance == 0.0, at_max, p_here - 1.0))
        gradient.write(with_probabilities=options.writes_probabilities)
    elif options.writes_probabilities:
        rows.each(lambda at: at.store("dst", p.numerator(at) * at[p.inverse_total]))


class BackwardOptions(NamedTuple):
    targets: TargetOptions
    recipe: RecipeOptions
    has_logits: bool
    """Whether it starts from the logits and the workspace, rather than from probabilities."""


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
    recipe = Recipe(rows, options.recipe)
    label = targets.label
    if label:
        skip_ignored_rows(rows, label.indices)
    mass = label.mass if label else rows.sum(targets.spread)
    incoming = rows.load("diff_loss") if "diff_loss" in rows.tensors else rows.full(1.0)
    if not options.has_logits:
        p = Probabilities(lambda at: at.load("dst"), rows.full(1.0))
        gradient = _Gradient(rows, targets, recipe, p, mass, rows.full(0.0), incoming)
        if label:
            gradient.set_label(label, label.data, label.data - 1.0)
        gradient.write()
        return

    row_max = rows.load("row_max")
    log_total = rows.load("log_total")
    p = Probabilities(
        numerator=lambda at: recipe.exponential(recipe.distance(recipe.logits(at), at[row_max])),
        inverse_total=exp_nonpositive(-log_total),
        capped=recipe.logits if options.recipe.is_capped else None,
    )
    logsumexp = muladd(row_max, recipe.inverse_temperature, log_total)
    gradient = _Gradient(rows, targets, recipe, p, mass, logsumexp, incoming)
    if label:
        distance = recipe.distance(recipe.capped(label.data), row_max)
        log_p = distance * recipe.inverse_temperature - log_total
        gradient.set_label(label, exp_nonpositive(log_p), expm1_nonpositive(log_p))
    gradient.write()


class _Gradient:
    """The gradient of the capped logits is (p * mass - targets) * factor + p * pull."""

    def __init__(
        self,
        rows: Rows,
        targets: Targets,
        recipe: Recipe,
        p: Probabilities,
        mass: Value,
        logsumexp: Value,
        incoming: Value,
    ) -> None:
        self._rows = rows
        self._targets = targets
        self._recipe = recipe
        self._p = p
        weight = rows.number("loss_weight") * recipe.inverse_temperature
        self._factor = incoming * (targets.factor * weight)
        self._scale = mass * p.inverse_total * self._factor
        self._pull = None
        if recipe.options.has_z_loss:
            self._pull = incoming * logsumexp * (targets.row_factor * weight * recipe.z_loss * 2.0)
            self._scale = muladd(self._pull, p.inverse_total, self._scale)
        self._patch: Patch | None = None

    def set_label(self, label: Label, p: Value, p_less_one: Value) -> None:
        """The label's element has a formula of its own, which keeps a tiny gradient exact."""
        own = label.own * p_less_one + (p * label.spread_total - label.spread_here)
        gradient = own * self._factor
        if self._pull is not None:
            gradient = muladd(p, self._pull, gradient)
        gradient = self._recipe.through_cap(gradient, self._recipe.capped(label.data))
        self._patch = Patch("diff_src", label.indices, gradient)

    def write(self, with_probabilities: bool = False) -> None:
        targets = self._targets
        negated = -self._factor

        def visit(at: Step) -> None:
            numerator = self._p.numerator(at)
            gradient = numerator * at[self._scale]
            if targets.options.is_spread:
                gradient = muladd(targets.spread(at), at[negated], gradient)
            if self._p.capped:
                gradient = self._recipe.through_cap(gradient, self._p.capped(at))
            if with_probabilities:
                at.store("dst", numerator * at[self._p.inverse_total])
                if targets.label:  # the ignored rows were not skipped
                    gradient = where(at[counted] != 0.0, gradient, 0.0)
            at.store("diff_src", at.visible(gradient, 0.0), narrowing(self._rows))

        if targets.label:
            counted = where(targets.label.is_counted, self._rows.full(1.0), 0.0)
        self._rows.each(visit, self._patch)
