"""The reference for a row function: the function itself, on one row after another."""

from typing import Any

import numpy as np

from prim.desc.data_type import DataType
from prim.desc.errors import InvalidArguments
from prim.desc.ops.rowwise.descriptor import (
    Rowwise,
    RowwisePrimitiveDesc,
    first_input,
    flags_of,
    present_program,
    summed_results,
)
from prim.desc.ops.rowwise.value_types import tensor_types
from prim.engine.context import ExecContext
from prim.engine.memory import Memory
from prim.engine.registry import register
from prim.impl.ref.base import TYPES_AND_LAYOUTS, Reference
from prim.impl.ref.chunks import Chunk, row_groups
from prim.impl.ref.typed_rows import TypedValue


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
        outputs = ctx["dst"] if op.program.returns_tuple else [ctx["dst"]]
        totals = {number: np.zeros(outputs[number].md.dims) for number in summed_results(op)}
        for rows in row_groups(first_input(op), op.axis):
            chunk = rows.all_of_it
            for number, result in enumerate(self._results(ctx, chunk)):
                if number in totals:
                    chunk.add_to(totals[number], np.moveaxis(result, -1, op.axis))
                elif op.program.is_per_element(number):
                    chunk.write(outputs[number], np.moveaxis(result, -1, op.axis))
                else:
                    rows.write_per_row(outputs[number], result)
        for number, total in totals.items():
            outputs[number].write(total)

    def _results(self, ctx: ExecContext, chunk: Chunk) -> list[np.ndarray]:
        """The function's results for a chunk, with the rows along the last axis."""
        op = self.pd.op_desc
        inputs = {name: self._rows_last(chunk, ctx[name]) for name in op.tensors()}
        *row_dims, length = next(iter(inputs.values())).shape
        results = [
            np.empty((*row_dims, length if op.program.is_per_element(number) else 1))
            for number in range(len(op.program.results))
        ]
        for index in np.ndindex(*row_dims):
            returned = self._of_row({name: values[index] for name, values in inputs.items()})
            for result, value in zip(results, returned, strict=True):
                result[index] = value
        return results

    def _of_row(self, rows: dict[str, np.ndarray]) -> tuple[Any, ...]:
        op = self.pd.op_desc
        numbers = {name: np.float64(number) for name, number in op.numbers().items()}
        given = self._with_types(rows) if op.program.reads_types else rows | numbers
        tensors = [given.pop(name, None) for name in op.definition.tensors]
        returned = op.definition.function(*tensors, **given, **flags_of(op))
        return returned if op.program.returns_tuple else (returned,)

    def _with_types(self, rows: dict[str, np.ndarray]) -> dict[str, Any]:
        """The rows and the numbers. What a cast gives depends on the precision before it."""
        op = self.pd.op_desc
        first = first_input(op).data_type.numpy
        types = tensor_types({name: md.data_type.numpy for name, md in op.tensors().items()})
        given = {name: TypedValue(float(x), None, first) for name, x in op.numbers().items()}
        for name, (shown, held) in types.items():
            row = rows[name].astype(held) if op.program.casts else rows[name]
            given[name] = TypedValue(row, shown, first)
        return given

    def _rows_last(self, chunk: Chunk, memory: Memory) -> np.ndarray:
        """A copy, which the function may change."""
        dtype = np.bool_ if memory.md.data_type is DataType.bool else np.float64
        values = np.broadcast_to(chunk.stored(memory), chunk.shape)
        return np.moveaxis(values, self.pd.axis, -1).astype(dtype, order="C")
