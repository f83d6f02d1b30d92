"""Time `score_generation` against generating the same text with distilgpt2, on one thread."""

import argparse
import copy
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import sublace
from benchmarks import machine
from benchmarks.__main__ import markdown
from studies import pages
from sublace.integrations.transformers import score_generation

NAME, TOKENS = "distilbert/distilgpt2", 32
PROMPTS = [
    "The capital of France is",
    "This is one of the best films of the year, because",
    "To make bread, you first",
    "In 1969, the first people to walk on the Moon",
]


def lora(model: Any) -> tuple[Any, str]:
    settings = {"target_modules": ["c_attn"], "fan_in_fan_out": True, "task_type": "CAUSAL_LM"}
    adapted = get_peft_model(model, LoraConfig(r=8, **settings))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:  # which starts at zero
            torch.nn.init.normal_(parameter, std=0.01)
    return adapted, "all"


def untied(model: Any) -> tuple[Any, str]:
    model.lm_head.weight = copy.deepcopy(model.lm_head.weight)
    return model, "last_layer"


CASES = {
    "lora": ("LoRA of rank 8", lora),
    "untied": ("Last layer, untied", untied),
    "tied": ("Last layer, tied to the embedding", lambda model: (model, "last_layer")),
}


def timed(call: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    start = time.process_time()
    return call(*arguments, **options), time.process_time() - start


def measure(case: str) -> dict[str, str]:
    """The first call, on one prompt, also probes the model and verifies its graph."""
    torch.manual_seed(0)
    title, prepare = CASES[case]
    tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model, subset = prepare(AutoModelForCausalLM.from_pretrained(NAME))
    texts = [tokenizer(each, return_tensors="pt").input_ids[:, :5] for each in PROMPTS]
    data = {"input_ids": torch.cat(texts), "labels": torch.cat(texts)}
    posterior = sublace.laplace(
        model.eval(), data, "categorical", subset=subset, prior_precision=1000.0
    )
    row = {"Random weights": title, "Structure": posterior._backend.fit.structure.name}
    length = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    for column, count in ("First call", 1), ("One prompt", 1), ("Four prompts", 4):
        prompts = tokenizer(PROMPTS[:count], return_tensors="pt", padding=True)
        text, bare = timed(model.generate, **prompts, **length, pad_token_id=tokenizer.eos_token_id)
        ours = timed(score_generation, posterior, prompts, text)[1]
        row[column] = f"{ours / bare:.1f} ({ours:.1f} s)"
    print(*row.values(), sep=" | ", flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.generation", description=__doc__)
    parser.add_argument("--write", action="store_true", help="put it in docs/integrations.md")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    machine.prime_allocator()
    warnings.simplefilter("ignore")  # a fit to four texts remarks on their fewness
    table = [measure(case) for case in CASES]
    print(f"\n{markdown(table)}\n\n{machine.describe('torch', 'transformers')}")
    if arguments.write:
        pages.table("generation", table, "integrations.md")


if __name__ == "__main__":
    main()
