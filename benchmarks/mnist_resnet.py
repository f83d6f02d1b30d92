"""The whole job on real input: train a ResNet on MNIST, fit and save, then load and predict.

Each stage runs in a new process, so its peak memory is its own and the posterior really comes
from the file. Run `python -m benchmarks.mnist_resnet`.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

import sublace
from benchmarks import data, machine

EPOCHS = 2
FIT_IMAGES = 10_000
SIZE = 2_000


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            *_convolution(inputs, outputs, 3, stride),
            nn.ReLU(inplace=True),
            *_convolution(outputs, outputs, 3, 1),
        )
        self.shortcut = nn.Sequential(
            *_convolution(inputs, outputs, 1, stride) if stride > 1 else ()
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.residual(x) + self.shortcut(x))


def _convolution(inputs: int, outputs: int, kernel: int, stride: int) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
    ]


def resnet8() -> nn.Module:
    return nn.Sequential(
        *_convolution(1, 16, 3, 1),
        nn.ReLU(inplace=True),
        Block(16, 16, 1),
        Block(16, 32, 2),
        Block(32, 64, 2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    )


# A network trained on the random stand-in must never be mistaken for the real one.
_NAME = "random-resnet" if data.mnist(1).random else "mnist-resnet"
CHECKPOINT = machine.RESULTS / f"{_NAME}.pt"
POSTERIOR = machine.RESULTS / f"{_NAME}.safetensors"


def train() -> None:
    if CHECKPOINT.exists():
        print(f"Using {CHECKPOINT.name}; delete it to train again.")
        return
    model = resnet8().to(memory_format=torch.channels_last)
    loader = data.mnist(60_000).loader(60_000, batch_size=64)
    optimiser = torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.1, EPOCHS * len(loader))
    with _timed(f"{EPOCHS} epochs"):
        for _ in range(EPOCHS):
            for images, labels in loader:
                optimiser.zero_grad()
                nn.functional.cross_entropy(model(images), labels).backward()
                optimiser.step()
                schedule.step()
    machine.RESULTS.mkdir(exist_ok=True)
    torch.save(model.state_dict(), CHECKPOINT)


def fit() -> None:
    model, loader = _trained(), data.mnist(FIT_IMAGES).loader(FIT_IMAGES, batch_size=256)
    with _timed(f"subnetwork of {SIZE:,} weights from {FIT_IMAGES:,} images"):
        posterior = sublace.subnetwork(
            model,
            loader,
            "categorical",
            size=SIZE,
            rule="magnitude",
            remainder=False,
            prior_precision="evidence",
        )
    with _timed("save"):
        posterior.save(POSTERIOR)
    print(f"file: {POSTERIOR.stat().st_size / 1e6:.0f} MB")
    print(posterior.summary())


def predict() -> None:
    model, test = _trained(), data.mnist(10_000, "t10k")
    with _timed("load"):
        posterior = sublace.load(POSTERIOR, model)
    print(posterior.summary())
    for label, method in [("network alone", "map"), ("posterior", "glm")]:
        with _timed(f"predict, {label}"):
            probs = posterior.predict(test.inputs, method=method).probs
        accuracy = (probs.argmax(-1) == test.targets).double().mean()
        log_likelihood = probs.gather(-1, test.targets[:, None]).log().mean()
        print(f"  accuracy {accuracy:.4f}, log-likelihood {log_likelihood:.4f}")
    with _timed("evaluate"):
        print(sublace.evaluate(posterior, test.loader(10_000, batch_size=256)))


def _trained() -> nn.Module:
    model = resnet8()
    model.load_state_dict(torch.load(CHECKPOINT))
    return model.eval()


@contextmanager
def _timed(label: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    print(f"{label}: {seconds:.1f} s, peak memory so far {machine.peak_megabytes():,.0f} MB")


STAGES = {"train": train, "fit": fit, "predict": predict}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.mnist_resnet", description=__doc__)
    parser.add_argument("stage", nargs="?", choices=STAGES, help="run this stage alone")
    stage = parser.parse_args().stage
    if stage:
        machine.prime_allocator()
        torch.manual_seed(0)
        STAGES[stage]()
        return
    print(f"{machine.describe('torch', 'sublace')}, threads: {torch.get_num_threads()}")
    if data.mnist(1).random:
        print("MNIST is not in SUBLACE_DATA: the images are random, and the scores mean nothing.")
    for stage in STAGES:
        print(f"\n## {stage}", flush=True)
        subprocess.run([sys.executable, "-m", "benchmarks.mnist_resnet", stage], check=True)


if __name__ == "__main__":
    main()
