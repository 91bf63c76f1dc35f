"""What a released version pickled opens whole."""

import pickle

import numpy as np
import pytest
from helpers import ROOT, logits
from numpy.testing import assert_array_equal

import prim
from prim import Memory, MemoryDesc

MD = MemoryDesc((3, 5), "f32")
LABELS = MemoryDesc((3,), "s64")
EXPECTED = {
    "memory_desc": MemoryDesc((2, 17, 3, 3), "bf16", "nChw16c"),
    "softmax": prim.SoftmaxForward(
        MD,
        "any",
        algorithm="log_softmax",
        temperature=0.5,
        mask=MemoryDesc((5,), "bool"),
        causal=True,
        masked_rows="zero",
    ),
    "softmax_backward": prim.SoftmaxBackward(MD, axis=0, temperature=2),
    "logsumexp": prim.LogSumExp(MD, axis=0),
    "loss": prim.SoftmaxLossForward(
        MD, LABELS, diff_src="any", reduction="sum", label_smoothing=0.1
    ),
    "loss_backward": prim.SoftmaxLossBackward(LABELS, src=MD, ignore_index=2, loss_weight=0.5),
    "sum": prim.Sum([MD, MD], scales=[1, -2]),
    "reorder": prim.Reorder(MD, MemoryDesc((3, 5), "f16", "ba")),
    "attr": prim.Attr(
        ["dst"],
        [prim.Eltwise("clip", 0, 0.5), prim.Binary("add", MemoryDesc((1, 5), "f32"))],
        "user",
    ),
}


@pytest.fixture
def stored():
    return pickle.loads((ROOT / "tests/stored/0.1.0.pickle").read_bytes())


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.everywhere
def test_descriptors_and_attributes(stored, name):
    assert stored[name] == EXPECTED[name]
    assert hash(stored[name]) == hash(EXPECTED[name])
    if isinstance(stored[name], prim.OpDesc):
        assert prim.Engine().primitive_desc(stored[name]).impl_name.startswith("simd")


@pytest.mark.everywhere
def test_memory(stored):
    assert stored["blocked"].md == MemoryDesc((3, 5), "bf16", "aB4b")
    assert_array_equal(stored["blocked"].numpy(), np.arange(15).reshape(3, 5))
    assert stored["column"].numpy().tolist() == [1, 6, 11]


X = logits((256, 400))


@pytest.mark.parametrize(
    "memory",
    [
        Memory.wrap(X[:, 0]),
        Memory.wrap(np.broadcast_to(X[0, :256], (1000, 256))),
        Memory(MemoryDesc((256,), "f32", offset=90000), X),
        Memory(MemoryDesc(X.shape, "f32", "aB16b").submemory((16, 16), (8, 32)), X),
    ],
)
def test_a_pickle_holds_only_the_tensors_own_values(memory):
    data = pickle.dumps(memory)
    assert len(data) < 256 * 4 + 800
    assert pickle.loads(data).md == memory.md
    assert_array_equal(pickle.loads(data).numpy(), memory.numpy())
