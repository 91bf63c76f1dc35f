"""What a call, an import and a first result cost."""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import prim
from benchmarks import problems
from benchmarks.peers import library, tensor
from benchmarks.problem import normal
from benchmarks.timing import take_turns

_IMPORT = "import numpy, time; t = time.perf_counter(); import prim; print(time.perf_counter() - t)"
_FIRST_RESULT = "import numpy, prim; prim.softmax(numpy.ones((96, 1000), 'float32'))"
_SLOW_TO_COMPILE = {
    "with a causal mask in bf16": (
        "import numpy, prim; "
        "prim.softmax(numpy.ones((96, 1000), prim.DataType.bf16.numpy), causal=True)"
    ),
    "with 32 post-ops": (
        "from prim import *; attr = Attr(post_ops=[Eltwise('logistic')] * 32); "
        "Primitive(Engine().primitive_desc(SoftmaxForward(MemoryDesc((96, 1000), 'f32')), attr))"
    ),
}


def _process_seconds(code: str, cache: str) -> float:
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"PRIM_CACHE_DIR": cache}, check=True
    )
    return time.perf_counter() - start


def _in_place_loss_bytes() -> tuple[int, int]:
    logits = normal((512, 50257), "bf16")
    labels = np.arange(512)
    prim.cross_entropy_with_grad(logits, labels, out=logits)
    tracemalloc.start()
    with ThreadPoolExecutor() as pool:  # a new thread, so that the scratch that it keeps counts
        pool.submit(prim.cross_entropy_with_grad, logits, labels, out=logits).result()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak, logits.nbytes


def lines() -> Iterator[tuple[str, str]]:
    def beside(seconds: dict[str, float], peer: str) -> str:
        theirs = f"{seconds[peer] * 1e6:.2f} us" if peer in seconds else "missing"
        return f"{seconds['prim'] * 1e6:.2f} us ({peer}: {theirs})"

    contenders = problems.softmax("f32", (1, 10)).contenders
    bound = take_turns({name: contenders[name] for name in contenders.keys() & {"prim", "oneDNN"}})
    yield ("bound `execute()` on 1x10", beside(bound, "oneDNN"))
    x = normal((1, 10), "f32")
    calls = {"prim": lambda: prim.softmax(x)}
    if torch := library("PyTorch"):
        same = tensor(x)
        calls["PyTorch"] = lambda: torch.softmax(same, -1)
    yield ("`prim.softmax(x)` on 1x10", beside(take_turns(calls), "PyTorch"))
    imports = [float(subprocess.check_output([sys.executable, "-c", _IMPORT])) for _ in range(5)]
    yield ("`import prim`, after NumPy", f"{statistics.median(imports):.3f} s")
    with tempfile.TemporaryDirectory() as cache:
        cold, *warm = itertools.starmap(_process_seconds, [(_FIRST_RESULT, cache)] * 4)
    yield ("a process to its first result, cold", f"{cold:.2f} s")
    yield ("the same from the disk cache", f"{statistics.median(warm):.2f} s")
    for name, code in _SLOW_TO_COMPILE.items():
        with tempfile.TemporaryDirectory() as cache:
            yield (f"cold, {name}", f"{_process_seconds(code, cache):.2f} s")
    peak, logits = _in_place_loss_bytes()
    measured = f"{peak / 1e6:.2f} MB (logits: {logits / 1e6:.0f} MB)"
    yield ("memory of the in-place loss, 512x50257 bf16", measured)
