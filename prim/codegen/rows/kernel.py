"""Row kernels: a body for one group of rows, with its passes declared beside it."""

import functools
from collections.abc import Callable
from typing import Generic, TypeVar

from prim.codegen.compiler.frame import Frame
from prim.codegen.compiler.kernel import Kernel
from prim.codegen.rows.across import Across
from prim.codegen.rows.along import Along
from prim.codegen.rows.base import Rows
from prim.codegen.rows.layout import Passes, RowLayout, Walk
from prim.desc.data_type import DataType

Options = TypeVar("Options")
_WALKERS = {Walk.ALONG: Along, Walk.ACROSS: Across}


class RowKernel(Kernel, Generic[Options]):
    """It is compiled for a `RowLayout` and a record of options."""

    def __init__(
        self,
        body: Callable[[Rows, Options], None],
        passes: Callable[[Options], Passes],
        keeps_subnormals: bool,
    ) -> None:
        @functools.wraps(body)
        def walk(frame: Frame, layout: RowLayout, options: Options) -> None:
            if layout.real is DataType.f32 and not keeps_subnormals:
                frame.flush_subnormals()
            walker = _WALKERS[layout.walk](frame, layout, passes(options))
            walker.walk(lambda rows: body(rows, options))
            walker.contract.check_complete()

        super().__init__(walk)
        self.passes = passes


def row_kernel(
    passes: Callable[[Options], Passes], *, keeps_subnormals: bool = False
) -> Callable[[Callable[[Rows, Options], None]], RowKernel[Options]]:
    """Decorates a body. `passes` says what it does, given its options."""
    return lambda body: RowKernel(body, passes, keeps_subnormals)
