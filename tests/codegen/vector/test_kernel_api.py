import numpy as np
import pytest
from helpers import INF, NAN, assert_close, logits, wide

import prim
from prim.kernel import Kernel, exp, expm1, log, log1p, loop, parallel, power, sweep, tanh

FUNCTIONS = {
    "exp": exp,
    "log": log,
    "expm1": expm1,
    "log1p": log1p,
    "tanh": tanh,
    "cbrt": lambda x: power(x, x.like(1.0) / 3.0),
}


@Kernel
def apply(frame, name, data_type):
    vector = frame.vector(data_type)
    src, dst = frame.array(0, data_type, vector), frame.array(1, data_type, vector)
    for index, count in sweep(vector, frame.integer("length")):
        dst.store(index, FUNCTIONS[name](src.load(index, count)), count)


@pytest.mark.parametrize("data_type", ["f32", "f64"])
@pytest.mark.parametrize("name", ["exp", "log"])
@np.errstate(all="ignore")
@pytest.mark.everywhere
def test_maths_over_the_whole_range(engine, name, data_type):
    info = np.finfo(prim.DataType(data_type).numpy)
    powers = np.linspace(np.log(info.tiny) + 0.01, np.log(info.max) - 0.01, 20001)
    special = [0, 1, -1, INF, -INF, NAN, -1e30, 1e30, info.smallest_subnormal, info.max]
    x = np.array([*(powers if name == "exp" else np.exp(powers)), *special], info.dtype)
    y = np.empty_like(x)
    parallel(apply.compile(engine.isa, name, data_type), 1, threads=1, work=0, length=len(x))(x, y)
    assert_close(y, getattr(np, name)(wide(x)))


@pytest.mark.parametrize("data_type", ["f32", "f64"])
@pytest.mark.parametrize("name", ["expm1", "log1p", "tanh", "cbrt"])
@np.errstate(all="ignore")
def test_maths_from_tiny_to_large(engine, name, data_type):
    sizes = np.geomspace(1e-30, 80, 20001)
    x = np.array([*sizes, *-sizes, 0, -1, INF, NAN], prim.DataType(data_type).numpy)
    y = np.empty_like(x)
    parallel(apply.compile(engine.isa, name, data_type), 1, threads=1, work=0, length=len(x))(x, y)
    third = float(x.dtype.type(1) / 3)
    assert_close(y, wide(x) ** third if name == "cbrt" else getattr(np, name)(wide(x)))


@Kernel
def spell(frame, option):
    frame.array(0, "s64", frame.vector())[0] = len(repr(option))


def test_equal_options_of_other_types_are_other_kernels():
    out = np.zeros(1, np.int64)
    for option in (1, True, 1.0, (1,), (True,), 0.0, -0.0):
        parallel(spell.compile("portable", option), 1, threads=1, work=0)(out)
        assert out[0] == len(repr(option))


@Kernel
def record_workers(frame):
    workers = frame.array(0, "s64", frame.vector())
    for task in frame.tasks():
        workers[task] = frame.worker + frame.table("offsets")[task % 2]


def test_every_task_runs_once_in_even_shares():
    workers, compiled = np.full(10, -1), record_workers.compile("portable")
    parallel(compiled, 10, threads=5, work=1e9, offsets=[0, 100])(workers)
    assert workers.tolist() == [0, 100, 1, 101, 2, 102, 3, 103, 4, 104]


def test_misuse_is_reported():
    compiled, x = apply.compile("portable", "exp", "f32"), logits(4)
    with pytest.raises(prim.InvalidArguments, match=r"reads.*length"):
        parallel(compiled, 1, threads=1, work=0, size=4)
    launch = parallel(compiled, 1, threads=1, work=0, length=4)
    for arrays in ([x], [x, [0.0] * 4]):
        with pytest.raises(prim.InvalidArguments, match="2 NumPy arrays"):
            launch(*arrays)
    with pytest.raises(prim.InvalidArguments, match="options"):
        apply.compile("portable", "exp", object())
    with pytest.raises(prim.InvalidArguments, match="tier"):
        apply.compile("neon", "exp", "f32")
    with pytest.raises(TypeError, match="when"):
        Kernel(lambda frame: 1 if frame.first else 2).compile("portable")
    with pytest.raises(TypeError, match="break"):
        Kernel(lambda frame: next(loop(0, 4))).compile("portable")
    with pytest.raises(RuntimeError, match="inside"):
        next(loop(0, 4))
