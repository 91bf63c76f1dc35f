import pickle

import numpy as np
import pytest
from helpers import DTYPES
from hypothesis import given, settings
from hypothesis import strategies as st

import prim
from prim import InvalidArguments, Memory, MemoryDesc


@pytest.mark.parametrize(
    "spelling", ["bf16", "BF16", "bfloat16", DTYPES["bf16"], np.dtype(DTYPES["bf16"])]
)
def test_data_type_spellings(spelling):
    assert MemoryDesc((2,), spelling).data_type is prim.DataType.bf16 is prim.DataType(spelling)


def test_blocked_tag():
    md = MemoryDesc((2, 17, 3, 3), "f32", "aBcd16b")
    assert (md.padded_dims, md.strides) == ((2, 32, 3, 3), (288, 144, 48, 16))
    assert (md.inner_blocks, md.nbytes, md.tag) == (((1, 16),), 2 * 288 * 4, "aBcd16b")


ALIASES = """x=a nc=ab tn=ab oi=ab cn=ba nt=ba io=ba ncw=abc tnc=abc nwc=acb ntc=bac nchw=abcd
ldnc=abcd ldio=abcd ldoi=abdc ldgo=abcd ldigo=abcde ldgoi=abdec ldgOI32o4i=abdEC32e4c
oihw=abcd nhwc=acdb chwn=bcda hwio=cdba ncdhw=abcde ndhwc=acdeb nCw16c=aBc16b nChw8c=aBcd8b
nChw16c=aBcd16b nCdhw16c=aBcde16b NChw16n16c=ABcd16a16b"""


@pytest.mark.parametrize("pair", ALIASES.split())
def test_alias(pair):
    alias, tag = pair.split("=")
    dims = (3, 20, 5, 7, 2)[: len(set(tag.lower()) - set("168"))]
    assert MemoryDesc(dims, "f32", alias) == MemoryDesc(dims, "f32", tag)


def test_nested_blocks_place_elements_by_the_formula():
    md = MemoryDesc((5, 9), "s32", "BA2b4a2b")
    memory, values = Memory(md), np.arange(1, 46).reshape(5, 9)
    memory.write(values)
    expected = np.zeros(8 * 12, np.int32)
    for a, b in np.ndindex(5, 9):
        expected[b // 4 * 32 + a // 4 * 16 + b // 2 % 2 * 8 + a % 4 * 2 + b % 2] = values[a, b]
    np.testing.assert_array_equal(memory.raw(), expected)
    np.testing.assert_array_equal(memory.numpy(), values)


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        (((2, -1), "f32"), {}, "negative extent"),
        (((2.0,), "f32"), {}, "dims"),
        ((5, "f32"), {}, "dims"),
        (((1,) * 13, "f32"), {}, "at most 12"),
        (((2,), "complex64"), {}, "data_type"),
        (((2,), None), {}, "data_type"),
        (((2,), np.dtype(">f4")), {}, "byte order"),
        (((2, 3), "f32", "abc"), {}, "2 dimensions"),
        (((2, 3), "f32", "aa"), {}, "once"),
        (((2, 3), "f32", "aB"), {}, "block"),
        (((2, 3), "f32", "ab8b"), {}, "block"),
        (((2, 3), "f32", "aB0b"), {}, "positive"),
        (((2, 3), "f32", "ab"), {"strides": (3, 1)}, "both"),
        (((2, 3), "f32"), {"strides": (1,)}, "one for each"),
        (((2, 3), "f32"), {"strides": (-3, 1)}, "negative"),
        (((2, 3), "f32"), {"strides": (2, 1)}, "overlap"),
        (((2, 3), "f32"), {"offset": -1}, "offset"),
        (((2**40, 2**40), "f32"), {}, "overflow"),
        (((2**40, 2**40), "f32", "any"), {}, "overflow"),
        (((2**40, 2**40, 0), "f32"), {}, "overflow"),
        (((2**40, 2**40), "f32"), {"strides": (0, 0)}, "overflow"),
        (((3,), "f32"), {"strides": (2**62,)}, "overflow"),
        (((3,), "f32"), {"offset": 2**63}, "overflow"),
        (((3, 3), "f32", f"AB{2**40}a{2**40}b"), {}, "overflow"),
    ],
)
def test_refused(arguments, options, cause):
    with pytest.raises(InvalidArguments, match=cause):
        MemoryDesc(*arguments, **options)


