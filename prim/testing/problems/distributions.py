"""Problems for the entropy and the divergences."""

from typing import Any

from prim.desc import checks
from prim.desc.data_type import FLOATS, DataType
from prim.desc.ops.divergence import ALGORITHMS, Divergence
from prim.desc.ops.entropy import Entropy
from prim.desc.primitive_desc import Problem
from prim.testing.problems.base import (
    AXIS,
    REDUCTION,
    SPECIAL_VALUES,
    TEMPERATURE,
    Option,
    Problems,
    Request,
)
from prim.testing.problems.draws import Draws


class EntropyProblems(Problems):
    op = Entropy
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


class DivergenceProblems(Problems):
    op = Divergence
    commands = ("divergence", "divergence_with_grad", *ALGORITHMS)
    command_options = (
        AXIS,
        TEMPERATURE,
        REDUCTION,
        Option("kind", str, ", ".join(ALGORITHMS)),
        Option("beta", float, "the target's share of the mixture in js"),
    )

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
        options = dict(request.options)
        named = request.command if request.command in ALGORITHMS else "kl"
        options["algorithm"] = checks.choice("--kind", options.pop("kind", named), ALGORITHMS)
        if request.command == "divergence":
            request.refuse_dst()
        else:
            options["diff_src"] = request.dst()
        return Divergence(request.src, request.src, axis=request.axis, **options)

    def special_values(self, pd: Any, name: str) -> tuple[float, ...]:
        """Without 100, beside which probabilities may underflow and make a divergence infinite."""
        if name not in ("src", "target"):
            return ()
        return tuple(value for value in SPECIAL_VALUES if value != 100)
