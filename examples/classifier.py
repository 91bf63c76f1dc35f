"""Trains a two-layer classifier in NumPy, with every prim operation bound once.

The weights stay in f32. The logits, and the gradient that replaces them, are f32 or bf16.
"""

import numpy as np

import prim

CLASSES = 10
FEATURES = 32
HIDDEN = 64
BATCH = 256
STEPS = 300
RATE = 0.1


def bind(desc: prim.OpDesc, **arguments: object) -> prim.ExecContext:
    return prim.Primitive(prim.Engine().primitive_desc(desc)).bind(**arguments)


def train(data_type: str) -> None:
    rng = np.random.default_rng(0)
    md = prim.MemoryDesc.of
    centres = rng.normal(0, 1, (CLASSES, FEATURES))
    first = rng.normal(0, FEATURES**-0.5, (FEATURES, HIDDEN)).astype(np.float32)
    second = np.zeros((HIDDEN, CLASSES), np.float32)
    first_gradient = np.empty_like(first)
    second_gradient = np.empty_like(second)
    wide = np.empty((BATCH, CLASSES), np.float32)
    logits = np.empty(wide.shape, prim.DataType(data_type).numpy)
    labels = np.empty(BATCH, np.int64)
    loss = np.empty((), np.float32)

    narrow = bind(prim.Reorder(md(wide), md(logits)), src=wide, dst=logits)
    widen = bind(prim.Reorder(md(logits), md(wide)), src=logits, dst=wide)
    loss_desc = prim.SoftmaxLossForward(md(logits), md(labels), diff_src="any")
    loss_step = bind(loss_desc, src=logits, labels=labels, loss=loss, diff_src=logits)
    updates = [
        bind(prim.Sum([md(weights)] * 2, scales=[1, -RATE]), src=[weights, gradient], dst=weights)
        for weights, gradient in ((first, first_gradient), (second, second_gradient))
    ]

    for step in range(STEPS + 1):
        labels[:] = rng.integers(0, CLASSES, BATCH)
        x = (centres[labels] + rng.normal(0, 1.2, (BATCH, FEATURES))).astype(np.float32)
        hidden = np.maximum(x @ first, 0)
        np.matmul(hidden, second, out=wide)
        accuracy = np.mean(wide.argmax(1) == labels)
        for context in (narrow, loss_step, widen):
            context.execute()
        np.matmul(hidden.T, wide, out=second_gradient)
        np.matmul(x.T, (wide @ second.T) * (hidden > 0), out=first_gradient)
        for update in updates:
            update.execute()
        if step % 100 == 0:
            name = loss_step.pd.impl_name
            print(f"{data_type:4} {name} step {step:3}: loss {loss:.3f}, accuracy {accuracy:.2f}")


if __name__ == "__main__":
    train("f32")
    train("bf16")
