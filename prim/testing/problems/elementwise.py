"""Problems for the sum and the reorder."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.random import Generator

from prim.desc.attr import Accumulate, Attr, runtime_values
from prim.desc.data_type import ALL_TYPES, FP8, INTEGERS, DataType
from prim.desc.errors import InvalidArguments
from prim.desc.op_desc import OpDesc
from prim.desc.ops.reorder import Reorder
from prim.desc.ops.sum import Sum
from prim.desc.primitive_desc import PrimitiveDesc, Problem
from prim.testing.problems.base import Option, Problems, Request, Tolerance, with_unrounded_dst
from prim.testing.problems.draws import Draws

_MAX_SOURCES = 4096
_DST_TYPES = {"quantize": DataType.s8, "dequantize": DataType.f32}


class SumProblems(Problems):
    op = Sum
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


class ReorderProblems(Problems):
    op = Reorder
    commands = ("convert", "quantize", "dequantize", "reorder")
    command_options = ()
    command_types: ClassVar = {"dequantize": DataType.s8}

    def draw(self, op: Any, draws: Draws) -> Problem:
        others = Draws(draws.supports, -draws.seed, draws.dims, draws.axis)  # the two should differ
        desc = Reorder(draws.tensor("src", ALL_TYPES), others.tensor("dst", ALL_TYPES))
        if not draws.pick("attributes", (False, True)):
            return Problem(desc, draws.attr())
        fields = draws.options(
            runtime_scales=[["src"], ["dst"], ["src", "dst"]],
            post_ops=[[Accumulate(0.3)]],
            saturate=[True],
        )
        if "runtime_zero_points" in draws.supports:
            integers = [
                name for name in ("src", "dst") if getattr(desc, name).data_type in INTEGERS
            ]
            fields["runtime_zero_points"] = [n for n in integers if draws.pick(n, (True, False))]
        if "vary_along" in draws.supports:
            axes = range(len(draws.dims))
            fields["vary_along"] = {
                each.name: [
                    axis for axis in axes if draws.pick(f"{each.name} {axis}", (False, True))
                ]
                for each in runtime_values(Attr(**fields), draws.dims)
            }
        return Problem(desc, draws.attr(**fields))

    def read_outputs(self, pd: Any) -> tuple[str, ...]:
        return () if pd.accumulation is None else ("dst",)

    def input_values(
        self, pd: Any, name: str, rng: Generator, earlier: Mapping[str, np.ndarray]
    ) -> np.ndarray | None:
        return rng.uniform(0.05, 2, pd.arg_md(name).dims) if name.endswith("_scale") else None

    def from_command(self, request: Request) -> Reorder:
        dst = request.dst(default_type=_DST_TYPES.get(request.command))
        return Reorder(request.src, PrimitiveDesc.follow(dst, request.src))

    def attr_from_command(self, request: Request) -> Attr:
        if request.command == "quantize":
            return Attr(runtime_scales=["dst"], saturate=request.dst_type in FP8)
        return Attr(runtime_scales=["src"] if request.command == "dequantize" else [])

    def tolerance(self, pd: Any, name: str) -> Tolerance:
        return Tolerance(roundings=0)
