"""A problem as the command line gives it: op, shape, type and axis."""

import argparse
import re
from typing import Any

from prim.desc import checks
from prim.desc.data_type import data_type_of
from prim.desc.errors import InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.op_desc import OpDesc
from prim.desc.problems.base import Request, commands

_MAX_SOURCES = 4096


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[0-9]{1,19}([x,][0-9]{1,19})*", text.lower()):
        raise argparse.ArgumentTypeError(f"expected sizes such as 128x1000, got {text!r}")
    return tuple(map(int, re.split("[x,]", text.lower())))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    ops = sorted(commands())
    parser.add_argument("op", type=str.lower, choices=ops, metavar="op", help=", ".join(ops))
    parser.add_argument("shape", type=_shape, help="such as 128x1000")
    parser.add_argument("--type", "--dtype", default="f32", help="the data type (default: f32)")
    parser.add_argument("--axis", type=int, help="default: the last")
    parser.add_argument("--layout", help="the input's format tag (default: row-major)")
    parser.add_argument("--dst-type", help="the output's data type (default: the op's own)")
    parser.add_argument("--dst-layout", help="the output's format tag (default: the input's)")
    parser.add_argument("--sources", type=int, help="for sum: how many (default: 2)")


def describe(arguments: argparse.Namespace) -> OpDesc[Any]:
    problems = commands()[arguments.op]
    for option in ("axis", "sources"):
        if getattr(arguments, option) is not None and option not in problems.command_options:
            raise InvalidArguments(f"--{option}: {arguments.op} has no {option}")
    sources = 2 if arguments.sources is None else arguments.sources
    if not 0 < sources <= _MAX_SOURCES:
        raise InvalidArguments(f"--sources: expected 1 to {_MAX_SOURCES}, got {sources}")
    src = MemoryDesc(arguments.shape, data_type_of(arguments.type, "--type"), arguments.layout)
    request = Request(
        command=arguments.op,
        src=src,
        axis=checks.axis(-1 if arguments.axis is None else arguments.axis, src.ndims, "--axis"),
        dst_type=data_type_of(arguments.dst_type, "--dst-type") if arguments.dst_type else None,
        dst_layout=arguments.dst_layout or "any",
        sources=sources,
    )
    return problems.from_command(request)
