"""AMX's instructions. Each of its eight tile registers holds 16 rows of 64 bytes here."""

import contextlib
from collections.abc import Iterator

from prim.codegen.vector.control import when
from prim.codegen.vector.emitter import I8, VOID, current
from prim.codegen.vector.lanes import constants
from prim.codegen.vector.pointer import Pointer, VectorType
from prim.codegen.vector.value import ValueLike, as_value
from prim.desc.data_type import DataType

ROWS = 16
ROW_BYTES = 64
_REGISTERS = 8
_CONFIGURATION = b"".join(
    [
        bytes([1]).ljust(16, b"\0"),  # the palette
        (ROW_BYTES.to_bytes(2, "little") * _REGISTERS).ljust(32, b"\0"),
        (bytes([ROWS]) * _REGISTERS).ljust(16, b"\0"),
    ]
)


@contextlib.contextmanager
def configured() -> Iterator[None]:
    """The block may use the registers. Afterwards the thread has its own configuration again."""
    size = len(_CONFIGURATION)
    own, callers = (Pointer.stack(VectorType(DataType.u8, size), size) for _ in range(2))
    own.write(0, constants(I8, _CONFIGURATION))
    current().call("llvm.x86.sttilecfg", VOID, callers.address)
    current().call("llvm.x86.ldtilecfg", VOID, own.address)
    yield
    current().call("llvm.x86.tilerelease", VOID)
    # Another library may keep its configuration loaded between its calls.
    with when(callers.read(0, 0) != 0, likely=False):
        current().call("llvm.x86.ldtilecfg", VOID, callers.address)


def zero(register: int) -> None:
    current().call("llvm.x86.tilezero", VOID, I8(register))


def load(register: int, first: Pointer, row_step: ValueLike) -> None:
    """It reads all the rows whole. The step is in bytes."""
    current().call("llvm.x86.tileloadd64", VOID, I8(register), first.address, as_value(row_step).ir)


def store(register: int, first: Pointer, row_step: ValueLike) -> None:
    step = as_value(row_step).ir
    current().call("llvm.x86.tilestored64", VOID, I8(register), first.address, step)


def add_product(sums: int, left: int, right: int) -> None:
    """f32 sums gain the product of bf16 factors, whose words hold two neighbours in depth."""
    current().call("llvm.x86.tdpbf16ps", VOID, I8(sums), I8(left), I8(right))
