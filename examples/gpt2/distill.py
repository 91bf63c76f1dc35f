"""A few steps of distilling gpt2 into distilgpt2, with PyTorch's divergence and with prim's."""

import torch
from common import TEXT, compare, load, tokens, train
from torch import Tensor

from prim.interop.torch import divergence

TEACHER = "openai-community/gpt2"
TEMPERATURE = 2.0


def kl_in_pytorch(student: Tensor, teacher: Tensor) -> Tensor:
    log_q = torch.log_softmax(student.flatten(0, 1) / TEMPERATURE, -1)
    log_p = torch.log_softmax(teacher.flatten(0, 1) / TEMPERATURE, -1)
    return torch.nn.functional.kl_div(log_q, log_p, reduction="batchmean", log_target=True)


def kl_in_prim(student: Tensor, teacher: Tensor) -> Tensor:
    return divergence(student, teacher, kind="kl", axis=-1, temperature=TEMPERATURE)


def distill(name: str, steps: int, batch_size: int, length: int) -> str:
    kl = kl_in_prim if name == "prim" else kl_in_pytorch
    student = load()
    teacher = load(TEACHER).requires_grad_(False)
    batch = tokens(TEXT, batch_size, length)

    def loss() -> Tensor:
        return kl(student(batch).logits, teacher(batch).logits) * TEMPERATURE**2

    return f"{name:8} {train(student, loss, steps)}"


if __name__ == "__main__":
    compare(distill, __doc__)
