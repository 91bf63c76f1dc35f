"""check_implementation: generates problems, compares results, and shrinks a failing problem."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from prim.desc import checks
from prim.desc.attr import DEFAULT_ATTR
from prim.desc.errors import InvalidArguments
from prim.desc.layout.strides import Dims, with_extent
from prim.desc.op_desc import OpDesc
from prim.desc.pd_state import flatten
from prim.desc.primitive_desc import Problem
from prim.engine import registry
from prim.engine.dispatch import Dispatch, Verdict
from prim.engine.engine import Engine
from prim.engine.implementation import Implementation
from prim.functions.rowwise import RowwiseFunction
from prim.testing.data import input_values
from prim.testing.problems import SHAPES, generate, has_problems, problems_of
from prim.testing.problems.draws import Unavailable
from prim.testing.scratch import POISONS
from prim.testing.trial import Alias, Trial, Values, possible_aliases

Reference = Callable[[Any, Mapping[str, np.ndarray]], Mapping[str, np.ndarray]]
Inputs = Callable[[Any, np.random.Generator], Mapping[str, Any]]


class Report(NamedTuple):
    """How many problems the implementation accepted, and so passed, and how many it declined."""

    accepted: int
    declined: int


class CheckFailed(AssertionError):
    """`desc` and `attr` are the smallest failing problem found; None if none was accepted."""

    desc: OpDesc[Any] | None = None
    attr: Any = None


def check_implementation(
    cls: type[Implementation[Any]] | RowwiseFunction,
    *,
    engine: Engine | None = None,
    variants: int = 12,
    seed: int = 0,
    problems: Iterable[OpDesc[Any]] | None = None,
    reference: Reference | None = None,
    inputs: Inputs | None = None,
) -> Report:
    """Compare `cls`, registered or not, with the reference; raise CheckFailed if they differ.

    It draws `variants` sets of types, layouts and options from `cls.supports`, and runs each
    on some forty shapes: with plain and special values, in place, between guard bytes, and on
    scratch that is full of NaN and of inf.

    A new op needs its own `problems`, and a `reference(pd, inputs)` that returns the outputs
    by name, unless an implementation called "ref..." is registered for it. If random
    numbers do not suit an input, such as offsets, `inputs(pd, rng)` returns its values by name.

    Given a `prim.rowwise` function, it checks the first implementation of that function.

    `engine` gives the tier and the threads, and `seed` chooses the problems and their values. The
    result is a Report.
    """
    if not isinstance(engine, Engine | None):
        raise InvalidArguments(f"engine: expected an Engine, got {engine!r}")
    if checks.integer("seed", seed) < 0 or checks.integer("variants", variants) < 1:
        raise InvalidArguments(f"seed, variants: expected at least 0 and 1, got {seed}, {variants}")
    if not (inputs is None or callable(inputs)):
        raise InvalidArguments(f"inputs: expected a function of a pd and an rng, got {inputs!r}")
    op = None
    if isinstance(cls, RowwiseFunction):
        op = cls.op
        cls = registry.implementations(op)[0]
    checker = Checker(cls, engine or Engine(), reference, seed, op=op, inputs=inputs)
    if problems is not None:
        for desc in sorted(problems, key=checker.size):
            if failure := checker.failure(Problem(desc)):
                raise failure
    elif not has_problems(cls.op):
        raise InvalidArguments(
            f"problems: expected some for the new op {cls.op.__name__}, got none"
        )
    else:
        seeds = [0, *range(seed * variants + 1, (seed + 1) * variants)]
        for dims, axis in sorted(SHAPES, key=lambda shape: math.prod(shape[0]) or math.inf):
            for variant in seeds:
                checker.check_generated(variant, dims, axis)
    if not checker.accepted:
        reasons = "; ".join(dict.fromkeys(str(verdict.reason) for verdict in checker.declined))
        raise CheckFailed(
            f"{cls.name} accepted no problem, so nothing was checked: {reasons[:500]}"
        )
    return Report(checker.accepted, len(checker.declined))


class _Run(NamedTuple):
    circumstances: str
    values: Values
    expected: Values
    alias: Alias | None = None


class Checker:
    def __init__(
        self,
        cls: type[Implementation[Any]],
        engine: Engine,
        reference: Reference | None = None,
        seed: int = 0,
        op: type | None = None,
        inputs: Inputs | None = None,
    ) -> None:
        self.entry = registry.entry_for(cls)
        self.op = op or cls.op
        self.engine = engine
        self.reference = reference
        self.inputs = inputs
        self.seed = seed
        self.accepted = 0
        self.declined: list[Verdict] = []

    def size(self, desc: OpDesc[Any]) -> int:
        if not isinstance(desc, self.op):
            raise InvalidArguments(f"problems: expected {self.op.__name__}, got {desc!r}")
        inputs = desc.pd_class(desc, DEFAULT_ATTR, self.engine).inputs
        return sum(md.size for _, md in flatten(inputs))

    def check_generated(self, variant: int, dims: Dims, axis: int) -> None:
        make = functools.partial(generate, self.op, self.entry.supports, variant)
        try:
            failure = self.failure(make(dims, axis))
        except Unavailable as reason:
            self.declined.append(Verdict(self.entry.cls.name, str(reason)))
            return
        while failure:
            for smaller in _smaller(dims):
                if found := self.failure(make(smaller, axis)):
                    dims = smaller
                    failure = found
                    break
            else:
                raise failure

    def failure(self, problem: Problem) -> CheckFailed | None:
        circumstances = "at creation"
        cause = None
        try:
            dispatch = Dispatch(self.engine, problem.desc, problem.attr)
            pd = dispatch.offer(self.entry)
            if pd is None:
                self.declined += dispatch.verdicts
                return None
            self.accepted += any(md.size for _, md in flatten(pd.inputs))
            fault = None
            for run in self._runs(pd):
                circumstances = run.circumstances
                if fault := self._fault(pd, run):
                    break
        except _CallersMistake as error:
            raise InvalidArguments(*error.args) from None
        except Exception as error:
            fault = f"it raised {error!r}"
            cause = error
        if fault is None:
            return None
        attr = "" if problem.attr == DEFAULT_ATTR else f" with {problem.attr!r}"
        failure = CheckFailed(
            f"{self.entry.cls.name} fails {circumstances}: {fault}\n"
            f"smallest failing problem: {problem.desc!r}{attr} on {self.engine!r}"
        )
        failure.desc = problem.desc
        failure.attr = problem.attr
        failure.__cause__ = cause
        return failure

    def _fault(self, pd: Any, run: _Run) -> str | None:
        if not pd.scratch_bytes:
            return Trial(pd, run.values, run.alias).fault(run.expected)
        for poison in POISONS:
            if fault := Trial(pd, run.values, run.alias, poison=poison).fault(run.expected):
                return f"{fault}; its scratch started full of {poison}"
        return None

    def _runs(self, pd: Any) -> Iterator[_Run]:
        _, leading = next(flatten(pd.inputs))
        rng = np.random.default_rng([self.seed, *leading.dims])
        given = self._given_inputs(pd, rng)
        values = input_values(pd, rng, given=given)
        expected = self._expected(pd, values)
        yield _Run("on ordinary values", values, expected)
        aliases = possible_aliases(pd)
        for alias in aliases if len(aliases) < 4 else (aliases[0], aliases[-1]):
            yield _Run(f"in place ({alias.output} is {alias.input})", values, expected, alias)
        values = input_values(pd, rng, special=True, given=given)
        yield _Run("on special values (inf, NaN, large)", values, self._expected(pd, values))

    def _given_inputs(self, pd: Any, rng: np.random.Generator) -> Values:
        given = self.inputs(pd, rng) if self.inputs else {}
        if not isinstance(given, Mapping):
            raise _CallersMistake(f"inputs: expected it to return arrays by name, got {given!r}")
        mds = dict(flatten(pd.inputs))
        for name, values in given.items():
            if name not in mds:
                raise _CallersMistake(f"inputs: expected one of {', '.join(mds)}, got {name!r}")
            if np.shape(values) != mds[name].dims:
                raise _CallersMistake(
                    f"inputs: expected {name} in the shape {mds[name].dims}, got {np.shape(values)}"
                )
        return given

    def _expected(self, pd: Any, values: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        if self.reference:
            with np.errstate(all="ignore"):
                return self.reference(pd, values)
        op = type(pd.op_desc)
        known = [entry for entry in registry.entries(op) if entry.cls.name.startswith("ref")]
        dispatch = Dispatch(self.engine, problems_of(op).for_reference(pd.op_desc), pd.attr)
        if not (reference := dispatch.first(known[::-1])):
            raise _CallersMistake(f"reference: expected one for {pd.op_desc!r}, got none")
        return Trial(reference, values).outputs()


class _CallersMistake(Exception):
    """Unlike an InvalidArguments from the implementation, it is no failure of the check."""


def _smaller(dims: Dims) -> Iterator[Dims]:
    for dim, extent in enumerate(dims):
        for size in sorted({1, extent // 2, extent * 7 // 8, extent - 1}):
            if 0 < size < extent:
                yield with_extent(dims, dim, size)
