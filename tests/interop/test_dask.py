import itertools

import numpy as np
import oracle
import pytest
import scipy.special
from helpers import INF, NAN, assert_close, logits, wide
from numpy.testing import assert_array_equal

import prim

da = pytest.importorskip("dask.array")
import dask  # noqa: E402

from prim.interop import dask as P  # noqa: E402

CHUNKS = pytest.mark.parametrize("chunks", [(4, -1), (4, 30)], ids=["whole rows", "split rows"])


@pytest.fixture(autouse=True)
def on_this_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def computed(lazy):
    assert isinstance(lazy, da.Array)
    result = np.asarray(lazy.compute())
    assert (result.dtype, result.shape) == (lazy.dtype, lazy.shape)
    return result


@CHUNKS
@pytest.mark.parametrize("data_type", ["f32", "bf16", "f64"])
@pytest.mark.parametrize("axis", [-1, 0, None])
def test_softmax_family(chunks, data_type, axis):
    x = logits((9, 77), data_type)
    lazy = da.from_array(x, chunks)
    assert_close(computed(P.softmax(lazy, axis)), oracle.softmax(x, axis))
    assert_close(computed(P.log_softmax(lazy, axis)), oracle.log_softmax(x, axis))
    assert_close(computed(P.logsumexp(lazy, axis)), scipy.special.logsumexp(wide(x), axis))


@CHUNKS
def test_special_rows(chunks):
    x = logits((7, 77))
    x[0, :30], x[1], x[2, 70], x[3, 3], x[4], x[5] = -INF, -INF, NAN, INF, -INF, 1e30
    x[4, [0, 76]], x[6], x[6, 40] = (40, 0), -INF, NAN
    lazy = da.from_array(x, chunks)
    for name, masked_rows in itertools.product(["softmax", "log_softmax"], ["nan", "zero"]):
        expected = getattr(prim, name)(x, masked_rows=masked_rows)
        assert_close(computed(getattr(P, name)(lazy, masked_rows=masked_rows)), wide(expected))
    assert_close(computed(P.logsumexp(lazy)), scipy.special.logsumexp(wide(x), -1))


@CHUNKS
def test_temperature_and_masks(chunks):
    x = logits((9, 77))
    for mask, causal in itertools.product([None, x[0] > 0, x[:, :1] + x[0]], [False, True]):
        options = {"temperature": 2, "mask": mask, "causal": causal}
        got = computed(P.softmax(da.from_array(x, chunks), **options))
        assert_close(got, wide(prim.softmax(x, **options)))


@CHUNKS
@pytest.mark.parametrize("soft", [False, True])
def test_cross_entropy(chunks, soft):
    x = logits((9, 77))
    labels = oracle.softmax(x[::-1]) if soft else np.array([0, 76, -100, 30, 29, 5, -100, 60, 1])
    for reduction, weight in itertools.product(["mean", "sum", "none"], [None, np.abs(x[0])]):
        options = {"reduction": reduction, "weight": weight, "label_smoothing": 0.1}
        expected = oracle.cross_entropy(x, labels, **options)[0]
        assert_close(
            computed(P.cross_entropy(da.from_array(x, chunks), labels, **options)), expected
        )
        transposed = da.from_array(x, chunks).T, da.from_array(labels.T, 5)
        assert_close(computed(P.cross_entropy(*transposed, axis=0, **options)), expected)


@CHUNKS
def test_ignored_and_bad_labels(chunks):
    x, labels = da.full((9, 77), NAN, chunks=chunks), np.full(9, -100)
    assert computed(P.cross_entropy(x, labels)) == 0
    labels[6] = 77
    loss = P.cross_entropy(x, labels)
    with pytest.raises(prim.InvalidArguments, match="got 77 in row 6"):
        loss.compute()


def test_integers_give_way_in_a_sum():
    integers = da.from_array(np.array([0, 1]), 1)
    assert computed(P.scaled_sum([integers, np.array([0.5, 0.5])])).tolist() == [0.5, 1.5]
    assert computed(P.scaled_sum([integers], [0.5])).tolist() == [0, 0.5]
    assert computed(P.scaled_sum([integers], [1.5], dtype="s8")).tolist() == [0, 2]


def test_scaled_sum():
    x, y = logits((9, 77)), logits((9, 77), "f16", seed=1)
    got = P.scaled_sum([da.from_array(x, 4), da.from_array(y, 30)], [2, -1], dtype="bf16")
    assert_array_equal(computed(got), prim.scaled_sum([x, y], [2, -1], dtype="bf16"))


