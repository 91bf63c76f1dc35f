"""prim's ops beside one another."""

import statistics
from collections.abc import Callable, Iterator

import prim
from benchmarks.problem import Run, Shape, empty, normal
from benchmarks.row_functions import fused
from benchmarks.timing import take_turns

_SHAPES = (8192, 64), (96, 1000), (16, 4096), (64, 50257)
Maker = Callable[[Shape], Run]


def _bound(op: type, data_type: str) -> Maker:
    def make(shape: Shape) -> Run:
        x = normal(shape, data_type)
        pd = prim.Engine().primitive_desc(op(prim.MemoryDesc.of(x)), impl="simd")
        return prim.Primitive(pd).bind(src=x, dst=prim.Memory(pd.dst_md)).execute

    return make


def _function(function: Callable[..., object]) -> Maker:
    def make(shape: Shape) -> Run:
        x = normal(shape, "f32")
        out = empty(shape, "f32")
        return lambda: function(x, out=out)

    return make


def _time_ratio(first: Maker, second: Maker) -> str:
    ratios = []
    for shape in _SHAPES:
        seconds = take_turns({"first": first(shape), "second": second(shape)})
        ratios.append(seconds["first"] / seconds["second"])
    return f"{statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def lines() -> Iterator[tuple[str, str]]:
    softmax = _bound(prim.SoftmaxForward, "f32")
    logsumexp = _bound(prim.LogSumExp, "f32")
    yield "logsumexp's time over softmax's", _time_ratio(logsumexp, softmax)
    yield "softmax, f64 over f32", _time_ratio(_bound(prim.SoftmaxForward, "f64"), softmax)
    yield "logsumexp, f64 over f32", _time_ratio(_bound(prim.LogSumExp, "f64"), logsumexp)
    rowwise = _function(fused("softmax"))
    yield "softmax, built-in over `rowwise`", _time_ratio(_function(prim.softmax), rowwise)
