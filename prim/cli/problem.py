"""A problem as the command line gives it: op, shape, type and options."""

import argparse
import re
from typing import Any

from prim.desc import checks
from prim.desc.attr import DEFAULT_ATTR
from prim.desc.data_type import DataType, data_type_of
from prim.desc.errors import InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.primitive_desc import Problem
from prim.testing.problems import COMMANDS
from prim.testing.problems.base import Option, Request


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[0-9]{1,19}([x,][0-9]{1,19})*", text.lower()):
        raise argparse.ArgumentTypeError(f"expected sizes such as 128x1000, got {text!r}")
    return tuple(map(int, re.split("[x,]", text.lower())))


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _options() -> dict[str, Option]:
    """The options of all ops, by name. Ops that share a name must mean the same by it."""
    return {option.name: option for op in COMMANDS.values() for option in op.command_options}


def _commands_with(name: str) -> list[str]:
    return sorted(
        command
        for command, problems in COMMANDS.items()
        if any(option.name == name for option in problems.command_options)
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    ops = sorted(COMMANDS)
    parser.add_argument("op", type=str.lower, choices=ops, metavar="op", help=", ".join(ops))
    parser.add_argument("shape", type=_shape, help="such as 128x1000")
    parser.add_argument("--type", "--dtype", help="the data type (default: f32; s8 to dequantize)")
    parser.add_argument("--layout", help="the input's format tag (default: row-major)")
    parser.add_argument("--dst-type", help="the output's data type (default: the op's own)")
    parser.add_argument("--dst-layout", help="the output's format tag (default: the input's)")
    group = parser.add_argument_group("options of some ops")
    for name, option in _options().items():
        text = f"{option.help}; for {', '.join(_commands_with(name))}"
        if option.kind is bool:
            group.add_argument(_flag(name), action="store_true", default=None, help=text)
        elif option.kind is MemoryDesc:
            group.add_argument(_flag(name), metavar="TYPE", help=text)
        else:
            group.add_argument(_flag(name), type=option.kind, help=text)


def _given_options(arguments: argparse.Namespace, src: MemoryDesc) -> dict[str, Any]:
    given = {}
    for name, option in _options().items():
        value = getattr(arguments, name)
        if value is None:
            continue
        if arguments.op not in _commands_with(name):
            raise InvalidArguments(f"{_flag(name)}: {arguments.op} has no such option")
        is_tensor = option.kind is MemoryDesc
        given[name] = src.dense(data_type_of(value, _flag(name))) if is_tensor else value
    return given


def describe(arguments: argparse.Namespace) -> Problem:
    problems = COMMANDS[arguments.op]
    data_type = arguments.type or problems.command_types.get(arguments.op, DataType.f32)
    src = MemoryDesc(arguments.shape, data_type_of(data_type, "--type"), arguments.layout)
    options = _given_options(arguments, src)
    axis = options.pop("axis", -1)
    request = Request(
        command=arguments.op,
        src=src,
        axis=checks.axis(axis, src.ndims, "--axis"),
        dst_type=data_type_of(arguments.dst_type, "--dst-type") if arguments.dst_type else None,
        dst_layout=arguments.dst_layout or "any",
        options=options,
    )
    return Problem(problems.from_command(request), problems.attr_from_command(request))


def title(problem: Problem) -> str:
    if problem.attr == DEFAULT_ATTR:
        return repr(problem.desc)
    return f"{problem.desc!r}, {problem.attr!r}"
