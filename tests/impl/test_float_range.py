"""The numeric rules at the ends of the float range, and in another float mode."""

import contextlib
import ctypes
import platform
import struct
import sys
from typing import NamedTuple

import numpy as np
import pytest
from helpers import DTYPES, INF, assert_close, execute, slow, wide
from numpy.testing import assert_allclose, assert_array_equal

import prim
from prim import MemoryDesc

HUGE = {"f32": 3e38, "f64": 1.7e308}
each_type = pytest.mark.parametrize("data_type", HUGE)


def padded(values, data_type, length, fill=-INF):
    row = np.full(length, fill, DTYPES[data_type])
    row[: len(values)] = values
    return row


@each_type
@pytest.mark.parametrize("length", [2, 77])
def test_a_mask_and_a_temperature_do_not_overflow(best, data_type, length):
    huge = HUGE[data_type]
    for x, mask, temperature in (
        ([huge, 0], [0, 0], 0.5),
        ([huge, huge / 2], [0, 0], 1e-9),
        ([huge, huge], [huge, huge / 2], 1.0),
        ([-huge / 2, -huge], [-huge, -huge], 0.5),
    ):
        arrays = [padded(values, data_type, length) for values in (x, mask)]
        got = prim.softmax(arrays[0], temperature=temperature, mask=arrays[1])
        assert_array_equal(got, padded([1], data_type, length, 0))


@each_type
@pytest.mark.parametrize("length", [slow(2), 77])
def test_logits_further_apart_than_the_largest_float(best, data_type, length):
    huge = HUGE[data_type]
    x = padded([huge, -huge], data_type, length)
    for mask in (None, np.zeros_like(x), np.ones(length, bool)):
        got = prim.log_softmax(x, temperature=100, mask=mask)
        assert_allclose(got, padded([0, -huge / 50], data_type, length), 1e-6)
    assert prim.logsumexp(x) == x[0]
    halves = padded([0.5, 0.5], data_type, length, 0)
    assert prim.cross_entropy(x, halves) == pytest.approx(huge, 1e-6)
    assert prim.cross_entropy(np.stack([x, x]), [0, 1]) == pytest.approx(huge, 1e-6)
    assert prim.cross_entropy(x, 1, weight=np.full_like(x, 0.25), reduction="sum") == x[0] / 2


@each_type
def test_gradients_further_apart_than_the_largest_float(best, data_type):
    huge = HUGE[data_type]
    y = np.array([0.9, 0.1], DTYPES[data_type])
    got = prim.softmax_backward(y, np.array([huge, -huge], y.dtype))
    assert_allclose(got, [0.18 * huge, -0.18 * huge], 1e-5)
    got = prim.softmax_backward(np.log(y), np.array([huge, huge], y.dtype), algorithm="log_softmax")
    assert_allclose(got, [-0.8 * huge, 0.8 * huge], 1e-5)


class ModeWord(NamedTuple):
    """Where glibc's floating-point environment has the mode, and the bits to set there."""

    offset: int
    flushing_and_rounding_up: int


MODE_WORDS = {"x86_64": ModeWord(28, 0x1F80 | 0x8040 | 0x4000), "aarch64": ModeWord(0, 5 << 22)}


@contextlib.contextmanager
def flushing_and_rounding_up():
    libm = ctypes.CDLL(None)
    saved = ctypes.create_string_buffer(32)
    libm.fegetenv(saved)
    changed = ctypes.create_string_buffer(saved.raw)
    struct.pack_into("I", changed, *MODE_WORDS[platform.machine()])
    libm.fesetenv(changed)
    try:
        yield
    finally:
        libm.fesetenv(saved)


@pytest.mark.skipif(
    sys.platform != "linux" or platform.machine() not in MODE_WORDS, reason="needs glibc"
)
@pytest.mark.everywhere
def test_the_callers_float_mode_changes_nothing(backend):
    tiny = np.arange(1, 65, dtype=np.float32) * np.float32(1e-40)
    x = np.linspace(-720, 0, 77)
    md = MemoryDesc(tiny.shape, "f64")

    def results():
        prim.clear_caches()
        return (
            prim.convert(tiny, "f64"),
            prim.convert(tiny, "bf16"),
            prim.convert(x, "f16"),
            prim.softmax(x),
            execute(backend, prim.Reorder(md, md), src=tiny)["dst"].numpy(),
        )

    with flushing_and_rounding_up():
        got = results()
        assert not (tiny * tiny.dtype.type(1)).any(), "the caller's mode was not restored"
    assert_close(got[0], wide(tiny))
    for mine, expected in zip(got, results(), strict=True):
        assert_array_equal(mine, expected)
