"""The `numba` implementation's classes: which problems each accepts, and which kernels it calls."""

import importlib
import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np

import prim
from prim.impl.njit.walk import Walk

Run = Callable[[prim.ExecContext], None]

_FLOATS = {"f32", "bf16", "f16", "f64"}
_LOSS_OPTIONS = {
    *("u8", "s32", "s64"),
    *("dst", "weight", "reduction", "ignore_index", "loss_weight"),
}
_ELEMENTS_PER_THREAD = 16_000
_SUM_CHUNK = 1 << 17  # the running total stays in the cache


class _Njit(prim.Implementation[Any]):
    name = "numba"
    priority = 50

    def __init__(self, pd: Any) -> None:
        super().__init__(pd)
        if os.environ.get("NUMBA_DISABLE_JIT", "").strip().lstrip("0"):
            raise prim.Unimplemented("NUMBA_DISABLE_JIT is set")
        numbas_tier = prim.Engine(max_isa="all", threads=1).isa
        if pd.engine.isa != numbas_tier:
            raise prim.Unimplemented(f"Numba compiles for {numbas_tier}, above the engine's cap")
        if pd.has_zero_dim_memory:
            raise prim.Unimplemented("a tensor has no elements")

    @classmethod
    def name_on(cls, engine: Any) -> str:
        return f"numba:{engine.isa}"

    def threads_for(self, elements: int, tasks: int) -> int:
        return max(min(self.pd.engine.threads, tasks, elements // _ELEMENTS_PER_THREAD), 1)


def _kernels() -> Any:
    """They import Numba, which takes a second that only `build` may spend."""
    return importlib.import_module("prim.impl.njit.kernels")


def _one(*mds: prim.MemoryDesc) -> Any:
    """1 in the type of the arithmetic on these tensors."""
    return np.float64(1) if any(md.data_type == "f64" for md in mds) else np.float32(1)


def _flat(memory: prim.Memory) -> np.ndarray:
    """`raw` gives both 16-bit floats as uint16. The kernels tell f16 by its being int16."""
    bits = memory.raw()[memory.md.offset :]
    return bits.view(np.int16) if memory.md.data_type == "f16" else bits


class _AlongAxis(_Njit):
    def __init__(self, pd: Any) -> None:
        super().__init__(pd)
        if not 1e-30 <= getattr(pd.op_desc, "temperature", 1.0) <= 1e30:
            raise prim.Unimplemented("the temperature is outside 1e-30 to 1e30")
        self.count = pd.outer_size * pd.inner_size
        self.walk = Walk.of(pd.outer_size, pd.axis_size, pd.inner_size)
        self.threads = self.threads_for(self.count * pd.axis_size, self.walk.tasks)
        self._rooms_shape = (self.threads, *self.walk.room_dims(pd.axis_size))

    def rows(self, memory: prim.Memory) -> np.ndarray:
        return self.walk.shaped(_flat(memory))

    def launch(self, kernel: Any, *arguments: Any) -> None:
        kernel(self.walk.tasks, self.threads, *arguments)

    def book_rooms(self, one: Any) -> None:
        """Scratch for each thread, where a softmax keeps its exponentials."""
        self.book_scratch("rooms", prim.MemoryDesc(self._rooms_shape, one.dtype))

    def rooms(self, ctx: prim.ExecContext) -> np.ndarray:
        return ctx.scratch("rooms").raw().reshape(self._rooms_shape)


@prim.register
class NjitSoftmaxForward(_AlongAxis):
    op = prim.SoftmaxForward
    supports = _FLOATS | {"algorithm", "prop_kind", "temperature", "scratchpad"}

    def __init__(self, pd: Any) -> None:
        super().__init__(pd)
        self._one = _one(pd.src_md, pd.dst_md)
        if pd.algorithm == "softmax":
            self.book_rooms(self._one)

    def build(self) -> Run:
        kernel = getattr(_kernels(), self.pd.algorithm)
        sharpness = self._one * (1 / self.pd.op_desc.temperature)

        def run(ctx: prim.ExecContext) -> None:
            arrays = [self.rows(ctx["src"]), self.rows(ctx["dst"])]
            if self.pd.algorithm == "softmax":
                arrays.append(self.rooms(ctx))
            self.launch(kernel, *arrays, sharpness)

        return run


@prim.register
class NjitSoftmaxBackward(_AlongAxis):
    op = prim.SoftmaxBackward
    supports = _FLOATS | {"algorithm", "temperature", "scratchpad"}

    def build(self) -> Run:
        pd = self.pd
        names = "dst", "diff_dst", "diff_src"
        kernel = getattr(_kernels(), f"{pd.algorithm}_backward")
        sharpness = _one(*map(pd.arg_md, names)) * (1 / pd.op_desc.temperature)

        def run(ctx: prim.ExecContext) -> None:
            self.launch(kernel, *[self.rows(ctx[name]) for name in names], sharpness)

        return run


class _Loss(_AlongAxis):
    """What is needed once for each row is left to NumPy."""

    def __init__(self, pd: Any) -> None:
        super().__init__(pd)
        if not pd.has_class_indices:
            raise prim.Unimplemented("the labels must be class indices, not probabilities")

    def labels(self, ctx: prim.ExecContext) -> np.ndarray:
        """With -1 for the ignored ones. prim has checked the others."""
        labels = _flat(ctx["labels"]).astype(np.int64)
        labels[labels == self.pd.op_desc.ignore_index] = -1
        return labels

    def shares(self, ctx: prim.ExecContext, labels: np.ndarray) -> np.ndarray:
        """What each row's loss is multiplied by: its class's weight, and the reduction's factor."""
        shares = (labels >= 0).astype(np.float64)
        if "weight" in ctx:
            shares = np.where(labels >= 0, ctx["weight"].numpy()[labels].astype(np.float64), 0)
        if self.pd.op_desc.reduction != "mean":
            return shares
        divisor = shares.sum()
        return shares / divisor if divisor else shares * 0


@prim.register
class NjitLossForward(_Loss):
    op = prim.SoftmaxLossForward
    supports = _FLOATS | _LOSS_OPTIONS | {"diff_src", "prop_kind", "scratchpad"}

    def __init__(self, pd: Any) -> None:
        super().__init__(pd)
        if pd.dst_md:
            self.book_rooms(_one(pd.src_md))

    def build(self) -> Run:
        kernels = _kernels()
        pd = self.pd
        one = _one(pd.src_md)

        @np.errstate(all="ignore")
        def run(ctx: prim.ExecContext) -> None:
            src = self.rows(ctx["src"])
            labels = self.labels(ctx)
            shares = self.shares(ctx, labels)
            tops, log_totals = np.zeros((2, self.count), one.dtype)
            half_losses = np.zeros(self.count)
            per_row = map(self.walk.shaped, (labels, tops, log_totals, half_losses))
            self.launch(kernels.losses, src, *per_row)
            losses = np.where((shares == 0) & (half_losses == np.inf), 0, half_losses * shares) * 2
            if pd.op_desc.reduction == "none":
                ctx["loss"].write(losses.reshape(pd.row_dims))
            else:
                ctx["loss"].write(losses.sum() if shares.any() else 0.0)
            # An output that replaces the logits must be the last to be written.
            names = [name for name in ("workspace", "dst", "diff_src") if name in ctx]
            for name in sorted(names, key=lambda name: np.may_share_memory(_flat(ctx[name]), src)):
                if name == "workspace":
                    _flat(ctx[name])[:] = np.column_stack([tops, log_totals]).ravel()
                elif name == "dst":
                    dst = self.rows(ctx[name])
                    self.launch(kernels.softmax, src, dst, self.rooms(ctx), one)
                else:
                    factors = shares * pd.op_desc.loss_weight
                    per_row = map(self.walk.shaped, (labels, tops, log_totals, factors))
                    self.launch(kernels.loss_gradient, src, self.rows(ctx[name]), *per_row)

        return run


@prim.register
class NjitLossBackward(_Loss):
    op = prim.SoftmaxLossBackward
    supports = _FLOATS | _LOSS_OPTIONS | {"src", "diff_loss", "scratchpad"}

    def build(self) -> Run:
        kernels = _kernels()

        @np.errstate(all="ignore")
        def run(ctx: prim.ExecContext) -> None:
            labels = self.labels(ctx)
            factors = self.shares(ctx, labels) * self.pd.op_desc.loss_weight
            if "diff_loss" in ctx:
                factors *= ctx["diff_loss"].numpy().astype(np.float64).ravel()
            out = self.rows(ctx["diff_src"])
            if "src" in ctx:
                tops, log_totals = _flat(ctx["workspace"]).reshape(self.count, 2).T.copy()
                per_row = map(self.walk.shaped, (labels, tops, log_totals, factors))
                self.launch(kernels.loss_gradient, self.rows(ctx["src"]), out, *per_row)
            else:
                per_row = map(self.walk.shaped, (labels, factors))
                arguments = self.rows(ctx["dst"]), out, *per_row, _one(ctx["dst"].md)
                self.launch(kernels.loss_gradient_from_probabilities, *arguments)

        return run


@prim.register
class NjitSum(_Njit):
    op = prim.Sum
    supports = _FLOATS | {"scales", "scratchpad"}

    def __init__(self, pd: Any) -> None:
        super().__init__(pd)
        real = _one(*pd.src_md, pd.dst_md).dtype
        self.book_scratch("total", prim.MemoryDesc((min(pd.dst_md.size, _SUM_CHUNK),), real))

    def build(self) -> Run:
        kernels = _kernels()

        def run(ctx: prim.ExecContext) -> None:
            total = ctx.scratch("total").raw()
            sources = [_flat(memory) for memory in ctx["src"]]
            dst = _flat(ctx["dst"])
            for start in range(0, dst.size, _SUM_CHUNK):
                chunk = slice(start, start + _SUM_CHUNK)
                blocks = math.ceil(dst[chunk].size / kernels.SUM_BLOCK)
                threads = self.threads_for(dst[chunk].size // 4, blocks)  # a sum is light work
                for number, (source, scale) in enumerate(zip(sources, self.pd.scales, strict=True)):
                    kernels.add_scaled(blocks, threads, total, source[chunk], scale, number == 0)
                kernels.store_total(blocks, threads, total, dst[chunk])

        return run
