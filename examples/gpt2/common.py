"""The model, the text and the measurements that the examples share."""

import argparse
import concurrent.futures
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
TEXT = """\
A river does not choose its course. It follows the slope of the land, and in following it,
changes it. Where the current is quick it lifts sand from the bed; where it slows, it lets the
sand fall. Over many years the outer bank of each bend wears away while the inner bank grows,
so the bends swing wider and wider, until one day a flood cuts straight across the neck of land
between two of them. The old loop is left behind as a lake, and the river begins again.
"""


def load(name: str = MODEL) -> Any:
    """The model, without dropout so that runs compare."""
    model = AutoModelForCausalLM.from_pretrained(name, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    model.loss_type = "ForCausalLM"
    return model


def tokens(text: str, rows: int = 1, length: int | None = None) -> torch.Tensor:
    """With a length, the text is repeated to fill the rows."""
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[0]
    return ids[torch.arange(rows * (length or len(ids))) % len(ids)].reshape(rows, -1)


def train(model: Any, loss: Callable[[], torch.Tensor], steps: int) -> str:
    """Take some steps, and report on them."""
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=5e-5)
    losses = []
    times = []
    for _ in range(steps):
        started = time.perf_counter()
        value = loss()
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - started)
        losses.append(f"{value.item():.5f}")
    seconds = statistics.median(times[1:] or times)
    return (
        f"losses {' '.join(losses)}, {seconds:.2f} s a step, peak memory {peak_megabytes():.0f} MB"
    )


def peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Peak memory is a figure per process, so each loss gets its own."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compare(run: Callable[[str, int, int, int], str], description: str | None) -> None:
    """The command line of a training example, which it runs once for each library."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=256)
    arguments = parser.parse_args()
    for name in ("PyTorch", "prim"):
        print(in_new_process(run, name, arguments.steps, arguments.batch, arguments.length))