def test_nothing_is_computed_early_and_bad_options_fail_at_once():
    x = da.from_delayed(dask.delayed(pytest.fail)("computed"), (4, 6), np.float32).rechunk(3)
    P.softmax(x), P.logsumexp(x), P.cross_entropy(x, np.zeros(4, int)), P.scaled_sum([x])
    for call in (
        lambda: P.softmax(x, 2),
        lambda: P.softmax(x, temperature=0),
        lambda: P.softmax(x, mask=np.ones(5, bool)),
        lambda: P.cross_entropy(x, np.zeros(5, int)),
        lambda: P.scaled_sum([x, x[1:]]),
    ):
        with pytest.raises(prim.InvalidArguments):
            call()


@pytest.mark.slow
def test_worker_processes():
    distributed = pytest.importorskip("dask.distributed")
    x, labels = logits((40, 300)), np.arange(40)
    lazy = da.from_array(x, (10, 100))
    results = (
        P.softmax(lazy),
        P.logsumexp(lazy),
        P.cross_entropy(lazy, labels),
        P.scaled_sum([lazy] * 2),
    )
    options = {"n_workers": 2, "processes": True, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        y, total, loss, doubled = client.compute(results, sync=True)
        assert sum(info.misses for info in client.run(prim.cache_info).values()) > 0
    assert_close(y, oracle.softmax(x))
    assert_close(total, scipy.special.logsumexp(wide(x), -1))
    assert_close(loss, oracle.cross_entropy(x, labels)[0])
    assert_array_equal(doubled, 2 * x)


def test_arguments_are_read_as_the_core_functions_read_them():
    assert computed(P.scaled_sum([[1, 2], [1, 2]], [0.25, 0.5])).tolist() == [0.75, 1.5]
    x = logits((4, 6))
    got = P.softmax(da.from_array(x, 3), temperature=np.float16(3), mask=np.zeros(6))
    assert_close(computed(got), oracle.softmax(wide(x) / 3))
    with pytest.raises(prim.InvalidArguments, match="masked"):
        P.cross_entropy(x, np.arange(4), weight=np.ma.ones(6))


class OnDisk:
    """Like a Zarr or HDF5 array: slicing reads it."""

    def __init__(self, array):
        self._array = array
        self.shape, self.dtype, self.ndim = array.shape, array.dtype, array.ndim
        self.elements_read = 0

    def __getitem__(self, index):
        self.elements_read += self._array[index].size
        return self._array[index]

    def __array__(self, dtype=None, copy=None):
        return self[...]


def test_a_stored_array_is_not_read_until_it_is_computed():
    x = logits((6, 50))
    stored = OnDisk(x.astype(">f4"))
    lazy = P.softmax(stored, mask=stored), P.scaled_sum([stored]), P.cross_entropy(stored, stored)
    assert stored.elements_read == 0
    eager = prim.softmax(x, mask=x), x, prim.cross_entropy(x, x)
    for result, expected in zip(lazy, eager, strict=True):
        np.testing.assert_allclose(result.compute(), expected, 1e-5)


def test_a_mask_and_a_temperature_do_not_overflow():
    x = da.from_array(np.float32([3e38, 0]), 1)
    assert P.softmax(x, temperature=0.5, mask=np.float32([0, 0])).compute().tolist() == [1, 0]
    got = P.log_softmax(da.from_array(np.array([1.7e308, -1.7e308]), 1), temperature=100).compute()
    np.testing.assert_allclose(got, [0, -3.4e306])


@CHUNKS
def test_row_temperatures_and_logsumexps_options(chunks):
    x, temperatures = logits((9, 77)), np.linspace(0.5, 2, 9)
    lazy = da.from_array(x, chunks)
    for mask in (x[0] > 0, x[:, :1] + x[0]):
        added = np.where(mask, 0, -INF) if mask.dtype == bool else wide(mask)
        found = P.softmax(lazy, temperature=temperatures, mask=mask)
        assert_close(
            computed(found), oracle.softmax(x / temperatures[:, None] + added), cancelling=1
        )
        found = P.logsumexp(lazy, temperature=0.5, mask=mask)
        assert_close(computed(found), scipy.special.logsumexp(wide(x) * 2 + added, -1))
    with pytest.raises(prim.InvalidArguments, match="one value for each row"):
        P.softmax(lazy, temperature=temperatures[1:])
    temperatures[7] = -1
    with pytest.raises(prim.InvalidArguments, match="in row 7"):
        P.softmax(lazy, temperature=temperatures).compute()


@CHUNKS
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_softcap_temperature_and_z_loss(chunks, reduction):
    x, labels = logits((9, 77)), np.array([3, -100, 70, 0, 5, 5, -100, 40, 76])
    options = {"softcap": 5, "temperature": 0.7, "z_loss": 0.01, "reduction": reduction}
    options["weight"] = np.linspace(0.2, 3, 77)
    found = P.cross_entropy(da.from_array(x, chunks), labels, **options)
    assert_close(computed(found), oracle.cross_entropy(x, labels, **options)[0])
