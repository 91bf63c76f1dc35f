"""The perplexity of a text under distilgpt2, with PyTorch's loss and with prim's."""

import argparse
import math
import time
from pathlib import Path

import torch
from common import TEXT, in_new_process, load, peak_megabytes, tokens

from prim.interop.torch import causal_lm_loss


@torch.no_grad()
def score(loss: str, text: str) -> str:
    model = load()
    if loss == "prim":
        model.loss_function = causal_lm_loss
    windows = [w for w in tokens(text).split(model.config.n_positions, 1) if w.shape[1] > 1]
    if not windows:
        raise SystemExit("the text needs at least two tokens")
    model(windows[0], labels=windows[0])  # warms up, and loads the kernel
    started = time.perf_counter()
    total = sum(model(w, labels=w).loss.item() * (w.shape[1] - 1) for w in windows)
    seconds = time.perf_counter() - started
    mean = total / sum(w.shape[1] - 1 for w in windows)
    figures = f"loss {mean:.5f}, perplexity {math.exp(mean):.3f}"
    return f"{loss:8} {figures}, {seconds:.3f} s, peak memory {peak_megabytes():.0f} MB"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="a UTF-8 text (default: a short sample)")
    file = parser.parse_args().file
    for name in ("PyTorch", "prim"):
        print(in_new_process(score, name, file.read_text("utf-8") if file else TEXT))
