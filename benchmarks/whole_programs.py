"""Unmodified PyTorch programs, without `accelerate()` and with it, taking turns.

`python -m benchmarks.whole_programs NAME...` runs some of them.
"""

import argparse
import contextlib
import importlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.timing import take_turns
from prim.interop.torch import accelerate

Task = Callable[[], Tensor]
_TYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
_WORDS = "the", "a", "river", "bank", "quick", "slow", "model", "reads", "long", "text", "of", "and"


def _embedding(dtype: torch.dtype, count: int) -> Task:
    library = importlib.import_module("sentence_transformers")
    model = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    model.to(dtype)
    rng = random.Random(0)
    lengths = [rng.choice((8, 20, 60, 120, 250)) for _ in range(count)]
    texts = [" ".join(rng.choices(_WORDS, k=length)) for length in lengths]
    return lambda: model.encode(texts, convert_to_tensor=True)


def _vision(dtype: torch.dtype, count: int) -> Task:
    """Its weights are random, which costs the same."""
    model = importlib.import_module("timm").create_model("vit_small_patch16_224")
    model.eval().to(dtype)
    images = torch.randn(count, 3, 224, 224, dtype=dtype)
    return torch.inference_mode()(lambda: model(images))


def _training(model: nn.Module, loss: Task, steps: int) -> Task:
    """The weights never move, so that both contenders do the same work."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0)

    def train() -> Tensor:
        for _ in range(steps):
            optimizer.zero_grad()
            value = loss()
            value.backward()
            optimizer.step()
        return value.detach()

    return train


def _encoder(dtype: torch.dtype, count: int) -> Task:
    layer = nn.TransformerEncoderLayer(256, 8, 1024, dropout=0.1, batch_first=True, dtype=dtype)
    model = nn.TransformerEncoder(layer, 2)
    x = torch.randn(count, 512, 256, dtype=dtype)
    return _training(model, lambda: (model(x) - x).square().mean(), steps=1)


def _generation(dtype: torch.dtype, count: int) -> Task:
    transformers = importlib.import_module("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=dtype
    )
    lengths = (30, 200, 100, 300)[:count]
    prompts = [torch.randint(1000, 20000, (length,)).tolist() for length in lengths]
    config = transformers.GenerationConfig(max_new_tokens=8, eos_token_id=-1)
    # By default its cache would take most of the free memory.
    batching = transformers.ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=512)

    def generate() -> Tensor:
        """Rounding may change a token, so only their numbers are compared."""
        outputs = model.generate_batch(prompts, config, batching, progress_bar=False)
        counts = [len(each.generated_tokens) for each in outputs.values()]
        if counts != [config.max_new_tokens] * len(prompts):
            raise AssertionError(f"generate_batch gave {counts} tokens")
        return torch.tensor(counts)

    return generate


def _classifier(dtype: torch.dtype, count: int) -> Task:
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)).to(dtype)
    x, labels = torch.randn(64, 784, dtype=dtype), torch.randint(10, (64,))
    return _training(model, lambda: nn.functional.cross_entropy(model(x), labels), steps=count)


class Program(NamedTuple):
    title: str
    build: Callable[[torch.dtype, int], Task]
    size: int
    """Of texts, images, sequences or steps. The title has a place for it."""
    needs: str = "torch"
    has_dropout: bool = False


PROGRAMS = {
    "embedding": Program(
        "sentence-transformers embedding {} mixed texts with all-MiniLM-L6-v2",
        _embedding,
        64,
        needs="sentence_transformers",
    ),
    "vision": Program("timm's ViT-S/16 on a batch of {}", _vision, 4, needs="timm"),
    "encoder": Program(
        "a training step of `nn.TransformerEncoder` with dropout, {}x512",
        _encoder,
        4,
        has_dropout=True,
    ),
    "generation": Program(
        "`generate_batch` with SmolLM2-135M, a batch of {}", _generation, 4, needs="transformers"
    ),
    "classifier": Program("{} training steps of a small classifier", _classifier, 400),
}


def _measured(task: Task, tolerance: float) -> str:
    def accelerated() -> Tensor:
        with accelerate():
            return task()

    with accelerate() as served:
        ours = task().float()
    theirs = task().float()
    if not (error := (ours - theirs).norm() / theirs.norm()) <= tolerance:
        raise AssertionError(f"the switch changes the result by {error}")
    seconds = take_turns({"with": accelerated, "without": task})
    gain = seconds["without"] / seconds["with"]
    times = f"{seconds['without'] * 1e3:.0f} to {seconds['with'] * 1e3:.0f} ms ({gain:.2f}x)"
    return f"{times}; {sum(served.counts.values())} calls served"


def lines(names: Sequence[str] = ()) -> Iterator[tuple[str, str]]:
    for name in names or PROGRAMS:
        program = PROGRAMS[name]
        try:
            importlib.import_module(program.needs)
        except (ImportError, RuntimeError):  # a torchvision for another PyTorch raises the second
            yield (
                program.title.format(program.size),
                f"not measured: {program.needs} cannot be imported",
            )
            continue
        for type_name, dtype in _TYPES.items():
            torch.manual_seed(0)
            is_exact = dtype == torch.float32 and not program.has_dropout
            # Below AVX-512, PyTorch's bf16 products are many times slower.
            is_quick = dtype == torch.float32 or torch.backends.cpu.get_cpu_capability() == "AVX512"
            is_quick = is_quick or name == "classifier"
            count = program.size if is_quick else max(program.size // 16, 1)
            with contextlib.redirect_stdout(None):  # the driver reads results from it
                measured = _measured(program.build(dtype, count), 1e-3 if is_exact else 0.1)
            yield f"{program.title.format(count)}, {type_name}", measured


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"among {', '.join(PROGRAMS)} (default: all)")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(PROGRAMS):
        parser.error(f"unknown programs: {', '.join(unknown)}")
    for line in lines(arguments.names):
        print(*line, sep=": ", flush=True)
