"""A small ResNet under shift: rotated MNIST, and corrupted CIFAR-10."""

import time
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils.data import DataLoader, TensorDataset

import sublace
from studies import contenders, data, models
from studies.contenders import Case, Contender
from studies.corruptions import corrupted
from studies.results import in_parallel, remembered
from studies.settings import QUICK

laplace = find_spec("laplace") and import_module("laplace")

SEEDS = range(1)
WIDTH, EPOCHS = (4, 10) if QUICK else (8, 20)
SIZE, PRUNED_SIZE = 500, 2000
TRAIN, VALIDATION, TEST = (500, 100, 100) if QUICK else (5000, 1000, 500)
DROPOUT = 0.1
DRAWS = 30
BINS = 15

PEER = "laplace-torch's default"
EVIDENCE = "EKFAC Laplace, the evidence's prior"


@dataclass(frozen=True)
class Images:
    train: Callable[[], data.Labelled]
    test: Callable[[], data.Labelled]
    shift: Callable[[Tensor, int], Tensor]
    levels: range
    flips: bool


SETS = {
    "MNIST": Images(
        lambda: data.images("mnist", "train"),
        lambda: data.images("mnist", "t10k"),
        data.rotated,
        range(0, 181, 90 if QUICK else 15),
        flips=False,
    ),
    "CIFAR-10": Images(
        lambda: data.cifar10("train"),
        lambda: data.cifar10("test"),
        corrupted,
        range(0, 6, 5 if QUICK else 1),
        flips=True,
    ),
}


@dataclass(frozen=True)
class Augmented:
    """Shuffled batches, each moved by up to two pixels, and with half of the images flipped."""

    examples: data.Labelled
    flips: bool

    def __iter__(self) -> Iterator[data.Labelled]:
        images, labels = self.examples
        for rows in torch.randperm(len(labels)).split(128):
            batch, (down, right) = images[rows], torch.randint(-2, 3, (2,)).tolist()
            if self.flips:
                batch[::2] = batch[::2].flip(3)
            yield pad(batch, (right, -right, down, -down)), labels[rows]


Predictor = Callable[[Tensor], Tensor]
"""From images to their probabilities."""


def peer(model: nn.Module, train: data.Labelled) -> Predictor:
    """The last layer, Kronecker factors, the evidence's prior and the probit link."""
    posterior = laplace.Laplace(deepcopy(model), "classification")  # which it may change
    posterior.fit(DataLoader(TensorDataset(*train), batch_size=256))
    posterior.optimize_prior_precision(pred_type="glm")
    return lambda images: torch.cat([posterior(batch) for batch in images.split(250)])


CONTENDERS: dict[str, Contender] = (
    contenders.LAPLACE
    | {
        EVIDENCE: contenders.laplace(
            structure="ekfac", prior_precision="evidence", validation=None
        ),
        f"{contenders.DEFAULT}, no validation": lambda case: case.fit(
            contenders.SUBNETWORK, validation=None
        ),
    }
    | contenders.others(swag_epochs=10, variational_steps=200)
    | contenders.subnetworks([SIZE])
    | contenders.pruned([PRUNED_SIZE])
)
if QUICK:
    few = contenders.NETWORK, contenders.SCALED, "EKFAC Laplace", "ensemble of five"
    cores = (contenders.sized(rule, SIZE) for rule in ("`variance`", "`obd`"))
    CONTENDERS = {title: CONTENDERS[title] for title in (*few, *cores)}


def prepared(name: str, seed: int) -> Case:
    images, labels = (each[: TRAIN + VALIDATION] for each in SETS[name].train())
    train, validation = (images[:TRAIN], labels[:TRAIN]), (images[TRAIN:], labels[TRAIN:])

    def learn(member: int, dropout: bool) -> nn.Module:
        own = 100 * seed + member
        model = models.resnet(images.shape[1], WIDTH, own, DROPOUT * dropout)
        batches = Augmented(train, SETS[name].flips)
        return sublace.train(
            model, batches, "categorical", epochs=EPOCHS, learning_rate=0.01, seed=own
        )

    return Case(f"images/{name}-{seed}", train, validation, "categorical", learn, {"seed": seed})


def scores(probs: Tensor, labels: Tensor) -> dict[str, float]:
    confidence, guess = probs.max(1)
    right, bins = (guess == labels).double(), (confidence * BINS).ceil().long()
    return {
        "nll": float(-probs.gather(1, labels[:, None]).clamp(min=1e-38).log().mean()),
        "ece": float(bins.bincount(confidence - right).abs().sum() / len(labels)),
        "accuracy": float(right.mean()),
    }


def auroc(familiar: Tensor, foreign: Tensor) -> float:
    is_foreign = torch.arange(len(familiar) + len(foreign)) >= len(familiar)
    return float(roc_auc_score(is_foreign, torch.cat([familiar, foreign])))


def assess(title: str, case: Case, shifted: list[Tensor], labels: Tensor, foreign: Tensor) -> Any:
    _ = case.model  # whose training is no part of any method's cost
    case.seconds_saved, start = 0.0, time.process_time()
    posterior = peer(case.model, case.train) if title == PEER else CONTENDERS[title](case)
    found = {"fit_seconds": time.process_time() - start + case.seconds_saved}

    def probs(images: Tensor) -> Tensor:
        if title == PEER:
            return posterior(images).double()
        return posterior.predict(images, samples=DRAWS).probs.double()

    start = time.process_time()
    *by_level, on_foreign = map(probs, [*shifted, foreign])
    found["predict_ms"] = 1000 * (time.process_time() - start) / (len(shifted) + 1) / TEST
    found["auroc"] = auroc(*(torch.special.entr(p).sum(1) for p in (by_level[0], on_foreign)))
    if title.startswith(contenders.DEFAULT):
        found["novelty"] = auroc(*(posterior.predict(x).novelty for x in (shifted[0], foreign)))
        found["summary"] = posterior.summary()
    return found | {"levels": [scores(each, labels) for each in by_level]}


def measure(name: str, seed: int) -> dict[str, Any]:
    case, (images, labels) = prepared(name, seed), (each[:TEST] for each in SETS[name].test())
    shifted = [SETS[name].shift(images, level) for level in SETS[name].levels]
    foreign = data.images("fashion-mnist", "t10k")[0][:TEST]
    foreign = pad(foreign, [(images.shape[2] - 28) // 2] * 4).expand_as(images)
    return {
        title: remembered(f"{case.name}/{title}", assess, title, case, shifted, labels, foreign)
        for title in [*CONTENDERS, *[PEER] * bool(laplace)]
    }


def measured() -> dict[tuple, dict[str, Any]]:
    return in_parallel(measure, [(name, seed) for seed in SEEDS for name in SETS])
