"""The `prim` command."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from prim import __version__
from prim.cli import bench, info, problem, run, warm
from prim.desc.errors import PrimError
from prim.engine.engine import Engine
from prim.engine.tiers import TIERS


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"prim: error: {' '.join(message.split())}\n")


def _explain(engine: Engine, arguments: argparse.Namespace) -> tuple[Any, str]:
    asked = problem.describe(arguments)
    title = problem.title(asked)
    verdicts = engine.explain(asked.desc, asked.attr)
    listed = [{"name": v.name, "accepted": v.accepted, "reason": v.reason} for v in verdicts]
    return {"problem": title, "implementations": listed}, f"{title}\n{verdicts!r}"


def _parser() -> _Parser:
    parser = _Parser(prog="prim", description="Inspect and time prim's implementations.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, dest="command")
    for name, action, purpose in (
        ("info", info.run, "show the CPU, tier, threads, cache folder and implementations"),
        ("explain", _explain, "show which implementations accept a problem, and why not"),
        ("bench", bench.run, "time every implementation that accepts a problem"),
    ):
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.set_defaults(run=action)
        if name != "info":
            problem.add_arguments(command)
        command.add_argument("--isa", type=str.lower, choices=TIERS, help="the highest tier to use")
        command.add_argument("--threads", type=int, help="default: as for any engine")
        command.add_argument("--json", action="store_true", help="print JSON")
        if name == "bench":
            bench.add_arguments(command)
    run.add_arguments(commands.add_parser("run", help=run.PURPOSE, description=run.PURPOSE))
    warm.add_arguments(commands.add_parser("warm", help=warm.PURPOSE, description=warm.PURPOSE))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.command == "run":
        try:
            run.prepare(arguments)
        except PrimError as error:
            parser.error(str(error))
        return run.execute(arguments)
    try:
        if arguments.command == "warm":
            return warm.run(arguments)
        engine = Engine(max_isa=arguments.isa, threads=arguments.threads)
        data, text = arguments.run(engine, arguments)
        print(json.dumps(data, indent=2) if arguments.json else text, flush=True)
    except PrimError as error:
        parser.error(str(error))
    except MemoryError as error:
        parser.error(f"shape: not enough memory: {error}")
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the exit flush fails
        return 1
    return 0