def test_frozen_hashable_picklable_and_readable():
    for md in (
        MemoryDesc((), "f64"),
        MemoryDesc((2, 3), "f32", "any"),
        MemoryDesc((2, 3), "u8", "ba"),
        MemoryDesc((2, 3), "f16", strides=(8, 2), offset=5),
        MemoryDesc((2, 19, 3, 3), "bf16", "nChw16c"),
    ):
        assert {md: 1}[pickle.loads(pickle.dumps(md))] == 1
        assert eval(repr(md)) == md
        with pytest.raises(AttributeError):
            md.offset = 1


def test_blocked_views():
    md = MemoryDesc((2, 19, 3, 4), "f32", "nChw8c")
    memory, values = Memory(md), np.arange(md.size, dtype=np.float32).reshape(md.dims)
    memory.write(values)
    for view, expected in (
        (md.submemory((1, 11, 2, 4), (1, 8, 1, 0)), values[1:, 8:, 1:]),
        (md.submemory((2, 3, 3, 4), (0, 8, 0, 0)), values[:, 8:11]),
        (md.reshape((2, 19, 12, 1)), values.reshape(2, 19, 12, 1)),
        (md.transpose((3, 1, 0, 2)), values.transpose(3, 1, 0, 2)),
    ):
        np.testing.assert_array_equal(Memory(view, memory.raw()).numpy(), expected)
    with pytest.raises(prim.Unimplemented, match="blocks"):
        md.submemory((2, 8, 3, 4), (0, 4, 0, 0))
    with pytest.raises(InvalidArguments, match="window"):
        md.submemory((2, 19, 3, 4), (1, 0, 0, 0))
    with pytest.raises(InvalidArguments, match="without a copy"):
        md.reshape((38, 12))


@settings(max_examples=400)
@given(st.text("abcdABCDnhwx0123468 ", max_size=10) | st.text(max_size=6), st.integers(0, 4))
def test_any_tag_parses_or_is_refused(tag, rank):
    try:
        md = MemoryDesc((3, 5, 2, 4)[:rank], "f32", tag)
    except InvalidArguments as error:
        assert "layout" in str(error) or "overflow" in str(error)
    else:
        assert md.is_any or md.nbytes >= 4 * md.size


@settings(max_examples=300)
@given(st.lists(st.integers(1, 4), max_size=5), st.data())
def test_views_agree_with_numpy(dims, data):
    flat = np.arange(np.prod(dims, dtype=int), dtype=np.int32)
    md, array = MemoryDesc(dims, "s32"), flat.reshape(dims)
    for step in data.draw(
        st.lists(st.sampled_from(["window", "transpose", "reshape"]), max_size=4)
    ):
        if step == "window":
            starts = [data.draw(st.integers(0, n - 1)) for n in array.shape]
            sizes = [
                data.draw(st.integers(1, n - s)) for n, s in zip(array.shape, starts, strict=True)
            ]
            window = [slice(s, s + n) for s, n in zip(starts, sizes, strict=True)]
            md, array = md.submemory(sizes, starts), array[(*window, ...)]
        elif step == "transpose":
            axes = data.draw(st.permutations(range(array.ndim)))
            md, array = md.transpose(axes), array.transpose(axes)
        else:
            shape = []
            for factor in data.draw(st.lists(st.integers(1, 4), max_size=4)):
                shape += [factor] * bool(array.size // np.prod(shape, dtype=int) % factor == 0)
            shape.insert(data.draw(st.integers(0, len(shape))), -1)
            try:
                array = array.reshape(shape, copy=False)
            except ValueError:
                with pytest.raises(InvalidArguments):
                    md.reshape(shape)
                continue
            md = md.reshape(shape)
        assert md.same_layout(MemoryDesc.of(array))
        np.testing.assert_array_equal(Memory(md, flat).numpy(), array, strict=True)
