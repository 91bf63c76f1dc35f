"""A few fine-tuning steps of distilgpt2, as it comes and with prim's attention and loss."""

from common import TEXT, compare, load, tokens, train

from prim.interop.transformers import fuse_loss


def finetune(name: str, steps: int, batch_size: int, length: int) -> str:
    model = load()
    if name == "prim":
        model.set_attn_implementation("prim")
        fuse_loss(model)
    batch = tokens(TEXT, batch_size, length)
    return f"{name:8} {train(model, lambda: model(batch, labels=batch).loss, steps)}"


if __name__ == "__main__":
    compare(finetune, __doc__)
