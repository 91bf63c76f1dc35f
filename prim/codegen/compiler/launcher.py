"""Makes a program a builtin function of Python. A ctypes call costs three times as much."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from prim.codegen.compiler import object_layout as layout
from prim.codegen.compiler.arguments import Binder
from prim.codegen.compiler.kernel import load_function
from prim.codegen.compiler.native import call_on_words, read_record, words_at
from prim.codegen.compiler.program import SCRATCH_BYTES, Header
from prim.codegen.compiler.stages import emit_stages, emit_worker
from prim.codegen.vector.control import loop, when
from prim.codegen.vector.emitter import I64, builder, emitting
from prim.codegen.vector.value import Value, ValueLike
from prim.engine.runner import DECLINED


class _Python(NamedTuple):
    """The addresses of these names in Python's C API."""

    PyBytes_FromStringAndSize: Any
    Py_DecRef: Any
    PyEval_SaveThread: Any
    PyEval_RestoreThread: Any
    PyLong_AsLongLong: Any
    PyLong_FromLongLong: Any
    PyTuple_Type: Any


class _Prefix(NamedTuple):
    """A builtin's `self` is an array of these words, then `_Python`, then the program.

    The first four are its PyMethodDef, which must live as long as it does.
    """

    name: Any
    entry: Any
    flags: Any
    doc: Any
    runs_stages: Any


_NAME = ctypes.c_char_p(b"launch")
_METH_O = 8

_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


def launcher(program: np.ndarray, *, runs_stages: bool = True) -> Callable[[tuple[Any, ...]], Any]:
    """A function that runs the program on a launch, and gives `NativeRunner.run`'s status.

    Unless it `runs_stages`, it gives the bytes of the filled record in place of running them.
    """
    layout.require_known_layout()
    prefix = _Prefix(_address(_NAME), load_function(trace), _METH_O, 0, runs_stages)
    words = np.concatenate([np.array([*prefix, *_python()], np.int64), program])
    return _new_builtin(words.ctypes.data, words, None)


def _address(pointer: Any) -> int | None:
    return ctypes.cast(pointer, ctypes.c_void_p).value


@functools.cache
def _python() -> _Python:
    return _Python(*(_address(ctypes.pythonapi[name]) for name in _Python._fields))


def trace(symbol: str) -> tuple[str, None]:
    module = ir.Module()
    worker = emit_worker(module, f"{symbol}_work")
    entry = ir.Function(module, ir.FunctionType(I64, [I64, I64]), symbol)
    # Unwind tables have 32-bit relocations, on which LLVM's loader may abort under Windows.
    entry.attributes.add("nounwind")
    with emitting(entry, "portable"):
        _emit_entry(worker, *map(Value, entry.args))
    return str(module), None


def _emit_entry(worker: ir.Function, self: Value, argument: Value) -> None:
    words = words_at(words_at(self)[layout.DATA])
    prefix = read_record(_Prefix, words)
    python = read_record(_Python, words + len(prefix))
    program = words + (len(prefix) + len(python))
    header = read_record(Header, program)
    launch = words_at(argument)

    length = header.end - header.record
    memory = call_on_words(
        python.PyBytes_FromStringAndSize, 0, (length + launch[layout.LENGTH]) * 8
    )
    with when(memory == 0, likely=False):
        builder().ret(memory.ir)  # Python has set its MemoryError
    record = words_at(memory) + layout.FIRST_BYTES
    for index in loop(0, length):
        record[index] = program[header.record + index]

    def leave(status: ValueLike) -> None:
        call_on_words(python.Py_DecRef, memory)
        builder().ret(call_on_words(python.PyLong_FromLongLong, status).ir)

    read_int = functools.partial(call_on_words, python.PyLong_AsLongLong)
    binder = Binder(program, header, record, python.PyTuple_Type, read_int, lambda: leave(DECLINED))
    binder.bind(launch, items=record + length)
    with when(header.scratch_slot >= 0):
        scratch = words_at(launch[header.scratch_slot + layout.FIRST_ITEM])
        with when(words_at(scratch[layout.SHAPE])[0] < record[SCRATCH_BYTES]):
            leave(-record[SCRATCH_BYTES])
    with when(prefix.runs_stages == 0):
        builder().ret(memory.ir)
    thread = call_on_words(python.PyEval_SaveThread)
    status = emit_stages(worker, record, header.first_stage, length, words_at(header.pool_state))
    call_on_words(python.PyEval_RestoreThread, thread)
    leave(status)
