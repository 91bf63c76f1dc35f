"""Problems for the divergences."""

from typing import Any

from prim.desc.data_type import FLOATS, DataType
from prim.desc.ops.divergence import (
    ALGORITHMS,
    Divergence,
)
from prim.desc.primitive_desc import Problem
from prim.desc.problems.base import SPECIAL_VALUES, Problems, Request
from prim.desc.problems.draws import Draws


class _Problems(Problems, op=Divergence):
    commands = ALGORITHMS

    def draw(self, op: Any, draws: Draws) -> Problem:
        fields = draws.options(beta=[0.1, 0.8], temperature=[0.7, 2.0], reduction=["sum", "none"])
        if "algorithm" in draws.supports:
            fields["algorithm"] = draws.pick("algorithm", ALGORITHMS)
        if draws.uses("row_mask"):
            fields["row_mask"] = draws.tensor("row_mask", [DataType.bool], draws.row_dims)
        if draws.uses("diff_src"):
            fields["diff_src"] = draws.output("diff_src", FLOATS)
            if draws.uses("diff_loss"):
                dims = draws.row_dims if fields.get("reduction") == "none" else ()
                fields["diff_loss"] = draws.tensor("diff_loss", FLOATS, dims)
        src = draws.tensor("src", FLOATS)
        target = draws.tensor("target", FLOATS)
        return Problem(Divergence(src, target, axis=draws.axis, **fields), draws.attr())

    def from_command(self, request: Request) -> Divergence:
        src = request.src
        return Divergence(
            src, src, diff_src=request.dst(), axis=request.axis, algorithm=request.command
        )

    def special_values(self, pd: Any, name: str) -> tuple[float, ...]:
        """Not 100: whether a probability that small is 0 decides if a divergence is infinite."""
        if name not in ("src", "target"):
            return ()
        return tuple(value for value in SPECIAL_VALUES if value != 100)
