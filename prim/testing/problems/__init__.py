"""Each op's problems, for the test kit and the `prim` command."""

from collections.abc import Collection

from prim.desc.layout.strides import Dims
from prim.desc.primitive_desc import Problem
from prim.testing.problems import (
    attention,
    distributions,
    elementwise,
    logsumexp,
    loss,
    rowwise,
    sampling,
    softmax,
)
from prim.testing.problems.base import Problems
from prim.testing.problems.draws import Draws

_BUILT_IN = (
    attention.AttentionForwardProblems(),
    attention.AttentionBackwardProblems(),
    distributions.EntropyProblems(),
    distributions.DivergenceProblems(),
    elementwise.SumProblems(),
    elementwise.ReorderProblems(),
    logsumexp.LogSumExpProblems(),
    loss.SoftmaxLossForwardProblems(),
    loss.SoftmaxLossBackwardProblems(),
    rowwise.RowwiseProblems(),
    sampling.FilterLogitsProblems(),
    sampling.SampleProblems(),
    softmax.SoftmaxForwardProblems(),
    softmax.SoftmaxBackwardProblems(),
)
COMMANDS = {command: problems for problems in _BUILT_IN for command in problems.commands}
"""The ops, by their names on the command line."""

# Dims and an axis. The lengths lie on both sides of every vector width.
SHAPES: tuple[tuple[Dims, int], ...] = (
    *(((3, n), 1) for n in (1, 2, 3, 5, 8, 15, 16, 17, 31, 32, 33, 63, 64, 65, 100, 257, 1000)),
    *(((rows, n), 1) for rows, n in ((1, 40), (37, 2), (70, 3), (41, 10), (19, 70), (300, 48))),
    *(((2, 13, inner), 1) for inner in (1, 3, 8, 17, 33, 70)),
    ((7,), 0),
    ((50,), 0),
    ((40, 21), 0),
    ((2, 3, 20, 20), 3),
    ((2, 19, 4, 5), 1),
    ((1, 30011), 1),
    ((0, 4), 1),
    ((3, 0), 1),
)


def problems_of(op: type) -> Problems:
    return next((problems for problems in _BUILT_IN if issubclass(op, problems.op)), Problems())


def has_problems(op: type) -> bool:
    return type(problems_of(op)).draw is not Problems.draw


def generate(op: type, supports: Collection[str], seed: int, dims: Dims, axis: int) -> Problem:
    """The problem with the types, layouts and options that `seed` stands for."""
    return problems_of(op).draw(op, Draws(supports, seed, dims, axis))
