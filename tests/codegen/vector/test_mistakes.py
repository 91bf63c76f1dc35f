"""A mistake in a kernel is an error that names the cure."""

import numpy as np
import pytest

from prim.kernel import Kernel, Var, loop, parallel, sum_lanes, sweep, when, where


def compiled(body):
    def kernel(frame):
        vector = frame.vector()
        data = frame.array(0, "f32", vector)
        body(frame, data, data.load())

    return Kernel(kernel).compile("portable")


def sum_used_after_the_loop(frame, data, x):
    total = 0.0
    for index in loop(0, frame.last):
        total = total + data.load(index)
    data.store(0, total)


def sum_used_only_in_the_loop(frame, data, x):
    for index in frame.tasks():
        x = (x + data.load(index)) * 0.5
        data.store(index, x + 0.0)


def running_sum(frame, data, _):
    total = data.vector.full(0.0)
    for index, count in sweep(data.vector, frame.last):
        total += data.load(index, count)
        data.store(index, total, count)


def assigned_in_a_branch(frame, data, x):
    with when(frame.last > 1):
        x = x * 2.0
    data.store(0, x)


@pytest.mark.parametrize(
    "body", [sum_used_after_the_loop, sum_used_only_in_the_loop, running_sum, assigned_in_a_branch]
)
def test_a_value_that_needs_a_var(body):
    with pytest.raises(TypeError, match="Var"):
        compiled(body)


def test_a_name_may_be_used_again_in_a_loop():
    def body(frame, data, x):
        total = Var(x)
        index = frame.last + 1
        for index in loop(index, 4):  # noqa: B020
            x = data.load(4 * index)
            x = x * x
            total.value += x
        data.store(0, total.value)
        frame.stop()
        data[0] = -1.0

    data = np.arange(16, dtype=np.float32)
    expected = data[:4] + data[8:12] ** 2 + data[12:] ** 2
    parallel(compiled(body), 1, threads=1, work=0)(data)
    assert data[:4].tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("body", "cure"),
    [
        (lambda frame, data, x: data.__setitem__(0, sum_lanes(x)), r"\.lane\(0\)"),
        (lambda frame, data, x: data[x], "index: expected a scalar"),
        (lambda frame, data, x: data.store(0, x, x), "count: expected a scalar"),
        (lambda frame, data, x: data.store(0, data.vector.full(x)), "full: expected a scalar"),
        (lambda frame, data, x: data.load(parts=0), "parts"),
        (lambda frame, data, x: data.load(parts=2).lane(0), "split"),
        (lambda frame, data, x: x.lane(4), "0 to 3"),
        (lambda frame, data, x: frame.table("t").store(0, x), "the vector that x"),
        (lambda frame, data, x: frame.table("t").load(0, 1), r"pointer\[index\]"),
        (lambda frame, data, x: frame.array(-1, "f32", data.vector), "from 0"),
        (lambda frame, data, x: list(loop(0, 4, 0)), "step"),
        (lambda frame, data, x: list(loop(0, x)), "loop: expected a scalar"),
        (lambda frame, data, x: when(x > 0.0).__enter__(), "where"),
        (lambda frame, data, x: when(True).__enter__(), "Python's if"),
        (lambda frame, data, x: where(x, 1.0, 0.0), "comparison"),
    ],
)
def test_a_wrong_operand(body, cure):
    with pytest.raises((TypeError, ValueError, IndexError), match=cure):
        compiled(body)
