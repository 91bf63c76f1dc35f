"""A bf16 softmax in ordinary @njit loops."""

from collections.abc import Callable
from typing import Any

import prim


class NjitSoftmax(prim.Implementation):
    name = "example:njit_softmax"
    op = prim.SoftmaxForward
    priority = 75  # below the built-in simd, which is faster; ask for it by name, with impl=
    supports = {"bf16"}

    def __init__(self, pd: Any) -> None:
        super().__init__(pd)
        if pd.inner_size != 1:
            raise prim.Unimplemented("the axis must be innermost")
        if pd.axis_size > 4096:
            raise prim.Unimplemented("an f32 sum loses accuracy on longer rows")
        self.book_scratch("exponentials", prim.MemoryDesc((pd.axis_size,), "f32"))

    def build(self) -> Callable[[prim.ExecContext], None]:
        from prim_example.njit_loops import softmax_rows  # starts Numba, so not at import time

        shape = self.pd.outer_size, self.pd.axis_size

        def run(ctx: prim.ExecContext) -> None:
            src = ctx["src"].raw().reshape(shape)
            dst = ctx["dst"].raw().reshape(shape)
            softmax_rows(src, dst, ctx.scratch("exponentials").raw())

        return run
