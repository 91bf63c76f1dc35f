"""Measures groups of cases under this process's thread count and tier, and prints JSON lines."""

import contextlib
import importlib
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

import prim
from benchmarks import cases, peers, problems
from benchmarks.guest import Guest
from benchmarks.report import TABLES
from benchmarks.timing import take_turns


def measure(
    group: cases.Group, request: dict[str, Any], guests: dict[str, Guest]
) -> Iterator[dict[str, Any]]:
    data_types = [each for each in group.data_types if each in (request["types"] or [each])]
    labels = [case.label for case in group.cases if request["match"] in case.label]
    for data_type in data_types:
        for label in labels:
            case = group.name, data_type, label
            problem = cases.set_up(*case)
            turns = {name: guest.turn for name, guest in guests.items() if guest.set_up(*case)}
            copies = {f"copy {n}": run for n, run in enumerate(problems.copies(problem.nbytes))}
            seconds = take_turns(problem.contenders | copies, turns)
            copy = min(seconds.pop(name) for name in copies)
            yield {
                "group": group.name,
                "case": label,
                "type": data_type,
                "seconds": seconds,
                "copy": copy,
            }


def main() -> None:
    request = json.loads(sys.argv[1])
    engine = prim.Engine()
    if hasattr(os, "sched_setaffinity"):  # the only limit on threads that XLA obeys
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-engine.threads :])
    groups = [cases.BY_NAME[name] for name in request["groups"] if name in cases.BY_NAME]
    with contextlib.ExitStack() as stack:
        guests = {
            name: stack.enter_context(contextlib.closing(Guest(name))) for name in peers.GUESTS
        }
        guests = {name: guest for name, guest in guests.items() if guest.version}
        versions = peers.versions() | {name: guest.version for name, guest in guests.items()}
        print(json.dumps({"isa": engine.isa, "peers": versions}), flush=True)
        for group in groups:
            for row in measure(group, request, guests):
                print(json.dumps(row | {"threads": engine.threads}), flush=True)
    for name in request["groups"]:
        if name in TABLES and all(map(peers.library, TABLES[name].needs)):
            for line in importlib.import_module(f"benchmarks.{name}").lines():
                print(json.dumps({"table": name, "line": line}), flush=True)


if __name__ == "__main__":
    main()
