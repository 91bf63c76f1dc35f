"""The reference for a row function: the function itself, on one f64 row after another."""

import numpy as np

from prim.desc.data_type import DataType
from prim.desc.errors import InvalidArguments
from prim.desc.layout.strides import with_extent
from prim.desc.ops.rowwise.descriptor import Rowwise, RowwisePrimitiveDesc, present_program
from prim.engine.context import ExecContext
from prim.engine.memory import Memory
from prim.engine.registry import register
from prim.impl.ref.base import TYPES_AND_LAYOUTS, Reference
from prim.impl.ref.chunks import Chunk, RowGroup, row_groups


@register
class RefRowwise(Reference[RowwisePrimitiveDesc]):
    op = Rowwise
    supports = TYPES_AND_LAYOUTS

    def compute(self, ctx: ExecContext) -> None:
        op = self.pd.op_desc
        if present_program(op) != op.program:
            raise InvalidArguments(
                f"{op.kind}: a value that it reads from outside has changed since the descriptor "
                "was made; make a new one"
            )
        for rows in row_groups(op.leader(), self.pd.axis):
            self._compute_rows(ctx, rows)

    def _compute_rows(self, ctx: ExecContext, rows: RowGroup) -> None:
        op = self.pd.op_desc
        program = op.program
        chunk = rows.all_of_it
        inputs = [self._rows_last(chunk, ctx[name]) for name in op.tensors()]
        numbers = {name: np.float64(number) for name, number in op.numbers().items()}
        shape = inputs[0].shape
        results = [
            np.empty(
                shape if program.is_per_element(number) else with_extent(shape, len(shape) - 1, 1)
            )
            for number in range(len(program.results))
        ]
        for index in np.ndindex(shape[:-1]):
            returned = op.definition.function(*[values[index] for values in inputs], **numbers)
            for result, value in zip(
                results, returned if program.returns_tuple else [returned], strict=True
            ):
                result[index] = value
        outputs = ctx["dst"] if program.returns_tuple else [ctx["dst"]]
        for number, (memory, result) in enumerate(zip(outputs, results, strict=True)):
            if program.is_per_element(number):
                chunk.write(memory, np.moveaxis(result, -1, op.axis))
            else:
                rows.write_per_row(memory, result)

    def _rows_last(self, chunk: Chunk, memory: Memory) -> np.ndarray:
        """A copy, which the function may change."""
        dtype = np.bool_ if memory.md.data_type is DataType.bool else np.float64
        values = np.broadcast_to(chunk.stored(memory), chunk.shape)
        return np.moveaxis(values, self.pd.axis, -1).astype(dtype, order="C")
