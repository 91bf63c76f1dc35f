import gc
import mmap
import pickle

import numpy as np
import oracle
import pytest
from helpers import assert_close, logits

import prim
from prim import InvalidArguments, Memory, MemoryDesc


def test_new_memory_is_zeroed_and_aligned():
    memory = Memory(MemoryDesc((3, 5), "bf16"))
    assert memory.raw().dtype == np.uint16
    assert memory.raw().ctypes.data % 64 == 0
    assert memory.raw().tolist() == [0] * 15


def test_plain_memory_shares_and_blocked_memory_copies():
    array = logits((4, 6))[:, 1::2]
    Memory.wrap(array).numpy()[2, 1] = 7
    assert array[2, 1] == 7 == Memory.wrap(array).raw()[2 * 6 + 2]
    assert not Memory(MemoryDesc((4, 6), "f32", "aB4b")).numpy().flags.writeable


def test_write_rounds_saturates_and_leaves_gaps():
    buffer = bytearray(b"\x55" * 9)
    Memory(MemoryDesc((4,), "s8", strides=(2,), offset=1), buffer).write([2.5, 300, -300, np.nan])
    assert np.frombuffer(buffer, np.int8).tolist() == [85, 2, 85, 127, 85, -128, 85, 0, 85]


def test_pickle():
    memory = Memory(MemoryDesc((3, 5), "f32", "aB4b"))
    memory.write(logits((3, 5)))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(memory)).numpy(), logits((3, 5)))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda md: Memory(md, bytearray(23)), "too small"),
        (lambda md: Memory(md, np.zeros(20)[::2]), "contiguous"),
        (lambda md: Memory(md, np.zeros(20, object)), "plain data"),
        (lambda md: Memory(md, [0.0] * 6), "bytes-like"),
        (lambda md: Memory(MemoryDesc((2, 3), "f32", "any")), "concrete"),
        (lambda md: Memory(md, bytes(24)).write(np.ones((2, 3))), "read-only"),
        (lambda md: Memory(md).write(np.ones((3, 2))), r"\(2, 3\), got \(3, 2\)"),
        (lambda md: Memory(md).write(np.ones((2, 3), complex)), "real"),
        (lambda md: Memory.wrap(np.zeros(4)[::-1]), "negative"),
        (lambda md: Memory.wrap(np.ma.zeros(4)), "masked"),
        (lambda md: Memory.wrap([1.0]), "array"),
    ],
)
def test_refused(make, cause):
    with pytest.raises(InvalidArguments, match=cause):
        make(MemoryDesc((2, 3), "f32"))


def bind(src, dst):
    pd = prim.Engine().primitive_desc(prim.SoftmaxForward(MemoryDesc.of(src)), impl="simd")
    return prim.Primitive(pd).bind(src=src, dst=dst)


def test_context_survives_its_arrays():
    context = bind(logits((300, 1000)), np.empty((300, 1000), np.float32))
    gc.collect()
    clutter = [np.full((300, 1000), np.nan, np.float32) for _ in range(4)]
    context.execute()
    assert_close(context["dst"].numpy(), oracle.softmax(logits((300, 1000))))
    assert np.isnan(clutter).all()


def test_bound_memory_cannot_be_freed():
    owner, growing, mapped = logits((8, 4)), bytearray(64), mmap.mmap(-1, 64)
    contexts = [
        bind(owner[:4], np.ndarray((4, 4), np.float32, buffer)) for buffer in (growing, mapped)
    ]
    with pytest.raises(ValueError, match="resize"):
        owner.resize(10**6, refcheck=False)
    with pytest.raises(BufferError):
        growing.extend(bytes(10**6))
    with pytest.raises(BufferError):
        mapped.close()
    for context in contexts:
        context.execute()
        assert_close(context["dst"].numpy(), oracle.softmax(owner[:4]))
    del contexts, context
    gc.collect()
    mapped.close()
