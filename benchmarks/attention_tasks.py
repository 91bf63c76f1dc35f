"""Pretrained models under attn_implementation="prim" and under "sdpa", taking turns."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks.timing import take_turns
from prim.interop.transformers import fuse_loss

Task = Callable[[], Tensor]

_SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT_TOKENS = 4096
_SPARE_TOKENS = 1024
"""The static cache's room for the tokens of the measurement."""


def _models(
    auto_class: Any, name: str, dtype: torch.dtype = torch.float32
) -> dict[str, transformers.PreTrainedModel]:
    return {
        way: auto_class.from_pretrained(name, attn_implementation=way, dtype=dtype)
        for way in ("prim", "sdpa")
    }


def _tokens(rows: int, length: int) -> Tensor:
    return torch.randint(1000, 20000, (rows, length), generator=torch.Generator().manual_seed(0))


def _check(ours: Tensor, theirs: Tensor) -> None:
    tolerance = 1e-3 if theirs.dtype == torch.float32 else 0.1
    if not (error := (ours - theirs).norm() / theirs.norm()) <= tolerance:
        raise AssertionError(f"prim differs from sdpa by {error}")


def _timed(tasks: dict[str, Task]) -> str:
    seconds = take_turns(tasks)
    ours, theirs = seconds["prim"], seconds["sdpa"]
    return f"{theirs * 1e3:.0f} to {ours * 1e3:.0f} ms ({theirs / ours:.2f}x)"


def _inference(models: dict[str, Any], prepare: Callable[[Any], Task]) -> str:
    with torch.inference_mode():
        tasks = {way: prepare(model) for way, model in models.items()}
        _check(tasks["prim"](), tasks["sdpa"]())
        return _timed(tasks)


def _training(models: dict[str, Any], loss: Callable[[Any], Tensor]) -> str:
    """With the model's own dropout. The losses are compared without it."""

    def prepare(model: Any) -> Task:
        optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-6, fused=True)

        def step() -> Tensor:
            value = loss(model)
            value.backward()
            optimizer.step()
            optimizer.zero_grad()
            return value

        return step

    _check(loss(models["prim"].eval()), loss(models["sdpa"].eval()))
    return _timed({way: prepare(model) for way, model in models.items()})


def _next_token(dtype: torch.dtype) -> Iterator[tuple[str, str]]:
    """Both contenders start from copies of one cache."""
    models = _models(transformers.AutoModelForCausalLM, _SMOL, dtype)
    config = models["prim"].config
    reader = transformers.AutoModel.from_pretrained(
        _SMOL, attn_implementation="prim", dtype="float32"
    )
    with torch.inference_mode():
        layers = reader(_tokens(1, _PROMPT_TOKENS)).cache.layers
    empty_caches = {
        "dynamic": transformers.DynamicCache(config=config),
        "static": transformers.StaticCache(config, _PROMPT_TOKENS + _SPARE_TOKENS),
    }
    for kind, empty_cache in empty_caches.items():

        def prepare(model: Any, empty_cache: Any = empty_cache) -> Task:
            cache = copy.deepcopy(empty_cache)
            for index, layer in enumerate(layers):
                cache.update(layer.keys.to(dtype), layer.values.to(dtype), index)
            token = _tokens(1, 1)
            return lambda: model(token, cache=cache).logits

        name = "f32" if dtype == torch.float32 else "bf16"
        task = f"a token of SmolLM2-135M after {_PROMPT_TOKENS}, {name}, {kind} cache"
        yield task, _inference(models, prepare)


def lines() -> Iterator[tuple[str, str]]:
    models = _models(transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2")
    batch = _tokens(16, 256)
    measured = _training(models, lambda model: model(batch).last_hidden_state.square().mean())
    yield "a training step of all-MiniLM-L6-v2, 16x256", measured

    models = _models(transformers.AutoModelForCausalLM, "distilbert/distilgpt2")
    fuse_loss(models["prim"])
    text = _tokens(1, 1024)
    measured = _training(models, lambda model: model(text, labels=text).loss)
    yield "a training step of distilgpt2, 1x1024, with `fuse_loss` too", measured

    yield from _next_token(torch.float32)
    yield from _next_token(torch.bfloat16)

    models = _models(transformers.AutoModel, _SMOL)
    prompt = _tokens(1, 2048)
    measured = _inference(models, lambda model: lambda: model(prompt).last_hidden_state)
    yield "SmolLM2-135M reading 2048 tokens", measured

    models = _models(transformers.AutoModel, "openai/whisper-tiny")
    sound = torch.randn(1, 80, 3000)
    measured = _inference(models, lambda model: lambda: model.encoder(sound).last_hidden_state)
    yield "whisper-tiny's encoder, on 30 seconds of sound", measured
