"""bf16 attention, whose products differ from tier to tier: multiply-add, pairs or AMX's tiles."""

import os
import re
import sys

import ml_dtypes
import numpy as np
import oracle
import pytest
import test_attention_backward as backward
from helpers import INF, NAN, against_guard_page, stages_of, wide
from numpy.testing import assert_allclose, assert_array_equal
from test_attention import assert_right, normal, qkv

import prim
from prim import MemoryDesc
from prim.engine import isa
from prim.engine.tiers import TIERS

bf16 = ml_dtypes.bfloat16
AMX = "avx512_core_amx"
both_walks = pytest.mark.parametrize("queries", [2, 37])


@pytest.fixture
def tier(engine, only):
    """Each tier's SIMD code alone. Emulated tiles must have been used by the end."""
    emulator = sys.modules.get("tile_emulator") if engine.isa == AMX else None
    before = emulator and emulator.products.value
    with only("simd"), prim.using(engine):
        yield engine.isa
    assert not emulator or emulator.products.value > before


def tensors(queries, keys, sizes=(32, 32), heads=(3, 1)):
    return qkv(queries, keys, heads, sizes, leading=(), data_type="bf16")


def assert_both_passes(*tensors, **options):
    assert_right(*tensors, **options)
    backward.assert_right(*tensors, **options)


@both_walks
def test_any_head_size_and_length(tier, queries):
    for keys, sizes in [(1, (1, 1)), (47, (7, 19)), (64, (64, 32)), (83, (80, 50))]:
        assert_both_passes(*tensors(queries, keys, sizes))
    assert_both_passes(*tensors(queries, 140), causal=True, scale=-0.3)
    assert_both_passes(*tensors(queries, 140), window=(50, 3), scale=0.0)


@both_walks
def test_without_a_logsumexp_the_error_is_that_of_rounding(tier, queries):
    given = tensors(queries, 150, (64, 64))
    exact = oracle.Attention(*given)
    largest_terms = exact.probabilities @ abs(exact.v)
    assert (abs(wide(prim.attention(*given)) - exact.dst) <= 2**-8 * largest_terms).all()


