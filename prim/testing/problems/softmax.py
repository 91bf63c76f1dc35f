"""Problems for softmax and its backward pass."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.random import Generator

from prim.desc.attr import Binary, Eltwise, PostOp, Select
from prim.desc.data_type import FLOATS, DataType
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.op_desc import OpDesc
from prim.desc.ops.softmax import ALGORITHMS, FORWARD_TYPES, SoftmaxBackward, SoftmaxForward
from prim.desc.pd_state import flatten
from prim.desc.primitive_desc import Problem
from prim.testing.problems.base import (
    AXIS,
    CAUSAL,
    MASK,
    TEMPERATURE,
    Option,
    Problems,
    Request,
    Tolerance,
    random_log_probabilities,
    with_unrounded_dst,
)
from prim.testing.problems.draws import Draws


def draw_mask(draws: Draws) -> MemoryDesc | None:
    if not draws.uses("mask"):
        return None
    is_bool = "bool" in draws.supports and draws.pick("bool mask", (True, False))
    return draws.broadcast("mask", [DataType.bool] if is_bool else FLOATS)


def _draw_post_op(draws: Draws, number: int) -> PostOp:
    """One that neither jumps nor magnifies an error, so that a tolerance can judge it."""
    if draws.pick(f"post-op {number}", (True, False)):
        smooth = ("linear", "relu", "clip", "abs", "logistic", "elu", "hardsigmoid", "tanh")
        return Eltwise(draws.pick(f"eltwise {number}", smooth), 0.25, 0.75)
    if draws.uses("select"):
        condition = draws.broadcast(f"condition {number}", [DataType.bool, *FLOATS])
        return Select(draws.broadcast(f"operand {number}", FLOATS), condition)
    algorithm = draws.pick(f"binary {number}", ("add", "sub", "mul", "div", "min", "max"))
    return Binary(algorithm, draws.broadcast(f"operand {number}", FLOATS))


class SoftmaxForwardProblems(Problems):
    op = SoftmaxForward
    commands = ALGORITHMS
    command_options = (
        AXIS,
        TEMPERATURE,
        MASK,
        CAUSAL,
        Option("masked_rows", str, "nan or zero: what a row with nothing left gives"),
    )

    def draw(self, op: Any, draws: Draws) -> Problem:
        options = draws.options(
            algorithm=["log_softmax"],
            prop_kind=["forward_inference"],
            temperature=[0.7, 2.0],
            masked_rows=["zero"],
            causal=[draws.axis == len(draws.dims) - 1],
        )
        if draws.uses("row_temperature") and "temperature" not in options:
            options["row_temperature"] = draws.tensor("row_temperature", FLOATS, draws.row_dims)
        src = draws.tensor("src", FORWARD_TYPES)
        dst = draws.output("dst", FORWARD_TYPES)
        desc = SoftmaxForward(src, dst, axis=draws.axis, mask=draw_mask(draws), **options)
        chain = draws.pick("chain", (1, 2, 3)) if draws.uses("post_ops") else 0
        post_ops = [_draw_post_op(draws, number) for number in range(chain)]
        scales = draws.options(runtime_scales=[["src"], ["dst"], ["src", "dst"]])
        return Problem(desc, draws.attr(post_ops=post_ops, **scales))

    def from_command(self, request: Request) -> SoftmaxForward:
        options = {"algorithm": request.command, **request.options}
        return SoftmaxForward(request.src, request.dst(), axis=request.axis, **options)

    def input_values(
        self, pd: Any, name: str, rng: Generator, earlier: Mapping[str, np.ndarray]
    ) -> np.ndarray | None:
        if name in ("src", "mask"):
            return None
        md = dict(flatten(pd.inputs))[name]
        if md.data_type is DataType.bool:
            return None
        return rng.uniform(0.5, 2, md.dims)  # a scale, a temperature or a post-op's operand

    def for_reference(self, desc: Any) -> OpDesc[Any]:
        return with_unrounded_dst(desc, desc.src)

    def tolerance(self, pd: Any, name: str) -> Tolerance:
        op = pd.op_desc
        tolerance = Tolerance()
        if op.mask and op.mask.data_type.is_float:
            tolerance = tolerance._replace(roundings=5)  # the sum of logit and mask is rounded
        if op.algorithm == "softmax" and not pd.attr.post_ops:
            tolerance = tolerance._replace(cancelling=0)
        return tolerance


class SoftmaxBackwardProblems(Problems):
    op = SoftmaxBackward
    commands = ("softmax_backward", "log_softmax_backward")
    command_options = (AXIS, TEMPERATURE, MASK, CAUSAL)

    def draw(self, op: Any, draws: Draws) -> Problem:
        desc = SoftmaxBackward(
            draws.tensor("dst", FLOATS),
            draws.output("diff_dst", FLOATS),
            draws.output("diff_src", FLOATS),
            axis=draws.axis,
            mask=draw_mask(draws),
            **draws.options(
                algorithm=["log_softmax"],
                temperature=[0.7, 2.0],
                causal=[draws.axis == len(draws.dims) - 1],
            ),
        )
        return Problem(desc, draws.attr())

    def from_command(self, request: Request) -> SoftmaxBackward:
        options = {"algorithm": request.command.removesuffix("_backward"), **request.options}
        return SoftmaxBackward(request.src, diff_src=request.dst(), axis=request.axis, **options)

    def input_values(
        self, pd: Any, name: str, rng: Generator, earlier: Mapping[str, np.ndarray]
    ) -> np.ndarray | None:
        if name != "dst":
            return None
        log_p = random_log_probabilities(rng, pd.dst_md.dims, pd.axis)
        return log_p if pd.algorithm == "log_softmax" else np.exp(log_p)
