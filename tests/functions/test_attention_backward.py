"""Attention's gradients and its dropout."""

import numpy as np
import oracle
import pytest
from helpers import DTYPES, INF, NAN, slow, wide
from numpy.testing import assert_allclose, assert_array_equal
from test_attention import normal, qkv

import prim
from prim import MemoryDesc

f32 = np.float32
TOLERANCES = {"f32": 3e-6, "f64": 1e-14, "bf16": 1.5e-2, "f16": 2e-3}


def gradients(*tensors, **options):
    dst, logsumexp = prim.attention(*tensors, return_logsumexp=True, **options)
    diff_dst = normal(*dst.shape, seed=4).astype(dst.dtype)
    wanted = {
        "return_diff_mask": options.get("mask", np.True_).dtype != bool,
        "return_diff_sinks": "sinks" in options,
    }
    return prim.attention_backward(
        *tensors, dst, logsumexp, diff_dst, **options, **wanted
    ), diff_dst


def assert_right(*tensors, kept=1.0, **options):
    found, diff_dst = gradients(*tensors, **options)
    plain = {name: value for name, value in options.items() if name not in ("dropout", "seed")}
    *expected, of_mask, of_sinks = oracle.Attention(*tensors, kept=kept, **plain).gradients(
        diff_dst
    )
    expected += [of_mask] * (options.get("mask", np.True_).dtype != bool)
    expected += [of_sinks] * ("sinks" in options)
    tolerance = TOLERANCES[prim.DataType(tensors[0].dtype)]
    for got, exact in zip(found, expected, strict=True):
        assert got.shape == exact.shape
        assert_allclose(wide(got), exact, rtol=0, atol=tolerance * max(abs(exact).max(), 3))


@pytest.mark.parametrize("data_type", ["f32", *map(slow, ("bf16", "f16", "f64"))])
def test_lengths_and_position_rules(backend, data_type):
    for queries, keys in [(1, 1), (1, 130), (33, 65), (150, 301)]:
        tensors = qkv(queries, keys, data_type=data_type)
        assert_right(*tensors)
        assert_right(*tensors, causal=True, scale=-0.3)
        assert_right(*tensors, window=(70, 3), query_offset=-5)


def test_head_sizes_groups_and_broadcasting(best):
    assert_right(*qkv(70, 90, sizes=(7, 19)))
    assert_right(*qkv(70, 90, heads=(7, 1), sizes=(130, 72)), causal=True)
    query, key, value = qkv(70, 90, leading=(3, 2))
    assert_right(query[0, 0, 0], key[0, 0, 0], value[0, 0, 0])
    assert_right(query, key[0], value[0])
    assert_right(query, key[:, :1], value[:, :1])


def test_key_and_value_that_broadcast_differently():
    query, key, value = qkv(9, 20, leading=(3, 2))
    assert_right(query, key[0], value[:, :1])


