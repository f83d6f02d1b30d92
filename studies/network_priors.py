"""The settings and the results of the two examples on what a network's prior knows."""

from functools import partial
from itertools import product

import torch
from PIL import Image
from skimage import data
from torch import nn

from examples import deep_image_prior as restoring
from examples import random_features as classifying
from studies import pages
from studies.results import remembered
from studies.settings import PAGES

STEPS = 300, 600, 1200, 2400
table = partial(pages.table, page="examples.md")


def try_restorations() -> list[dict[str, str]]:
    """One network's PSNR after each number of steps, on a photograph that is not the scored one."""
    torch.manual_seed(0)
    clean, rows = restoring.photograph(data.coffee()[8:392, 100:484], 96), []
    for name, (damage, _) in restoring.TASKS.items():
        task = damage(clean)
        code, row = restoring.random_code(task), {"PSNR on the coffee cup": name}
        for steps in STEPS:
            image = restoring.fit(task, code, steps)(code, restoring.unchanged).detach()
            row[f"{steps:,} steps"] = f"{restoring.psnr(image, clean, task.scored):.1f}"
        rows.append(row)

    def denoised(setting: tuple[int, float]) -> float:
        torch.manual_seed(0)
        task = restoring.denoising(clean, *setting)
        return restoring.psnr(task.classical, clean, task.scored)

    best = max(product((3, 5, 7), (0.04, 0.05, 0.06, 0.07, 0.08, 0.1)), key=denoised)
    print("The best patch and cutoff of non-local means:", best)
    return rows


def restore() -> list[dict[str, str]]:
    return [
        {
            "Task": name,
            "Baseline": task.baseline,
            "Its PSNR": f"{scores['classical']:.1f}",
            "The networks' PSNR": f"{scores['networks']:.1f}",
            "Rank correlation with the error: map": f"{scores['rank']:.2f}",
            "Edges": f"{scores['edge rank']:.2f}",
            "Coverage of 90% intervals": f"{scores['coverage']:.0%}",
        }
        for name, (task, _, scores) in restoring.main(path=PAGES / "deep_image_prior.png").items()
    ]


def deep_cnn(*widths: int) -> nn.Module:
    layers = nn.Sequential()
    for inputs, outputs in zip((3, *widths), widths, strict=False):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        nn.init.kaiming_normal_(convolution.weight)
        layers.extend([convolution, nn.ReLU(), nn.MaxPool2d(2)])
    return layers.append(nn.AdaptiveAvgPool2d(4))


def try_architectures() -> list[dict[str, str]]:
    """Accuracy on a fifth of 5,000 training images. No test image is read."""
    torch.manual_seed(0)
    images, labels = classifying.read("train", 5000)
    averaging = classifying.untrained_cnn(512)
    del averaging[2]
    networks = {
        "None: the pixels": nn.Identity(),
        "One layer of 128 filters": classifying.untrained_cnn(128),
        "One layer of 512": classifying.untrained_cnn(512),
        "One layer of 512, without max pooling": averaging,
        "Two layers, of 64 and 512": deep_cnn(64, 512),
        "Three layers, of 64, 128 and 512": deep_cnn(64, 128, 512),
    }
    rows = []
    for name, network in networks.items():
        distances = classifying.squared_distances(network, images, len(images))
        _, (scores, held) = classifying.tune(distances, labels)
        accuracy = (scores.argmax(1) == held).float().mean()
        rows.append({"Untrained network": name, "Held-out accuracy": f"{accuracy:.1%}"})
    return rows


def classify() -> list[dict[str, str]]:
    results, alike = classifying.main(path=PAGES / "random_features.png")
    return [
        {
            "Kernel on": name,
            "Accuracy, 1,000 images": f"{scores[1000]['accuracy']:.1%}",
            "10,000 images": f"{scores[10_000]['accuracy']:.1%}",
            "Log-likelihood": f"{scores[10_000]['log_likelihood']:.2f}",
            "Size of 90% sets": f"{scores[10_000]['set_size']:.1f}",
            "Their coverage": f"{scores[10_000]['coverage']:.1%}",
            "Nearest image has the same class": f"{alike[name][:, 0].float().mean():.1%}",
        }
        for name, scores in results.items()
    ]


def report() -> None:
    PAGES.mkdir(parents=True, exist_ok=True)
    for name, measure in {
        "restoration-steps": try_restorations,
        "restoration": restore,
        "random-architectures": try_architectures,
        "random-features": classify,
    }.items():
        table(name, remembered(f"network_priors/{name}", measure))
    for name in "deep_image_prior.png", "random_features.png":  # photographs make large files
        if (PAGES / name).exists():
            Image.open(PAGES / name).convert("RGB").save(PAGES / name, optimize=True)
