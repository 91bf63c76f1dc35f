"""The `numba` implementation's classes: which problems each accepts, and which kernels it calls."""

import importlib
import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from prim.codegen.numba.sizes import LANES, SHORT_ROW
from prim.desc.errors import Unimplemented
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.ops.loss import SoftmaxLossBackward, SoftmaxLossForward
from prim.desc.ops.softmax import SoftmaxBackward, SoftmaxForward
from prim.desc.ops.sum import Sum
from prim.engine.context import ExecContext
from prim.engine.engine import Engine
from prim.engine.implementation import Implementation
from prim.engine.memory import Memory
from prim.engine.registry import register

Run = Callable[[ExecContext], None]

_FLOATS = {"f32", "bf16", "f16", "f64"}
_LOSS_OPTIONS = {
    *("u8", "s32", "s64"),
    *("dst", "weight", "reduction", "ignore_index", "loss_weight"),
}
_ELEMENTS_PER_THREAD = 16_000
_SUM_CHUNK = 1 << 17  # the running total stays in the cache


class _Njit(Implementation[Any]):
    name = "numba"
    priority = 50

    def __init__(self, pd: Any) -> None:
        super().__init__(pd)
        if os.environ.get("NUMBA_DISABLE_JIT", "").strip().lstrip("0"):
            raise Unimplemented("NUMBA_DISABLE_JIT is set")
        numba_tier = Engine(max_isa="all", threads=1).isa
        if pd.engine.isa != numba_tier:
            raise Unimplemented(f"Numba compiles for {numba_tier}, above the engine's cap")
        if pd.has_zero_dim_memory:
            raise Unimplemented("a tensor has no elements")

    @classmethod
    def name_on(cls, engine: Any) -> str:
        return f"numba:{engine.isa}"

    def threads_for(self, elements: int) -> int:
        return max(min(self.pd.engine.threads, elements // _ELEMENTS_PER_THREAD), 1)


def _kernels() -> Any:
    """Importing them loads Numba, which takes a second. So only `build` may call this."""
    return importlib.import_module("prim.impl.njit.kernels")


def _one(*mds: MemoryDesc) -> Any:
    """1 in the type of the arithmetic on these tensors."""
    return np.float64(1) if any(md.data_type == "f64" for md in mds) else np.float32(1)


def _flat(memory: Memory) -> np.ndarray:
    """`raw` gives both 16-bit floats as uint16. The kernels tell f16 by its being int16."""
    bits = memory.raw()[memory.md.offset :]
    return bits.view(np.int16) if memory.md.data_type == "f16" else bits


class _AlongAxis(_Njit):
    def __init__(self, pd: Any) -> None:
        super().__init__(pd)
        if not 1e-30 <= getattr(pd.op_desc, "temperature", 1.0) <= 1e30:
            raise Unimplemented("the temperature is outside 1e-30 to 1e30")
        self.count = pd.outer_size * pd.inner_size
        self.in_bundles = pd.inner_size > 1 or pd.axis_size <= SHORT_ROW
        task_rows = min(LANES, self.count) if self.in_bundles else 1
        tasks = math.ceil(self.count / task_rows)
        self.threads = min(self.threads_for(self.count * pd.axis_size), tasks)
        self._dims = pd.outer_size, -1, pd.inner_size
        lanes = (task_rows,) if self.in_bundles else ()
        self._scratch_dims = (self.threads, pd.axis_size, *lanes)

    def shaped(self, array: np.ndarray) -> np.ndarray:
        """A tensor, or a value for each row, as the kernels take it."""
        return array.reshape(self._dims)

    def rows(self, memory: Memory) -> np.ndarray:
        return self.shaped(_flat(memory))

    def launch(self, kernel: Any, *arguments: Any) -> None:
        walk = kernel.across if self.in_bundles else kernel.along
        walk(self.threads, *arguments)

    def book_exponentials(self, one: Any) -> None:
        """Scratch for each thread, where a softmax keeps its exponentials."""
        self.book_scratch("exponentials", MemoryDesc(self._scratch_dims, one.dtype))

    def exponentials(self, ctx: ExecContext) -> np.ndarray:
        return ctx.scratch("exponentials").raw().reshape(self._scratch_dims)


@register
class NjitSoftmaxForward(_AlongAxis):
    op = SoftmaxForward
    supports = _FLOATS | {"algorithm", "prop_kind", "temperature", "scratchpad"}

    def __init__(self, pd: Any) -> None:
        super().__init__(pd)
        self._one = _one(pd.src_md, pd.dst_md)
        if pd.algorithm == "softmax":
            self.book_exponentials(self._one)

    def build(self) -> Run:
        kernel = getattr(_kernels(), self.pd.algorithm)
        inverse_temperature = self._one * (1 / self.pd.op_desc.temperature)

        def run(ctx: ExecContext) -> None:
            arrays = [self.rows(ctx["src"]), self.rows(ctx["dst"])]
            if self.pd.algorithm == "softmax":
                arrays.append(self.exponentials(ctx))
            self.launch(kernel, *arrays, inverse_temperature)

        return run


@register
class NjitSoftmaxBackward(_AlongAxis):
    op = SoftmaxBackward
    supports = _FLOATS | {"algorithm", "temperature", "scratchpad"}

    def build(self) -> Run:
        pd = self.pd
        names = "dst", "diff_dst", "diff_src"
        kernel = getattr(_kernels(), f"{pd.algorithm}_backward")
        inverse_temperature = _one(*map(pd.arg_md, names)) * (1 / pd.op_desc.temperature)

        def run(ctx: ExecContext) -> None:
            self.launch(kernel, *[self.rows(ctx[name]) for name in names], inverse_temperature)

        return run


class _Loss(_AlongAxis):
    """The kernels do the work on each element, and NumPy does that on each row."""

    def __init__(self, pd: Any) -> None:
        super().__init__(pd)
        if not pd.has_class_indices:
            raise Unimplemented("the labels must be class indices, not probabilities")

    def labels(self, ctx: ExecContext) -> np.ndarray:
        """The labels as s64, with -1 for an ignored one. prim has checked the others."""
        labels = _flat(ctx["labels"]).astype(np.int64)
        labels[labels == self.pd.op_desc.ignore_index] = -1
        return labels

    def row_weights(self, ctx: ExecContext, labels: np.ndarray) -> np.ndarray:
        """What each row's loss is multiplied by: its class's weight, and the reduction's factor."""
        row_weights = (labels >= 0).astype(np.float64)
        if "weight" in ctx:
            row_weights = np.where(labels >= 0, ctx["weight"].numpy()[labels].astype(np.float64), 0)
        if self.pd.op_desc.reduction != "mean":
            return row_weights
        divisor = row_weights.sum()
        return row_weights / divisor if divisor else row_weights * 0


@register
class NjitLossForward(_Loss):
    op = SoftmaxLossForward
    supports = _FLOATS | _LOSS_OPTIONS | {"diff_src", "prop_kind", "scratchpad"}

    def __init__(self, pd: Any) -> None:
        super().__init__(pd)
        if pd.dst_md:
            self.book_exponentials(_one(pd.src_md))

    def build(self) -> Run:
        kernels = _kernels()
        pd = self.pd
        one = _one(pd.src_md)

        @np.errstate(all="ignore")
        def run(ctx: ExecContext) -> None:
            src = self.rows(ctx["src"])
            labels = self.labels(ctx)
            row_weights = self.row_weights(ctx, labels)
            row_maxima, log_totals = np.zeros((2, self.count), one.dtype)
            half_losses = np.zeros(self.count)
            per_row = map(self.shaped, (labels, row_maxima, log_totals, half_losses))
            self.launch(kernels.losses, src, *per_row)
            adds_nothing = (row_weights == 0) & (half_losses == np.inf)
            losses = np.where(adds_nothing, 0, half_losses * row_weights) * 2
            if pd.op_desc.reduction == "none":
                ctx["loss"].write(losses.reshape(pd.row_dims))
            else:
                ctx["loss"].write(losses.sum() if row_weights.any() else 0.0)
            # An output that replaces the logits must be the last to be written.
            names = [name for name in ("workspace", "dst", "diff_src") if name in ctx]
            for name in sorted(names, key=lambda name: np.may_share_memory(_flat(ctx[name]), src)):
                if name == "workspace":
                    _flat(ctx[name])[:] = np.column_stack([row_maxima, log_totals]).ravel()
                elif name == "dst":
                    dst = self.rows(ctx[name])
                    self.launch(kernels.softmax, src, dst, self.exponentials(ctx), one)
                else:
                    factors = row_weights * pd.op_desc.loss_weight
                    per_row = map(self.shaped, (labels, row_maxima, log_totals, factors))
                    self.launch(kernels.loss_gradient, src, self.rows(ctx[name]), *per_row)

        return run


@register
class NjitLossBackward(_Loss):
    op = SoftmaxLossBackward
    supports = _FLOATS | _LOSS_OPTIONS | {"src", "diff_loss", "scratchpad"}

    def build(self) -> Run:
        kernels = _kernels()

        @np.errstate(all="ignore")
        def run(ctx: ExecContext) -> None:
            labels = self.labels(ctx)
            factors = self.row_weights(ctx, labels) * self.pd.op_desc.loss_weight
            if "diff_loss" in ctx:
                factors *= ctx["diff_loss"].numpy().astype(np.float64).ravel()
            out = self.rows(ctx["diff_src"])
            if "src" in ctx:
                row_maxima, log_totals = _flat(ctx["workspace"]).reshape(self.count, 2).T.copy()
                per_row = map(self.shaped, (labels, row_maxima, log_totals, factors))
                self.launch(kernels.loss_gradient, self.rows(ctx["src"]), out, *per_row)
            else:
                per_row = map(self.shaped, (labels, factors))
                arguments = self.rows(ctx["dst"]), out, *per_row, _one(ctx["dst"].md)
                self.launch(kernels.loss_gradient_from_probabilities, *arguments)

        return run


@register
class NjitSum(_Njit):
    op = Sum
    supports = _FLOATS | {"scales", "scratchpad"}

    def __init__(self, pd: Any) -> None:
        super().__init__(pd)
        real = _one(*pd.src_md, pd.dst_md).dtype
        self.book_scratch("total", MemoryDesc((min(pd.dst_md.size, _SUM_CHUNK),), real))

    def build(self) -> Run:
        kernels = _kernels()

        def run(ctx: ExecContext) -> None:
            total = ctx.scratch("total").raw()
            sources = [_flat(memory) for memory in ctx["src"]]
            dst = _flat(ctx["dst"])
            for start in range(0, dst.size, _SUM_CHUNK):
                chunk = slice(start, start + _SUM_CHUNK)
                partial = total[: dst[chunk].size]
                threads = self.threads_for(partial.size // 4)  # a sum is light work
                for number, (source, scale) in enumerate(zip(sources, self.pd.scales, strict=True)):
                    kernels.add_scaled(threads, partial, source[chunk], scale, number == 0)
                kernels.store_total(threads, partial, dst[chunk])

        return run
