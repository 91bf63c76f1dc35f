"""What a kernel's body is given: its arrays, its values, and its share of the tasks."""

import contextlib
from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from prim.codegen.compiler.native import WORD
from prim.codegen.vector import float_mode
from prim.codegen.vector.control import Var, loop
from prim.codegen.vector.emitter import F64, I64, POINTER, builder, current, emitting
from prim.codegen.vector.pointer import Pointer, VectorType
from prim.codegen.vector.value import Value, ValueLike, as_value
from prim.codegen.vector.widths import vector_lanes
from prim.desc.data_type import DataType, data_type_of

KERNEL_TYPE = ir.FunctionType(I64, [POINTER, POINTER, I64, I64, I64])
"""status = kernel(values, items, first task, last task, worker)

The items are the addresses of the launch's tensors, and then its floats.
A positive status is a failure. A negative one reports the work of the later stages.
"""


class Frame:
    """The run-time inputs of one call of a kernel. Several calls share the tasks between them."""

    def __init__(self) -> None:
        values, items, *numbers = current().function.args
        self._values, self._items = (Pointer(p, DataType.s64, WORD) for p in (values, items))
        self.first, self.last, self.worker = map(Value, numbers)
        self._parameters: dict[str, str] = {}
        self._array_count = 0
        self._status = Var(0)
        self._exit = builder().append_basic_block()

    def tasks(self) -> Iterator[Value]:
        """Loop over this call's tasks."""
        return loop(self.first, self.last)

    def vector(self, data_type: Any = "f32") -> VectorType:
        """The tier's vector of f32 or f64."""
        data_type = data_type_of(data_type)
        return VectorType(data_type, vector_lanes(current().tier, data_type))

    def array(self, position: ValueLike, data_type: Any, vector: VectorType) -> Pointer:
        """The data of one of the arrays that the launch is called with."""
        if not isinstance(position, Value):
            if position < 0:
                raise IndexError(f"array: positions count from 0, got {position}")
            self._array_count = max(self._array_count, int(position) + 1)
        return Pointer.at(self._items[position], data_type_of(data_type), vector)

    def integer(self, name: str) -> Value:
        """The s64 value that `parallel` is given under this name."""
        return self._parameter(name, "integer")

    def real(self, name: str) -> Value:
        """The f64 value that `parallel` is given under this name."""
        with current().at_entry():
            return self._parameter(name, "real").view(F64)

    def table(self, name: str) -> Pointer:
        """The sequence of integers that `parallel` is given under this name."""
        with current().at_entry():
            return self._values + self._parameter(name, "table")

    def flush_subnormals(self) -> None:
        """Let subnormal results become zero from here on, where that is faster."""
        float_mode.flush_results()

    def stop(self, *, failed: bool = False) -> None:
        """Leave the kernel, as from inside `when`. After a failure no later stage runs."""
        self._status.value = as_value(int(failed))
        builder().branch(self._exit)
        builder().position_at_end(builder().append_basic_block())  # for code that cannot run

    def _parameter(self, name: str, kind: str) -> Value:
        if self._parameters.setdefault(name, kind) != kind:
            raise TypeError(f"{name!r} is read both as {self._parameters[name]} and as {kind}")
        with current().at_entry():
            return self._values[list(self._parameters).index(name)]


def number(frame: Frame, name: str, index: Value | None = None) -> Value:
    """One of the launch's floats, as an f64. Only the built-ins have them."""
    slot = frame.integer(name)
    if index is not None:
        return frame._items[slot + index].view(F64)
    with current().at_entry():
        return frame._items[slot].view(F64)


def report_work(frame: Frame, work: Value) -> None:
    """From a stage of one task: keep the later stages on one thread, if this work is small."""
    frame._status.value = -1 - work


def report_failure(frame: Frame, bits: Value) -> None:
    """Add to the status, and carry on: other threads may be waiting for this one."""
    frame._status.value |= bits


@contextlib.contextmanager
def kernel_frame(module: ir.Module, symbol: str, tier: str) -> Iterator[Frame]:
    """Emit a kernel function round whatever the `with` block emits."""
    function = ir.Function(module, KERNEL_TYPE, symbol)
    function.attributes.add("nounwind")
    with emitting(function, tier):
        frame = Frame()
        # Each thread has its own float mode, and results must not depend on which one runs.
        callers_mode = float_mode.set_default()
        yield frame
        builder().branch(frame._exit)
        builder().position_at_end(frame._exit)
        float_mode.restore(callers_mode)
        builder().ret(frame._status.value.ir)
