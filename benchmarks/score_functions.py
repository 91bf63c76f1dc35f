"""Score and mask functions beside dense biases and compiled FlexAttention; DeBERTa and MPNet.

`python -m benchmarks.score_functions NAME...` runs some of them, and `--tiny` only tries them out.
"""

import argparse
import copy
import functools
import importlib
import importlib.util
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from benchmarks.timing import take_turns
from prim.interop.torch import flex_attention, scaled_dot_product_attention

Line = tuple[str, str]
Task = Callable[[], Sequence[Tensor]]

_BATCH, _HEADS, _HEAD_SIZE = 2, 12, 64
_REACH = 128
_IMAGE_WIDTH = 28
_FUNCTIONS = "alibi", "table", "prefix", "documents", "neighbourhood"
_BASE_SIZE = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}
_MODELS: dict[str, dict[str, Any]] = {
    "deberta": {
        "model_type": "deberta-v2",
        "relative_attention": True,
        "position_buckets": 256,
        "pos_att_type": ["p2c", "c2p"],
        "share_att_key": True,
        "norm_rel_ebd": "layer_norm",
        "position_biased_input": False,
    },
    "mpnet": {"model_type": "mpnet", "max_position_embeddings": 514},
}


class _Variant(NamedTuple):
    score_mod: Any = None
    mask_mod: Any = None
    learnt: tuple[Tensor, ...] = ()


