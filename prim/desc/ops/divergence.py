"""The divergence of one softmax from another, and its gradient."""

from typing import Any

import attrs

from prim.desc import checks
from prim.desc.axis_desc import LogitsPrimitiveDesc
from prim.desc.data_type import FLOATS, DataType, arithmetic_type
from prim.desc.errors import InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.layout.strides import without_axis
from prim.desc.op_desc import OpDesc
from prim.desc.ops.labels import checked_reduction, class_axis
from prim.desc.ops.softmax import checked_temperature
from prim.desc.primitive_desc import Declared
from prim.desc.tensors import tensor

ALGORITHMS = ("kl", "reverse_kl", "js")


def _checked_algorithm(value: Any) -> str:
    return checks.choice("algorithm", value, ALGORITHMS)


def checked_beta(value: Any) -> float:
    beta = checks.real("beta", value)
    if not 0 < beta < 1:
        raise InvalidArguments(
            f"beta: expected a number strictly between 0 and 1, got {beta}. At either end the "
            "Jensen-Shannon divergence is 0; there, use 'kl' or 'reverse_kl'"
        )
    return beta


class DivergencePrimitiveDesc(LogitsPrimitiveDesc["Divergence"]):
    def declare(self) -> tuple[Declared, Declared]:
        op = self._op_desc
        loss_dims = self.row_dims if op.reduction == "none" else ()
        inputs = {
            "src": op.src,
            "target": op.target,
            "row_mask": op.row_mask,
            "diff_loss": op.diff_loss,
        }
        outputs = {
            "loss": MemoryDesc(loss_dims, arithmetic_type(op.src.data_type)),
            "diff_src": op.diff_src and self.follow(op.diff_src, op.src),
        }
        return inputs, outputs

    def _never_in_place(self) -> frozenset[str]:
        return frozenset({"diff_loss"})

    @property
    def algorithm(self) -> str:
        """Which of "kl", "reverse_kl" and "js" is computed."""
        return self._op_desc.algorithm


@attrs.frozen(repr=False, cache_hash=True)
class Divergence(OpDesc[DivergencePrimitiveDesc]):
    """How far q = softmax(src / temperature) is from p = softmax(target / temperature).

    "kl" is KL(p||q) and "reverse_kl" KL(q||p). "js" is beta KL(p||m) + (1 - beta) KL(q||m), with
    m = beta p + (1 - beta) q. A row that is False in `row_mask` is ignored. `diff_src` is absent
    when None; "any" asks for it. It is the gradient of the loss's sum, times any `diff_loss`.

    `algorithm` names the divergence. `axis` and `reduction` are the softmax loss's. A bad field
    raises InvalidArguments.
    """

    kind = "divergence"
    pd_class = DivergencePrimitiveDesc
    optional_tensors = ("diff_src", "diff_loss", "row_mask")

    src: MemoryDesc
    target: MemoryDesc
    diff_src: Any = attrs.field(default=None, kw_only=True)
    diff_loss: MemoryDesc | None = attrs.field(default=None, kw_only=True)
    row_mask: MemoryDesc | None = attrs.field(default=None, kw_only=True)
    axis: Any = attrs.field(default=None, kw_only=True)
    algorithm: str = attrs.field(default="kl", kw_only=True, converter=_checked_algorithm)
    beta: float = attrs.field(default=0.5, kw_only=True, converter=checked_beta)
    temperature: float = attrs.field(default=1.0, kw_only=True, converter=checked_temperature)
    reduction: str = attrs.field(default="mean", kw_only=True, converter=checked_reduction)

    def __attrs_post_init__(self) -> None:
        src = tensor("src", self.src, FLOATS)
        tensor("target", self.target, FLOATS, src.dims)
        self._set("axis", class_axis(self.axis, src.ndims))
        row_dims = without_axis(src.dims, self.axis)
        self._set_output("diff_src", FLOATS, src.dims, src.data_type)
        if self.row_mask is not None:
            tensor("row_mask", self.row_mask, (DataType.bool,), row_dims)
        if self.diff_loss is not None:
            loss_dims = row_dims if self.reduction == "none" else ()
            tensor("diff_loss", self.diff_loss, FLOATS, loss_dims)
            if self.diff_src is None:
                raise InvalidArguments("diff_loss: it scales diff_src, which is absent")
