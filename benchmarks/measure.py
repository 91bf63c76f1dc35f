"""Measures one part under this process's thread count and tier, and prints JSON lines."""

import contextlib
import functools
import importlib
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

import prim
from benchmarks import cases, peers, problems
from benchmarks.guest import Guest
from benchmarks.parts import Record
from benchmarks.problem import Run
from benchmarks.report import TABLES
from benchmarks.timing import take_turns

_SGEMM_SIZE = 1024
MACHINE = "machine"
"""The part that measures nothing, and describes what the others run on."""


def _products() -> dict[str, Run]:
    """A large f32 product in each library, for the machine's multiply rate."""
    a, b, out = np.ones((3, _SGEMM_SIZE, _SGEMM_SIZE), np.float32)
    runs: dict[str, Run] = {"NumPy's sgemm": functools.partial(np.matmul, a, b, out=out)}
    if torch := peers.library("PyTorch"):
        a, b, out = map(peers.tensor, (a, b, out))
        runs["PyTorch's sgemm"] = functools.partial(torch.mm, a, b, out=out)
    return runs


def _case_records(
    group: cases.Group, request: dict[str, Any], guests: dict[str, Guest]
) -> Iterator[Record]:
    data_types = [each for each in group.data_types if each in (request["types"] or [each])]
    labels = [case.label for case in group.cases if request["match"] in case.label]
    for data_type in data_types:
        for label in labels:
            case = group.name, data_type, label
            problem = cases.set_up(*case)
            if "prim" not in problem.timed:  # it runs through a library that is missing
                continue
            turns = {name: guest.turn for name, guest in guests.items() if guest.set_up(*case)}
            copies = {f"copy {n}": run for n, run in enumerate(problems.copies(problem.nbytes))}
            products = _products() if group.name == "tokens" else {}
            seconds = take_turns(problem.timed | copies | products, turns)
            copy = min(seconds.pop(name) for name in copies)
            product = min([seconds.pop(name) for name in products], default=None)
            yield {
                "group": group.name,
                "case": label,
                "type": data_type,
                "threads": prim.Engine().threads,
                "seconds": seconds,
                "copy": copy,
                "flops": problem.flops,
                "sgemm_rate": product and 2 * _SGEMM_SIZE**3 / product,
            }


def _machine(guests: dict[str, Guest]) -> Record:
    info = json.loads(subprocess.check_output([sys.executable, "-m", "prim", "info", "--json"]))
    return {
        "cpu": info["cpu"],
        "cores": os.cpu_count(),
        "isa": prim.Engine().isa,
        "platform": [platform.platform(), sys.version],
        "libraries": {name: importlib.metadata.version(name) for name in ("numpy", "numba")},
        "peers": peers.versions() | {name: guest.version for name, guest in guests.items()},
    }


def _records(request: dict[str, Any]) -> Iterator[Record]:
    part = request["part"]
    if part in TABLES:
        if all(map(peers.library, TABLES[part].needs)):
            for line in importlib.import_module(f"benchmarks.{part}").lines():
                yield {"table": part, "line": line}
        return
    with contextlib.ExitStack() as stack:
        guests = {
            name: stack.enter_context(contextlib.closing(Guest(name))) for name in peers.GUESTS
        }
        guests = {name: guest for name, guest in guests.items() if guest.version}
        if part == MACHINE:
            yield _machine(guests)
        else:
            yield from _case_records(cases.BY_NAME[part], request, guests)


def main() -> None:
    threads = prim.Engine().threads
    if hasattr(os, "sched_setaffinity"):  # the only limit on threads that XLA obeys
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-threads:])
    peers.library("PyTorch")  # before oneDNN, which then shares its OpenMP library
    for record in _records(json.loads(sys.argv[1])):
        print(json.dumps(record), flush=True)


if __name__ == "__main__":
    main()
