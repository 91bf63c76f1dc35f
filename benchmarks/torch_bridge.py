"""prim.interop.torch beside torch.nn.functional: time, memory, and sharing the threads."""

import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.timing import take_turns
from prim.interop import torch as prim_torch

ROWS = 2048
FEATURES = 768
CLASSES = 50257


def _extra_peak_megabytes(run: Callable[[], Any]) -> float:
    def kilobytes(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    Path("/proc/self/clear_refs").write_text("5")  # Linux: reset the high-water mark
    before = kilobytes("VmRSS")
    run()
    return (kilobytes("VmHWM") - before) * 1024 / 1e6


def _gradients(loss: Callable[..., Any], *tensors: Any) -> Callable[[], Any]:
    return lambda: torch.autograd.grad(loss(*tensors), [t for t in tensors if t.requires_grad])


def _compared(figures: dict[str, float], unit: str, scale: float = 1) -> str:
    ours = figures["prim"]
    theirs = figures["PyTorch"]
    return f"{ours * scale:.0f} {unit} (PyTorch: {theirs * scale:.0f} {unit}; {theirs / ours:.2f}x)"


def lines() -> Iterator[tuple[str, str]]:
    torch.manual_seed(0)
    target = torch.randint(CLASSES, (ROWS,))
    for dtype, name in ((torch.float32, "f32"), (torch.bfloat16, "bf16")):
        logits = (3 * torch.randn(ROWS, CLASSES)).to(dtype).requires_grad_()
        losses = {"prim": prim_torch.cross_entropy, "PyTorch": F.cross_entropy}
        runs = {who: _gradients(loss, logits, target) for who, loss in losses.items()}
        torch.testing.assert_close(runs["prim"](), runs["PyTorch"](), rtol=0.1, atol=1e-6)
        case = f"`cross_entropy` and backward, {ROWS}x{CLASSES} {name}"
        yield case, _compared(take_turns(runs), "ms", 1e3)

    x = torch.randn(ROWS, FEATURES, requires_grad=True)
    weight = (torch.randn(CLASSES, FEATURES) / 10).requires_grad_()
    runs = {
        "prim": _gradients(prim_torch.linear_cross_entropy, x, weight, target),
        "PyTorch": _gradients(
            lambda x, w, t: F.cross_entropy(F.linear(x, w), t), x, weight, target
        ),
    }
    torch.testing.assert_close(runs["prim"](), runs["PyTorch"](), rtol=1e-3, atol=1e-6)
    case = f"`linear_cross_entropy` and backward, {FEATURES} features"
    yield f"{case}: time", _compared(take_turns(runs), "ms", 1e3)
    if Path("/proc/self/clear_refs").exists():
        peaks = {who: _extra_peak_megabytes(run) for who, run in runs.items()}
        yield f"{case}: extra peak memory", _compared(peaks, "MB")

    a = torch.randn(256, 256)
    scores = torch.randn(512, 1000)
    theirs = functools.partial(torch.mm, a, a)
    ours = functools.partial(prim_torch.softmax, scores, 1)
    seconds = take_turns({"mm": theirs, "softmax": ours, "both": lambda: (theirs(), ours())})
    apart = seconds["mm"] + seconds["softmax"]
    measured = f"{seconds['both'] * 1e6:.0f} us (each alone, added up: {apart * 1e6:.0f} us)"
    yield "`torch.mm` and prim's softmax in turn", measured
