"""After a warm-up, calls of any size compile nothing."""

import pytest
from helpers import run, run_code, slow

import prim
from prim.cli import main

CALLS = """
import itertools, ml_dtypes
rng = np.random.default_rng(0)
def data(*shape):
    return np.ones(shape, ml_dtypes.bfloat16)
def shapes():
    sizes = np.exp(rng.uniform(0, 8, (400, 3))).astype(int)
    return [(*dims, 1) for dims in sizes[:, :2]] + [dims for dims in sizes if dims.prod() < 3e6]
{}
assert prim.cache_info().kernels_loaded and not prim.cache_info().kernels_compiled
"""
SUM = "for dims in shapes(): prim.scaled_sum([data(*dims), data(*dims)])"
SOFTMAX = """
for dims in shapes():
    prim.softmax_backward(prim.softmax(data(*dims), 1), data(*dims), 1)
"""
LOSS = """
import torch, prim.interop.torch as P
for rows, classes, _ in shapes():
    logits = torch.ones(rows, classes, dtype=torch.bfloat16, requires_grad=True)
    P.cross_entropy(logits, torch.zeros(rows, dtype=int)).backward()
"""
ATTENTION = """
masks = [None, bool, ml_dtypes.bfloat16, np.float32, np.float64]
for _ in range(300):
    queries, keys, size, value_size = rng.choice([1, 2, 5, 16, 24, 64, 128, 333], 4)
    heads, group = rng.integers(1, 4, 2)
    q, k = data(2, heads * group, queries, size), data(2, heads, keys, size)
    tensors = q, k, data(2, heads, keys, value_size)
    options = dict(causal=rng.random() < 0.5)
    if dtype := masks[rng.integers(5)]:
        options["mask"] = np.ones([rng.choice([1, n]) for n in (2, 1, queries, keys)], dtype)
    prim.attention(*tensors, **options)
    options |= dict(dropout=rng.choice([0, 0.1]), seed=1)
    dst, logsumexp = prim.attention(*tensors, return_logsumexp=True, **options)
    prim.attention_backward(*tensors, dst, logsumexp, dst, **options)
"""


@pytest.mark.parametrize(
    ("op", "calls"),
    [
        ("scaled_sum", SUM),
        slow("attention", ATTENTION),
        slow("softmax", SOFTMAX),
        slow("cross_entropy", LOSS),
    ],
    ids=lambda each: each if each.isidentifier() else "",
)
def test_a_later_process_compiles_nothing(op, calls, tmp_path):
    if calls is LOSS:
        pytest.importorskip("torch")
    words = "warm", op, "--type", "bf16", "--training"
    warming = run("-m", "prim", *words, PRIM_CACHE_DIR=tmp_path, PRIM_NUM_THREADS=1)
    assert "100%" in warming.stderr and str(tmp_path) in warming.stdout
    run_code(CALLS.format(calls), PRIM_CACHE_DIR=tmp_path)


def test_bad_arguments_are_named(capsys):
    with pytest.raises(prim.InvalidArguments, match=r"op: .*attention.*'sdpa'"):
        prim.warm_up("sdpa")
    with pytest.raises(prim.InvalidArguments, match="s8"):
        prim.warm_up("attention", dtype="s8")
    with pytest.raises(SystemExit):
        main(["warm", "attention", "--type", "bf17"])
    assert "--type" in capsys.readouterr().err
