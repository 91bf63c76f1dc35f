"""Ragged batches: varlen_attn beside PyTorch's ways, and a packed training step.

`python -m benchmarks.ragged` runs them alone, and `--tiny` only tries them out.
"""

import argparse
import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import prim.interop.transformers  # noqa: F401 (it registers "prim")
from benchmarks.timing import take_turns, turn
from benchmarks.torch_bridge import compared, extra_peak_megabytes
from prim.interop.torch import varlen_attn

_HEADS = 12
_HEAD_SIZE = 64
_ORDERS = 16
"""So many orders of the same lengths take turns, so that no call has the last one's starts."""
_SMOL_LM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
_DOCUMENTS = 410, 37, 256, 120, 500, 64, 301, 18, 200, 142
"""The lengths of those in the packed batch: 2048 tokens."""
_FEW_DOCUMENTS = 70, 18


class Case(NamedTuple):
    sequences: int
    longest: int
    is_causal: bool


class Packing(NamedTuple):
    lengths: Sequence[int]
    starts: Tensor

    @classmethod
    def of(cls, lengths: Sequence[int]) -> "Packing":
        return cls(lengths, torch.tensor([0, *itertools.accumulate(lengths)]))


Way = Callable[[Sequence[Tensor], Packing, bool], Tensor]
"""From query, key and value as [T, H, D], and whether it is causal, the result in that layout."""


def _by_prim(tensors: Sequence[Tensor], packing: Packing, is_causal: bool) -> Tensor:
    query, key, value = tensors
    starts, longest = packing.starts, max(packing.lengths)
    window = -1, 0 if is_causal else -1
    return varlen_attn(query, key, value, starts, starts, longest, longest, window_size=window)


def _by_loop(tensors: Sequence[Tensor], packing: Packing, is_causal: bool) -> Tensor:
    """PyTorch's fused kernel needs a batch dim."""
    pieces = [each.transpose(0, 1)[None].split(list(packing.lengths), 2) for each in tensors]
    results = [
        F.scaled_dot_product_attention(query, key, value, is_causal=is_causal).transpose(1, 2)
        for query, key, value in zip(*pieces, strict=True)
    ]
    return torch.cat(results, 1).squeeze(0)


def _by_jagged(tensors: Sequence[Tensor], packing: Packing, is_causal: bool) -> Tensor:
    query, key, value = (
        torch.nested.nested_tensor_from_jagged(each, packing.starts).transpose(1, 2)
        for each in tensors
    )
    result = F.scaled_dot_product_attention(query, key, value, is_causal=is_causal)
    return result.transpose(1, 2).values()


def _check(found: dict[str, Sequence[Tensor]]) -> None:
    for name, tensors in found.items():
        for ours, theirs in zip(found["prim"], tensors, strict=True):
            if not (error := (ours - theirs).norm() / theirs.norm()) <= 1e-3:
                raise AssertionError(f"prim differs from {name} by {error}")


def _attention(case: Case, is_training: bool) -> str:
    rng = random.Random(0)
    lengths = [rng.randint(4, case.longest) for _ in range(case.sequences)]
    packings = [Packing.of(rng.sample(lengths, len(lengths))) for _ in range(_ORDERS)]
    shape = sum(lengths), _HEADS, _HEAD_SIZE
    tensors = [torch.randn(shape, requires_grad=is_training) for _ in range(3)]
    grad = torch.randn(shape)

    def prepare(way: Way) -> Callable[[], Sequence[Tensor]]:
        in_turn = itertools.cycle(packings)

        def run() -> Sequence[Tensor]:
            result = way(tensors, next(in_turn), case.is_causal)
            return torch.autograd.grad(result, tensors, grad) if is_training else [result]

        return run

    tasks = {"prim": prepare(_by_prim), "a loop": prepare(_by_loop)}
    if not case.is_causal:  # on a CPU, PyTorch's jagged attention cannot be causal
        tasks["jagged"] = prepare(_by_jagged)
    _check({name: run() for name, run in tasks.items()})
    return compared(take_turns(tasks), "ms", 1e3)


def _model(way: str, is_tiny: bool) -> Any:
    torch.manual_seed(0)
    settings: dict[str, Any] = _SMOL_LM2 | ({"num_hidden_layers": 1} if is_tiny else {})
    config = transformers.LlamaConfig(**settings)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=way)


def _step(model: Any, documents: Sequence[int]) -> Sequence[Tensor]:
    """Both passes, without an optimizer. `position_ids` alone mark the documents."""
    positions = torch.cat([torch.arange(length) for length in documents])[None]
    tokens = torch.arange(positions.numel())[None]
    labels = tokens.masked_fill(positions == 0, -100)
    loss = model(tokens, position_ids=positions, labels=labels, use_cache=False).loss
    loss.backward()
    first_gradient = model.model.layers[0].self_attn.q_proj.weight.grad
    model.zero_grad()
    return loss.detach(), first_gradient


def _training(is_tiny: bool) -> Iterator[tuple[str, str]]:
    """A step takes many seconds, so each way takes one, after a small one that is checked."""
    models = {way: _model(way, is_tiny) for way in ("prim", "sdpa")}
    _check({way: _step(model, _FEW_DOCUMENTS) for way, model in models.items()})
    documents = _FEW_DOCUMENTS if is_tiny else _DOCUMENTS
    seconds: dict[str, float] = {}

    def measure(way: str) -> None:
        seconds[way] = turn(lambda: _step(models[way], documents), calls=1, warms_up=False)

    megabytes = {way: extra_peak_megabytes(functools.partial(measure, way)) for way in models}
    title = f"a training step of SmolLM2-135M's shape, {sum(documents)} packed tokens"
    yield title, compared(seconds, "ms", 1e3)
    yield "its peak memory, beyond the weights", compared(megabytes, "MB")


def lines(is_tiny: bool = False) -> Iterator[tuple[str, str]]:
    for case in (Case(200, 60, is_causal=False), Case(24, 500, is_causal=True)):
        if is_tiny:
            case = case._replace(sequences=3)
        title = f"{case.sequences} sequences of 4-{case.longest} tokens"
        title += ", causal" if case.is_causal else ""
        yield f"{title}, forward", _attention(case, is_training=False)
        yield f"{title}, both passes", _attention(case, is_training=True)
    yield from _training(is_tiny)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    for line in lines(parser.parse_args().tiny):
        print(*line, sep=": ", flush=True)
