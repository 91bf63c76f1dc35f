import numpy as np
import pytest
import scipy.special
import scipy.stats
from helpers import INF, NAN, assert_close, logits, slow, wide
from numpy.testing import assert_allclose, assert_array_equal

import prim

MARGIN = 1e-6
FILTERS = [
    {},
    {"top_k": 1},
    {"top_k": 40, "temperature": 0.7},
    {"top_p": 0.9},
    {"top_p": 0.0},
    {"top_p": 0.999, "temperature": 3.0},
    {"min_p": 0.05},
    {"min_p": 1.0},
    {"top_k": 300, "top_p": 0.8, "min_p": 0.01, "temperature": 1.3},
]


def kept_by_sorting(row, slack=0.0, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The oracle, in float64. `slack` moves each boundary that way which keeps more."""
    z = wide(row) / temperature
    falling = np.sort(z[z > -INF])[::-1]
    if 0 < top_k < falling.size:
        falling = falling[falling >= falling[top_k - 1]]
    weights = np.exp(falling - falling[0])
    if top_p < 1:
        above = (np.cumsum(weights) - weights) / weights.sum()
        falling = falling[: max(np.sum(above < top_p + slack), 1)]
    return (z >= falling[-1]) & (np.exp(z - falling[0]) >= min_p * (1 - slack))


def assert_row(row, filtered, uniform, token, log_prob, **options):
    is_kept = wide(filtered) > -INF
    assert not (kept_by_sorting(row, -MARGIN, **options) & ~is_kept).any()
    assert not (is_kept & ~kept_by_sorting(row, MARGIN, **options)).any()
    assert is_kept[np.argmax(wide(row))]
    z = wide(row) / options.get("temperature", 1.0)
    assert_close(filtered[is_kept], z[is_kept])
    weights = np.where(is_kept, np.exp(z - z.max()), 0)
    running = np.cumsum(weights) / weights.sum()
    assert is_kept[token]
    assert running[token] - weights[token] / weights.sum() - MARGIN <= uniform
    assert uniform < running[token] + MARGIN
    assert log_prob == pytest.approx(np.log(weights[token] / weights.sum()), rel=1e-5, abs=1e-6)


def assert_rows(x, **options):
    uniforms = np.random.default_rng(1).random(len(x))
    uniforms[:2] = [0, np.nextafter(1, 0)][: len(x)]
    filtered = prim.filter_logits(x, **options)
    tokens, log_probs = prim.sample(x, uniforms=uniforms, return_log_probs=True, **options)
    assert tokens.dtype == np.int64
    for i in range(len(x)):
        own = {name: value[i] if np.ndim(value) else value for name, value in options.items()}
        assert_row(x[i], filtered[i], uniforms[i], tokens[i], log_probs[i], **own)


@pytest.mark.parametrize(
    "data_type",
    ["f32", "bf16", *(slow(each) for each in ("f16", "f64"))],
)
def test_against_a_sort(backend, data_type):
    for length in (1, 2, 7, 33, 1000, 20011):
        for options in FILTERS:
            assert_rows(logits((4, length), data_type), **options)


@pytest.mark.everywhere
def test_rows_that_defeat_a_window_or_a_pivot(best):
    length = 30000
    noise = logits(length)
    rows = [
        np.full(length, 2.5),
        np.sort(noise),
        np.sort(noise)[::-1],
        np.where(np.arange(length) % 5000 == 77, noise, -INF),
        noise * 1e-3,
        noise * 1e-30,
        np.rint(noise),
        np.where(noise > 0, 0.0, -0.0),
        -(1.002 ** np.arange(length)),
        noise * 1e36,
    ]
    for options in FILTERS:
        assert_rows(np.float32(rows), **options)


def test_each_row_has_its_own_options(best):
    assert_rows(
        logits((4, 500)),
        temperature=np.array([0.5, 1, 2, 1]),
        top_k=np.array([0, 5, 10**12, 100]),
        top_p=np.array([0.9, 1, 0.5, 0.99]),
        min_p=np.array([0, 0.2, 0, 0.001]),
    )


def test_masks(best):
    x = logits((3, 300))
    allowed = logits(300, seed=1) > 1
    expected = prim.filter_logits(np.where(allowed, x, -INF), top_p=0.8)
    assert_array_equal(prim.filter_logits(x, top_p=0.8, mask=allowed), expected)
    assert allowed[prim.sample(np.tile(x, (50, 1)), mask=allowed, rng=0)].all()
    bias = logits((3, 300), seed=2)
    z = wide(x) / 2 + bias
    filtered = prim.filter_logits(x, temperature=2, top_k=9, mask=bias)
    assert_close(filtered, np.where(z >= np.sort(z)[:, -9, None], z, -INF))


def test_layouts_and_row_dims(best):
    x = logits((90, 2, 6))[::2].transpose(2, 1, 0)
    uniforms = np.random.default_rng(0).random((6, 2))
    tokens = prim.sample(x, top_k=5, uniforms=uniforms)
    assert_array_equal(tokens, prim.sample(x.copy(), top_k=5, uniforms=uniforms))
    assert_array_equal(tokens, prim.sample(x, top_k=5, rng=0))
    assert prim.sample(x[0, 0], top_k=5, uniforms=uniforms[0, 0]) == tokens[0, 0]
    expected = prim.filter_logits(x, top_p=0.5)
    assert prim.filter_logits(x, top_p=0.5, out=x) is x
    assert_array_equal(x, expected)


def test_nothing_to_draw_from():
    assert prim.sample(np.zeros((0, 2, 5))).shape == (0, 2)
    with pytest.raises(prim.InvalidArguments, match="nothing left"):
        prim.sample(np.zeros((2, 0)))


def test_temperature_zero_takes_the_first_maximum(best):
    x = np.minimum(logits((3, 700)), 2)
    tokens, log_probs = prim.sample(x, temperature=[0, 1, 0], rng=0, return_log_probs=True)
    assert_array_equal(tokens[::2], x.argmax(1)[::2])
    assert_array_equal(log_probs[::2], 0)
    assert log_probs[1] < 0
    assert_array_equal(prim.sample(x, temperature=0), x.argmax(1))


def test_the_draws_fit_the_distribution(simd):
    row = logits(60)
    options = {"temperature": 3.0, "top_p": 0.9}
    is_kept = kept_by_sorting(row, **options)
    tokens = prim.sample(np.broadcast_to(row, (100_000, 60)), rng=7, **options)
    counts = np.bincount(tokens, minlength=60)
    weights = np.exp(wide(row)[is_kept] / 3)
    assert not counts[~is_kept].any()
    assert scipy.stats.chisquare(counts[is_kept], weights / weights.sum() * 1e5).pvalue > 0.01


def test_a_token_depends_on_nothing_but_its_row(simd):
    x = logits((16, 50000)) / 3
    uniforms = np.random.default_rng(0).random(16)
    alone = [prim.sample(row, top_p=0.95, uniforms=u) for row, u in zip(x, uniforms, strict=True)]
    for threads in (1, 2, 5):
        with prim.using(prim.Engine(threads=threads)):
            assert_array_equal(prim.sample(x, top_p=0.95, uniforms=uniforms), alone)


def test_scratch_does_not_grow_with_the_batch(simd):
    few, many = (prim.Sample(prim.MemoryDesc((rows, 50000), "f32")) for rows in (8, 800))
    attr = prim.Attr(scratchpad="user")
    sizes = [simd.primitive_desc(desc, attr).scratchpad_md.nbytes for desc in (few, many)]
    assert 0 < sizes[0] == sizes[1]


def test_a_new_value_makes_no_new_primitive(simd, monkeypatch):
    x = logits((2, 777))
    prim.sample(x, temperature=0.7, top_k=5, top_p=0.9)
    prim.filter_logits(x, temperature=0.7, top_k=5, top_p=0.9)
    monkeypatch.delattr(prim.Engine, "primitive_desc")
    for options in FILTERS:
        prim.sample(x, **options)
        is_kept = prim.filter_logits(x, **options)[0] > -INF
        assert_array_equal(is_kept, kept_by_sorting(x[0], **options))


@pytest.mark.parametrize(
    ("value", "fault"), [(NAN, "holds NaN"), (INF, r"holds \+inf"), (-INF, "has nothing left")]
)
def test_a_spoilt_row(best, value, fault):
    x = logits((3, 70))
    x[1, slice(None) if value == -INF else 69] = value
    with pytest.raises(prim.InvalidArguments, match=f"row 1 {fault}"):
        prim.sample(x, top_k=3)
    assert_array_equal(np.isnan(prim.filter_logits(x, top_k=3)).mean(1), [0, 1, 0])


@pytest.mark.parametrize(
    ("name", "value"),
    [("temperature", -1.0), ("top_k", -2), ("top_p", 1.5), ("top_p", NAN), ("min_p", -0.1)],
)
def test_an_option_out_of_range_names_itself_and_its_row(best, name, value):
    x = logits((3, 70))
    out = np.zeros_like(x)
    for call in (prim.sample, lambda x, **options: prim.filter_logits(x, out=out, **options)):
        with pytest.raises(prim.InvalidArguments, match=name):
            call(x, **{name: value})
        with pytest.raises(prim.InvalidArguments, match=f"{name}.*row 2"):
            call(x, **{name: [1, 1, value]})
    assert not out.any()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"uniforms": [0.5, 1.0]}, "uniforms.*row 1"),
        ({"uniforms": [0.5, 0.5], "rng": 0}, "rng, uniforms"),
        ({"top_k": [1, 2, 3]}, "top_k"),
        ({"top_k": 2.5}, "top_k"),
        ({"rng": "seed"}, "rng"),
        ({"mask": np.ones(3, bool)}, "mask"),
    ],
)
def test_bad_arguments(best, options, cause):
    with pytest.raises(prim.InvalidArguments, match=cause):
        prim.sample(logits((2, 70)), **options)


@pytest.mark.parametrize("axis", [0, 2])
def test_softmax_takes_a_temperature_for_each_row(backend, axis):
    x = logits((19, 3, 70))
    temperature = np.random.default_rng(0).uniform(0.5, 4, np.delete(x.shape, axis))
    z = wide(x) / np.expand_dims(temperature, axis)
    expected = scipy.special.log_softmax(z, axis)
    assert_close(prim.log_softmax(x, axis, temperature=temperature), expected)
    assert_allclose(prim.softmax(x, axis, temperature=temperature), np.exp(expected), 1e-5)
    temperature[1, 2] = 0
    with pytest.raises(prim.InvalidArguments, match=r"temperature.*\(1, 2\)"):
        prim.softmax(x, axis, temperature=temperature)


@pytest.mark.parametrize(
    "off",
    [
        {"top_k": None},
        {"top_k": -1},
        {"top_p": None, "min_p": None},
        {"temperature": None},
        {"top_k": [-1, 0, -1]},
    ],
)
def test_a_filter_is_off_as_generation_configs_say_it(best, off):
    x = np.random.default_rng(0).normal(0, 3, (3, 50)).astype(np.float32)
    np.testing.assert_array_equal(prim.filter_logits(x, **off), x)
    np.testing.assert_array_equal(prim.sample(x, rng=1, **off), prim.sample(x, rng=1))


@pytest.mark.parametrize("dtype", [np.float32, slow(np.float64)])
def test_a_threshold_beside_zero(backend, dtype):
    tiny = np.finfo(dtype).tiny * 1000
    rows = np.array(
        [
            [top, zero, 0, -tiny, -2 * tiny, -1]
            for top in (np.nextafter(dtype(2), dtype(0)), np.nextafter(dtype(1), dtype(0)), 1.5)
            for zero in (0.0, -0.0, tiny)
        ],
        dtype,
    )
    for top_k in range(1, 6):
        expected = [kept_by_sorting(row, top_k=top_k) for row in rows]
        assert_array_equal(prim.filter_logits(rows, top_k=top_k) > -INF, expected)
    for top_p in np.linspace(0.5, 0.99, 15):
        assert_rows(rows, top_p=top_p)
