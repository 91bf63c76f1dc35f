"""Times prim beside its peers, and prints Markdown tables (microseconds)."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import prim
from benchmarks import report
from benchmarks.cases import BY_NAME, GROUPS
from benchmarks.peers import PEERS

_ROOT = Path(__file__).parent.parent
_DEFAULT_GROUPS = [group.name for group in GROUPS]
_TORCH_TIERS = {"avx2": "avx2", "avx512_core": "avx512", "avx512_core_bf16": "avx512"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    names = [*BY_NAME, *report.TABLES]
    parser.add_argument(
        "groups", nargs="*", help=f"among {', '.join(names)} (default: up to {GROUPS[-1].name})"
    )
    parser.add_argument("--threads", type=int, nargs="+", help="default: 1 and all")
    parser.add_argument("--types", nargs="+", default=[], help="only these, such as bf16")
    parser.add_argument("--match", default="", help="only the cases whose label contains this")
    parser.add_argument("--isa", choices=_TORCH_TIERS, help="cap prim and the peers at this tier")
    parser.add_argument(
        "--onednn", type=Path, default=_ROOT / ".onednn", help="the conda prefix that has oneDNN"
    )
    parser.add_argument("--chart", type=Path, help="run the length sweep and draw it to this file")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(names):
        parser.error(f"unknown groups: {', '.join(unknown)}")
    if arguments.chart:
        arguments.groups.append("length")
    arguments.groups = arguments.groups or _DEFAULT_GROUPS
    return arguments


def measure(arguments: argparse.Namespace, threads: int, groups: list[str]) -> Iterator[report.Row]:
    """The peers read their thread count and tier at start-up, so each run is a new process."""
    libraries = [str(arguments.onednn.resolve() / "lib"), os.environ.get("LD_LIBRARY_PATH")]
    settings = dict.fromkeys(("OMP_NUM_THREADS", "PRIM_NUM_THREADS"), str(threads))
    settings["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, libraries))
    if arguments.isa:
        settings["PRIM_MAX_CPU_ISA"] = settings["ONEDNN_MAX_CPU_ISA"] = arguments.isa.upper()
        settings["ATEN_CPU_CAPABILITY"] = _TORCH_TIERS[arguments.isa]
    request = json.dumps({"groups": groups, "types": arguments.types, "match": arguments.match})
    command = [sys.executable, "-m", "benchmarks.measure", request]
    with subprocess.Popen(
        command, cwd=_ROOT, env=os.environ | settings, stdout=subprocess.PIPE
    ) as run:
        yield from map(json.loads, run.stdout or ())
    if run.returncode:
        sys.exit("the measurement failed")


def _groups_on(threads: int, counts: list[int], groups: list[str]) -> list[str]:
    """The cases run on every thread count, and each other table on the fewest or the most."""
    return [
        name
        for name in groups
        if name not in report.TABLES
        or threads == (min(counts) if report.TABLES[name].on_one_thread else max(counts))
    ]


def _print_peers(title: str, versions: dict[str, str]) -> None:
    print(title, *(f"{name} {version}" for name, version in versions.items()), sep=", ")
    for name, peer in PEERS.items():
        if name not in versions:
            print(f"{name} is missing, so the ratios leave it out. To install it: {peer.advice}")


def main() -> None:
    arguments = parse_arguments()
    info = subprocess.check_output([sys.executable, "-m", "prim", "info", "--json"])
    title = ""
    rows = []
    tables: dict[str, list[list[str]]] = {}
    counts = arguments.threads or sorted({1, prim.Engine().threads})
    for threads in counts:
        lines = measure(arguments, threads, _groups_on(threads, counts, arguments.groups))
        about = next(lines)
        if not title:
            title = f"{json.loads(info)['cpu']}, tier {about['isa']}"
            _print_peers(title, about["peers"])
        for row in lines:
            if "table" in row:
                tables.setdefault(row["table"], []).append(row["line"])
                continue
            if not rows:
                print(f"\n{report.table(report.CASE_HEADER, [])}")
            rows.append(row)
            print(report.table_line(report.case_cells(row)), flush=True)
    if rows:
        print(f"\n{report.summary(rows)}")
    for name, table in tables.items():
        print(f"\n{report.table((name.replace('_', ' '), 'measured'), table)}")
    if arguments.chart:
        report.draw_chart(rows, title, arguments.chart)


if __name__ == "__main__":
    main()
