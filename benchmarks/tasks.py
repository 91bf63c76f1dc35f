"""Whole tasks: mostly the examples, each of which times prim beside what it replaces."""

import functools
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import scipy.special

import prim
import prim.interop.scipy
from benchmarks.timing import take_turns

_EXAMPLES = Path(__file__).parent.parent / "examples"
_MODELS = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def _figures(pattern: str, script: str, *arguments: str) -> list[str]:
    """The other library's figure comes first in each example."""
    path = _EXAMPLES / script
    output = subprocess.check_output([sys.executable, path, *arguments], text=True)
    return re.findall(pattern, output)


def _gain(theirs: str, ours: str, unit: str) -> str:
    ratio = float(ours) / float(theirs) if unit.endswith("/s") else float(theirs) / float(ours)
    return f"{theirs} to {ours} {unit} ({ratio:.2f}x)"


def _sinkhorn(logsumexp: Callable[..., np.ndarray], log_kernel: np.ndarray) -> np.ndarray:
    """`logsumexp` takes the matrix, the potential to add, and the axis."""
    log_mass = -np.log(np.float32(len(log_kernel)))
    g = np.zeros(len(log_kernel), np.float32)
    for _ in range(10):
        f = log_mass - logsumexp(log_kernel, g, 1)
        g = log_mass - logsumexp(log_kernel, f[:, None], 0)
    return g


def _by_hand(z: np.ndarray, axis: int) -> np.ndarray:
    row_max = z.max(axis, keepdims=True)
    return np.log(np.exp(z - row_max).sum(axis)) + row_max.squeeze(axis)


def _sinkhorn_lines() -> Iterator[tuple[str, str]]:
    sources, targets = np.random.default_rng(0).random((2, 1000, 2), np.float32)
    log_kernel = -((sources[:, None] - targets) ** 2).sum(-1) / 0.05
    ways = {
        "SciPy": lambda x, term, axis: scipy.special.logsumexp(x + term, axis),
        "NumPy": lambda x, term, axis: _by_hand(x + term, axis),
        "swapping the import": lambda x, term, axis: prim.interop.scipy.logsumexp(x + term, axis),
        "with `mask`": lambda x, term, axis: prim.logsumexp(x, axis, mask=term),
    }
    loops = {name: functools.partial(_sinkhorn, way, log_kernel) for name, way in ways.items()}
    expected = _sinkhorn(ways["SciPy"], log_kernel.astype(np.float64))
    for loop in loops.values():
        np.testing.assert_allclose(loop(), expected, atol=1e-3)
    seconds = take_turns(loops)
    peers = {name: seconds.pop(name) for name in ("SciPy", "NumPy")}
    for way, ours in seconds.items():
        ratios = "; ".join(f"{name}: {theirs / ours:.1f}x" for name, theirs in peers.items())
        yield f"ten Sinkhorn steps on 1000x1000 in f32, {way}", f"{ours * 1e3:.1f} ms ({ratios})"


def lines() -> Iterator[tuple[str, str]]:
    yield from _sinkhorn_lines()
    for task, script in (
        ("an HMM's forward pass", "hmm.py"),
        ("Sinkhorn by `b=`", "sinkhorn.py"),
    ):
        theirs, ours = _figures(r"in (\d+) ms", script)
        yield f"{task}, from SciPy (`{script}`)", _gain(theirs, ours, "ms")
    for model in _MODELS:
        rates = _figures(r"([\d.]+) tokens/s", "generate.py", "--model", model)
        for batch, theirs, ours in zip((1, 16), rates[::2], rates[1::2], strict=True):
            task = f"generating with {model.partition('/')[2]}, batch {batch} (`generate.py`)"
            yield task, _gain(theirs, ours, "tokens/s")
    for task, script in (("fine-tuning", "gpt2/finetune.py"), ("distilling", "gpt2/distill.py")):
        found = _figures(r"([\d.]+) (?:s a step|MB)", script)
        gains = _gain(*found[::2], "s a step"), _gain(*found[1::2], "MB at the peak")
        yield f"{task} distilgpt2 on 4x256 tokens (`{script}`)", "; ".join(gains)
