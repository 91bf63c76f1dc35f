"""What a call, a new shape, an import and a first result cost."""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Iterator

import numpy as np

import prim
from benchmarks import problems
from benchmarks.measure import take_turns
from benchmarks.peers import tensor, torch

_IMPORT = "import numpy, time; t = time.perf_counter(); import prim; print(time.perf_counter() - t)"
_FIRST_RESULT = "import numpy, prim; prim.softmax(numpy.ones((96, 1000), 'float32'))"


def _process_seconds(code: str, cache: str) -> float:
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"PRIM_CACHE_DIR": cache}, check=True
    )
    return time.perf_counter() - start


def _new_shape_seconds() -> float:
    times = []
    for length in range(100, 600):
        x = np.ones((2, length), np.float32)
        start = time.perf_counter()
        prim.softmax(x)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _in_place_loss_bytes() -> tuple[int, int]:
    logits = problems.normal((512, 50257), "bf16")
    labels = np.arange(512)
    prim.cross_entropy_with_grad(logits, labels, out=logits)
    tracemalloc.start()
    prim.cross_entropy_with_grad(logits, labels, out=logits)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak, logits.nbytes


def fixed_costs() -> Iterator[tuple[str, str, str]]:
    def beside(seconds: dict[str, float], peer: str) -> str:
        theirs = f"{seconds[peer] * 1e6:.2f} us" if peer in seconds else "missing"
        return f"{seconds['prim'] * 1e6:.2f} us ({peer}: {theirs})"

    bound = take_turns(problems.softmax("f32", (1, 10)).contenders)
    yield ("bound `execute()` on 1x10", beside(bound, "oneDNN"), "no slower than oneDNN")
    x = problems.normal((1, 10), "f32")
    calls = {"prim": lambda: prim.softmax(x)}
    if torch:
        same = tensor(x)
        calls["PyTorch"] = lambda: torch.softmax(same, -1)
    yield ("`prim.softmax(x)` on 1x10", beside(take_turns(calls), "PyTorch"), "within 2x")
    yield ("`prim.softmax` on a new shape", f"{_new_shape_seconds() * 1e6:.0f} us", "100 us")
    imports = [float(subprocess.check_output([sys.executable, "-c", _IMPORT])) for _ in range(5)]
    yield ("`import prim`, after NumPy", f"{statistics.median(imports):.3f} s", "0.1 s")
    with tempfile.TemporaryDirectory() as cache:
        cold, *warm = itertools.starmap(_process_seconds, [(_FIRST_RESULT, cache)] * 4)
    yield ("a process to its first result, cold", f"{cold:.2f} s", "3 s")
    yield ("the same from the disk cache", f"{statistics.median(warm):.2f} s", "1 s")
    peak, logits = _in_place_loss_bytes()
    measured = f"{peak / 1e6:.2f} MB (logits: {logits / 1e6:.0f} MB)"
    yield ("memory of the in-place loss, 512x50257 bf16", measured, "no second copy")
