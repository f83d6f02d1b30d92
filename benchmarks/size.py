"""Fit and predict on large models and outputs, and check each process's peak memory."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import sublace
from benchmarks import data, machine, page
from benchmarks.__main__ import markdown
from benchmarks.measurement import ONE_THREAD
from benchmarks.workloads import WORKLOADS

EXAMPLES = 48
INPUTS = 8
DISTILGPT2 = "distilbert/distilgpt2"
LEGEND = f"""\
Each row is one process on one thread. It fits to {EXAMPLES} examples, predicts, and reads the
logits' variance, the probabilities and the epistemic part. GB: 1e9 bytes, model included."""


_laplace = partial(sublace.laplace, prior_precision="evidence")


class Task(NamedTuple):
    model: nn.Module
    training: Any
    inputs: Any


@dataclass(frozen=True)
class Case:
    title: str
    gigabytes: float
    build: Callable[[], Task]
    fit: Callable[..., sublace.Posterior] = _laplace
    predict_options: dict[str, Any] = field(default_factory=dict)


# The large packages are imported where they are used, to keep them out of the other rows' memory.


def imagenet_resnet() -> Task:
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    images = nn.functional.interpolate(data.cifar10(EXAMPLES + INPUTS).inputs, 224, mode="bilinear")
    training, inputs = images.split([EXAMPLES, INPUTS])
    with torch.no_grad():  # These images have no ImageNet labels, so the network supplies them.
        labels = torch.cat([model(some).argmax(1) for some in training.split(4)])
    return Task(model, (training, labels), inputs)


def _distilbert() -> Task:
    workload = WORKLOADS["text"]
    sentences = workload.make_data(EXAMPLES + INPUTS)
    inputs = data.inputs_of(sentences.batch(range(EXAMPLES, EXAMPLES + INPUTS)))
    return Task(workload.make_model(), sentences.loader(EXAMPLES, 16), inputs)


def lora_distilgpt2() -> Task:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    config = LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(DISTILGPT2), config)
    # An untrained adapter has B = 0, which would make the Jacobian of every A vanish.
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.02)
    tokenizer = AutoTokenizer.from_pretrained(DISTILGPT2, pad_token="<|endoftext|>")
    sentences = data.sst2(EXAMPLES, tokenizer)
    tokens, mask = sentences.inputs, sentences.mask
    assert mask is not None
    labels = tokens.masked_fill(mask == 0, -100)
    prompts = tokens[mask[:, 15] == 1][:INPUTS, :16]
    return Task(
        model,
        {"input_ids": tokens, "attention_mask": mask, "labels": labels},
        {"input_ids": prompts, "logits_to_keep": 1},
    )


def _unet(size: int) -> Task:
    from examples.segmentation import UNet, shapes

    return Task(UNet(), shapes(EXAMPLES, size), shapes(INPUTS, size)[0])


_kfac = partial(_laplace, structure="kfac")

CASES = {
    "resnet-last-layer": Case(
        "ResNet-18, last layer",
        2,
        imagenet_resnet,
        partial(_laplace, subset="last_layer"),
        {"method": "glm"},
    ),
    "resnet-default": Case(
        "ResNet-18, default call", 4, imagenet_resnet, sublace.subnetwork, {"samples": 10}
    ),
    "resnet-kfac": Case("ResNet-18, all weights", 4, imagenet_resnet, _kfac),
    "distilbert-kfac": Case("DistilBERT, all weights", 6, _distilbert, _kfac),
    "distilbert-default": Case("DistilBERT, default call", 6, _distilbert, sublace.subnetwork),
    "distilgpt2-lora": Case("distilgpt2 with LoRA, next token", 4, lora_distilgpt2),
    "unet-64": Case("U-Net, 64 x 64", 2, partial(_unet, 64)),
    "unet-256": Case("U-Net, 256 x 256", 2, partial(_unet, 256)),
}


def run(case: Case) -> dict[str, Any]:
    """Measure a case in this process."""
    machine.limit_memory(3 * case.gigabytes)
    machine.prime_allocator()
    torch.manual_seed(0)
    task = case.build()
    start = time.process_time()
    posterior = case.fit(task.model, task.training, "categorical")
    fitted, peak_of_fit = time.process_time(), machine.peak_megabytes()
    prediction = posterior.predict(task.inputs, **case.predict_options)
    fields: list[Tensor] = [prediction.output_var, prediction.probs, prediction.epistemic]
    if not all(values.isfinite().all() and values.max() > 0 for values in fields):
        raise ValueError("The prediction is zero or not finite.")
    return {
        "weights": len(posterior.subset),
        "inputs": len(prediction.output_var),
        "outputs": prediction.output_var[0].numel(),
        "structure": posterior._backend.fit.structure.name,
        "predictive": prediction.method,
        "fit": fitted - start,
        "predict": time.process_time() - fitted,
        "peak_of_fit": peak_of_fit / 1000,
        "peak": machine.peak_megabytes() / 1000,
    }


def row(name: str) -> dict[str, str]:
    """Measure a case in a new process. Only a failure has a note."""
    case = CASES[name]
    process = subprocess.run(
        [sys.executable, "-m", "benchmarks.size", "--here", name],
        env=os.environ | ONE_THREAD,
        capture_output=True,
        text=True,
    )
    limit = {"Limit GB": f"{case.gigabytes:g}"}
    if process.returncode:
        print(process.stderr, file=sys.stderr)
        return {"Case": case.title, **limit, "Note": f"failed: exit status {process.returncode}"}
    result = json.loads(process.stdout.splitlines()[-1])
    return {
        "Case": case.title,
        "Weights": f"{result['weights']:,}",
        "Outputs": f"{result['inputs']} x {result['outputs']:,}",
        "Structure": result["structure"],
        "Predictive": result["predictive"],
        "Fit s": f"{result['fit']:.1f}",
        "Predict s": f"{result['predict']:.1f}",
        "GB after fit": f"{result['peak_of_fit']:.2f}",
        "Peak GB": f"{result['peak']:.2f}",
        **limit,
        "Note": "over the limit" if result["peak"] >= case.gigabytes else "",
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.size", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--here", choices=CASES, metavar="NAME", help="one case, in this process")
    parser.add_argument("--write", action="store_true", help="put the rows in docs/benchmarks.md")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in CASES]:
        parser.error(f"no case is named {unknown[0]}; choose from {', '.join(CASES)}")
    if arguments.here:
        print(json.dumps(run(CASES[arguments.here])))
        return

    table = []
    for name in arguments.names or CASES:
        table.append(row(name))
        cells = (f"{column}: {cell}" for column, cell in table[-1].items() if cell)
        print(" | ".join(cells), file=sys.stderr, flush=True)
    print(f"\n{markdown(table)}\n\n{LEGEND}")
    print(machine.describe("torch", "sublace"))
    if arguments.write:
        page.write("size", table)
    sys.exit(any(cells["Note"] for cells in table))


if __name__ == "__main__":
    main()
