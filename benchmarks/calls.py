"""What a small call of each function costs, also when its numbers keep changing."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import prim
from benchmarks.problem import normal
from benchmarks.report import microseconds
from benchmarks.timing import take_turns


def _beside(changing: float, fixed: float) -> str:
    return (
        f"{microseconds(changing)} us (repeated: {microseconds(fixed)} us; {changing / fixed:.2f}x)"
    )


def _with_new_numbers(call: Callable[[float], Any]) -> str:
    fresh = itertools.count(0.5, 1e-7)
    same = itertools.repeat(0.5)
    seconds = take_turns({"new": lambda: call(next(fresh)), "same": lambda: call(next(same))})
    return _beside(seconds["new"], seconds["same"])


def _with_a_plugin(call: Callable[[float], Any]) -> str:
    """It is called as `_with_new_numbers` calls it, beside a plugin that takes f16 alone."""

    class ForF16(prim.Implementation):
        name = "for_f16"
        op = prim.SoftmaxForward
        supports = ("f16",)

        def build(self) -> Callable[[prim.ExecContext], None]:
            raise AssertionError("it cannot serve f32")

    prim.register(ForF16)
    try:
        return _with_new_numbers(call)
    finally:
        prim.unregister(ForF16)


def _beside_softmax() -> Iterator[tuple[str, str]]:
    x = normal((1, 10), "f32")
    weight = normal((10,), "f32")
    labels = np.array([3])
    row_function = prim.rowwise(lambda x, weight: x / np.sqrt((x * x).mean() + 1e-6) * weight)
    calls = {
        "`softmax`": lambda: prim.softmax(x),
        "`logsumexp`": lambda: prim.logsumexp(x),
        "`entropy`": lambda: prim.entropy(x),
        "`cross_entropy`": lambda: prim.cross_entropy(x, labels),
        "`quantize`": lambda: prim.quantize(x, "s8", 0.1),
        "`convert`": lambda: prim.convert(x, "bf16"),
        "a row function": lambda: row_function(x, weight),
    }
    seconds = take_turns(calls)
    softmax = seconds.pop("`softmax`")
    for name, own in seconds.items():
        yield f"{name}, 1x10", f"{microseconds(own)} us ({own / softmax:.2f} times softmax's)"


def lines() -> Iterator[tuple[str, str]]:
    yield from _beside_softmax()
    x = normal((1, 1000), "f32")
    yield "a new temperature, 1x1000", _with_new_numbers(lambda t: prim.softmax(x, temperature=t))
    yield (
        "the same, with a plugin for f16 registered",
        _with_a_plugin(lambda t: prim.softmax(x, temperature=t)),
    )
    yield "new scales, 2 of 1x1000", _with_new_numbers(lambda s: prim.scaled_sum([x, x], [s, 1.0]))
