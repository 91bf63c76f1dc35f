"""Trains PyTorch's own nn.TransformerEncoder, first as it is, and then with prim switched on.

`train` never mentions prim. For a whole script, `prim run script.py` does the same.
"""

import time

import torch
from torch import nn

from prim.interop.torch import accelerate

WIDTH, TOKENS, CLASSES = 64, 384, 16


def train(steps: int) -> float:
    """The last loss, in learning to repeat each token."""
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0.1, batch_first=True)
    model = nn.Sequential(
        nn.Embedding(CLASSES, WIDTH), nn.TransformerEncoder(layer, 2), nn.Linear(WIDTH, CLASSES)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    tokens = torch.randint(CLASSES, (2, TOKENS))
    for _ in range(steps):
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


def report(name: str) -> None:
    train(steps=1)  # prim compiles its kernels here, once for each machine
    start = time.perf_counter()
    loss = train(steps=10)
    print(f"{name}: loss {loss:.2f} in {(time.perf_counter() - start) * 1e3:.0f} ms")


if __name__ == "__main__":
    report("PyTorch")
    with accelerate() as served:
        report("with prim")
    print(served)
