"""Measures groups of cases under this process's thread count and tier, and prints JSON lines."""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import prim
from benchmarks import cases, peers, problems

_TURN_SECONDS = 0.004
_CASE_SECONDS = 0.8
_TOLERANCES = {2: 2e-2, 4: 1e-4, 8: 1e-12}
_PEER_SLACK = 8  # PyTorch rounds its intermediate results to bf16


def check(name: str, problem: problems.Problem) -> None:
    """Raise if a contender's result is wrong."""
    problem.out[...] = np.nan
    result = problem.contenders[name]()
    if hasattr(result, "detach"):
        result = result.detach().double().numpy()
    result = result if isinstance(result, np.ndarray) else problem.out
    error = np.abs(result.astype(np.float64) - problem.expected).max()
    tolerance = _TOLERANCES[problem.out.itemsize] * (1 if name == "prim" else _PEER_SLACK)
    if not error <= (0 if problem.is_exact else tolerance * np.abs(problem.expected).max()):
        raise AssertionError(f"{name} is off by {error}")


def take_turns(contenders: dict[Any, Callable[[], Any]]) -> dict[Any, float]:
    """Each one's median seconds per call, over rounds in which all take a turn."""

    def turn(run: Callable[[], Any], calls: int) -> float:
        run()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        return (time.perf_counter() - start) / calls

    first = {name: turn(run, 1) for name, run in contenders.items()}
    calls = {name: int(_TURN_SECONDS / seconds) + 1 for name, seconds in first.items()}
    times: dict[Any, list[float]] = {name: [] for name in contenders}
    deadline = time.perf_counter() + _CASE_SECONDS
    rounds = 0
    while rounds < 7 or time.perf_counter() < deadline:
        for name, run in contenders.items():
            if rounds < 3 or first[name] < 20 * min(first.values()):  # the far slower need few
                times[name].append(turn(run, calls[name]))
        rounds += 1
    return {name: statistics.median(samples) for name, samples in times.items()}


def measure(group: cases.Group, data_types: list[str], match: str) -> Iterator[dict[str, Any]]:
    for data_type in group.data_types:
        for case in group.cases:
            if match not in group.label(case) or (data_types and data_type not in data_types):
                continue
            problem = getattr(problems, group.problem)(data_type, *case)
            for name in problem.contenders:
                check(name, problem)
            copies = dict(enumerate(problems.copies(problem.nbytes)))
            seconds = take_turns(problem.contenders | copies)
            copy = min(seconds.pop(number) for number in copies)
            yield {
                "group": group.name,
                "case": group.label(case),
                "type": data_type,
                "seconds": seconds,
                "copy": copy,
            }


def main() -> None:
    request = json.loads(sys.argv[1])
    engine = prim.Engine()
    about = {"isa": engine.isa, "peers": peers.versions, "missing": peers.missing}
    print(json.dumps(about), flush=True)
    for group in cases.GROUPS + cases.SWEEPS:
        if group.name in request["groups"]:
            for row in measure(group, request["types"], request["match"]):
                print(json.dumps(row | {"threads": engine.threads}), flush=True)
    costs: list[tuple[str, str, str]] = []
    if "fixed" in request["groups"]:
        from benchmarks.fixed_costs import fixed_costs

        costs += fixed_costs()
    if "torch" in request["groups"] and peers.torch:
        from benchmarks.torch_bridge import torch_costs

        costs += torch_costs()
    if "scale" in request["groups"]:
        from benchmarks.scale import scale_costs

        costs += scale_costs()
    for cost in costs:
        print(json.dumps({"cost": cost}))


if __name__ == "__main__":
    main()
