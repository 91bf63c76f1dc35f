"""A few fine-tuning steps of distilgpt2, with PyTorch's loss and with prim's."""

import argparse
import statistics
import time

import torch
from common import TEXT, in_new_process, load, peak_megabytes, tokens


def finetune(loss: str, steps: int, batch_size: int, length: int) -> str:
    model = load(loss)
    sample = tokens(TEXT)[0]
    batch = sample[torch.arange(batch_size * length) % len(sample)].reshape(batch_size, length)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    losses = []
    times = []
    for _ in range(steps):
        started = time.perf_counter()
        value = model(batch, labels=batch).loss
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - started)
        losses.append(f"{value.item():.5f}")
    seconds = statistics.median(times[1:] or times)
    return (
        f"{loss:8} losses {' '.join(losses)}, {seconds:.2f} s a step, "
        f"peak memory {peak_megabytes():.0f} MB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=256)
    arguments = parser.parse_args()
    for name in ("PyTorch", "prim"):
        print(in_new_process(finetune, name, arguments.steps, arguments.batch, arguments.length))
