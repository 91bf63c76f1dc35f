import numpy as np
import oracle
import pytest
from helpers import assert_close, logits

import prim
from prim import InvalidArguments, Memory, MemoryDesc

MD = MemoryDesc((4, 40), "f32")


def primitive(engine, desc=None, attr=None):
    return prim.Primitive(engine.primitive_desc(desc or prim.SoftmaxForward(MD), attr))


def read_only(array):
    array = array.view()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x, y: {"src": None}, "src: missing"),
        (lambda x, y: {"mask": x}, "mask: unknown"),
        (lambda x, y: {"scratchpad": np.zeros(999, np.uint8)}, "scratchpad: unknown"),
        (lambda x, y: {"src": x[:3]}, r"src: expected dims \(4, 40\), got \(3, 40\)"),
        (lambda x, y: {"src": x.astype(np.float64)}, "src: expected data type f32.*float64"),
        (lambda x, y: {"src": x.astype(">f4")}, "src.*byte order"),
        (
            lambda x, y: {"src": np.asfortranarray(x)},
            r"src: expected strides \(40, 1\), got \(1, 4",
        ),
        (lambda x, y: {"src": x[::-1]}, "src.*negative"),
        (lambda x, y: {"src": x.tolist()}, "src.*list"),
        (lambda x, y: {"src": np.ma.array(x)}, "src.*masked"),
        (lambda x, y: {"src": Memory(MemoryDesc((4, 40), "f32", "aB8b"))}, "src.*blocks"),
        (lambda x, y: {"dst": read_only(y[:4])}, "dst.*read-only"),
        (lambda x, y: {"src": y[1:]}, "dst: overlaps src"),
    ],
)
def test_bad_arguments_write_nothing(best, change, cause):
    x, y = logits(MD.dims), np.full((5, 40), 7, np.float32)
    with pytest.raises(InvalidArguments, match=cause) as raised:
        primitive(best).execute(**{"src": x, "dst": y[:4]} | change(x, y))
    assert isinstance(raised.value, prim.DataNotBound) == ("missing" in cause)
    assert (y == 7).all()


def test_bound_context_sees_new_values(best):
    src, dst = Memory(MD), np.empty(MD.dims, np.float32)
    context = primitive(best).bind(src=src, dst=dst)
    for seed in range(2):
        src.write(logits(MD.dims, seed=seed))
        context.execute()
        assert_close(dst, oracle.softmax(src.numpy()))


def test_interleaved_views_of_one_buffer_do_not_overlap(best):
    both = logits((4, 80))
    left, right, expected = both[:, :40], both[:, 40:], oracle.softmax(both[:, :40])
    parent = MemoryDesc.of(both)
    desc = prim.SoftmaxForward(
        parent.submemory((4, 40), (0, 0)), parent.submemory((4, 40), (0, 40))
    )
    for dst in (right, Memory(desc.dst, both)):
        right[:] = 0
        primitive(best, desc).execute(src=left, dst=dst)
        assert_close(right, expected)


def test_outputs_must_not_share_memory(best):
    labels = np.zeros(4, np.int32)
    desc = prim.SoftmaxLossForward(MD, MemoryDesc.of(labels), dst="any", diff_src="any")
    x, out = logits(MD.dims), Memory(MD)
    with pytest.raises(InvalidArguments, match="diff_src: overlaps dst"):
        primitive(best, desc).execute(
            src=x, labels=labels, loss=np.empty((), np.float32), dst=out, diff_src=out
        )


def test_a_sequence_must_have_its_length(best):
    with pytest.raises(InvalidArguments, match="src: expected a list of 2 tensors, got 1"):
        primitive(best, prim.Sum([MD, MD])).execute(src=[Memory(MD)], dst=Memory(MD))


def test_user_scratchpad(simd):
    x = logits((64, 1000), "bf16")
    desc, dst = prim.SoftmaxForward(MemoryDesc.of(x)), np.empty_like(x)
    softmax = primitive(simd, desc, prim.Attr(scratchpad="user"))
    size = softmax.pd.scratchpad_md.nbytes
    scratchpad = np.zeros(size + 1, np.uint8)[1:]
    softmax.execute(src=x, dst=dst, scratchpad=scratchpad)
    assert_close(dst, oracle.softmax(x))
    assert scratchpad.any()
    for bad, cause in (
        (None, "missing"),
        (scratchpad[1:], "too small"),
        (bytes(size), "read-only"),
        (dst.reshape(-1).view(np.uint8), "overlaps dst"),
    ):
        with pytest.raises(InvalidArguments, match=f"scratchpad.*{cause}"):
            softmax.execute(src=x, dst=dst, scratchpad=bad)


def test_padding_of_a_dirty_output_ends_up_zero(best):
    blocked = MemoryDesc((4, 40), "f32", "AB8a16b")
    dst = Memory(blocked, np.full(8 * 48, np.nan, np.float32))
    primitive(best, prim.Reorder(MD, blocked)).execute(src=np.ones(MD.dims, np.float32), dst=dst)
    assert sorted(dst.raw()) == [0] * (8 * 48 - 160) + [1] * 160
