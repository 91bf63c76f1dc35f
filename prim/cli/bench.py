"""`prim bench`."""

import argparse
import math
import statistics
import time
from typing import Any

import numpy as np

from prim.cli import problem
from prim.desc.errors import InvalidArguments
from prim.desc.pd_state import flatten
from prim.engine.context import ExecContext
from prim.engine.engine import Engine
from prim.testing.data import bind_values, input_values

_ROUNDS = 10
_MOST_ELEMENTS = 2**40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--seconds", type=float, default=0.3, help="to spend on each implementation (default: 0.3)"
    )


def _seconds_per_call(context: ExecContext, budget: float) -> float:
    calls = 0
    started = time.perf_counter()
    while (elapsed := time.perf_counter() - started) < budget or not calls:
        context.execute()
        calls += 1
    return elapsed / calls


def _error(context: ExecContext, reference: ExecContext) -> float:
    """The largest difference from the reference, relative to its largest value."""
    errors = []
    mine, theirs = (dict(flatten({n: c[n] for n in c.pd.outputs})) for c in (context, reference))
    for name in mine:
        got = mine[name].numpy().astype(np.float64)
        expected = theirs[name].numpy().astype(np.float64)
        differs = got != expected  # equal infinities have no difference
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        errors.append(np.abs(got[differs] - expected[differs]).max(initial=0) / (largest or 1))
    return float(np.max(errors))


def run(engine: Engine, arguments: argparse.Namespace) -> tuple[Any, str]:
    from tqdm import tqdm  # here, so that the other commands start sooner

    if not 0 < arguments.seconds < math.inf:
        raise InvalidArguments(f"--seconds: expected a positive number, got {arguments.seconds}")
    asked = problem.describe(arguments)
    title = problem.title(asked)
    pds = list(engine.primitive_descs(asked.desc, asked.attr))
    reference_pd = engine.primitive_desc(asked.desc, asked.attr, impl="ref")
    if math.prod(arguments.shape) > _MOST_ELEMENTS:
        raise InvalidArguments(f"shape: expected at most 2^40 elements, got {arguments.shape}")
    progress = tqdm(total=len(pds) * (_ROUNDS + 1), delay=1, leave=False, disable=None)
    values = input_values(reference_pd, np.random.default_rng(0))
    reference = bind_values(reference_pd, values)
    contexts = []
    reference.execute()
    for pd in pds:
        contexts.append(bind_values(pd, values))
        contexts[-1].execute()
        progress.update()
    samples: list[list[float]] = [[] for _ in pds]
    for _ in range(_ROUNDS):
        for context, own in zip(contexts, samples, strict=True):
            if len(own) < 3 or own[0] < arguments.seconds:  # a slow one gets fewer turns
                own.append(_seconds_per_call(context, arguments.seconds / _ROUNDS))
            progress.update()
    progress.close()
    tensors = flatten({**reference_pd.inputs, **reference_pd.outputs})
    nbytes = sum(md.size * md.data_type.itemsize for _, md in tensors)
    results = []
    lines = [title, f"{'implementation':<24}{'time':>15}{'GB/s':>9}{'error':>10}"]
    for context, own in zip(contexts, samples, strict=True):
        name = context.pd.impl_name
        seconds = statistics.median(own)
        error = _error(context, reference)
        speed = nbytes / seconds / 1e9
        shown_error = error if math.isfinite(error) else None  # JSON has no NaN
        results.append(
            {"name": name, "seconds": seconds, "gb_per_second": speed, "error": shown_error}
        )
        lines.append(f"{name:<24}{seconds * 1e6:>12.1f} us{speed:>9.2f}{error:>10.1e}")
    data = {
        "problem": title,
        "tier": engine.isa,
        "threads": engine.threads,
        "results": results,
    }
    return data, "\n".join(lines)
