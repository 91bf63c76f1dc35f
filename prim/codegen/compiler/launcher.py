"""Makes a program a builtin function of Python. A ctypes call costs three times as much."""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from prim.codegen.compiler import object_layout as layout
from prim.codegen.compiler.arguments import Binder, Runtime, runtime
from prim.codegen.compiler.kernel import load_function
from prim.codegen.compiler.native import call_on_words, read_record, words_at
from prim.codegen.compiler.stages import emit_stages, emit_worker
from prim.codegen.vector.control import when
from prim.codegen.vector.emitter import I64, builder, emitting
from prim.codegen.vector.value import Value


class _Prefix(NamedTuple):
    """A builtin's `self` is an array of these words, then the `Runtime`, then the program.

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


def launcher(program: np.ndarray, *, runs_stages: bool = True) -> Callable[[list[Any]], Any]:
    """A function that runs the program on a launch, and gives `NativeRunner.run`'s status.

    Unless it `runs_stages`, it gives the bytes of the filled record in place of running them.
    """
    layout.require_known_layout()
    name = ctypes.cast(_NAME, ctypes.c_void_p).value
    prefix = _Prefix(name, load_function(trace), _METH_O, 0, runs_stages)
    words = np.concatenate([np.array([*prefix, *runtime()], np.int64), program])
    return _new_builtin(words.ctypes.data, words, None)


def trace(symbol: str) -> tuple[str, None]:
    module = ir.Module()
    worker = emit_worker(module, f"{symbol}_work")
    entry = ir.Function(module, ir.FunctionType(I64, [I64, I64]), symbol)
    # Unwind tables have 32-bit relocations, on which LLVM's loader may abort under Windows.
    entry.attributes.add("nounwind")
    with emitting(entry, "portable"):
        _emit_entry(worker, *map(Value, entry.args))
    return str(module), None


def _emit_entry(worker: ir.Function, self: Value, launch: Value) -> None:
    words = words_at(words_at(self)[layout.DATA])
    prefix = read_record(_Prefix, words)
    python = read_record(Runtime, words + len(prefix))
    binder = Binder(python, words + (len(prefix) + len(python)), words_at(launch))
    binder.bind()
    with when(prefix.runs_stages == 0):
        builder().ret(binder.memory.ir)
    header = binder.header
    thread = call_on_words(python.PyEval_SaveThread)
    pool_state = words_at(header.pool_state)
    status = emit_stages(worker, binder.record, header.first_stage, binder.length, pool_state)
    call_on_words(python.PyEval_RestoreThread, thread)
    binder.leave(status)