def _variant(name: str, tokens: int) -> _Variant:
    slopes = torch.exp2(-8.0 * torch.arange(1, _HEADS + 1) / _HEADS)
    table = torch.randn(_HEADS, 2 * _REACH + 1, requires_grad=True)
    prefix = torch.tensor([tokens // 8, tokens // 3])
    document = torch.arange(tokens) // torch.tensor([[tokens // 7], [tokens // 3]])

    def relative(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        return score + table[h, (j - i).clamp(-_REACH, _REACH) + _REACH]

    def neighbourhood(b: Any, h: Any, i: Any, j: Any) -> Any:
        rows = (i // _IMAGE_WIDTH - j // _IMAGE_WIDTH).abs()
        columns = (i % _IMAGE_WIDTH - j % _IMAGE_WIDTH).abs()
        return (rows <= 3) & (columns <= 3)

    return {
        "alibi": _Variant(lambda score, b, h, i, j: score - slopes[h] * (i - j).abs()),
        "table": _Variant(relative, learnt=(table,)),
        "prefix": _Variant(mask_mod=lambda b, h, i, j: (j <= i) | (j < prefix[b])),
        "documents": _Variant(mask_mod=lambda b, h, i, j: document[b, i] == document[b, j]),
        "neighbourhood": _Variant(mask_mod=neighbourhood),
    }[name]


def _check(ours: Task, theirs: Task, tolerance: float = 1e-4) -> None:
    for got, expected in zip(ours(), theirs(), strict=True):
        if not (error := (got - expected).norm() / expected.norm()) <= tolerance:
            raise AssertionError(f"prim differs from its peer by {error}")


def _timed(ours: Task, peers: dict[str, Task]) -> str:
    seconds = take_turns({"prim": ours, **peers})
    own = seconds.pop("prim")
    others = [f"{who}: {each * 1e3:.1f} ms, {each / own:.2f}x" for who, each in seconds.items()]
    return f"{own * 1e3:.1f} ms ({'; '.join(others)})"


def _first_call(task: Task) -> str:
    start = time.perf_counter()
    task()
    return f"{time.perf_counter() - start:.1f} s"


def _dense(variant: _Variant, tokens: int) -> Tensor:
    """The bias or the mask that PyTorch's attention needs in place of the function."""
    batch, head = torch.arange(_BATCH).view(-1, 1, 1, 1), torch.arange(_HEADS).view(1, -1, 1, 1)
    indices = batch, head, torch.arange(tokens).view(1, 1, -1, 1), torch.arange(tokens)
    return variant.score_mod(0.0, *indices) if variant.score_mod else variant.mask_mod(*indices)


def _function_lines(name: str, is_tiny: bool) -> Iterator[Line]:
    tokens = 70 if is_tiny else 700
    variant = _variant(name, tokens)
    grad, *tensors = torch.randn(4, _BATCH, _HEADS, tokens, _HEAD_SIZE).unbind()
    block_mask = variant.mask_mod and flex.create_block_mask(
        variant.mask_mod, _BATCH, None, tokens, tokens, "cpu"
    )
    case = f"{name}, {_BATCH}x{_HEADS}x{tokens}x{_HEAD_SIZE}"
    fixed = _dense(variant, tokens).detach()

    def ours(*qkv: Any) -> Tensor:
        return flex_attention(*qkv, score_mod=variant.score_mod, block_mask=block_mask)

    def dense(*qkv: Any) -> Tensor:
        """A bias that learns is built again in each step."""
        learns = variant.learnt and torch.is_grad_enabled()
        return F.scaled_dot_product_attention(
            *qkv, attn_mask=_dense(variant, tokens) if learns else fixed
        )

    def forward(attention: Callable[..., Any]) -> Task:
        return torch.no_grad()(lambda: [attention(*tensors)])

    first_calls = f"{_first_call(forward(ours))}, with whatever the kernel cache holds"
    peers = {"dense": forward(dense)}
    if shutil.which(os.environ.get("CXX", "c++")):
        torch.compiler.reset()  # or the cases would use up its limit on compiling one function
        compiled = torch.compile(flex.flex_attention, dynamic=False)
        peers["compiled FlexAttention"] = forward(
            functools.partial(compiled, score_mod=variant.score_mod, block_mask=block_mask)
        )
        first_calls += f" (compiled FlexAttention: {_first_call(peers['compiled FlexAttention'])})"
    else:
        first_calls += " (compiled FlexAttention is skipped: there is no C++ compiler)"
    yield f"{case}, first call", first_calls
    for peer in peers.values():
        _check(forward(ours), peer)
    peers["prim with no function"] = forward(scaled_dot_product_attention)
    yield f"{case}, forward", _timed(forward(ours), peers)
    if variant.score_mod is None:
        return
    leaves = [each.detach().requires_grad_() for each in tensors]
    inputs = [*leaves, *variant.learnt]

    def backward(attention: Callable[..., Tensor]) -> Task:
        result = attention(*leaves)
        return lambda: torch.autograd.grad(result, inputs, grad, retain_graph=True)

    def both(attention: Callable[..., Tensor]) -> Task:
        return lambda: torch.autograd.grad(attention(*leaves), inputs, grad)

    _check(both(ours), both(dense))
    for label, passes in (("backward", backward), ("both passes", both)):
        peers = {"dense": passes(dense)}
        if not variant.learnt:
            peers["prim with no function"] = passes(scaled_dot_product_attention)
        yield f"{case}, {label}", _timed(passes(ours), peers)


def _model_lines(name: str, is_tiny: bool) -> Iterator[Line]:
    if importlib.util.find_spec("transformers") is None:
        yield name, "skipped: Transformers is missing"
        return
    import transformers

    from prim.interop.transformers import fuse_attention

    options = _BASE_SIZE | _MODELS[name] | {"num_hidden_layers": 2, "vocab_size": 1000}
    config = transformers.AutoConfig.for_model(**options)
    stock = transformers.AutoModel.from_config(config)
    fused = fuse_attention(copy.deepcopy(stock))
    ids = torch.randint(2, 1000, (2, 32 if is_tiny else 512))
    case = f"{name}, two base-size layers, 2x{ids.shape[1]}"

    def hidden_states(model: Any) -> Tensor:
        return model(ids, attention_mask=torch.ones_like(ids)).last_hidden_state

    def inference(model: Any, dtype: torch.dtype) -> Task:
        model = copy.deepcopy(model).eval().to(dtype)
        return torch.inference_mode()(lambda: [hidden_states(model)])

    def training(model: Any) -> Task:
        weights = list(model.train().encoder.parameters())
        return lambda: torch.autograd.grad(hidden_states(model).square().mean(), weights)

    for label, dtype, tolerance in (("f32", torch.float32, 1e-4), ("bf16", torch.bfloat16, 5e-2)):
        ours, theirs = inference(fused, dtype), inference(stock, dtype)
        _check(ours, theirs, tolerance)
        yield f"{case}, {label}", _timed(ours, {"Transformers": theirs})
    measured = _timed(training(fused), {"Transformers": training(stock)})
    yield f"{case}, f32, both passes with dropout", measured


def lines(names: Sequence[str] = (), is_tiny: bool = False) -> Iterator[Line]:
    for name in names or (*_FUNCTIONS, *_MODELS):
        torch.manual_seed(0)
        yield from (_model_lines if name in _MODELS else _function_lines)(name, is_tiny)


def main() -> None:
    known = *_FUNCTIONS, *_MODELS
    parser = argparse.ArgumentParser("python -m benchmarks.score_functions", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"among {', '.join(known)} (default: all)")
    parser.add_argument("--tiny", action="store_true", help="small inputs, to see that they run")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"unknown names: {', '.join(unknown)}")
    for case, measured in lines(arguments.names, arguments.tiny):
        print(f"{case}: {measured}", flush=True)


if __name__ == "__main__":
    main()