@pytest.mark.slow
def test_every_option_at_once(backend):
    mask = np.where(np.arange(300) // 100 == 1, -INF, normal(4, 70, 300))
    options = {"key_lengths": [290, 60], "softcap": 2.0, "sinks": normal(4), "window": (250, 9)}
    assert_right(*qkv(70, 300), mask=mask, **options)


@pytest.mark.slow
def test_a_broadcast_masks_gradient_is_summed(best):
    tensors = qkv(130, 100)
    for shape in [(100,), (2, 1, 1, 100), (130, 100), (4, 130, 100), (2, 4, 130, 100), (130, 1)]:
        assert_right(*tensors, mask=normal(*shape), causal=True)


@pytest.mark.slow
def test_a_row_that_its_mask_absorbs(best):
    query, key, value = qkv(70, 90)
    mask = np.zeros((70, 90), f32)
    mask[3] = np.finfo(f32).min
    assert_right(query, key, value, mask=mask)


@pytest.mark.parametrize("data_type", ["f32", slow("bf16")])
def test_what_an_earlier_call_left_in_scratch_has_no_effect(simd, data_type):
    query, key, value = qkv(64, 100, data_type=data_type)
    one_row = normal(100)
    for special in (NAN, INF):
        gradients(query * special, key, value, mask=np.full((64, 100), special, f32))
        assert_right(query[:, :, :23], key, value, mask=one_row)


@pytest.mark.parametrize("data_type", ["f32", slow("bf16")])
@pytest.mark.parametrize("size", [1e1, 1e2, 1e4])
def test_probabilities_sum_to_one_at_any_size_of_score(best, data_type, size):
    for queries, keys in [(1, 1), (4, 1), (16, 70), (40, 70)]:
        query, key, value = qkv(queries, keys, (2, 2), (64, 64), data_type=data_type)
        query, key = ((wide(each) * size).astype(each.dtype) for each in (query, key))
        key[:, :, -1] = key[:, :, 0]  # a tie, whose log 2 a large logsumexp has no room for
        (_, _, of_value), diff_dst = gradients(query, key, value)
        tolerance = 1e-4 if data_type == "f32" else 0.2
        assert_allclose(wide(of_value).sum(-2), wide(diff_dst).sum(-2), atol=tolerance)


@pytest.mark.slow
def test_a_window_over_millions_of_tokens(simd):
    """If each block of queries visited each block of keys, that would be 2^34 steps."""
    zeros = np.broadcast_to(f32(0), (2**23, 1))
    with prim.using(prim.Engine(threads=1)):
        (_, _, of_value), diff_dst = gradients(zeros, zeros, zeros, window=(1, 0))
    assert_allclose(of_value[1:-1], (diff_dst[1:-1] + diff_dst[2:]) / 2, atol=1e-6)


@pytest.mark.slow
def test_unused_keys_and_empty_rows(best):
    query, key, value = qkv(70, 200)
    key[0, :, 50:] = value[0, :, 50:] = NAN
    key[1] = value[1] = NAN
    options = {"key_lengths": [50, 0], "causal": True, "mask": np.arange(200) % 5 != 0}
    assert_right(query, key, value, **options)
    (of_query, of_key, of_value), _ = gradients(query, key, value, **options)
    assert not (of_query[0, :, :20].any() or of_key[0, :, 50:].any() or of_value[1].any())


@pytest.mark.parametrize("heads", [(1, 1), (6, 3)])
def test_the_bits_do_not_depend_on_who_helps(only, heads):
    tensors = qkv(700, 700, heads, leading=())
    for options in ({}, {"causal": True}, {"window": (100, 0)}):
        results = set()
        for threads in (1, 2, 2, 3, 8):
            with only("simd"), prim.using(prim.Engine(threads=threads)):
                results.add(b"".join(each.tobytes() for each in gradients(*tensors, **options)[0]))
        assert len(results) == 1


def test_scratch_is_linear_in_the_keys_and_the_hint_is_checked():
    def pd_for(tokens, **options):
        md = MemoryDesc((8, tokens, 64), "bf16")
        engine = prim.Engine(threads=2)
        forward = prim.AttentionForward(md, md, md, causal=True, return_logsumexp=True)
        hint = engine.primitive_desc(forward)
        desc = prim.AttentionBackward(md, md, md, hint.dst_md, hint.workspace_md, **options)
        return engine.primitive_desc(desc, hint=hint, impl="simd")

    assert pd_for(8192, causal=True).scratch_bytes < 2 * 8192 * 128 * 4 + 2**20
    with pytest.raises(prim.InvalidArguments, match="hint: expected causal False"):
        pd_for(64)


def test_bad_arguments():
    tensors = qkv(5, 9)
    dst, logsumexp = prim.attention(*tensors, return_logsumexp=True)
    prim.attention_backward(*tensors, dst, logsumexp, dst)
    for saved, options, message in [
        ((dst[:, :, :4], logsumexp, dst), {}, "dst: expected dims"),
        ((dst, logsumexp[..., :4], dst), {}, "logsumexp: expected dims"),
        ((dst, logsumexp, dst[:, :, :4]), {}, "diff_dst: expected dims"),
        ((dst, logsumexp, dst), {"return_diff_sinks": True}, "sinks"),
        ((dst, logsumexp, dst), {"mask": np.ones(9, bool), "return_diff_mask": True}, "float"),
    ]:
        with pytest.raises(prim.InvalidArguments, match=message):
            prim.attention_backward(*tensors, *saved, **options)


def kept(shape, dropout=0.25, seed=1, data_type="f32", kv_heads=None):
    """With equal scores, and the rows of the identity as values, the result is the mask."""
    *leading, heads, queries, keys = shape
    dtype = DTYPES[data_type]
    query = np.zeros((*leading, heads, queries, 16), dtype)
    value = np.broadcast_to(np.eye(keys, dtype=dtype), (kv_heads or heads, keys, keys))
    key = np.zeros((len(value), keys, 16), dtype)
    dst = wide(prim.attention(query, key, value, dropout=dropout, seed=seed))
    assert_allclose(dst[dst != 0], 1 / keys / (1 - dropout), 1e-2)
    return dst != 0


@pytest.mark.parametrize("data_type", ["f32", slow("bf16")])
def test_the_mask_depends_on_the_seed_and_the_indices_alone(engine, only, data_type):
    with only("ref"):
        expected = kept((2, 3, 4, 70, 144))
    with only("simd"), prim.using(engine):
        assert_array_equal(kept((2, 3, 4, 70, 144), data_type=data_type), expected)
        assert_array_equal(
            kept((2, 2, 2, 80), data_type=data_type, kv_heads=1), expected[0, :2, :2, :2, :80]
        )


@pytest.mark.parametrize("dropout", [0.001, 0.1, 0.5, 0.9])
def test_the_rate_and_the_independence(simd, dropout):
    masks = np.array([kept((4, 4, 128, 256), dropout, seed) for seed in (0, 1, 2, 2**32, -1)])
    centred = (masks - (1 - dropout)) / np.sqrt(dropout * (1 - dropout))
    limit = 4.5 / np.sqrt(centred.size)
    assert abs(centred.mean()) < limit
    for axis in range(5):  # seeds, sequences, heads, queries and keys
        for shift in (1, 2, 16, 64)[: 4 if axis > 2 else 1]:
            assert abs((centred * np.roll(centred, shift, axis)).mean()) < limit
        # The sums along an axis vary as those of independent entries do.
        assert centred.sum(axis).var() / centred.shape[axis] == pytest.approx(1, abs=0.08)
    assert abs((centred * np.roll(centred, (1, 1), (3, 4))).mean()) < limit


def test_both_passes_drop_the_same_entries(best):
    tensors = qkv(70, 144)
    factors = kept((2, 4, 70, 144)) / 0.75
    dst, logsumexp = prim.attention(*tensors, dropout=0.25, seed=1, return_logsumexp=True)
    expected = oracle.Attention(*tensors, kept=factors)
    assert_allclose(dst, expected.dst, atol=3e-6)
    assert_allclose(logsumexp, expected.logsumexp, 2e-6)
    assert_right(*tensors, dropout=0.25, seed=1, kept=factors)


def test_blocks_under_a_large_finite_term_are_skipped(simd):
    query, key, value = qkv(70, 330)
    mask = np.full((70, 330), np.finfo(f32).min)
    mask[:, 130:190] = 0
    assert_right(query, key, value, mask=mask)
    value[..., :128, :] = NAN
    assert all(np.isfinite(each).all() for each in gradients(query, key, value, mask=mask)[0])
