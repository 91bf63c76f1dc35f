"""Times prim beside its peers, and prints Markdown tables (microseconds)."""

import argparse
import functools
import importlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import prim
from benchmarks import report
from benchmarks.cases import BY_NAME, GROUPS, HEADLINE_GROUPS
from benchmarks.measure import MACHINE
from benchmarks.parts import Part, Record, results_folder, run_parts
from benchmarks.peers import PEERS

_ROOT = Path(__file__).parent.parent
_DEFAULT_GROUPS = [group.name for group in GROUPS]
_PUBLISHED_ON_ALL_THREADS = ("softmax", "loss", "causal", "decoding", "training")
_TORCH_TIERS = {"avx2": "avx2"} | dict.fromkeys(
    ("avx512_core", "avx512_core_bf16", "avx512_core_amx"), "avx512"
)


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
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
    selection = parser.add_mutually_exclusive_group()
    selection.add_argument(
        "--headline", action="store_true", help="the README's ops, by default in f32 on one thread"
    )
    selection.add_argument(
        "--publish",
        type=Path,
        metavar="DOCS",
        help="run everything, or go on with an interrupted run, and write it into this folder",
    )
    arguments = parser.parse_args(words)
    if unknown := set(arguments.groups) - set(names):
        parser.error(f"unknown groups: {', '.join(unknown)}")
    if arguments.groups and (arguments.publish or arguments.headline):
        parser.error("--publish and --headline choose their own groups")
    if arguments.publish:
        arguments.groups = [*_DEFAULT_GROUPS, "length", "size", "tokens", *report.TABLES]
    elif arguments.headline:
        tables = [name for name, table in report.TABLES.items() if table.is_headline]
        arguments.groups = [*HEADLINE_GROUPS, *tables]
        arguments.types = arguments.types or ["f32"]
        arguments.threads = arguments.threads or [1]
    arguments.groups = arguments.groups or _DEFAULT_GROUPS
    arguments.threads = arguments.threads or sorted({1, prim.Engine().threads})
    return arguments


def parts_of(arguments: argparse.Namespace) -> list[Part]:
    """The cases run on every thread count, and each other table on the fewest or the most."""
    counts = arguments.threads

    def runs(name: str, threads: int) -> bool:
        if name in report.TABLES:
            return threads == (min(counts) if report.TABLES[name].on_one_thread else max(counts))
        return threads == 1 or not arguments.publish or name in _PUBLISHED_ON_ALL_THREADS

    return [Part(name, n) for n in counts for name in arguments.groups if runs(name, n)]


def measure(arguments: argparse.Namespace, part: Part) -> Iterator[Record]:
    """In a new process: the peers read their settings at start-up, and hold on to memory."""
    libraries = [str(arguments.onednn.resolve() / "lib"), os.environ.get("LD_LIBRARY_PATH")]
    settings = dict.fromkeys(("OMP_NUM_THREADS", "PRIM_NUM_THREADS"), str(part.threads))
    settings["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, libraries))
    if arguments.isa:
        settings["PRIM_MAX_CPU_ISA"] = settings["ONEDNN_MAX_CPU_ISA"] = arguments.isa.upper()
        settings["ATEN_CPU_CAPABILITY"] = _TORCH_TIERS[arguments.isa]
    request = json.dumps({"part": part.name, "types": arguments.types, "match": arguments.match})
    command = [sys.executable, "-m", "benchmarks.measure", request]
    with subprocess.Popen(
        command, cwd=_ROOT, env=os.environ | settings, stdout=subprocess.PIPE
    ) as run:
        yield from map(json.loads, run.stdout or ())
    if run.returncode:
        advice = "; the same command goes on from here" if arguments.publish else ""
        sys.exit(f"{part.name} failed with status {run.returncode}{advice}")


def _print_missing(versions: dict[str, str]) -> None:
    for name, peer in PEERS.items():
        if name not in versions:
            print(f"{name} is missing, so the ratios leave it out. To install it: {peer.advice}")


def main(words: list[str] | None = None) -> None:
    arguments = parse_arguments(words)
    (machine,) = measure(arguments, Part(MACHINE, threads=1))
    title = f"{machine['cpu']}, tier {machine['isa']}"
    peers = ", ".join(f"{name} {version}" for name, version in machine["peers"].items())
    print(f"{title}; {peers}")
    _print_missing(machine["peers"])
    folder = None
    if arguments.publish:
        folder = results_folder(_ROOT, [machine, arguments.isa, arguments.types, arguments.match])
        print(f"Results are saved in {folder}. Delete it to measure again.", file=sys.stderr)
    rows = []
    table_lines: dict[str, list[list[str]]] = {}
    for record in run_parts(parts_of(arguments), functools.partial(measure, arguments), folder):
        if "table" in record:
            table_lines.setdefault(record["table"], []).append(record["line"])
            continue
        if not rows:
            print(f"\n{report.table(report.CASE_HEADER, [])}")
        rows.append(record)
        print(report.table_line(report.case_cells(record)), flush=True)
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