@pytest.mark.slow
@both_walks
def test_every_option_at_once(tier, queries):
    mask = np.where(np.arange(200) // 70 == 1, -INF, normal(3, queries, 200))
    options = {"key_lengths": 190, "softcap": 2.0, "sinks": normal(3), "window": (170, 9)}
    assert_both_passes(*tensors(queries, 200), mask=mask, **options)


@pytest.mark.slow
@both_walks
def test_dropout(tier, queries):
    kept = backward.kept((3, queries, 80), kv_heads=1) / 0.75
    backward.assert_right(*tensors(queries, 80), dropout=0.25, seed=1, kept=kept)


@pytest.mark.slow
@both_walks
def test_masks(tier, queries):
    query, key, value = tensors(queries, 150, heads=(6, 2))
    keeps = (np.arange(150) > 70) | (normal(queries, 1) > 0) & (np.arange(150) % 7 > 3)
    assert_both_passes(query, key, value, mask=keeps)
    lowest = np.where(keeps & (np.arange(queries) != 1)[:, None], 0, np.finfo(np.float32).min)
    assert_right(query, key, value, mask=lowest.astype(np.float32))


@both_walks
def test_large_scores(tier, queries):
    query, key, value = tensors(queries, 100)
    for scale in (30.0, 1e4, 1e19):
        assert_allclose(
            wide(prim.attention(query, key, value, scale=scale)),
            oracle.Attention(query, key, value, scale=scale).dst,
            atol=2e-2,
        )
        (_, _, of_value), diff_dst = backward.gradients(query, key, value, scale=scale)
        assert_allclose(wide(of_value).sum(1)[0], wide(diff_dst).sum((0, 1)), atol=0.3)


@both_walks
def test_special_values_stay_where_they_are(tier, queries):
    query, key, value = tensors(queries, 128)
    expected = prim.attention(query, key[:, :45], value[:, :45])
    key[:, 45:] = value[:, 45:] = NAN
    for row, special in enumerate((NAN, INF)):
        query[1, row] = special
        expected[1, row] = NAN
    found = prim.attention(query, key, value, key_lengths=np.array(45))
    assert_array_equal(wide(found), wide(expected))


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@both_walks
def test_no_read_passes_a_tensors_end(tier, queries):
    def at_the_edge(array):
        pages, offset = against_guard_page(array.nbytes, at_end=True)
        copy = pages[offset:].view(bf16).reshape(array.shape)
        copy[...] = array
        return copy

    for keys, size in [(16, 32), (17, 32), (48, 24), (33, 33)]:
        assert_both_passes(*map(at_the_edge, tensors(queries, keys, (size, size))))


@pytest.mark.slow
@both_walks
def test_views(tier, queries):
    given = tensors(queries, 80)
    assert_both_passes(*(each[:, ::-1] for each in given))
    assert_both_passes(*map(np.asfortranarray, given))


@pytest.mark.slow
def test_more_keys_than_the_cache_of_transposes_holds(tier):
    assert_both_passes(*tensors(70, 1100, (96, 512), heads=(1, 1)))


@both_walks
def test_the_thread_count_and_a_fork_change_no_bit(tier, queries):
    given = tensors(queries * 2, 1100 if queries == 2 else 200)

    def bits(threads):
        with prim.using(prim.Engine(max_isa=tier, threads=threads)):
            results = prim.attention(*given), *backward.gradients(*given, window=(90, 0))[0]
        return b"".join(each.tobytes() for each in results)

    expected = bits(1)
    assert bits(2) == bits(5) == expected
    if hasattr(os, "fork"):
        if not (child := os.fork()):
            os._exit(bits(2) != expected)
        assert os.waitpid(child, 0)[1] == 0


def test_in_turn_with_pytorchs_own_products(tier):
    torch = pytest.importorskip("torch")
    x = torch.randn(2, 2, 128, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    attend = torch.nn.functional.scaled_dot_product_attention
    expected = x @ x.mT, attend(x, x, x)
    for _ in range(2):
        assert_right(*tensors(70, 70))
        assert all(map(torch.equal, (x @ x.mT, attend(x, x, x)), expected))


def last_stage(monkeypatch, features, queries, data_type="bf16", group=4):
    """As planned for a CPU with these features, which is then not asked to run it."""
    monkeypatch.setattr(isa, "host_family", lambda: TIERS[AMX].family)
    monkeypatch.setattr(isa, "host", lambda: ("x86-64", frozenset(features)))
    monkeypatch.setattr(isa, "request_tiles", lambda: None)
    key = MemoryDesc((1, 300, 64), "bf16")
    desc = prim.AttentionForward(MemoryDesc((group, queries, 64), data_type), key, key)
    return stages_of(prim.Engine().primitive_desc(desc))[-1]


PAIRS = TIERS["avx512_core_bf16"].features
TILES = (*PAIRS, "amx-tile", "amx-bf16")


@pytest.mark.parametrize("queries", [1, 100])
@pytest.mark.parametrize(
    ("features", "data_type", "multiplier"),
    [
        (TIERS["avx512_core"].features, "bf16", "multiply-add"),
        (PAIRS, "bf16", "multiply-add"),
        ((*PAIRS, "sse4a"), "bf16", "bf16 pairs"),
        (TILES, "bf16", "AMX tiles"),
        (TILES, "f32", "multiply-add"),
    ],
)
def test_each_cpu_gets_its_fastest_products(monkeypatch, queries, features, data_type, multiplier):
    stage = last_stage(monkeypatch, features, queries, data_type)
    assert stage.options[0].multiplier == multiplier
    assert stage.tier == (AMX if multiplier == "AMX tiles" else None)


def test_a_lone_decoding_head_does_without_tiles(monkeypatch):
    assert last_stage(monkeypatch, TILES, 1, group=1).options[0].multiplier == "multiply-add"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("features", "name", "instruction"),
    [((*PAIRS, "sse4a"), "avx512_core_bf16", "vdpbf16ps"), (TILES, AMX, "tdpbf16ps")],
)
def test_the_instructions(monkeypatch, features, name, instruction):
    stage = last_stage(monkeypatch, features, 100)
    text = stage.kernel.assembly(name, *stage.options)
    assert set(re.findall(r"[tv]dpbf16ps", text)) == {instruction}
    assert not re.search(r"\bcall", text), "a library call is slow, or fatal if unresolved"
