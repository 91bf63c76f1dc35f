"""What a released version pickled opens whole."""

import io
import pickle

import numpy as np
import pytest
import stored_functions
from helpers import ROOT, logits, run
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


ROWS = MemoryDesc((3,), "f32")
EXPECTED_SINCE_0_2 = {
    "softmax": prim.SoftmaxForward(MD, row_temperature=ROWS),
    "softmax_backward": prim.SoftmaxBackward(MD, causal=True, mask=MemoryDesc((5,), "bool")),
    "logsumexp": prim.LogSumExp(MD, weight=MD, return_sign=True, temperature=2),
    "loss": prim.SoftmaxLossForward(MD, LABELS, softcap=30, z_loss=1e-4, temperature=2),
    "loss_backward": prim.SoftmaxLossBackward(LABELS, src=MD, softcap=30),
    "entropy": prim.Entropy(MD, diff_src="any", temperature=2),
    "divergence": prim.Divergence(
        MD, MD, algorithm="js", beta=0.25, row_mask=MemoryDesc((3,), "bool")
    ),
    "filter_logits": prim.FilterLogits(MD, top_k=2, top_p=ROWS),
    "sample": prim.Sample(MD, min_p=0.1, return_log_probs=True),
    "sum": EXPECTED["sum"],
    "reorder": prim.Reorder(MD, MemoryDesc((3, 5), "f8_e5m2")),
    "attr": prim.Attr(
        ["dst"],
        [prim.Accumulate(0.5)],
        runtime_zero_points=["dst"],
        vary_along={"dst_scale": [0]},
        saturate=True,
    ),
    "select": prim.Select(MD, MemoryDesc((3, 5), "bool")),
    "rowwise": stored_functions.rms_norm.descriptor(MD, MemoryDesc((5,), "f32"), eps=0.5),
    "data_type": prim.DataType.bf16,
}
STORED_BY_0_2 = ROOT / "tests/stored/0.2.0.pickle"


def assert_is_what_0_2_stored(stored):
    assert {name: stored[name] for name in EXPECTED_SINCE_0_2} == EXPECTED_SINCE_0_2
    assert stored["engine"] == prim.Engine(max_isa="portable", threads=2)
    assert_array_equal(stored["memory"].numpy(), np.arange(15).reshape(3, 5))
    assert stored["row_function"]([1.0, 3.0]).tolist() == [-1, 1]
    assert type(stored["error"]) is prim.InvalidArguments


@pytest.mark.everywhere
def test_what_0_2_stored():
    assert_is_what_0_2_stored(pickle.loads(STORED_BY_0_2.read_bytes()))


@pytest.mark.everywhere
def test_the_attention_descriptors_that_0_3_stored():
    query, key = MemoryDesc((2, 4, 5, 8), "bf16"), MemoryDesc((2, 2, 7, 8), "bf16")
    options = {
        "scale": 0.25,
        "mask": MemoryDesc((5, 7), "f32"),
        "causal": True,
        "window": (3, 0),
        "query_offset": 1,
        "key_lengths": MemoryDesc((2,), "s32"),
        "softcap": 30,
        "sinks": MemoryDesc((4,), "f32"),
        "dropout": 0.1,
        "seed": 7,
    }
    logsumexp = MemoryDesc((2, 4, 5), "f32")
    expected = {
        "plain": prim.AttentionForward(query, key, key),
        "forward": prim.AttentionForward(query, key, key, return_logsumexp=True, **options),
        "backward": prim.AttentionBackward(
            query, key, key, query, logsumexp, diff_mask="any", diff_sinks="any", **options
        ),
    }
    stored = pickle.loads((ROOT / "tests/stored/0.3.0-attention.pickle").read_bytes())
    assert stored == expected
    for name, desc in stored.items():
        assert hash(desc) == hash(expected[name])
        assert prim.Engine().primitive_desc(desc).impl_name.startswith("simd")


def test_an_old_pickle_loads_before_prim_is_imported():
    run("-c", "import pickle; pickle.loads(b'cprim.desc.rowwise.descriptor\\n_unpickled\\n.')")


def test_new_pickles_name_only_public_paths():
    class PublicOnly(pickle.Unpickler):
        def find_class(self, module, name):
            assert not module.startswith("prim") or (module == "prim" and name in prim.__all__)
            return super().find_class(module, name)

    again = pickle.dumps(pickle.loads(STORED_BY_0_2.read_bytes()))
    assert_is_what_0_2_stored(PublicOnly(io.BytesIO(again)).load())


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
