"""Problems for the sum."""

from typing import Any

from prim.desc.data_type import ALL_TYPES
from prim.desc.errors import InvalidArguments
from prim.desc.op_desc import OpDesc
from prim.desc.ops.sum import (
    Sum,
)
from prim.desc.primitive_desc import Problem
from prim.desc.problems.base import Option, Problems, Request, with_unrounded_dst
from prim.desc.problems.draws import Draws

_MAX_SOURCES = 4096


class _Problems(Problems, op=Sum):
    commands = ("scaled_sum", "sum")
    command_options = (Option("sources", int, "how many (default: 2)"),)

    def draw(self, op: Any, draws: Draws) -> Problem:
        count = draws.pick("sources", (2, 1, 3, 5, 18))
        sources = [draws.tensor(f"src {n % 3}", ALL_TYPES) for n in range(count)]
        scales = draws.options(scales=[[(-1) ** n * (0.3 + n / 7) for n in range(count)]])
        return Problem(Sum(sources, draws.output("dst", ALL_TYPES), **scales), draws.attr())

    def from_command(self, request: Request) -> Sum:
        sources = request.options.get("sources", 2)
        if not 0 < sources <= _MAX_SOURCES:
            raise InvalidArguments(f"--sources: expected 1 to {_MAX_SOURCES}, got {sources}")
        return Sum([request.src] * sources, request.dst())

    def for_reference(self, desc: Any) -> OpDesc[Any]:
        return with_unrounded_dst(desc, desc.src[0])
