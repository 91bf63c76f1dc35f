"""Problems for filtering and sampling."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.random import Generator

from prim.desc.data_type import FLOATS, DataType
from prim.desc.ops.sampling import FILTER_OPTIONS, FilterLogits, Sample
from prim.desc.primitive_desc import Problem
from prim.testing.problems.base import MASK, TEMPERATURE, Option, Problems, Request, Tolerance
from prim.testing.problems.draws import Draws, Unavailable
from prim.testing.problems.softmax import draw_mask

_TYPICAL_VALUES = {
    "temperature": (0.7, 2.0),
    "top_k": (3, 50),
    "top_p": (0.9, 0.63),
    "min_p": (0.05, 0.003),
}


class _FilteringProblems(Problems):
    command_options = (
        TEMPERATURE,
        MASK,
        Option("top_k", int, "keep so many of the likeliest tokens"),
        Option("top_p", float, "keep this much probability (default: 0.9, if no filter is given)"),
        Option("min_p", float, "keep the tokens with this share of the highest probability"),
    )

    def options_for(self, request: Request) -> Mapping[str, Any]:
        has_filter = request.options.keys() & {"top_k", "top_p", "min_p"}
        return request.options if has_filter else {"top_p": 0.9, **request.options}

    def shared_fields(self, draws: Draws) -> dict[str, Any]:
        fields = draws.options(**_TYPICAL_VALUES)
        for option in FILTER_OPTIONS:
            has_type = any(each in draws.supports for each in option.data_types)
            if option.name in fields and has_type and draws.pick(f"{option.name}s", (False, True)):
                fields[option.name] = draws.tensor(option.name, option.data_types, draws.dims[:-1])
        return fields | {"src": draws.tensor("src", FLOATS), "mask": draw_mask(draws)}

    def input_values(
        self, pd: Any, name: str, rng: Generator, earlier: Mapping[str, np.ndarray]
    ) -> np.ndarray | None:
        md = pd.arg_md(name)
        if name == "src":  # with ties, and few boundaries that a rounding could cross
            return np.rint(rng.normal(0, 24, md.dims)) / 4
        if name == "mask" and md.data_type is DataType.bool:
            keeps = np.atleast_1d(rng.random(md.dims) < 0.7)
            keeps[..., :1] = True
            return keeps.reshape(md.dims)
        if name == "uniforms":
            return rng.random(md.dims)
        return rng.choice(_TYPICAL_VALUES[name], md.dims) if name in _TYPICAL_VALUES else None


class FilterLogitsProblems(_FilteringProblems):
    op = FilterLogits
    commands = ("filter_logits",)

    def draw(self, op: Any, draws: Draws) -> Problem:
        desc = FilterLogits(dst=draws.output("dst", FLOATS), **self.shared_fields(draws))
        return Problem(desc, draws.attr())

    def from_command(self, request: Request) -> FilterLogits:
        return FilterLogits(request.src, request.dst(), **self.options_for(request))


class SampleProblems(_FilteringProblems):
    op = Sample
    commands = ("sample",)

    def draw(self, op: Any, draws: Draws) -> Problem:
        if not draws.dims[-1]:
            raise Unavailable("an empty row has nothing to draw")
        fields = self.shared_fields(draws) | draws.options(return_log_probs=[True])
        return Problem(Sample(**fields), draws.attr())

    def from_command(self, request: Request) -> Sample:
        request.refuse_dst()
        return Sample(request.src, **self.options_for(request))

    def special_values(self, pd: Any, name: str) -> tuple[float, ...]:
        """Infinities and NaN would make it raise."""
        if name != "src":
            return ()
        mask = pd.op_desc.mask
        if mask and mask.data_type.is_float:  # beside -1e4, the last place of the sum would show
            return 0.0, 100.0
        return 0.0, 100.0, -1e4

    def tolerance(self, pd: Any, name: str) -> Tolerance:
        return Tolerance(roundings=0 if name == "tokens" else 5)
