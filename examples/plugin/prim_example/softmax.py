"""Another implementation of a built-in op."""

from collections.abc import Callable
from typing import Any

import prim


class OnlineSoftmax(prim.Implementation):
    """Softmax in two passes: the maximum and the sum come out of the same one."""

    name = "example:softmax"
    op = prim.SoftmaxForward
    priority = 200
    supports = {"f32", "bf16", "temperature"}

    def __init__(self, pd: Any) -> None:
        super().__init__(pd)
        if pd.inner_size != 1:
            raise prim.Unimplemented("the axis must be innermost")
        if pd.axis_size > 1024:
            raise prim.Unimplemented("rescaling an f32 sum loses accuracy on longer rows")
        if not 1e-30 < pd.op_desc.temperature < 1e30:
            raise prim.Unimplemented("the temperature's inverse must fit in f32")

    def build(self) -> Callable[[prim.ExecContext], None]:
        from prim.kernel import parallel  # loads LLVM, so not at import time
        from prim_example.kernels import online_softmax

        pd = self.pd
        launch = parallel(
            online_softmax.compile(pd.engine.isa, pd.src_md.data_type, pd.dst_md.data_type),
            pd.outer_size,
            threads=pd.engine.threads,
            work=pd.src_md.size,
            length=pd.axis_size,
            sharpness=1 / pd.op_desc.temperature,
        )
        return lambda ctx: launch(ctx["src"].raw(), ctx["dst"].raw())
