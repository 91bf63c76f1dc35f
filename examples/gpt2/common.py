"""The model, the text and the measurements that the two examples share."""

import concurrent.futures
import multiprocessing
import resource
import sys
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from prim.interop.torch import causal_lm_loss

MODEL = "distilbert/distilgpt2"
TEXT = """\
A river does not choose its course. It follows the slope of the land, and in following it,
changes it. Where the current is quick it lifts sand from the bed; where it slows, it lets the
sand fall. Over many years the outer bank of each bend wears away while the inner bank grows,
so the bends swing wider and wider, until one day a flood cuts straight across the neck of land
between two of them. The old loop is left behind as a lake, and the river begins again.
"""


def load(loss: str) -> Any:
    """The model, without dropout so that runs compare, using "prim"'s loss or "PyTorch"'s."""
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    model.loss_type = "ForCausalLM"
    if loss == "prim":
        model.loss_function = causal_lm_loss
    return model


def tokens(text: str) -> torch.Tensor:
    return AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids


def peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Peak memory is a figure per process, so each loss gets its own."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
