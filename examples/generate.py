"""Generates text with Transformers' attention and sampling and with prim's, and times both."""

import argparse
import statistics
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from prim.interop.transformers import Sampler

PROMPT = "The river had changed its course overnight, and"
OPTIONS = {"temperature": 0.8, "top_k": 0, "top_p": 0.9}
ROUNDS = 5


def compare(model: Any, tokenizer: Any, prompt: str, batch: int, tokens: int) -> None:
    inputs = tokenizer([prompt] * batch, return_tensors="pt")
    attention = {"Transformers": "sdpa", "prim": "prim"}
    ways = {
        "Transformers": {"do_sample": True, **OPTIONS},
        "prim": {"do_sample": False, "logits_processor": [Sampler(**OPTIONS, rng=0)]},
    }
    rates: dict[str, list[float]] = {name: [] for name in ways}
    texts = {}
    for _ in range(ROUNDS):
        for name, sampling in ways.items():
            model.set_attn_implementation(attention[name])
            start = time.perf_counter()
            output = model.generate(
                **inputs,
                **sampling,
                min_new_tokens=tokens,
                max_new_tokens=tokens,
                pad_token_id=tokenizer.eos_token_id,
            )
            rates[name].append(batch * tokens / (time.perf_counter() - start))
            texts[name] = tokenizer.decode(output[0, -tokens:])
    for name in ways:
        rate = statistics.median(rates[name])
        print(f"batch {batch:2}, {name:12} {rate:6.1f} tokens/s  {texts[name][:60]!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="or HuggingFaceTB/SmolLM2-135M-Instruct"
    )
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--prompt", default=PROMPT, help="the longer, the more attention counts")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).eval()
    for batch in (1, 16):
        compare(model, tokenizer, arguments.prompt, batch, arguments.tokens)


if __name__ == "__main__":
    main()
