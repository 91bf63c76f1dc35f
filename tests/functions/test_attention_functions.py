"""Score and mask functions, against the float64 oracle on dense arrays that their bodies give."""

import functools
import pickle
import sys
import tracemalloc
import types

import numpy as np
import oracle
import pytest
from helpers import NAN, against_guard_page, wide
from numpy.testing import assert_allclose, assert_array_equal
from test_attention import normal, qkv
from test_attention_backward import TOLERANCES

import prim
from prim import MemoryDesc

f32 = np.float32
SLOPES = f32(2.0 ** -np.arange(1, 5))
RELATIVE = normal(4, 41)
DOCUMENT = np.sort(np.random.default_rng(0).integers(0, 4, (2, 300)))
BY_QUERY, BY_KEY = normal(2, 4, 300, 9, seed=1), normal(2, 4, 300, 9, seed=2)


def alibi(score, batch, head, i, j):
    return score + SLOPES[head] * (j - i)


def relative(score, batch, head, i, j):
    return score + RELATIVE[head, np.clip(j - i, -20, 20) + 20]


def disentangled(score, batch, head, i, j):
    bucket = np.clip((i - j) // 7, -4, 4)
    return score + BY_QUERY[batch, head, i, bucket] + BY_KEY[batch, head, j, -bucket]


def gated(score, batch, head, i, j):
    gate = np.tanh(RELATIVE[head, abs(i - j) % 41] + RELATIVE[0, (score > 0) * 3])
    return np.where(j % 3 == batch, np.tanh(score) * gate, score / 2) * np.exp(SLOPES[head])


def logarithmic(score, batch, head, i, j):
    return score + RELATIVE[head, (np.log2(abs(i - j) + 1) * 2.001).astype(int) - 20]


def documents(batch, head, i, j):
    return DOCUMENT[batch, i] == DOCUMENT[batch, j]


MASKS = {
    "documents": documents,
    "prefix": lambda b, h, i, j: (j <= i) | (j < 70 * b + h),
    "neighbourhood": lambda b, h, i, j: (abs(i // 12 - j // 12) <= 1) & (abs(i % 12 - j % 12) <= 2),
    "hashed": lambda b, h, i, j: (i * 1103515245 * (j + 12345) * 2654435761 >> 7) % 5 != 0,
    "clamped": lambda b, h, i, j: np.where(i < 40, 40, i) * -2 + j * 2 >= np.maximum(-64, -i),
    "floats": lambda b, h, i, j: abs(BY_KEY[b, h, i, 0] - BY_KEY[b, h, j, 1]) < 1.0,
    "odd divisors": lambda b, h, i, j: ((i - j) // (j - 3) + (j - i) % (i - 5) > 0) ^ (h == 1),
    "constant": lambda b, h, i, j: True,
}


class Dense(oracle.Attention):
    """It runs the bodies on whole grids of indices. Derivatives are central differences."""

    @np.errstate(all="ignore")
    def __init__(self, query, key, value, score_mod=None, mask_mod=None, mask=0.0, **options):
        self.grid = np.ix_(*map(np.arange, (*query.shape[:-1], key.shape[-2])))
        plain = oracle.Attention(query, key, value, **options)
        scores = plain.q @ plain.k.mT * options.get("scale", query.shape[-1] ** -0.5)
        if softcap := options.get("softcap"):
            scores = softcap * np.tanh(scores / softcap)
        self.modified = lambda shift=0.0: score_mod(scores + shift, *self.grid)
        bias = (self.modified() - scores if score_mod else np.zeros_like(scores)) + mask
        if mask_mod:
            bias = np.where(mask_mod(*self.grid), bias, -np.inf)
        super().__init__(query, key, value, mask=bias, **options)
        if score_mod:
            self.slope = self.slope * (self.modified(1e-7) - self.modified(-1e-7)) / 2e-7


def assert_right(*tensors, tables=(), **options):
    expected = Dense(*tensors, **options)
    tolerance = max(TOLERANCES[prim.DataType(tensors[0].dtype)] * 3, 1e-7)
    dst, logsumexp = prim.attention(*tensors, return_logsumexp=True, **options)
    assert_allclose(wide(dst), expected.dst, rtol=0, atol=tolerance)
    assert_allclose(logsumexp, expected.logsumexp, 1e-5, 1e-5)
    diff_dst = normal(*dst.shape, seed=4).astype(dst.dtype)
    saved = dst, logsumexp, diff_dst
    found = prim.attention_backward(*tensors, *saved, return_diff_of=tables, **options)
    *exact, diff_scores, _ = expected.gradients(diff_dst)
    for got, right in zip(found, exact, strict=False):
        assert_allclose(wide(got), right, rtol=0, atol=tolerance * max(abs(right).max(), 3))
    for table, got in zip(tables, found[3:], strict=True):  # along one random direction
        before, direction = table.copy(), np.sign(normal(*table.shape)) / 256
        ends = []
        for sign in (1, -1):
            table[...] = before + sign * direction
            ends.append(expected.modified())
        table[...] = before
        terms = diff_scores * (ends[0] - ends[1]) / 2
        allowed = max(tolerance, 1e-4) * 10 * np.sqrt(np.square(terms).sum())
        assert abs(terms.sum()) > allowed / 10
        assert_allclose((got * direction).sum(), terms.sum(), atol=allowed)


def test_a_learnt_table_within_documents(backend):
    for queries, keys in [(2, 200), (150, 170)]:
        assert_right(*qkv(queries, keys), score_mod=relative, mask_mod=documents, tables=[RELATIVE])


@pytest.mark.slow
@pytest.mark.parametrize("data_type", ["bf16", "f64"])
def test_other_types(engine, only, data_type):
    with only("simd"), prim.using(engine):
        tensors = qkv(70, 100, data_type=data_type)
        assert_right(*tensors, score_mod=relative, mask_mod=documents, tables=[RELATIVE])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "tables"),
    [(alibi, [SLOPES]), (disentangled, [BY_KEY, BY_QUERY]), (gated, [RELATIVE]), (logarithmic, [])],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_score_functions(best, function, tables):
    assert_right(*qkv(133, 150), score_mod=function, tables=tables)


@pytest.mark.slow
@pytest.mark.parametrize("name", MASKS)
def test_mask_functions(best, name):
    tensors = qkv(200, 300)
    expected = Dense(*tensors, mask_mod=MASKS[name]).dst
    assert_allclose(prim.attention(*tensors, mask_mod=MASKS[name]), expected, atol=3e-6)


@pytest.mark.slow
@pytest.mark.parametrize("queries", [2, 21, 133])
def test_a_mask_of_distances_with_grouped_heads(simd, queries):
    """The table has just the distances that occur, so a lane past the last query would miss it."""
    is_kept = np.arange(queries + 149) % 7 < 5
    assert_right(
        *qkv(queries, 150), mask_mod=lambda b, h, i, j: is_kept[i - j + 149] & (i - j < 40)
    )


@pytest.mark.slow
def test_every_other_option_still_applies(best):
    options = {"window": (90, 30), "key_lengths": [140, 70], "softcap": 2.0, "sinks": normal(4)}
    query, key, value = qkv(100, 150)
    functions = {"score_mod": gated, "mask_mod": documents, "tables": [RELATIVE]}
    assert_right(query, key, value, mask=normal(100, 150), **functions, **options)
    assert_right(query, key[:1], value[:1], mask=normal(100, 150), **functions, **options)


def test_hidden_tiles_are_not_computed(simd):
    """A hidden value must be finite wherever its tile is computed."""
    query, key, value = qkv(64, 300)
    document = np.ones((2, 300), np.int64)
    document[:, 128:192] = 2
    functions = {
        "score_mod": relative,
        "mask_mod": lambda b, h, i, j: document[b, i] == document[b, j],
    }
    expected = prim.attention(query, key, value, **functions)
    value[:, :, 128:192] = NAN
    assert_array_equal(prim.attention(query, key, value, **functions), expected)


def biased_by(table, limit):
    return lambda score, batch, head, i, j: (
        score + table[head, np.clip(j - i, -limit, limit) + limit]
    )


def test_new_closures_arrays_and_numbers_compile_nothing(simd):
    tensors = qkv(70, 90)
    prim.attention(*tensors, score_mod=relative, mask_mod=documents)
    compiled = prim.cache_info()[-2:]
    for limit in (3, 50):
        table = normal(6, 2 * limit + 1)[::-1] if limit == 3 else np.asfortranarray(normal(4, 101))
        functions = {"score_mod": biased_by(table, limit), "mask_mod": documents}
        for _ in range(2):
            table *= 2
            assert_allclose(
                prim.attention(*tensors, **functions), Dense(*tensors, **functions).dst, atol=5e-6
            )
    assert prim.cache_info()[-2:] == compiled


class Bias:
    def __init__(self):
        self.parts = {"slopes": [SLOPES]}

    def __call__(self, score, batch, head, i, j):
        return self.method(score, batch, head, i, j)

    def method(self, score, batch, head, i, j):
        return score + self.parts["slopes"][0][head] * (j - i)


SETTINGS = types.SimpleNamespace(slopes=SLOPES)


@pytest.mark.parametrize(
    "function",
    [
        Bias(),
        Bias().method,
        functools.partial(lambda slopes, s, b, h, i, j: s + slopes[h] * (j - i), SLOPES),
        lambda s, b, h, i, j, slopes=SLOPES: s + slopes[h] * (j - i),
        lambda s, b, h, i, j: s + SETTINGS.slopes[h] * (j - i),
        lambda s, b, h, i, j: s + np.exp2(-np.arange(1, 5, dtype=f32))[h] * (j - i),
        lambda s, b, h, i, j: alibi(s, b, h, i, j),
    ],
)
def test_the_ways_to_reach_an_array(only, function):
    tensors = qkv(5, 9)
    with only("ref"):
        assert_array_equal(*(prim.attention(*tensors, score_mod=f) for f in (function, alibi)))


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("queries", [2, 70])
def test_an_index_out_of_range_raises_only_for_a_visible_key(best, queries):
    tensors = qkv(queries, 90)
    pages, offset = against_guard_page(4 * 41 * 4, at_end=True)
    table = pages[offset:].view(f32).reshape(4, 41)
    table[...] = RELATIVE
    functions = {"score_mod": biased_by(table, 25), "mask_mod": documents}
    near = {"window": (None, 15), "query_offset": 0}
    expected = Dense(*tensors, biased_by(np.tile(table, 2), 25), documents, **near).dst
    out = prim.attention(*tensors, **functions, **near)
    assert_allclose(out, expected, atol=5e-6)
    before = out.copy()
    with pytest.raises(prim.InvalidArguments, match=r"score_mod: .* out of range .* \(4, 41\)"):
        prim.attention(*tensors, **functions, out=out)
    assert_array_equal(out, before)
    with pytest.raises(prim.InvalidArguments, match=r"mask_mod: .* out of range .* \(2, 300\)"):
        prim.attention(*qkv(queries, 301), score_mod=relative, mask_mod=documents)
    prim.attention(
        *qkv(queries, 301),
        score_mod=relative,
        mask_mod=documents,
        key_lengths=None,
        window=(9, 9),
        query_offset=0,
    )


@pytest.mark.slow
def test_a_mask_may_guard_its_own_index(best):
    tensors = qkv(70, 400)
    found = prim.attention(*tensors, mask_mod=lambda b, h, i, j: (j < 300) & documents(b, h, i, j))
    expected = Dense(tensors[0], *(each[:, :, :300] for each in tensors[1:]), mask_mod=documents)
    assert_allclose(found, expected.dst, atol=3e-6)


def test_the_bits_do_not_depend_on_the_threads(only):
    tensors = qkv(300, 300)
    functions = {"score_mod": relative, "mask_mod": documents}
    results = set()
    for threads in (1, 2, 7):
        with only("simd"), prim.using(prim.Engine(threads=threads)):
            dst, logsumexp = prim.attention(*tensors, return_logsumexp=True, **functions)
            saved = dst, logsumexp, dst
            found = prim.attention_backward(
                *tensors, *saved, return_diff_of=[RELATIVE], **functions
            )
        results.add(b"".join(each.tobytes() for each in (dst, *found)))
    assert len(results) == 1


@pytest.mark.slow
def test_memory_is_linear_in_the_tokens(simd):
    tensors = qkv(2**15, 2**15, (1, 1), (16, 16), (1,))
    functions = {"score_mod": relative, "mask_mod": lambda b, h, i, j: abs(i - j) < 100}
    tracemalloc.start()
    dst, logsumexp = prim.attention(*tensors, return_logsumexp=True, **functions)
    prim.attention_backward(*tensors, dst, logsumexp, dst, return_diff_of=[RELATIVE], **functions)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**26


def test_a_descriptor_brings_its_tables(best):
    tensors = dict(zip(("query", "key", "value"), qkv(70, 90), strict=True))
    mds = map(MemoryDesc.of, tensors.values())
    desc = prim.AttentionForward(*mds, score_mod=relative, mask_mod=documents)
    assert pickle.loads(pickle.dumps(desc)) == desc
    pd = best.primitive_desc(desc)
    dst = prim.Memory(pd.dst_md)
    prim.Primitive(pd).execute(**tensors, dst=dst)
    assert_allclose(dst.numpy(), Dense(*tensors.values(), relative, documents).dst, atol=5e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score_mod": 3}, "score_mod: expected a function"),
        ({"mask_mod": lambda b, h, i, j: i - j}, "mask_mod: expected it to return a boolean"),
        ({"score_mod": lambda s, b, h, i, j: None}, "return one value"),
        ({"score_mod": lambda s, b, h, i, j: s if i > j else 0}, "score_mod: Python's `if`"),
        ({"score_mod": lambda s, b, h, i, j: s - s.max()}, "the reduction max"),
        ({"score_mod": lambda s, b, h, i, j: s + SLOPES}, "expected 1 indices"),
        ({"score_mod": lambda s, b, h, i, j: s + RELATIVE[h]}, "a row of an array"),
        ({"score_mod": lambda s, b, h, i, j: s + SLOPES[h / 2]}, "expected an integer"),
        ({"score_mod": lambda s, b, h, i, j: s + [1, 2][h]}, "anything but a NumPy array"),
        ({"query": normal(4, 5, 32), "key": normal(2, 9, 32), "value": normal(2, 9, 16)}, "batch"),
    ],
)
def test_bad_functions(options, message):
    good = dict(zip(("query", "key", "value"), qkv(5, 9), strict=True), mask_mod=documents)
    with pytest.raises(prim.InvalidArguments, match=message):
        prim.attention(**good | options)


def test_chained_indices_mean_what_joined_ones_do(best):
    def chained(score, batch, head, i, j):
        bucket = np.clip((i - j) // 7, -4, 4)
        return score + BY_QUERY[batch][head, i][bucket] + BY_KEY[batch, head][j, -bucket]

    tensors = qkv(70, 90)
    assert_array_equal(*(prim.attention(*tensors, score_mod=f) for f in (chained, disentangled)))
