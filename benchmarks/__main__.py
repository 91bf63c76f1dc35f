"""Times prim beside oneDNN, PyTorch and SciPy, and prints Markdown tables (microseconds)."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import prim
from benchmarks import report
from benchmarks.cases import GROUPS, SWEEPS

_ROOT = Path(__file__).parent.parent
_DEFAULT_GROUPS = [*(group.name for group in GROUPS), "fixed"]
_TORCH_TIERS = {"avx2": "avx2", "avx512_core": "avx512", "avx512_core_bf16": "avx512"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    names = [*_DEFAULT_GROUPS, "torch", "scale", *(sweep.name for sweep in SWEEPS)]
    parser.add_argument(
        "groups", nargs="*", help=f"among {', '.join(names)} (default: up to fixed)"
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
    arguments.groups += (
        ["length"] if arguments.chart else [] if arguments.groups else _DEFAULT_GROUPS
    )
    return arguments


def measure(arguments: argparse.Namespace, threads: int, is_last: bool) -> Iterator[report.Row]:
    """The peers read their thread count and tier at start-up, so each run is a new process."""
    libraries = [str(arguments.onednn.resolve() / "lib"), os.environ.get("LD_LIBRARY_PATH")]
    settings = dict.fromkeys(("OMP_NUM_THREADS", "PRIM_NUM_THREADS"), str(threads))
    settings["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, libraries))
    if arguments.isa:
        settings["PRIM_MAX_CPU_ISA"] = settings["ONEDNN_MAX_CPU_ISA"] = arguments.isa.upper()
        settings["ATEN_CPU_CAPABILITY"] = _TORCH_TIERS[arguments.isa]
    groups = [
        name for name in arguments.groups if name not in ("fixed", "torch", "scale") or is_last
    ]
    request = json.dumps({"groups": groups, "types": arguments.types, "match": arguments.match})
    command = [sys.executable, "-m", "benchmarks.measure", request]
    with subprocess.Popen(
        command, cwd=_ROOT, env=os.environ | settings, stdout=subprocess.PIPE
    ) as run:
        yield from map(json.loads, run.stdout or ())
    if run.returncode:
        sys.exit("the measurement failed")


def main() -> None:
    arguments = parse_arguments()
    info = subprocess.check_output([sys.executable, "-m", "prim", "info", "--json"])
    cpu = json.loads(info)["cpu"]
    rows = []
    costs = []
    title = ""
    counts = arguments.threads or sorted({1, prim.Engine().threads})
    for threads in counts:
        lines = measure(arguments, threads, threads == counts[-1])
        about = next(lines)
        if not title:
            title = f"{cpu}, tier {about['isa']}"
            print(
                title, *(f"{name} {version}" for name, version in about["peers"].items()), sep=", "
            )
            for name, advice in about["missing"].items():
                print(f"{name} is missing, so the ratios leave it out. To install it: {advice}")
        for row in lines:
            if "cost" in row:
                costs.append(row["cost"])
            else:
                if not rows:
                    print(f"\n{report.table(report.CASE_HEADER, [])}")
                rows.append(row)
                print(report.table_line(report.case_cells(row)), flush=True)
    if any(row["group"] in _DEFAULT_GROUPS for row in rows):
        print(f"\n{report.summary(rows)}")
    if costs:
        print(f"\n{report.table(('what', 'measured', 'goal'), costs)}")
    if arguments.chart:
        report.draw_chart(rows, title, arguments.chart)


if __name__ == "__main__":
    main()
