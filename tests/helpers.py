import ctypes
import mmap
import os
import subprocess
import sys
import textwrap
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import prim
from prim.desc.primitive_desc import state_of

ROOT = Path(__file__).parent.parent
DTYPES = {"f32": np.float32, "bf16": ml_dtypes.bfloat16, "f16": np.float16, "f64": np.float64}
FP8 = {"f8_e4m3": ml_dtypes.float8_e4m3fn, "f8_e5m2": ml_dtypes.float8_e5m2}
INF, NAN = np.inf, np.nan


def logits(shape, data_type="f32", seed=0):
    return np.random.default_rng(seed).normal(0, 3, shape).astype(DTYPES[data_type])


def wide(array):
    return np.asarray(array).astype(np.float64)


def assert_close(got, exact, *, cancelling=0.0):
    """Within the design's bound: 3e-6 for f32, one unit in the last place for 16 bits.

    `cancelling` is the size of terms whose rounding stays when they cancel.
    """
    assert got.shape == np.shape(exact)
    arithmetic = 1e-14 if got.dtype == np.float64 else 3e-6
    allowed = arithmetic * (np.abs(exact) + cancelling)
    if got.itemsize == 2:
        info = ml_dtypes.finfo(got.dtype)
        exponent = np.floor(np.log2(np.maximum(np.abs(exact), float(info.tiny))))
        allowed = float(info.eps) * 2.0**exponent + arithmetic * cancelling
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(wide(got)[~finite], np.asarray(exact)[~finite])
    excess = np.abs(wide(got)[finite] - np.asarray(exact)[finite]) / (allowed[finite] + 1e-300)
    assert np.all(excess <= 1), f"off by {excess.max():.3g} times the allowance"


def execute(engine, desc, attr=None, **inputs):
    """Write logical inputs into the pd's layouts, run, and return the outputs as Memory."""
    pd, arguments = engine.primitive_desc(desc, attr), {}

    def filled(md, values):
        memory = prim.Memory(md)
        memory.write(values)
        return memory

    for name, md in pd.inputs.items():
        many = isinstance(md, tuple)
        arguments[name] = list(map(filled, md, inputs[name])) if many else filled(md, inputs[name])
    outputs = {name: prim.Memory(md) for name, md in pd.outputs.items()}
    prim.Primitive(pd).execute(**arguments, **outputs)
    return outputs


def run(*arguments, check=True, cwd=None, **environment):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
        timeout=600,  # an emulator takes twenty times as long
        cwd=cwd,
    )
    assert not check or result.returncode == 0, (
        f"{result.returncode}\n{result.stdout}{result.stderr}"
    )
    return result


PRELUDE = """
import numpy as np, numpy.random, numpy.testing, prim
def check(shape=(64, 1000)):
    x = np.random.default_rng(0).normal(0, 3, shape).astype(np.float32)
    e = np.exp(x.astype(np.float64))
    np.testing.assert_allclose(prim.softmax(x), e / e.sum(-1, keepdims=True), 3e-6)
    return prim.Engine().primitive_desc(prim.SoftmaxForward(prim.MemoryDesc.of(x))).impl_name
"""


def run_code(code, **options):
    """Run in a new process, where `check()` verifies a softmax and names its implementation."""
    return run("-c", PRELUDE + textwrap.dedent(code), **options)


def count_steps(action):
    """The lines of Python that `action()` runs, and the bytes that they allocate.

    The bytes show the work that one line can hide, such as copying a tuple to extend it.
    """
    lines = allocated = held = 0

    def on_event(frame, event, argument):
        nonlocal lines, allocated, held
        now, peak = tracemalloc.get_traced_memory()
        lines += 1
        allocated += peak - held
        held = now
        tracemalloc.reset_peak()
        return on_event

    tracer = sys.gettrace()
    tracemalloc.start()
    sys.settrace(on_event)
    try:
        action()
    finally:
        sys.settrace(tracer)
        tracemalloc.stop()
    return np.array([lines, allocated])


def stages_of(pd):
    return state_of(pd).impl.launch.stages


def slow(*values):
    """A test's parameters that wait for `-m slow`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def against_guard_page(nbytes, at_end):
    """Memory with an inaccessible page directly after it, or directly before it."""
    page = mmap.PAGESIZE
    size = -(-max(nbytes, 1) // page) * page
    pages = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for start in (0, page + size):
        address = ctypes.c_void_p(pages.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    return pages[page : page + size], size - nbytes if at_end else 0
