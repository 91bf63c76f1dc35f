"""Problems for logsumexp."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.random import Generator

from prim.desc.data_type import FLOATS, arithmetic_type
from prim.desc.layout.strides import with_extent
from prim.desc.ops.logsumexp import LogSumExp
from prim.desc.ops.softmax import FORWARD_TYPES
from prim.desc.primitive_desc import Problem
from prim.testing.problems.base import AXIS, MASK, TEMPERATURE, Problems, Request, Tolerance
from prim.testing.problems.draws import Draws
from prim.testing.problems.softmax import draw_mask


class LogSumExpProblems(Problems):
    op = LogSumExp
    commands = ("logsumexp",)
    command_options = (AXIS, TEMPERATURE, MASK)

    def draw(self, op: Any, draws: Draws) -> Problem:
        src = draws.tensor("src", FORWARD_TYPES)
        dst = draws.tensor("dst", FLOATS, with_extent(draws.dims, draws.axis, 1))
        options = draws.options(temperature=[0.7, 2.0])
        if draws.uses("weight"):
            options["weight"] = draws.broadcast("weight", FLOATS)
            options |= draws.options(return_sign=[True])
        desc = LogSumExp(src, dst, axis=draws.axis, mask=draw_mask(draws), **options)
        return Problem(desc, draws.attr())

    def input_values(
        self, pd: Any, name: str, rng: Generator, earlier: Mapping[str, np.ndarray]
    ) -> np.ndarray | None:
        """The weights have one sign, since no tolerance suits a sum that cancels."""
        if name != "weight":
            return None
        dims = pd.op_desc.weight.dims
        sizes = np.where(rng.random(dims) < 0.2, 0, rng.uniform(0.5, 2, dims))
        return -sizes if pd.op_desc.return_sign else sizes

    def tolerance(self, pd: Any, name: str) -> Tolerance:
        return Tolerance(roundings=0 if name == "sign" else 1)

    def from_command(self, request: Request) -> LogSumExp:
        dims = with_extent(request.src.dims, request.axis, 1)
        dst = request.dst(dims, arithmetic_type(request.src.data_type))
        return LogSumExp(request.src, dst, axis=request.axis, **request.options)
