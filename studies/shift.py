"""The calibration of image classifiers under shifts that it never saw, and their novelty."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, nll_loss, normalize, pad

import sublace
from studies import data, images
from studies.contenders import SUBNETWORK
from studies.shift_tasks import MEMBERS, Task
from studies.unseen_shifts import SHIFTS
from sublace.calibration.labels import LabelRows, Soften
from sublace.calibration.shifts import list_changes
from sublace.data.batch import Batch

SHIFTED_IMAGES = 1000
# The posterior's variance costs some fifty forward passes, so the ablation takes fewer images.
ABLATION_IMAGES, ABLATION_COPIES = 200, 300
NEIGHBOUR = 10
KNOWN_CLASSES = range(6)

OURS, SCALED, BEST = "sublace", "temperature scaling", "best temperature for each set"
ENSEMBLE = "ensemble of five"


@cache
def test_sets(task: Task, count: int = SHIFTED_IMAGES) -> list[data.Labelled]:
    """The clean test set, and then its first images under each shift."""
    inputs, labels = task.test()
    return [task.test(), *((shift(inputs[:count]), labels[:count]) for shift in SHIFTS.values())]


@torch.no_grad()
def run(model: nn.Module, inputs: Tensor) -> Tensor:
    return torch.cat([model(some) for some in inputs.split(250)]).double()


def best_scale(logits: Tensor, labels: Tensor) -> float:
    def loss(log_scale: float) -> float:
        return float(cross_entropy(logits * math.exp(log_scale), labels))

    return math.exp(minimize_scalar(loss, bounds=(-9, 3)).x)


def score(log_probs: list[Tensor], sets: list[data.Labelled]) -> dict[str, object]:
    """The NLL of each set, and the accuracy on the first."""
    nll = [float(nll_loss(each, labels)) for each, (_, labels) in zip(log_probs, sets, strict=True)]
    return {"nll": nll, "accuracy": float((log_probs[0].argmax(1) == sets[0][1]).double().mean())}


def temperatures(logits: list[Tensor], scale: float, sets: list[data.Labelled]) -> dict:
    """The scores of the network, under one `scale`, and under the best scale for each set."""
    best = [each * best_scale(each, labels) for each, (_, labels) in zip(logits, sets, strict=True)]
    found = {"network alone": logits, SCALED: [scale * each for each in logits], BEST: best}
    return {name: score([z.log_softmax(1) for z in zs], sets) for name, zs in found.items()}


def ensemble(task: Task) -> dict[str, object]:
    members, sets = list(map(task.network, range(MEMBERS))), test_sets(task)
    stacks = (torch.stack([run(m, inputs).log_softmax(1) for m in members]) for inputs, _ in sets)
    return score([stack.logsumexp(0) - math.log(MEMBERS) for stack in stacks], sets)


def calibration(task: Task, seed: int) -> dict[str, dict]:
    """`calibrate` gives the probabilities of `subnetwork` with validation data, at less cost."""
    model, (train, validation), sets = task.network(seed), task.split(), test_sets(task)
    posterior = sublace.calibrate(model, validation, "categorical", data=train, seed=seed)
    predictions = [posterior.predict(inputs) for inputs, _ in sets]
    scale = best_scale(run(model, validation[0]), validation[1])
    found = temperatures([each.output_mean.double() for each in predictions], scale, sets)
    found[OURS] = score([each.probs.double().log() for each in predictions], sets)
    if images.laplace:
        peer = images.peer(model, train)
        found[images.PEER] = score([peer(x).double().clamp(min=1e-38).log() for x, _ in sets], sets)
    foreign = data.images("fashion-mnist", "t10k")[0][:SHIFTED_IMAGES]
    foreign = pad(foreign, [(train[0].shape[2] - 28) // 2] * 4).expand(-1, *train[0].shape[1:])
    familiar = sets[0][0][:2000]
    return {"methods": found, "far": detect(posterior, model, train, familiar, foreign)}


def held_out_classes(task: Task, seed: int) -> dict[str, float]:
    """Of a network that was trained on six classes, on the other four."""
    model, (train, validation) = task.network(seed, KNOWN_CLASSES), task.split(KNOWN_CLASSES)
    posterior = sublace.calibrate(model, validation, "categorical", data=train, seed=seed)
    inputs, labels = (each[:3000] for each in task.test())
    known = labels < len(KNOWN_CLASSES)
    return detect(posterior, model, train, inputs[known], inputs[~known])


def detect(
    posterior: sublace.Posterior, model: nn.Module, train: data.Labelled, *sets: Tensor
) -> dict[str, float]:
    """Each detector's AUROC between familiar and foreign inputs.

    The rivals read the input of the last layer: the least Mahalanobis distance to a class (Lee et
    al. 2018), and the distance to the tenth nearest training example by angle (Sun et al. 2022).
    """
    known, labels = run(model[:-1], train[0]), train[1]
    means = torch.stack([known[labels == label].mean(0) for label in labels.unique()])
    precision = torch.linalg.pinv(torch.cov((known - means[labels]).T), hermitian=True)

    def mahalanobis(inputs: Tensor) -> Tensor:
        gaps = run(model[:-1], inputs)[:, None] - means
        return (gaps @ precision * gaps).sum(2).amin(1)

    def neighbours(inputs: Tensor) -> Tensor:
        distances = torch.cdist(normalize(run(model[:-1], inputs)), normalize(known))
        return distances.kthvalue(NEIGHBOUR).values

    detectors: dict[str, Callable[[Tensor], Tensor]] = {
        "`novelty`": lambda inputs: posterior.predict(inputs).novelty,
        "Our entropy": lambda inputs: posterior.predict(inputs).total,
        "Mahalanobis": mahalanobis,
        "Nearest neighbours": neighbours,
        "The network's entropy": lambda x: torch.special.entr(run(model, x).softmax(1)).sum(1),
    }
    return {name: images.auroc(*map(detector, sets)) for name, detector in detectors.items()}


def ablation(task: Task) -> dict[str, dict]:
    """The default call of the first seed, and its correction fitted again to other features."""
    model, (train, validation) = task.network(0), task.split()
    posterior = SUBNETWORK(model, train, "categorical", validation=validation)
    sets = [tuple(each[:1000] for each in pair) for pair in test_sets(task, ABLATION_IMAGES)]
    predictions = [posterior.predict(inputs) for inputs, _ in sets]
    scale = best_scale(run(model, validation[0]), validation[1])
    found = temperatures([each.output_mean.double() for each in predictions], scale, sets)
    found["the default call"] = score([each.probs.log() for each in predictions], sets)
    tuned = [each._predictive.before.log_probs for each in predictions]
    found['`calibration="scale"`'] = score(tuned, sets)

    random = torch.manual_seed(0)
    inputs, labels = (each[: len(each) // 2] for each in validation)
    changes = list_changes(Batch(inputs, labels, labels), labels_move=False)
    rows = [torch.randperm(len(labels))[:ABLATION_COPIES] for _ in changes]
    copies = [
        (change(inputs[r], random), labels[r]) for change, r in zip(changes, rows, strict=True)
    ]
    fitted = [(posterior.predict(x), y) for x, y in [(inputs, labels), *copies]]

    def reading(prediction: sublace.Prediction, distances: bool, variance: bool):
        log_variance = prediction._predictive.outputs.centred().var.mean(1, True).log()
        columns = [prediction._features] * distances + [log_variance] * variance
        return replace(prediction, _features=torch.cat([log_variance[:, :0], *columns], 1))

    for title, *features in [
        ("margins alone", False, False),
        ("margins and variance", False, True),
        ("margins and distances", True, False),
        ("margins, distances and variance", True, True),
    ]:
        clean, *changed = (
            LabelRows.of(reading(p, *features), y, True, len(y), random) for p, y in fitted
        )
        step = Soften.fit(clean, changed, len(labels), from_mean=True)
        found[title] = score([step(reading(p, *features)).probs.log() for p in predictions], sets)
    return found
