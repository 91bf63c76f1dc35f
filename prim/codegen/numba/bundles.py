"""A bundle: several rows of a matrix, which @njit code indexes as if they were one row.

`rows[index]` is a vector with that element of each row. A loop written for one row therefore runs
across the rows of a bundle, which fills the vectors however short or strided each row is.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import impl_ret_borrowed
from numba.extending import (
    intrinsic,
    lower_builtin,
    make_attribute_wrapper,
    models,
    register_model,
    type_callable,
)

from prim.codegen.numba.lanes import Lanes, common_type, element_of, shaped_like
from prim.codegen.numba.sizes import LANES, SHORT_ROW
from prim.codegen.vector.emitter import I32, I64, VOID, builder, current, emitting_into, mangled
from prim.codegen.vector.lanes import constants
from prim.codegen.vector.value import Value, maximum, minimum, where

_BYTES = ir.IntType(8).as_pointer()
_UNALIGNED = 1


class Bundle(types.Type):
    def __init__(self, dtype: Any, mutable: bool = True) -> None:
        self.dtype = dtype
        self.mutable = mutable
        super().__init__(f"Bundle{LANES}({dtype}{'' if mutable else ', readonly'})")


@register_model(Bundle)
class _BundleModel(models.StructModel):
    def __init__(self, manager: Any, rows: Bundle) -> None:
        members = [
            ("meminfo", types.MemInfoPointer(rows.dtype)),  # keeps the matrix alive
            ("data", types.voidptr),
            ("count", types.intp),  # of rows, up to LANES
            ("size", types.intp),  # of each row
            ("row_stride", types.intp),  # in bytes, from one row to the next
            ("step", types.intp),  # in bytes, from one element of a row to the next
        ]
        super().__init__(manager, rows, members)


make_attribute_wrapper(Bundle, "size", "size")


class _Access:
    """Emits the loads and stores of one bundle. Lanes beyond its last row touch no other memory."""

    def __init__(self, context: Any, bundle_type: Bundle, value: Any) -> None:
        self.fields = cgutils.create_struct_proxy(bundle_type)(context, builder(), value)
        self.element = context.get_data_type(bundle_type.dtype)
        self.vector = ir.VectorType(self.element, LANES)
        self.itemsize = bundle_type.dtype.bitwidth // 8
        self.count = Value(self.fields.count)
        self.row_stride = Value(self.fields.row_stride)
        self.step = Value(self.fields.step)
        self.is_adjacent = self.row_stride == self.itemsize

    def load(self, index: Value) -> Any:
        slot = current().allocate(self.vector)
        self._by_layout(
            index,
            whole=lambda at: builder().store(builder().load(at, align=_UNALIGNED), slot),
            partial=lambda at: builder().store(self._masked_load(at), slot),
            scattered=lambda: builder().store(self.gather(index), slot),
        )
        return builder().load(slot, typ=self.vector)

    def store(self, index: Value, vector: Any) -> None:
        self._by_layout(
            index,
            whole=lambda at: builder().store(vector, at, align=_UNALIGNED),
            partial=lambda at: self._masked_store(at, vector),
            scattered=lambda: self._scatter(index, vector),
        )

    def gather(self, index: Value) -> Any:
        """Plain loads: the gather instructions are slower than these on many CPUs."""
        vector = self.vector(ir.Undefined)
        for lane, address in enumerate(self._addresses(index)):
            element = builder().load(address, align=_UNALIGNED)
            vector = builder().insert_element(vector, element, I32(lane))
        return vector

    def _scatter(self, index: Value, vector: Any) -> None:
        # Spare lanes point at the last row, so that row's own lane must be stored after them.
        for lane, address in reversed(list(enumerate(self._addresses(index)))):
            builder().store(Value(vector).lane(lane).ir, address, align=_UNALIGNED)

    def _by_layout(
        self,
        index: Value,
        whole: Callable[[Any], Any],
        partial: Callable[[Any], Any],
        scattered: Callable[[], Any],
    ) -> None:
        if index.lanes:
            scattered()
            return
        address = self._address(index * self.step, self.vector)
        with builder().if_else(self.is_adjacent.ir) as (if_adjacent, if_apart):
            with if_adjacent, builder().if_else((self.count == LANES).ir) as (if_full, if_not):
                with if_full:
                    whole(address)
                with if_not:
                    partial(address)
            with if_apart:
                scattered()

    def _address(self, offset: Value, pointee: Any) -> Any:
        return builder().bitcast(builder().gep(self.fields.data, [offset.ir]), pointee.as_pointer())

    def _addresses(self, index: Value) -> list[Any]:
        """One for each lane. `index` is the same for all rows, or a vector with one for each."""
        last = self.count - 1
        offsets = index * self.step
        if index.lanes:
            offsets = where(self._has_row(), offsets, offsets.lane(last))
        addresses = []
        for lane in range(LANES):
            offset = offsets.lane(lane) if index.lanes else offsets
            start = minimum(last, lane) * self.row_stride
            addresses.append(self._address(start + offset, self.element))
        return addresses

    def _has_row(self) -> Value:
        return constants(I32, range(LANES)) < self.count

    def _masked_load(self, address: Any) -> Any:
        name = f"llvm.masked.load.{mangled(self.vector)}.p0"
        arguments = address, I32(_UNALIGNED), self._has_row().ir, self.vector(None)
        return current().call(name, self.vector, *arguments)

    def _masked_store(self, address: Any, vector: Any) -> None:
        name = f"llvm.masked.store.{mangled(self.vector)}.p0"
        current().call(name, VOID, vector, address, I32(_UNALIGNED), self._has_row().ir)

    def needs_buffer(self) -> Any:
        return (~self.is_adjacent & (Value(self.fields.size) <= SHORT_ROW)).ir

    def move_to_stack(self) -> Any:
        """Point the bundle at a new stack buffer, with its rows adjacent. Returns the buffer."""
        buffer = cgutils.alloca_once(builder(), self.vector, size=SHORT_ROW)
        self.fields.data = builder().bitcast(buffer, _BYTES)
        self.fields.count = I64(LANES)
        self.fields.row_stride = I64(self.itemsize)
        self.fields.step = I64(self.itemsize * LANES)
        return buffer


def _index_type(rows: Any, index: Any) -> Any:
    if isinstance(rows, Bundle) and isinstance(element_of(index), types.Integer):
        return shaped_like(types.intp, index)
    return None


@type_callable(operator.getitem)
def _type_load(_context: Any) -> Any:
    def typer(rows: Any, index: Any) -> Any:
        index = _index_type(rows, index)
        return index and Lanes(rows.dtype)(rows, index)

    return typer


@type_callable(operator.setitem)
def _type_store(_context: Any) -> Any:
    def typer(rows: Any, index: Any, value: Any) -> Any:
        index = _index_type(rows, index)
        if index and rows.mutable and common_type(value):
            return types.none(rows, index, Lanes(rows.dtype))
        return None

    return typer


@lower_builtin(operator.getitem, Bundle, types.Any)
def _load(context: Any, numbas_builder: Any, signature: Any, arguments: Any) -> Any:
    rows, index = arguments
    with emitting_into(numbas_builder):
        return _Access(context, signature.args[0], rows).load(Value(index))


@lower_builtin(operator.setitem, Bundle, types.Any, Lanes)
def _store(context: Any, numbas_builder: Any, signature: Any, arguments: Any) -> None:
    rows, index, vector = arguments
    with emitting_into(numbas_builder):
        _Access(context, signature.args[0], rows).store(Value(index), vector)


@intrinsic
def bundle(_: Any, matrix: Any, first: Any) -> Any:
    """Up to LANES rows of a 2-D array, from row `first`. Without such a row, its size is 0."""
    if not (isinstance(matrix, types.Array) and matrix.ndim == 2):
        return None
    if not (common_type(matrix.dtype) and isinstance(first, types.Integer)):
        return None

    def generate(context: Any, numbas_builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(matrix)(context, numbas_builder, arguments[0])
        height, size = map(Value, cgutils.unpack_tuple(numbas_builder, array.shape))
        row_stride, step = map(Value, cgutils.unpack_tuple(numbas_builder, array.strides))
        start = Value(arguments[1])
        rows = cgutils.create_struct_proxy(signature.return_type)(context, numbas_builder)
        with emitting_into(numbas_builder):
            data = builder().bitcast(array.data, _BYTES)
            rows.meminfo = array.meminfo
            rows.data = builder().gep(data, [(start * row_stride).ir])
            rows.count = maximum(minimum(height - start, LANES), 1).ir
            rows.size = where((start >= 0) & (start < height), size, 0).ir
            rows.row_stride = row_stride.ir
            rows.step = step.ir
        return impl_ret_borrowed(context, numbas_builder, signature.return_type, rows._getvalue())

    return Bundle(matrix.dtype, matrix.mutable)(matrix, types.intp), generate


def _on_stack(rows: Any, *, copies: bool) -> Any:
    """The signature and code of an intrinsic that moves short, scattered rows to the stack."""
    if not isinstance(rows, Bundle | types.Array):
        return None

    def generate(context: Any, numbas_builder: Any, _signature: Any, arguments: Any) -> Any:
        if isinstance(rows, types.Array):
            return impl_ret_borrowed(context, numbas_builder, rows, arguments[0])
        with emitting_into(numbas_builder):
            source = _Access(context, rows, arguments[0])
            result = _Access(context, rows, arguments[0])
            with builder().if_then(source.needs_buffer()):
                buffer = result.move_to_stack()
                if copies:
                    with cgutils.for_range(builder(), source.fields.size) as loop:
                        vector = source.gather(Value(loop.index))
                        builder().store(vector, builder().gep(buffer, [loop.index]))
        return impl_ret_borrowed(context, numbas_builder, rows, result.fields._getvalue())

    return rows(rows), generate


@intrinsic
def buffered(_: Any, rows: Any) -> Any:
    """A row or a bundle to read several times: itself, or a copy that is quicker to read.

    The copy lasts until the calling function returns.
    """
    return _on_stack(rows, copies=True)


@intrinsic
def scratch_for(_: Any, rows: Any) -> Any:
    """Scratch for values on their way to a row or a bundle: itself, or a quicker stack buffer.

    The buffer lasts until the calling function returns.
    """
    return _on_stack(rows, copies=False)
