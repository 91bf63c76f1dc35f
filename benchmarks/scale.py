"""How time, scratch and error grow with the size of a problem."""

from collections.abc import Iterator

import numpy as np

import prim
from benchmarks import problems
from benchmarks.problem import Shape, empty, normal
from benchmarks.timing import take_turns

_TENFOLD = [
    ((512, 50257), (5120, 50257), 1),
    ((1, 128256), (1, 1282560), 1),
    ((262144, 2), (2621440, 2), 1),
    ((448, 16, 28, 28), (4480, 16, 28, 28), 1),
    ((4096, 256), (40960, 256), 0),
]


def _bound(shape: Shape, axis: int) -> prim.ExecContext:
    x = normal(shape, "f32")
    pd = prim.Engine().primitive_desc(prim.SoftmaxForward(prim.MemoryDesc.of(x), axis=axis))
    return prim.Primitive(pd).bind(src=x, dst=empty(shape, "f32"))


def _errors(shape: Shape) -> tuple[str, str]:
    """Each library's largest relative error, and its largest error in a row's sum."""
    problem = problems.softmax("f32", shape)
    relative = []
    sums = []
    for name in ("prim", "oneDNN", "PyTorch"):
        if name in problem.contenders:
            problem.contenders[name]()
            relative.append(f"{name} {np.abs(problem.out / problem.expected - 1).max():.1e}")
            sums.append(f"{name} {np.abs(problem.out.sum(1, np.float64) - 1).max():.1e}")
    return ", ".join(relative), ", ".join(sums)


def lines() -> Iterator[tuple[str, str]]:
    for small, large, axis in _TENFOLD:
        contexts = {shape: _bound(shape, axis) for shape in (small, large)}
        seconds = take_turns({shape: context.execute for shape, context in contexts.items()})
        scratch = contexts[large].pd.scratch_bytes / contexts[small].pd.scratch_bytes
        case = "softmax from {} to {}".format(*("x".join(map(str, s)) for s in (small, large)))
        yield case, f"time {seconds[large] / seconds[small]:.1f}x, scratch {scratch:.1f}x"
    for shape in ((8192, 64), (64, 50257), (1, 2**26)):
        relative, sums = _errors(shape)
        yield f"relative error on {shape[0]}x{shape[1]}", relative
        yield f"error of a row's sum on {shape[0]}x{shape[1]}", sums
