"""What a call costs on a shape that the process has not seen, beside a repeated one."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import prim
import prim.interop.torch as P
from benchmarks.problem import normal
from benchmarks.report import microseconds
from benchmarks.timing import take_turns

Call = Callable[[int], Callable[[], Any]]
"""Makes the call of one size, with its data."""
_SIZES = range(101, 401)
_ROUNDS = 7


def _first_and_second(call: Call) -> tuple[float, float]:
    """The mean seconds of each size's first call, with any planning; and of its second."""
    prim.clear_caches()
    call(_SIZES.start - 1)()
    times = np.zeros((len(_SIZES), 2))
    for number, run in enumerate(map(call, _SIZES)):
        for visit in range(2):
            started = time.perf_counter()
            run()
            times[number, visit] = time.perf_counter() - started
    return tuple(times.mean(0))


def _line(ours: Call, theirs: Call) -> str:
    _first_and_second(ours)  # it compiles
    rounds = [(*_first_and_second(ours), _first_and_second(theirs)[0]) for _ in range(_ROUNDS)]
    new, repeated, peer = map(statistics.median, zip(*rounds, strict=True))
    return (
        f"{microseconds(new)} us, {new / repeated:.2f} times a repeated one's "
        f"(PyTorch: {microseconds(peer)} us)"
    )


def _on_rows(function: Callable[[Any], Any], convert: Callable[[np.ndarray], Any]) -> Call:
    data = normal((_SIZES.stop, 32), "f32")

    def call(rows: int) -> Callable[[], Any]:
        x = convert(data[:rows])
        return lambda: function(x)

    return call


def _trained(function: Callable[[torch.Tensor], torch.Tensor]) -> Call:
    def step(x: torch.Tensor) -> None:
        torch.autograd.grad(function(x), x, x.detach())

    return _on_rows(step, lambda x: torch.from_numpy(x).requires_grad_())


def _decoding(attend: Callable[..., torch.Tensor]) -> Call:
    query, cache = torch.randn(1, 8, 1, 64), torch.randn(1, 8, _SIZES.stop, 64)

    def call(length: int) -> Callable[[], Any]:
        keys = cache[:, :, :length]
        return lambda: attend(query, keys, keys)

    return call


def lines() -> Iterator[tuple[str, str]]:
    ours, theirs = (lambda x: P.softmax(x, -1)), (lambda x: x.softmax(-1))
    their_softmax = _on_rows(theirs, torch.from_numpy)
    yield (
        "`prim.softmax`, 100 to 400 rows of 32",
        _line(_on_rows(prim.softmax, np.asarray), their_softmax),
    )
    yield "the same through PyTorch", _line(_on_rows(ours, torch.from_numpy), their_softmax)
    yield "the same, both passes", _line(_trained(ours), _trained(theirs))
    weight = torch.randn(32, requires_grad=True)
    norm = P.rowwise(lambda x, weight: x / np.sqrt((x * x).mean() + 1e-6) * weight)
    yield (
        "RMS norm as a row function, both passes",
        _line(_trained(lambda x: norm(x, weight)), _trained(lambda x: F.rms_norm(x, [32], weight))),
    )
    contenders = {"prim": P.scaled_dot_product_attention, "PyTorch": F.scaled_dot_product_attention}
    yield "attention, one query on 100 to 400 keys", _line(*map(_decoding, contenders.values()))
    seconds = take_turns({name: _decoding(attend)(8) for name, attend in contenders.items()})
    shown = {name: microseconds(each) for name, each in seconds.items()}
    yield "the same on 8 keys, repeated", f"{shown['prim']} us (PyTorch: {shown['PyTorch']} us)"
