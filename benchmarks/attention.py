"""Attention's problems. A shape is batch x heads x tokens x head size.

Prompts lie in memory as models make them, tokens before heads, and a cache has its heads first.
"""

import functools
import importlib
from typing import Any, NamedTuple

import numpy as np

import prim
from benchmarks import peers
from benchmarks.peers import onnx_session, tensor
from benchmarks.problem import Problem, Run, Shape, empty, filled


class _Tensors(NamedTuple):
    query: np.ndarray
    key: np.ndarray
    value: np.ndarray


def _normal(shape: Shape, data_type: str, seed: int, heads_first: bool = False) -> np.ndarray:
    batch, heads, tokens, size = shape
    stored = shape if heads_first else (batch, tokens, heads, size)
    array = filled(np.random.default_rng(seed).standard_normal(stored, np.float32), data_type)
    return array if heads_first else array.swapaxes(1, 2)


def _tensors(shape: Shape, data_type: str, kv_heads: int | None, decodes: bool = False) -> _Tensors:
    batch, heads, tokens, size = shape
    kv_shape = batch, kv_heads or heads, tokens, size
    query = _normal((batch, heads, 1 if decodes else tokens, size), data_type, 0)
    return _Tensors(query, *(_normal(kv_shape, data_type, seed, decodes) for seed in (1, 2)))


