"""The rarer post-ops beside a cheap one, and the wide integers beside NumPy."""

import functools
from collections.abc import Iterator

import numpy as np

import prim
from benchmarks.problem import Run, empty, filled, normal
from benchmarks.timing import take_turns

_SHAPE = 96, 1000
_POST_OPS = {
    **{name: prim.Eltwise(name, 1) for name in ("relu", "tanh", "soft_relu", "mish")},
    **{name: prim.Eltwise(name) for name in ("gelu_tanh", "gelu_erf")},
    "pow 2": prim.Eltwise("pow", 1, 2),
    "pow 0.3": prim.Eltwise("pow", 1, 0.3),
}


def _softmax_with(post_op: prim.Eltwise) -> Run:
    x = normal(_SHAPE, "f32")
    desc = prim.SoftmaxForward(prim.MemoryDesc.of(x))
    pd = prim.Engine().primitive_desc(desc, prim.Attr(post_ops=[post_op]), impl="simd")
    return prim.Primitive(pd).bind(src=x, dst=empty(_SHAPE, "f32")).execute


def _over_numpy(ours: Run, theirs: Run) -> str:
    seconds = take_turns({"prim": ours, "NumPy": theirs})
    return f"{seconds['prim'] / seconds['NumPy']:.2f}"


def lines() -> Iterator[tuple[str, str]]:
    seconds = take_turns({name: _softmax_with(post_op) for name, post_op in _POST_OPS.items()})
    cheap = seconds.pop("relu")
    ratios = ", ".join(f"{name} {each / cheap:.1f}" for name, each in seconds.items())
    yield "softmax with a post-op, time over that with relu", ratios
    x = normal((2**20,), "f32")
    for name in ("s32", "s64"):
        a = filled(x * 1000, name)
        out = empty(x.shape, name)
        ours = functools.partial(prim.scaled_sum, [a, a[::-1].copy()], out=out)
        theirs = functools.partial(np.add, *ours.args[0], out=out)
        yield f"{name} sum of two, time over `np.add`'s", _over_numpy(ours, theirs)
        ours = functools.partial(prim.convert, x, name, out=out)
        theirs = functools.partial(np.copyto, out, x, "unsafe")
        yield f"f32 to {name}, time over NumPy's truncating cast", _over_numpy(ours, theirs)
