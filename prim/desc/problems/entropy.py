"""Problems for the entropy."""

from typing import Any

from prim.desc.data_type import FLOATS
from prim.desc.ops.entropy import Entropy
from prim.desc.primitive_desc import Problem
from prim.desc.problems.base import AXIS, TEMPERATURE, Problems, Request
from prim.desc.problems.draws import Draws


class _Problems(Problems, op=Entropy):
    commands = ("entropy",)
    command_options = (AXIS, TEMPERATURE)

    def draw(self, op: Any, draws: Draws) -> Problem:
        fields = draws.options(temperature=[0.7, 2.0])
        if draws.uses("diff_src"):
            fields["diff_src"] = draws.output("diff_src", FLOATS)
            if draws.uses("diff_dst"):
                fields["diff_dst"] = draws.tensor("diff_dst", FLOATS, draws.row_dims)
        src = draws.tensor("src", FLOATS)
        dst = draws.tensor("dst", FLOATS, draws.row_dims)
        return Problem(Entropy(src, dst, axis=draws.axis, **fields), draws.attr())

    def from_command(self, request: Request) -> Entropy:
        return Entropy(request.src, diff_src=request.dst(), axis=request.axis, **request.options)
