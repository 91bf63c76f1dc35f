"""Sequences that lie end to end, against the float64 oracle on each of them alone."""

import itertools
import sys
import threading
import tracemalloc

import numpy as np
import oracle
import pytest
from helpers import NAN, against_guard_page, slow, wide
from numpy.testing import assert_allclose, assert_array_equal
from test_attention import normal
from test_attention_backward import TOLERANCES, gradients

import prim
from prim import MemoryDesc

QUERIES = [0, 5, 1, 70, 0, 17, 1, 3, 0]
KEYS = [0, 5, 130, 90, 4, 9, 1100, 0, 0]


def starts(lengths, dtype=np.int64):
    return np.cumsum([0, *lengths]).astype(dtype)


def packed(queries, keys, heads=(4, 2), data_type="f32"):
    """As PyTorch lays them out: tokens, heads, size."""
    shapes = (sum(queries), heads[0], 32), (sum(keys), heads[1], 32), (sum(keys), heads[1], 16)
    return [normal(*s, data_type=data_type, seed=n).swapaxes(0, 1) for n, s in enumerate(shapes)]


def assert_right(tensors, query_starts, key_starts=None, key_lengths=None, **options):
    ragged = {"query_starts": query_starts, "key_starts": key_starts, "key_lengths": key_lengths}
    dst, logsumexp = prim.attention(*tensors, return_logsumexp=True, **ragged, **options)
    found, diff_dst = gradients(*tensors, **ragged, **options)
    expected = [np.zeros(each.shape) for each in (*found, dst)]
    key_starts = query_starts if key_starts is None else key_starts
    for n, bounds in enumerate(
        zip(*map(itertools.pairwise, (query_starts, key_starts)), strict=True)
    ):
        rows, keys = (np.s_[:, start:stop] for start, stop in bounds)
        parts = [each[place] for each, place in zip(tensors, (rows, keys, keys), strict=True)]
        if not all(each.size for each in parts):
            continue
        length = None if key_lengths is None else key_lengths[n]
        alone = oracle.Attention(*parts, key_lengths=length, **options)
        assert_allclose(logsumexp[rows], alone.logsumexp, 3e-6, 3e-6)
        expected[-1][rows] = alone.dst
        *own, _, of_sinks = alone.gradients(diff_dst[rows])
        expected[0][rows], expected[1][keys], expected[2][keys] = own
        if "sinks" in options:
            expected[3] += of_sinks
    tolerance = TOLERANCES[prim.DataType(dst.dtype)]
    for got, exact in zip((*found, dst), expected, strict=True):
        assert_allclose(wide(got), exact, rtol=0, atol=tolerance * max(abs(exact).max(), 3))


@pytest.mark.parametrize("data_type", ["f32", slow("bf16")])
def test_each_sequence_is_as_if_alone(backend, data_type):
    tensors = packed(QUERIES, KEYS, data_type=data_type)
    for options in ({}, {"causal": True}, {"window": (40, 2), "query_offset": 3}):
        assert_right(tensors, starts(QUERIES), starts(KEYS), **options)


@pytest.mark.slow
def test_every_option_at_once(best):
    query, key, value = packed(QUERIES, KEYS)
    lengths = np.array(KEYS) * 3 // 4
    for start, length, keys in zip(starts(KEYS), lengths, KEYS, strict=False):
        key[:, start + length : start + keys] = value[:, start + length : start + keys] = NAN
    options = {"causal": True, "softcap": 2.0, "sinks": normal(4)}
    given = starts(QUERIES, np.int32), np.repeat(starts(KEYS), 2)[::2], lengths
    assert_right((query, key, value), *given, **options)


@pytest.mark.slow
def test_dropout_goes_by_the_indices_in_the_whole_tensors(best):
    tensors = packed(QUERIES, QUERIES)
    sequence = np.repeat(np.arange(len(QUERIES)), QUERIES)
    options = {"dropout": 0.3, "seed": 5}
    found, _ = gradients(*tensors, query_starts=starts(QUERIES), **options)
    expected, _ = gradients(*tensors, mask=sequence[:, None] == sequence, **options)
    for got, exact in zip(found, expected, strict=True):
        assert_allclose(got, exact, atol=1e-5)


