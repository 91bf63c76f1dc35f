"""Plans for softmax, its backward pass, and logsumexp."""

from typing import Any

import attrs

from prim.desc.attr import DEFAULT_ATTR, Binary
from prim.desc.data_type import ALL_TYPES, FLOATS, DataType, arithmetic_type
from prim.desc.errors import Unimplemented
from prim.desc.logsumexp import LogSumExp
from prim.desc.memory_desc import MemoryDesc
from prim.desc.softmax import FORWARD_TYPES, SoftmaxBackward, SoftmaxForward
from prim.engine.implementation import ArrayRunner
from prim.impl.simd.base import LAYOUTS, Simd, Stage, find_kernel, require_s32
from prim.impl.simd.geometry import Operand, operand, require_plain
from prim.impl.simd.row_plan import UNROLL, WIDE, RowProblem, plan_rows

_UNFUSED = ("pow", "soft_relu", "mish", "gelu_erf", "gelu_tanh", "tanh")
_TEMPERATURES = 1e-9, 1e9  # the kernel folds up to the fourth power of it into f32 constants
_seen_variants: set[tuple[Any, ...]] = set()


def _inverse_temperature(op: SoftmaxForward | SoftmaxBackward) -> float:
    if not _TEMPERATURES[0] <= op.temperature <= _TEMPERATURES[1]:
        raise Unimplemented("the temperature is outside {:g} to {:g}".format(*_TEMPERATURES))
    return 1 / op.temperature


class SimdSoftmaxForward(Simd):
    op = SoftmaxForward
    supports = LAYOUTS | {
        *ALL_TYPES,
        *("algorithm", "prop_kind", "temperature", "mask", "causal", "masked_rows"),
        *("runtime_scales", "post_ops"),
    }

    def plan(self) -> list[Stage]:
        op = self.pd.op_desc
        dst = self.pd.dst_md
        dims = dst.dims
        real = arithmetic_type(op.src.data_type, dst.data_type)
        operands = [
            operand("src", op.src, 0, dims),
            operand("dst", dst, self.slots["dst"], dims, "out"),
        ]
        if op.mask:
            operands.append(operand("mask", op.mask, self.slots["mask"], dims))
        if op.causal:
            operands.append(_diagonal(dims))
        values = {
            "inverse_temperature": _inverse_temperature(op),
            "zero_masked_rows": op.masked_rows == "zero",
        }
        steps = () if self.pd.attr is DEFAULT_ATTR else self._plan_post_ops(operands, values)
        is_log = op.algorithm == "log_softmax"
        # A post-op's operand may be dst itself, which must then survive until the last pass.
        keep_in = "dst" if dst.data_type is real and not (is_log or steps) else ""
        problem = RowProblem(
            "softmax.forward", (is_log, steps), values, operands, real, 2, not is_log, keep_in
        )
        return plan_rows(self, problem, dims, op.axis)

    def _plan_post_ops(self, operands: list[Operand], values: dict[str, Any]) -> tuple[str, ...]:
        attr = self.pd.attr
        slot = self.slots.get("post_op_src", 0)
        values |= {f"{name}_scale": self.slots[f"{name}_scale"] for name in attr.runtime_scales}
        steps = ["src_scale"] if "src_scale" in values else []
        for post_op in attr.post_ops:
            number = len(steps)
            if isinstance(post_op, Binary):
                operands.append(operand(f"operand{number}", post_op.md, slot, self.pd.dst_md.dims))
                slot += 1
            elif post_op.algorithm in _UNFUSED:
                raise Unimplemented(f"the post-op {post_op.algorithm} has no vector form")
            else:
                values |= {f"alpha{number}": post_op.alpha, f"beta{number}": post_op.beta}
            steps.append(post_op.algorithm)
        return (*steps, "dst_scale") if "dst_scale" in values else tuple(steps)

    def build(self) -> ArrayRunner:
        if (variant := (self.tier, self.stages[0].options)) not in _seen_variants:
            _seen_variants.add(variant)
            self._compile_for_other_lengths()
        return super().build()

    def _compile_for_other_lengths(self) -> None:
        """Rows that grow, as in a decoding loop, must not stop to compile when the walk changes."""
        op = self.pd.op_desc
        mds = {"src": self.pd.src_md, "dst": self.pd.dst_md}
        plain = all(md.strides[-1] == 1 and not md.inner_blocks for md in mds.values())
        if not plain or op.axis != op.src.ndims - 1 or self.pd.attr.post_ops:
            return
        if op.mask and op.mask.dims[-1:] == op.src.dims[-1:]:
            mds["mask"] = op.mask
        for length in (2, 64, 1024):  # one for each walk
            resized = {
                k: MemoryDesc((*md.dims[:-1], length), md.data_type) for k, md in mds.items()
            }
            other = op.pd_class(attrs.evolve(op, **resized), self.pd.attr, self.pd.engine)
            for stage in type(self)(other).stages:
                find_kernel(stage.kernel).compile(self.tier, *stage.options)


def _diagonal(dims: tuple[int, ...]) -> Operand:
    """Counts how many elements of each row a causal mask keeps."""
    rows, cols = (1, *dims)[-2:]
    require_s32("a causal mask's size", max(rows, cols))
    strides = [0] * (len(dims) - 2) + [1, 0]
    return Operand("diagonal", DataType.s32, 0, strides[-len(dims) :], "counter", cols - rows + 1)


class SimdSoftmaxBackward(Simd):
    op = SoftmaxBackward
    supports = LAYOUTS | {*FLOATS, "algorithm", "temperature"}

    def plan(self) -> list[Stage]:
        op = self.pd.op_desc
        mds = self.pd._arguments
        operands = [
            operand(name, md, self.slots[name], md.dims, "out" if name == "diff_src" else "in")
            for name, md in mds.items()
        ]
        is_log = op.algorithm == "log_softmax"
        problem = RowProblem(
            "softmax.backward",
            (is_log,),
            {"inverse_temperature": _inverse_temperature(op)},
            operands,
            arithmetic_type(*(md.data_type for md in mds.values())),
            reductions=1,
            cost=1.0 if is_log else 0.5,
            width=UNROLL if is_log else WIDE,
            streams="" if is_log else "diff_src",
        )
        return plan_rows(self, problem, op.dst.dims, op.axis)


class SimdLogSumExp(Simd):
    op = LogSumExp
    supports = LAYOUTS | {*FORWARD_TYPES}

    def plan(self) -> list[Stage]:
        src = self.pd.src_md
        dst = require_plain("dst", self.pd.dst_md)
        operands = [operand("src", src, 0, src.dims), operand("dst", dst, 1, src.dims, "row")]
        real = arithmetic_type(src.data_type, dst.data_type)
        problem = RowProblem("softmax.logsumexp", (), {}, operands, real, reductions=2)
        return plan_rows(self, problem, src.dims, self.pd.axis)
