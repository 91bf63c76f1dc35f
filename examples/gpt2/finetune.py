"""A few fine-tuning steps of distilgpt2, with its own loss and with prim's fused one."""

import argparse

from common import TEXT, in_new_process, load, tokens, train

from prim.interop.transformers import fuse_loss


def finetune(name: str, steps: int, batch_size: int, length: int) -> str:
    model = load()
    if name == "prim":
        fuse_loss(model)
    batch = tokens(TEXT, batch_size, length)
    return f"{name:8} {train(model, lambda: model(batch, labels=batch).loss, steps)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=256)
    arguments = parser.parse_args()
    for name in ("PyTorch", "prim"):
        print(in_new_process(finetune, name, arguments.steps, arguments.batch, arguments.length))
