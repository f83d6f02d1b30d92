"""Time `predict` and the module against the bare model's forward pass on the same batch."""

import argparse
import statistics
import tempfile
import warnings
from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import nn

import sublace
from benchmarks import machine, page, size
from benchmarks.__main__ import markdown
from benchmarks.rows import figure
from benchmarks.timing import once
from benchmarks.workloads import WORKLOADS, Problem

Pair = tuple[Callable[[], Any], Callable[[], Any]]
"""A forward pass of the bare model, and the call that is compared with it."""

SECONDS = 4.0
LEAST_ROUNDS = 3
LEGEND = """\
Each row alternates between the bare model and the call on one thread, and gives their medians."""


@cache
def _build(name: str) -> Problem:
    return WORKLOADS[name].build(kronecker=False)


@cache
def _calibrated(name: str) -> sublace.Posterior:
    """Fit to one half of the examples and calibrate on the other. Only `text` is a last layer."""
    problem = _build(name)
    half = problem.workload.examples // 2
    training, validation = (problem.data.batch(range(at, at + half)) for at in (0, half))
    fit = partial(sublace.laplace, subset="last_layer") if name == "text" else sublace.subnetwork
    return fit(problem.model, training, "categorical", validation=validation)


@cache
def _served(name: str) -> nn.Module:
    return _calibrated(name).to_module(_build(name).inputs(128))


def _forward(model: nn.Module, inputs: Any) -> Callable[[], Any]:
    call = partial(model, **inputs) if isinstance(inputs, dict) else partial(model, inputs)
    return torch.inference_mode()(call)


def _reading(posterior: sublace.Posterior, inputs: Any, *fields: str) -> Callable[[], Any]:
    def read() -> Any:
        prediction = posterior.predict(inputs)
        return [getattr(prediction, name) for name in fields]

    return read


def module(name: str) -> Pair:
    problem = _build(name)
    inputs = problem.inputs(256)
    return _forward(problem.model, inputs), partial(torch.inference_mode()(_served(name)), inputs)


def onnx(name: str) -> Pair:
    import onnxruntime

    problem, options = _build(name), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    one, served = problem.inputs(1), _served(name)
    tensors = list(one.values()) if isinstance(one, dict) else [one]

    def open_session(path: Path) -> Callable[[], Any]:
        session = onnxruntime.InferenceSession(path, options)
        feed = {i.name: each.numpy() for i, each in zip(session.get_inputs(), tensors, strict=True)}
        return partial(session.run, None, feed)

    with tempfile.TemporaryDirectory() as folder:
        bare, ours = Path(folder, "bare.onnx"), Path(folder, "module.onnx")
        torch.onnx.export(problem.model, tuple(tensors), bare, verbose=False)
        torch.onnx.export(served, (), ours, kwargs={"inputs": one}, verbose=False)
        return open_session(bare), open_session(ours)


def small(method: str) -> Pair:
    problem = _build("tabular")
    model, data, one = problem.model, problem.data.batch(range(2048)), problem.inputs(1)
    if method == "dropout":
        layers = [
            (a, nn.Dropout(0.1), b)[1:] if isinstance(a, nn.ReLU) else (b,)
            for a, b in pairwise(model)
        ]
        model = nn.Sequential(model[0], *(layer for each in layers for layer in each)).eval()
        posterior = sublace.dropout(model, "gaussian", validation=problem.data.batch(range(64)))
    else:
        posterior = getattr(sublace, method)(model, data, "gaussian")
    return _forward(model, one), _reading(posterior, one, "mean", "total")


def sentence() -> Pair:
    problem = _build("text")
    one = problem.inputs(1)
    read = _reading(_calibrated("text"), one, "probs", "epistemic", "novelty")
    return _forward(problem.model, one), read


def batch() -> Pair:
    problem = _build("lenet")
    inputs = problem.inputs(256)
    return _forward(problem.model, inputs), _reading(_calibrated("lenet"), inputs, "probs")


def many_classes(build: Callable[[], size.Task], fit: Callable[..., sublace.Posterior]) -> Pair:
    """One simulated target an example shortens the fit, and leaves a prediction's cost as it is."""
    model, training, inputs = build()
    posterior = fit(model.eval(), training, "categorical", curvature="mc_fisher")
    return _forward(model, inputs), _reading(posterior, inputs, "probs", "epistemic")


CASES: dict[str, tuple[str, Callable[[], Pair]]] = {
    **{
        f"module-{name}": (f"Module, `{name}`, 256 examples", partial(module, name))
        for name in ("lenet", "resnet", "text")
    },
    **{
        f"onnx-{name}": (f"Module in ONNX Runtime, `{name}`, one example", partial(onnx, name))
        for name in ("lenet", "resnet", "text")
    },
    "predict-lenet": ("`predict`, `lenet`, 256 examples", batch),
    **{
        f"predict-{method}": (
            f"`predict`, `tabular`, `{method}`, one example",
            partial(small, method),
        )
        for method in ("subnetwork", "dropout", "swag")
    },
    "predict-text": ("`predict`, `text`, one sentence", sentence),
    "predict-imagenet": (
        "`predict`, ResNet-18, 1,000 classes, 8 images",
        partial(many_classes, size.imagenet_resnet, sublace.subnetwork),
    ),
    "predict-vocabulary": (
        "`predict`, distilgpt2 with LoRA, 50,257 logits, 8 prompts",
        partial(many_classes, size.lora_distilgpt2, sublace.laplace),
    ),
}


def measure(pair: Pair) -> tuple[float, float]:
    """The median seconds of the two calls, each timed while warm."""
    for call in pair:
        call()
    rounds: list[list[float]] = []
    while len(rounds) < LEAST_ROUNDS or sum(map(sum, rounds)) < SECONDS / 5:
        rounds.append([_time_warm(call) for call in pair])
    bare, ours = map(statistics.median, zip(*rounds, strict=True))
    return bare, ours


def _time_warm(call: Callable[[], Any]) -> float:
    """A short call is repeated, since the other one has just emptied the caches."""
    first = once(call)[0]
    return first if first > 0.1 else statistics.median(once(call)[0] for _ in range(5))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.serving", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--write", action="store_true", help="put the rows in docs/benchmarks.md")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in CASES]:
        parser.error(f"no case is named {unknown[0]}; choose from {', '.join(CASES)}")
    torch.set_num_threads(1)
    machine.prime_allocator()
    warnings.simplefilter("ignore")  # most of these networks are untrained, which a fit remarks on
    table = []
    for title, prepare in (CASES[name] for name in arguments.names or CASES):
        bare, ours = measure(prepare())
        times = {"Forward ms": figure(1e3 * bare), "Call ms": figure(1e3 * ours)}
        table.append({"Case": title, **times, "Forwards": figure(ours / bare)})
        print(*table[-1].values(), sep=" | ", flush=True)
    print(f"\n{markdown(table)}\n\n{LEGEND}\n{machine.describe('torch', 'onnxruntime')}")
    if arguments.write:
        page.write("serving", table)


if __name__ == "__main__":
    main()
