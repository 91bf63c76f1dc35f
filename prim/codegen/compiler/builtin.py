"""Makes native code a builtin function of Python. A ctypes call costs three times as much."""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from prim.codegen.compiler.frame import first_field, words_at
from prim.codegen.compiler.kernel import load_function
from prim.codegen.compiler.team import call
from prim.codegen.vector.emitter import I64, VOID, builder, emitting
from prim.codegen.vector.value import Value

# A builtin's `self` is an array of these words, and then the data. The first four are its
# PyMethodDef, which must live as long as it does.
_NAME, _ENTRY, _FLAGS, _DOC, _TARGET, _RELEASE_GIL, _TAKE_GIL, _NEW_INT, _HEADER = range(9)
_PYTHON_API = "PyEval_SaveThread", "PyEval_RestoreThread", "PyLong_FromLongLong"
_LAUNCH = b"launch"
_METH_O = 8
_OF_TWO_WORDS = ir.FunctionType(I64, [I64, I64])

_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


def builtin(target: int, data: bytes) -> Callable[[Any], int]:
    """A function of one object. It calls the code at `target` with the data and that object.

    The code runs without the GIL, and gives an s64.
    """
    name, *api = _addresses()
    header = struct.pack(f"{_HEADER}Q", name, load_function(trace), _METH_O, 0, target, *api)
    words = np.frombuffer(header + data, np.uint8)
    return _new_builtin(words.ctypes.data, words, None)


@functools.cache
def _addresses() -> list[int | None]:
    pointers = _LAUNCH, *(ctypes.pythonapi[name] for name in _PYTHON_API)
    return [ctypes.cast(each, ctypes.c_void_p).value for each in pointers]  # type: ignore[arg-type]


def trace(symbol: str) -> tuple[str, None]:
    entry = ir.Function(ir.Module(), _OF_TWO_WORDS, symbol)
    entry.attributes.add("nounwind")
    with emitting(entry, "portable"):
        self, argument = entry.args
        words = words_at(first_field(Value(self)))
        thread = call(words[_RELEASE_GIL], ir.FunctionType(I64, []))
        status = call(words[_TARGET], _OF_TWO_WORDS, (words + _HEADER).as_integer().ir, argument)
        call(words[_TAKE_GIL], ir.FunctionType(VOID, [I64]), thread)
        builder().ret(call(words[_NEW_INT], ir.FunctionType(I64, [I64]), status))
    return str(entry.module), None
