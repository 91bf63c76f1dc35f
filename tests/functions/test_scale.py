import numpy as np
import oracle
import pytest
from helpers import DTYPES, assert_close, logits

import prim


@pytest.mark.slow
def test_a_row_of_2_to_the_26_sums_to_one(simd):
    x = np.random.default_rng(0).standard_normal(2**26, np.float32)
    x *= 3
    assert abs(prim.softmax(x, out=x).sum(dtype=np.float64) - 1) < 1e-6


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((512, 50257), 1), ((262144, 2), 1), ((1, 128256), 1), ((448, 16, 784), 1), ((4096, 256), 0)],
)
def test_scratch_grows_no_faster_than_the_problem(simd, shape, axis):
    def scratch(dims):
        src, labels = prim.MemoryDesc(dims, "bf16"), prim.MemoryDesc(np.delete(dims, axis), "s64")
        loss = prim.SoftmaxLossForward(src, labels, diff_src="any", axis=axis)
        descs = prim.SoftmaxForward(src, axis=axis), loss
        return np.array([simd.primitive_desc(desc).scratch_bytes for desc in descs])

    for dim in range(len(shape)):
        larger = [n * 10 if d == dim else n for d, n in enumerate(shape)]
        assert (scratch(larger) <= 11 * scratch(shape)).all()


@pytest.mark.huge
def test_a_tensor_past_2_to_the_31_elements(simd):
    """Needs 9 GB of memory."""
    block = logits((1024, 1000), "bf16")
    x = np.tile(block, (2100, 1))
    x[-1] = last = logits(1000, "bf16", seed=1)
    assert x.size > 2**31
    labels = np.arange(len(x)) % 1000
    losses = prim.cross_entropy(x, labels, reduction="none")
    assert_close(losses[-1], -oracle.log_softmax(last)[labels[-1]])
    y = prim.scaled_sum([x, x])
    assert (y[-1] == last * DTYPES["bf16"](2)).all()
    assert_close(prim.softmax(x, out=y)[-1], oracle.softmax(last))
    tall = x.reshape(2100, -1)
    assert_close(prim.softmax(tall, 0, out=y.reshape(2100, -1))[:, -1], oracle.softmax(tall[:, -1]))
    assert (
        prim.convert(x, "f16", out=y.view(np.float16))[-1] == last.astype("f").astype("e")
    ).all()
    total = np.exp(block.astype(float)).sum() * 2100
    assert_close(prim.logsumexp(x, None), np.log(total))