def _exact(tensors: _Tensors, visible: Any, diff_dst: np.ndarray | None = None) -> np.ndarray:
    """The result in float64; or, given its gradient, the query's."""
    query, key, value = (each.astype(np.float64) for each in tensors)
    scale = query.shape[-1] ** -0.5
    group = query.shape[1] // key.shape[1]
    found = np.empty(query.shape)
    for sequence, head in np.ndindex(query.shape[:2]):
        keys, values = key[sequence, head // group], value[sequence, head // group]
        weights = np.exp(scale * query[sequence, head] @ keys.T) * visible
        weights /= weights.sum(1, keepdims=True)
        if diff_dst is None:
            found[sequence, head] = weights @ values
        else:
            terms = weights * (diff_dst[sequence, head].astype(np.float64) @ values.T)
            found[sequence, head] = scale * (terms - weights * terms.sum(1, keepdims=True)) @ keys
    return found


def _forward(tensors: _Tensors, data_type: str, visible: Any, **options: Any) -> Problem:
    """prim runs through its function, and like PyTorch allocates its result."""
    batch, heads, queries, size = tensors.query.shape
    out = empty((batch, queries, heads, size), data_type).swapaxes(1, 2)
    problem = Problem(_exact(tensors, visible), out, *tensors)
    problem.add_function(functools.partial(prim.attention, *tensors, **options))
    scores = np.broadcast_to(visible, (queries, tensors.key.shape[2])).sum()
    problem.flops = int(4 * batch * heads * scores * size)
    return problem


def _in_torch(torch: Any, tensors: _Tensors, **options: Any) -> Run:
    attend = torch.nn.functional.scaled_dot_product_attention
    return functools.partial(attend, *map(tensor, tensors), enable_gqa=True, **options)


def _by_token(array: np.ndarray) -> np.ndarray:
    """As ONNX Runtime takes it: batch x tokens x all the heads."""
    return array.swapaxes(1, 2).reshape(array.shape[0], array.shape[2], -1)


def _multi_head_attention(tensors: _Tensors, out: np.ndarray) -> Run:
    inputs = {name: _by_token(array) for name, array in tensors._asdict().items()}
    heads = tensors.query.shape[1]
    return onnx_session(
        "com.microsoft.MultiHeadAttention", inputs, {"out": _by_token(out)}, num_heads=heads
    )


def _group_query_attention(tensors: _Tensors, out: np.ndarray, **attributes: Any) -> Run:
    """It is causal. The past and the present cache are one buffer, which gets the new keys."""
    query, key, value = tensors
    batch, heads, queries, _ = query.shape
    keys = key.shape[2]
    caches = np.ascontiguousarray(key), np.ascontiguousarray(value)
    inputs = {
        "query": _by_token(query),
        "key": _by_token(key[:, :, -queries:]).copy(),
        "value": _by_token(value[:, :, -queries:]).copy(),
        "past_key": caches[0],
        "past_value": caches[1],
        "last_keys": np.full(batch, keys - 1, np.int32),
        "keys": np.array(keys, np.int32),
    }
    outputs = {"out": _by_token(out), "present_key": caches[0], "present_value": caches[1]}
    attributes |= {"num_heads": heads, "kv_num_heads": key.shape[1]}
    return onnx_session("com.microsoft.GroupQueryAttention", inputs, outputs, **attributes)


def encoder(data_type: str, shape: Shape) -> Problem:
    tensors = _tensors(shape, data_type, None)
    problem = _forward(tensors, data_type, True)
    problem.add("PyTorch", lambda torch: _in_torch(torch, tensors))
    problem.add("ONNX Runtime", lambda _: _multi_head_attention(tensors, problem.out))
    return problem


def causal(data_type: str, shape: Shape, kv_heads: int | None = None) -> Problem:
    tensors = _tensors(shape, data_type, kv_heads)
    problem = _forward(tensors, data_type, np.tri(shape[2], dtype=bool), causal=True)
    problem.add("PyTorch", lambda torch: _in_torch(torch, tensors, is_causal=True))
    problem.add("ONNX Runtime", lambda _: _group_query_attention(tensors, problem.out))
    return problem


def decoding(data_type: str, shape: Shape, kv_heads: int | None = None) -> Problem:
    """One query. PyTorch gets a group's heads as the queries of one, which is its fastest way."""
    tensors = _tensors(shape, data_type, kv_heads, decodes=True)
    problem = _forward(tensors, data_type, True)
    folded = tensors.query.reshape(*tensors.key.shape[:2], -1, shape[-1])

    def in_torch(torch: Any) -> Run:
        run = _in_torch(torch, tensors._replace(query=folded))
        return lambda: run().reshape(tensors.query.shape)

    problem.add("PyTorch", in_torch)
    problem.add("ONNX Runtime", lambda _: _group_query_attention(tensors, problem.out))
    return problem


def window(data_type: str, shape: Shape, left: int) -> Problem:
    tensors = _tensors(shape, data_type, None)
    visible = np.tri(shape[2], dtype=bool) & ~np.tri(shape[2], k=-left - 1, dtype=bool)
    problem = _forward(tensors, data_type, visible, window=(left, 0))
    problem.add("PyTorch", lambda torch: _in_torch(torch, tensors, attn_mask=tensor(visible)))
    problem.add(
        "ONNX Runtime",
        lambda _: _group_query_attention(tensors, problem.out, local_window_size=left + 1),
    )
    return problem


def packed(data_type: str, shape: Shape, documents: int) -> Problem:
    """Causal documents of random lengths, which all get as one bool mask."""
    tensors = _tensors(shape, data_type, None)
    document = np.sort(np.random.default_rng(0).integers(documents, size=shape[2]))
    visible = np.tri(shape[2], dtype=bool) & (document[:, None] == document)
    problem = _forward(tensors, data_type, visible, mask=visible)
    problem.add("PyTorch", lambda torch: _in_torch(torch, tensors, attn_mask=tensor(visible)))
    return problem


def training(
    data_type: str,
    shape: Shape,
    kv_heads: int | None = None,
    causal: bool = False,
    dropout: float = 0.0,
) -> Problem:
    """Both passes, through PyTorch's autograd. With dropout, the results are checked without it."""
    tensors = _tensors(shape, data_type, kv_heads)
    diff_dst = _normal(shape, data_type, 3)
    visible = np.tri(shape[2], dtype=bool) if causal else True
    problem = Problem(_exact(tensors, visible, diff_dst), empty(shape, data_type), *tensors)

    def step(module: Any, chance: float) -> Run:
        inputs = [tensor(each).requires_grad_() for each in tensors]
        grad = tensor(diff_dst)
        options = {"dropout_p": chance, "is_causal": causal, "enable_gqa": True}
        attend = functools.partial(module.scaled_dot_product_attention, *inputs, **options)
        return lambda: torch.autograd.grad(attend(), inputs, grad)[0]

    if torch := peers.library("PyTorch"):
        modules = {
            "prim": importlib.import_module("prim.interop.torch"),
            "PyTorch": torch.nn.functional,
        }
        problem.contenders = {name: step(module, 0.0) for name, module in modules.items()}
        problem.timed = {name: step(module, dropout) for name, module in modules.items()}
    return problem
