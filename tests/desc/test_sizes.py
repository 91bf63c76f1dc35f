"""A traced computation, run natively on other sizes, gives Python's result or declines."""

import operator
import random

import numpy as np

from prim.codegen.compiler.launcher import launcher
from prim.codegen.compiler.program import Header, write_program
from prim.desc.sizes import Trace, maximum, minimum
from prim.engine.runner import DECLINED

ARITHMETIC = operator.add, operator.sub, operator.mul, minimum, maximum
COMPARISONS = operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge


def random_planner(seed, dims):
    rng = random.Random(seed)
    values = [*dims, 0, 1, 3, -2]
    for _ in range(10):
        x, y, z = (rng.choice(values) for _ in range(3))
        kind = rng.random()
        if kind < 0.25:
            values.append(z if rng.choice(COMPARISONS)(x, y) else -z + 1)
        elif kind < 0.5:
            values.append(rng.choice([operator.floordiv, operator.mod])(x, y) if y else abs(x))
        elif kind < 0.53:
            values.append(len(range(x)))
        else:
            values.append(rng.choice(ARITHMETIC)(x, y))
    return values


def traced(planner, dims):
    """A function that gives the planner's results for other dims, or None."""
    trace = Trace()
    trace.tensors = [trace.given(1, dims, [0] * len(dims))]
    results = planner(trace.tensors[0].shape)
    program = write_program(results, [], trace, 0)
    bind = launcher(program, runs_stages=False)
    start = Header(*program[: len(Header._fields)]).first_stage

    def run(dims):
        record = bind([np.broadcast_to(np.uint8(0), dims), np.empty(0)])
        if record == DECLINED:
            return None
        return np.frombuffer(record, np.int64)[start : start + len(results)].tolist()

    return run


def test_random_computations():
    rng = random.Random(0)
    served = declined = 0
    for seed in range(300):
        example, *others = (tuple(rng.choices([0, 1, 2, 3, 5, 8, 40], k=3)) for _ in range(30))
        run = traced(lambda dims, seed=seed: random_planner(seed, dims), example)
        assert run(example) == random_planner(seed, example)
        for dims in others:
            found = run(dims)
            assert found in (None, random_planner(seed, dims))
            served += found is not None
            declined += found is None
    assert served > 2000 < declined


def test_an_overflow_or_another_rank_declines():
    run = traced(lambda dims: [dims[0] * (dims[0] + dims[1])], (2, 3))
    assert run((2**30, 1)) == [2**60 + 2**30]
    for dims in [(2**32, 1), (2**63 - 1, 1), (2,), (2, 3, 4)]:
        assert run(dims) is None
