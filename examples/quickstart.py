"""From a descriptor to a running primitive, and the same in one call."""

import numpy as np

import prim

engine = prim.Engine()
logits = prim.MemoryDesc((128, 1000), "bf16")
pd = engine.primitive_desc(prim.SoftmaxForward(logits, axis=1))
print(f"{pd.impl_name} takes {pd.outer_size} rows of {pd.axis_size}")

softmax = prim.Primitive(pd)  # compiles, once per machine
src = prim.Memory(pd.src_md)
dst = prim.Memory(pd.dst_md)
src.write(np.random.default_rng(0).normal(0, 3, logits.dims))

step = softmax.bind(src=src, dst=dst)  # checks the arguments once
step.execute()
print("the first row sums to", dst.numpy()[0].astype(np.float64).sum().round(2))

print(prim.softmax(np.float32([0, 2 * np.log(3)]), temperature=2.0))
