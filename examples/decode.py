"""A decoding loop without PyTorch: one bound context attends to a cache as it fills."""

import numpy as np

import prim

BATCH, HEADS, KV_HEADS, HEAD_SIZE = 2, 8, 2, 64
CAPACITY = 4096
STEPS = 300

query = np.empty((BATCH, HEADS, 1, HEAD_SIZE), np.float32)
result = np.empty_like(query)
# Keys beyond a sequence's length have no effect, so the cache needs no clearing.
keys = np.empty((BATCH, KV_HEADS, CAPACITY, HEAD_SIZE), np.float32)
values = np.empty_like(keys)
lengths = np.zeros(BATCH, np.int64)

of = prim.MemoryDesc.of
desc = prim.AttentionForward(of(query), of(keys), of(values), key_lengths=of(lengths))
pd = prim.Engine().primitive_desc(desc)
step = prim.Primitive(pd).bind(query=query, key=keys, value=values, key_lengths=lengths, dst=result)

rng = np.random.default_rng(0)
for position in range(STEPS):
    # A model would project its hidden state here.
    query[...] = rng.normal(size=query.shape)
    keys[:, :, position] = rng.normal(size=(BATCH, KV_HEADS, HEAD_SIZE))
    values[:, :, position] = rng.normal(size=(BATCH, KV_HEADS, HEAD_SIZE))
    lengths += 1
    step.execute()

# The last step again, in NumPy.
grouped = query.reshape(BATCH, KV_HEADS, -1, HEAD_SIZE).astype(np.float64)
weights = np.exp(grouped @ keys[:, :, :STEPS].mT * pd.scale)
expected = weights / weights.sum(-1, keepdims=True) @ values[:, :, :STEPS]
difference = np.abs(result - expected.reshape(result.shape)).max()
print(f"{pd.impl_name}: {STEPS} steps, difference {difference:.1e}")
