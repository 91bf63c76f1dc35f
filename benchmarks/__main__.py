"""Times prim beside its peers, and prints Markdown tables (microseconds)."""

import argparse
import importlib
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
_PUBLISHED_ON_ALL_THREADS = ("softmax", "loss")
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
    parser.add_argument(
        "--publish", type=Path, metavar="DOCS", help="run everything, and write it into this folder"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(names):
        parser.error(f"unknown groups: {', '.join(unknown)}")
    if arguments.publish:
        arguments.groups = [*_DEFAULT_GROUPS, "length", "size", *report.TABLES]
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


def _groups_on(threads: int, counts: list[int], arguments: argparse.Namespace) -> list[str]:
    """The cases run on every thread count, and each other table on the fewest or the most."""

    def runs(name: str) -> bool:
        if name in report.TABLES:
            return threads == (min(counts) if report.TABLES[name].on_one_thread else max(counts))
        return threads == 1 or not arguments.publish or name in _PUBLISHED_ON_ALL_THREADS

    return list(filter(runs, arguments.groups))


def _print_missing(versions: dict[str, str]) -> None:
    for name, peer in PEERS.items():
        if name not in versions:
            print(f"{name} is missing, so the ratios leave it out. To install it: {peer.advice}")


def main() -> None:
    arguments = parse_arguments()
    info = subprocess.check_output([sys.executable, "-m", "prim", "info", "--json"])
    title = ""
    rows = []
    table_lines: dict[str, list[list[str]]] = {}
    counts = arguments.threads or sorted({1, prim.Engine().threads})
    for threads in counts:
        lines = measure(arguments, threads, _groups_on(threads, counts, arguments))
        about = next(lines)
        if not title:
            title = f"{json.loads(info)['cpu']}, tier {about['isa']}"
            peers = ", ".join(f"{name} {version}" for name, version in about["peers"].items())
            print(f"{title}; {peers}")
            _print_missing(about["peers"])
        for row in lines:
            if "table" in row:
                table_lines.setdefault(row["table"], []).append(row["line"])
                continue
            if not rows:
                print(f"\n{report.table(report.CASE_HEADER, [])}")
            rows.append(row)
            print(report.table_line(report.case_cells(row)), flush=True)
    tables = {
        name: report.table((name.replace("_", " "), "measured"), lines)
        for name, lines in table_lines.items()
    }
    for table in ([report.summary(rows)] if rows else []) + list(tables.values()):
        print(f"\n{table}")
    if arguments.publish:  # only this needs Matplotlib
        publish = importlib.import_module("benchmarks.publish").publish
        publish(arguments.publish, title, peers, rows, tables)


if __name__ == "__main__":
    main()
