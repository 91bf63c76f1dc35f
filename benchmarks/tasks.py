"""Whole tasks: the examples, each of which times prim beside what it replaces."""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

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


def lines() -> Iterator[tuple[str, str]]:
    for task, script in (("an HMM's forward pass", "hmm.py"), ("Sinkhorn", "sinkhorn.py")):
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