def test_the_bits_do_not_depend_on_the_threads(only):
    lengths = [700, 1, 1, 30, 0, 200], [700, 3000, 9, 30, 5, 200]
    tensors = packed(*lengths, heads=(2, 1))
    options = {"query_starts": starts(lengths[0]), "key_starts": starts(lengths[1])}
    results = set()
    for threads in (1, 2, 5):
        with only("simd"), prim.using(prim.Engine(threads=threads)):
            found = prim.attention(*tensors, **options), *gradients(*tensors, **options)[0]
        results.add(b"".join(each.tobytes() for each in found))
    assert len(results) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("at_end", [True, False])
def test_against_guard_pages(simd, at_end):
    def guarded(array):
        pages, offset = against_guard_page(array.nbytes, at_end)
        copy = pages[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape)
        copy[...] = array
        return copy

    for queries, keys in [(QUERIES, KEYS), ([0, 33], [1, 17]), ([3, 0], [0, 2])]:
        tensors = list(map(guarded, packed(queries, keys)))
        assert_right(tensors, guarded(starts(queries)), guarded(starts(keys)), causal=True)


def test_no_tokens_at_all():
    assert prim.attention(*packed([], []), query_starts=[0]).shape == (4, 0, 16)
    assert not prim.attention(*packed([2], [0]), query_starts=[0, 2], key_starts=[0, 0]).any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query_starts": [1, 4, 9]}, "query_starts: expected 0 to the 9 tokens"),
        ({"query_starts": [0, 4, 8]}, "0 to the 9 tokens, got 0 to 8"),
        ({"query_starts": [0, 10, 9]}, "never to fall, got 9 after 10 at index 2"),
        ({"query_starts": [0, -(2**63), 9]}, "never to fall"),
        ({"key_starts": [0, 2**63 - 1, 12]}, "key_starts: expected never to fall"),
        ({"key_starts": [0, 12]}, "key_starts: expected dims"),
        ({"key_starts": None}, "12 keys and 9 queries"),
        ({"query_starts": None}, "expected query_starts beside it"),
        ({"query_starts": [0.0, 4.0, 9.0]}, "expected integers"),
        ({"query_starts": [[0, 4, 9]]}, "expected a vector"),
        ({"query_starts": []}, "expected a vector"),
        ({"key_lengths": [5, 8]}, "key_lengths: expected 0 to 7, got 8"),
        ({"mask": np.ones(12, bool)}, "mask: ragged sequences take none"),
    ],
)
def test_bad_starts_raise_before_anything_is_written(best, changes, message):
    tensors = packed([4, 5], [5, 7])
    good = {"query_starts": [0, 4, 9], "key_starts": [0, 5, 12]}
    out = prim.attention(*tensors, **good)
    prim.attention(*tensors, **good, out=out)[...] = 7
    with pytest.raises(prim.InvalidArguments, match=message):
        prim.attention(*tensors, **good | changes, out=out)
    assert (out == 7).all()


def test_starts_that_another_thread_changes(simd):
    tensors = packed(QUERIES, KEYS)
    good = starts(KEYS)
    options = {"query_starts": starts(QUERIES), "key_starts": good.copy()}
    expected = prim.attention(*tensors, **options)
    finished = threading.Event()

    def meddle():
        while not finished.wait(1e-4):
            options["key_starts"][3] ^= 2**40

    thread = threading.Thread(target=meddle)
    thread.start()
    outcomes = []
    try:
        while len(outcomes) < 100 or len(set(outcomes)) < 2:
            try:
                assert_array_equal(prim.attention(*tensors, **options), expected)
                outcomes.append("ran")
            except prim.PrimError:
                outcomes.append("raised")
    finally:
        finished.set()
        thread.join()


def test_a_bound_context_reads_the_starts_anew(best):
    query, key, value = packed([40], [40])
    given = np.array([0, 0, 40])
    mds = map(MemoryDesc.of, (query, key, value))
    pd = best.primitive_desc(prim.AttentionForward(*mds, query_starts=MemoryDesc.of(given)))
    assert pd.sequences == 2
    dst = prim.Memory(pd.dst_md)
    step = prim.Primitive(pd).bind(query=query, key=key, value=value, query_starts=given, dst=dst)
    for given[1] in (1, 25):
        step.execute()
        rest = np.s_[:, given[1] :]
        assert_allclose(
            dst.numpy()[rest], oracle.Attention(query[rest], key[rest], value[rest]).dst, atol=3e-6
        )


@pytest.mark.slow
def test_memory_is_linear_in_the_tokens(simd):
    tensors = packed([30] * 10_000, [30] * 10_000, heads=(1, 1))
    tracemalloc.start()
    gradients(*tensors, query_starts=starts([30] * 10_000), causal=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * sum(each.nbytes for each in tensors)
