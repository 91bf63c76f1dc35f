"""prim.attention against the whole score matrix in float64."""

import pickle
import tracemalloc

import numpy as np
import oracle
import pytest
from helpers import DTYPES, INF, NAN, slow, stages_of, wide
from numpy.testing import assert_allclose, assert_array_equal

import prim
from prim import MemoryDesc
from prim.impl.simd.attention import decode, prefill

f32 = np.float32
# Of values of about 1. For 16-bit data the probabilities and the result are rounded.
TOLERANCES = {"f32": 3e-6, "f64": 1e-14, "bf16": 1.6e-2, "f16": 2e-3}
both_walks = pytest.mark.parametrize("queries", [2, 70])


def normal(*shape, data_type="f32", seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(DTYPES[data_type])


def qkv(queries, keys, heads=(4, 2), sizes=(32, 16), leading=(2,), data_type="f32"):
    return (
        normal(*leading, heads[0], queries, sizes[0], data_type=data_type, seed=1),
        normal(*leading, heads[1], keys, sizes[0], data_type=data_type, seed=2),
        normal(*leading, heads[1], keys, sizes[1], data_type=data_type, seed=3),
    )


def assert_right(*tensors, **options):
    dst, logsumexp = prim.attention(*tensors, return_logsumexp=True, **options)
    expected = oracle.Attention(*tensors, **options)
    data_type = prim.DataType(tensors[0].dtype)
    assert dst.dtype == tensors[0].dtype
    assert_allclose(wide(dst), expected.dst, rtol=0, atol=TOLERANCES[data_type])
    assert_allclose(logsumexp, expected.logsumexp, *[1e-14 if data_type == "f64" else 2e-6] * 2)


def means(queries, values, **options):
    """With q = 0 a row is the mean of its visible values. They have one lane each, of 16."""
    values = np.repeat(f32(values)[..., None], 16, -1)
    query = np.zeros((*options.pop("heads", ()), queries, 16), f32)
    return prim.attention(query, np.ones_like(values), values, **options)[..., 0]


@pytest.mark.parametrize("data_type", ["f32", "bf16", slow("f16"), slow("f64")])
def test_lengths_and_position_rules(backend, data_type):
    rng = np.random.default_rng(0)
    for queries, keys in [(1, 1), (1, 1100), (2, 63), (8, 130), (9, 9), (33, 65), (150, 200)]:
        tensors = qkv(queries, keys, data_type=data_type)
        assert_right(*tensors)
        assert_right(*tensors, causal=True, scale=-0.3)
        for _ in range(3):
            window = [rng.choice([None, 0, 3, 70]) for _ in range(2)]
            assert_right(*tensors, window=window, query_offset=rng.choice([None, 0, -5, 40]))


@both_walks
@pytest.mark.parametrize("sizes", [(1, 1), (7, 19), (80, 72), (130, 256)])
def test_any_head_size(best, queries, sizes):
    assert_right(*qkv(queries, 90, sizes=sizes), causal=True)


@pytest.mark.parametrize("heads", [(1, 1), (3, 1), (10, 2), (7, 1), (71, 1)])
def test_any_group(best, heads):
    for queries in (1, 2, 3, 20):
        assert_right(*qkv(queries, 1200, heads, leading=()), causal=True)


@both_walks
def test_every_restriction_at_once(backend, queries):
    tensors = qkv(queries, 1100)
    mask = np.random.default_rng(0).random((2, 4, queries, 1100)) < 0.8
    options = {"key_lengths": [1050, 60], "softcap": 2.0, "sinks": normal(4)}
    assert_right(*tensors, mask=mask, window=(700, None), causal=True, **options)


@both_walks
@pytest.mark.parametrize("kind", [bool, f32, slow(np.float16), slow(np.float64)])
def test_masks_that_hide_whole_blocks(best, queries, kind):
    tensors = qkv(queries, 300)
    rng = np.random.default_rng(0)
    for shape in [(300,), (2, 1, 1, 300), (queries, 300), (4, queries, 300), (2, 4, 1, 300)]:
        first, end = np.sort(rng.integers(0, 301, (2, *shape[:-1], 1)), 0)
        keeps = (np.arange(300) >= first) & (np.arange(300) < end)
        assert_right(
            *tensors, mask=keeps if kind is bool else np.where(keeps, 0, -INF).astype(kind)
        )
    if kind is not bool:
        assert_right(*tensors, mask=normal(4, queries, 300).astype(kind))


@pytest.mark.slow
@both_walks
def test_masks_that_repeat_along_the_keys(best, queries):
    tensors = qkv(queries, 100)
    rows = np.arange(queries)[:, None] % 2 == 0
    for mask in (rows, np.broadcast_to(rows, (queries, 100)), np.array(True)):
        assert_right(*tensors, mask=mask)


@both_walks
@pytest.mark.parametrize("cache_type", [slow("bf16"), slow("f16")])
def test_a_16_bit_cache_beside_an_f32_query(best, queries, cache_type):
    query, *_ = qkv(queries, 200)
    assert_right(query, *qkv(queries, 200, data_type=cache_type)[1:], causal=True)


@both_walks
def test_ranks_and_broadcasting(best, queries):
    query, key, value = qkv(queries, 80, leading=(3, 2))
    assert_right(query[0, 0, 0], key[0, 0, 0], value[0, 0, 0])
    assert_right(query, key[0], value[:, :1])
    assert_right(query, key[0, 0, 0], value[0, 0, 0])


@both_walks
def test_views_are_read_in_place(simd, queries):
    packed = normal(2, 3000, 3, 4, 32)
    query, key, value = (packed[:, :, part].swapaxes(1, 2) for part in range(3))
    tensors = query[:, :, :queries], key[:, :, :2900], value[:, :, :2900]
    assert_right(*tensors)
    prim.attention(*tensors)
    tracemalloc.start()
    dst = prim.attention(*tensors)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < key.nbytes // 2
    assert dst.swapaxes(1, 2).flags.c_contiguous
    assert_right(*(each[:, :, ::-1] for each in tensors))


@pytest.mark.slow
@both_walks
def test_strided_rows(best, queries):
    tensors = [np.asfortranarray(each) for each in qkv(queries, 90)]
    assert_right(*tensors)
    assert_right(*(each[..., ::-1] for each in tensors))


def test_out(best):
    query, key, value = qkv(70, 90, sizes=(32, 32))
    expected = prim.attention(query, key, value)
    for _ in range(2):
        out = np.empty((2, 70, 4, 32), f32).swapaxes(1, 2)
        assert prim.attention(query, key, value, out=out) is out
        assert_array_equal(out, expected)
    overlapping = np.lib.stride_tricks.as_strided(out, strides=(0, *out.strides[1:]))
    with pytest.raises(prim.InvalidArguments, match="overlap"):
        prim.attention(query, key, value, out=overlapping)
    assert_array_equal(prim.attention(query, key, value, out=query), expected)


def test_tensors_without_elements():
    assert prim.attention(*qkv(0, 5)).shape == (2, 4, 0, 16)
    assert prim.attention(*qkv(3, 5, leading=(0,))).shape == (0, 4, 3, 16)
    dst, logsumexp = prim.attention(*qkv(3, 0), return_logsumexp=True)
    assert not dst.any() and (logsumexp == -INF).all()


@both_walks
class TestWhatBrokeOtherKernels:
    def test_an_empty_row_is_zero(self, best, queries):
        assert_array_equal(means(queries, [1, 3], mask=np.zeros(2, bool)), 0)

    def test_a_row_at_the_lowest_float_is_not_empty(self, best, queries):
        assert_allclose(means(queries, [1, 3], mask=np.full(2, np.finfo(f32).min)), 2)

    def test_a_first_block_that_is_all_hidden(self, best, queries):
        assert_allclose(means(queries, np.ones(640), causal=True, window=(10, None)), 1, 1e-6)

    @pytest.mark.parametrize("special", [NAN, INF])
    def test_a_bad_score_spoils_its_row_and_no_other(self, best, queries, special):
        query, key, value = qkv(queries, 1200)
        expected = prim.attention(query, abs(key), value)
        query[1, 2, 1] = special
        expected[1, 2, 1] = NAN
        assert_array_equal(prim.attention(query, abs(key), value), expected)

    def test_hidden_keys_may_be_nan(self, best, queries):
        query, key, value = qkv(queries, 200)
        mask = np.arange(200) % 7 != 3
        options = {"mask": mask, "causal": True, "query_offset": 50}
        expected = prim.attention(query, key, value, **options)
        key[:, :, ~mask] = key[:, :, 50 + queries :] = NAN
        assert_array_equal(prim.attention(query, key, value, **options), expected)

    def test_the_unused_part_of_a_cache_is_never_read(self, best, queries):
        query, key, value = qkv(queries, 128)
        key[:, :, 48:] = value[:, :, 48:] = NAN
        expected = prim.attention(query, key[:, :, :48], value[:, :, :48])
        assert_array_equal(prim.attention(query, key, value, key_lengths=48), expected)

    def test_the_offset_comes_from_the_length(self, best, queries):
        found = means(queries, np.arange(1, 9), causal=True, key_lengths=4)
        assert_allclose(found[-2:], [2, 2.5], 1e-6)

    def test_neighbouring_heads_share_a_key_head(self, best, queries):
        assert_array_equal(means(queries, [[0], [1]], heads=(4,))[:, 0], [0, 0, 1, 1])

    def test_the_cap_comes_before_the_mask(self, best, queries):
        for mask in (np.array([True, False]), f32([0, -INF])):
            assert_array_equal(means(queries, [0, 1000], softcap=1.0, mask=mask), 0)

    @pytest.mark.parametrize("keys", [64, 5000])
    def test_a_sink_counts_once(self, best, queries, keys):
        found = means(queries, np.ones(keys), sinks=f32([5]))
        assert_allclose(found, keys / (keys + np.exp(5)), 1e-6)

    def test_an_empty_row_keeps_its_sink(self, best, queries):
        sinks = f32([5, -INF, 0, -200])
        options = {"sinks": sinks, "window": (0, 0), "query_offset": -100}
        dst, logsumexp = prim.attention(*qkv(queries, 9), return_logsumexp=True, **options)
        assert not dst.any()
        assert_array_equal(logsumexp[0, :, 0], sinks)

    def test_a_scale_of_zero(self, best, queries):
        assert_right(*qkv(queries, 100), scale=0.0, causal=True)


@pytest.mark.parametrize("queries", [1, 17])
def test_the_error_does_not_grow_with_the_keys(simd, queries):
    keys = 2**19
    query = normal(33 if queries == 1 else 1, queries, 16) / 4
    key = np.broadcast_to(normal(1, 16), (len(query), keys, 16))
    value = np.broadcast_to(np.full(16, f32(0.1)), key.shape)
    assert_allclose(prim.attention(query, key, value), f32(0.1), 1e-6)


@both_walks
def test_rising_scores_across_a_carry(simd, queries):
    query, key, value = qkv(queries, 9000, heads=(40, 40), leading=(), sizes=(16, 16))
    assert_right(query[:, :17], key, value, mask=np.linspace(-6, 0, 9000, dtype=f32))


def test_pieces_of_the_keys_merge_by_their_logsumexps(best):
    query, key, value = qkv(5, 200)
    halves = [
        prim.attention(query, key[:, :, half], value[:, :, half], return_logsumexp=True)
        for half in (slice(90), slice(90, None))
    ]
    total = np.logaddexp(halves[0][1], halves[1][1])
    merged = sum(dst * np.exp(logsumexp - total)[..., None] for dst, logsumexp in halves)
    assert_allclose(merged, prim.attention(query, key, value), atol=1e-6)


@pytest.mark.parametrize("keys", [2**31, 2**50])
def test_a_window_costs_only_the_keys_in_it(keys):
    query, key, value = qkv(3, 1, heads=(1, 1), leading=())
    key, value = (np.broadcast_to(each, (1, keys, each.shape[-1])) for each in (key, value))
    assert_allclose(prim.attention(query, key, value, window=(4, 0)), value[:, :3], 1e-6)


def test_a_scale_beyond_f32_is_exact():
    query, key, value = qkv(3, 20, heads=(1, 1), leading=())
    prim.attention(query, key, value, scale=1.0)
    best_keys = (query[0] @ key[0].T).argmax(1)
    assert_array_equal(prim.attention(query, key, value, scale=1e300)[0], value[0, best_keys])


def test_new_lengths_plan_nothing(simd):
    query, key, value = qkv(300, 900)
    mask = np.ones((300, 900), bool)

    def attend(queries, keys, **options):
        cache = key[:, :, :keys], value[:, :, :keys]
        assert_right(query[:, :, :queries], *cache, mask=mask[:queries, :keys], **options)

    attend(2, 10), attend(100, 10)
    before = prim.cache_info()
    for queries, keys in [(1, 11), (3, 900), (8, 500), (9, 33), (300, 900)]:
        attend(queries, keys, scale=1 / queries, causal=keys % 2, window=(keys // 2, None))
    after = prim.cache_info()
    assert (after.misses, after.kernels_compiled) == (before.misses, before.kernels_compiled)


BAD_ARGUMENTS = [
    ({"query": np.ones(32, f32)}, "query: expected"),
    ({"key": np.ones((2, 2, 9, 31), f32)}, "head size 32"),
    ({"value": np.ones((2, 2, 8, 16), f32)}, "the length of key"),
    ({"value": np.ones((2, 1, 9, 16), f32)}, "the heads"),
    ({"query": np.ones((2, 3, 5, 32), f32)}, "divides the query's 3"),
    ({"query": np.ones((3, 4, 5, 32), f32)}, "broadcast"),
    ({"key": np.ones((2, 2, 9, 32))}, "key: expected the data type"),
    ({"mask": np.ones((5, 8), bool)}, "mask: expected dims"),
    ({"mask": np.ones((4, 9), bool)}, "mask: expected dims"),
    ({"mask": np.ones((5, 9), int)}, "mask: expected bool"),
    ({"key_lengths": np.array([3, 10])}, "expected 0 to 9, got 10"),
    ({"key_lengths": np.array([-1, 3])}, "expected 0 to 9, got -1"),
    ({"key_lengths": [1, 2, 3]}, "key_lengths: expected dims"),
    ({"key_lengths": [1.5, 2]}, "expected integers"),
    ({"sinks": np.ones(2, f32)}, "sinks: expected dims"),
    ({"scale": NAN}, "scale"),
    ({"softcap": 0}, "softcap"),
    ({"window": 5}, "window"),
    ({"window": (-1, 0)}, "None for an open side"),
    ({"query_offset": 0.5}, "query_offset"),
    ({"causal": "yes"}, "causal"),
    ({"dropout": 1.0, "seed": 0}, "dropout"),
    ({"dropout": 0.1}, "seed"),
    ({"seed": 0.5}, "seed"),
]


@pytest.mark.parametrize(("changes", "message"), BAD_ARGUMENTS)
def test_bad_arguments_raise_before_anything_is_written(changes, message):
    good = dict(zip(("query", "key", "value"), qkv(5, 9), strict=True))
    good |= {"mask": np.ones((5, 9), bool)} if "mask" in changes else {}
    good |= {"key_lengths": np.array([3, 9])} if "key_lengths" in changes else {}
    out = prim.attention(**good)
    prim.attention(**good, out=out)[...] = 7
    with pytest.raises(prim.InvalidArguments, match=message):
        prim.attention(**good | changes, out=None if "query" in changes else out)
    assert (out == 7).all()


def forward_pd(queries, keys, threads=2, **options):
    key = MemoryDesc((1, 2, keys, 64), "f32")
    desc = prim.AttentionForward(
        MemoryDesc((1, 8, queries, 64), "f32", "acbd"), key, key, **options
    )
    return prim.Engine(threads=threads).primitive_desc(desc)


def test_the_pd():
    pd = forward_pd(5, 70, return_logsumexp=True, window=[3, None])
    names = "heads", "kv_heads", "queries", "keys", "head_size", "value_size", "scale"
    assert list(map(pd.query, names)) == [8, 2, 5, 70, 64, 64, 0.125]
    assert pd.impl_name.startswith("simd:") and pd.next_impl().impl_name == "ref:any"
    assert pd.dst_md.tag == "acbd"
    assert pd.workspace_md == pd.outputs["logsumexp"] == MemoryDesc((1, 8, 5), "f32")
    assert pickle.loads(pickle.dumps(pd.op_desc)) == pd.op_desc
    assert b"prim.desc" not in pickle.dumps(pd.op_desc)


def test_the_planner_chooses_the_walk_and_bounds_its_scratch():
    for lengths, kernel in [
        ([(1, 9), (4, 10**6)], decode.attend),
        ([(5, 9), (10**5, 10**6)], prefill.attend),
    ]:
        small, large = (forward_pd(*each) for each in lengths)
        assert stages_of(small)[-1].kernel is stages_of(large)[-1].kernel is kernel
        assert small.scratch_bytes <= large.scratch_bytes < 2**20


def test_a_bound_context_reads_the_lengths_anew(best):
    query, key, value = qkv(1, 50)
    lengths = np.zeros(2, np.int64)
    mds = map(MemoryDesc.of, (query, key, value))
    pd = best.primitive_desc(prim.AttentionForward(*mds, key_lengths=MemoryDesc.of(lengths)))
    dst = prim.Memory(pd.dst_md)
    step = prim.Primitive(pd).bind(query=query, key=key, value=value, key_lengths=lengths, dst=dst)
    for lengths[0] in (1, 17, 50):
        step.execute()
        expected = oracle.Attention(query, key, value, key_lengths=lengths).dst
        assert_allclose(dst.numpy(), expected, atol=2e-6)
    lengths[1] = 51
    with pytest.raises(prim.InvalidArguments, match="expected 0 to 50, got 51"):
        step.execute()


def test_a_plugin_replaces_it(register):
    tensors = qkv(3, 9)
    built_in = prim.attention(*tensors, causal=True)

    @register
    class Sevens(prim.Implementation):
        name = "sevens"
        op = prim.AttentionForward

        def build(self):
            return lambda ctx: ctx["dst"].write(7)

    for _ in range(2):
        assert_array_equal(prim.attention(*tensors, causal=True), built_in)
        assert (prim.attention(*tensors) == 7).all()


@both_walks
@pytest.mark.parametrize("fill", [np.finfo(f32).min, -1e9, -1e4])
def test_a_large_finite_term_hides_keys_only_beside_better_ones(simd, queries, fill):
    query, key, value = qkv(queries, 330)
    mask = np.full((2, 1, queries, 330), fill, f32)
    mask[..., 130:190] = 0
    assert_right(query, key, value, mask=mask)
    poisoned = value.copy()
    poisoned[..., :128, :] = poisoned[..., 256:, :] = NAN  # so those blocks must be skipped
    assert np.isfinite(prim.attention(query, key, poisoned, mask=mask)).all()

    mask[1, 0, 1] = fill
    with_nothing_better = prim.attention(query, key, value, mask=mask)[1, :, 1]
    scores = np.einsum("hd,hkd->hk", wide(query[1, :, 1]), wide(key[1]).repeat(2, 0)) / 32**0.5
    scores = f32(scores) + f32(fill)  # the sum is rounded, as PyTorch's is
    weights = oracle.softmax(wide(scores), -1)
    expected = np.einsum("hk,hkd->hd", weights, wide(value[1]).repeat(2, 0))
    assert_allclose(with_nothing_better, expected, atol=1e-3)

    key[0, 0, 5, 0] = NAN
    assert np.isnan(prim.attention(query, key, value, mask=mask)[0, :2]).all()


@both_walks
def test_a_huge_score_outweighs_a_large_finite_term(best, queries):
    query, key, value = qkv(queries, 200)
    query[..., 0], key[..., 0], key[..., 7, 0] = 1, 0, 1e6
    mask = np.where(np.arange(200) < 128, -1e4, 0)
    assert_right(query, key, value, mask=mask)
