"""The deep image prior (Ulyanov et al. 2018), with a map of each pixel's uncertainty.

A network that has seen no other image is fitted to one damaged photograph. It draws natural
structure more readily than damage, so its output is a restoration.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from scipy.stats import spearmanr
from skimage import data, restoration, transform
from torch import Tensor, nn
from torch.nn.functional import interpolate, mse_loss

import sublace

NOISE, WIDTH = 0.1, 32


class Task(NamedTuple):
    degrade: Callable[[Tensor], Tensor]
    damaged: Tensor
    scored: Tensor  # (row, column): the pixels that need restoring
    baseline: str
    classical: Tensor


def photograph(pixels, size):
    """A square (row, column, colour) array, as a (1, colour, size, size) image."""
    return as_image(transform.resize(pixels, (size, size), anti_aliasing=True))


def as_image(array):
    return torch.tensor(array).float().permute(2, 0, 1)[None]


def as_array(image):
    return image[0].permute(1, 2, 0).numpy()


def unchanged(image):
    return image


def denoising(clean, patch=5, cutoff=0.05):
    noisy = clean + NOISE * torch.randn(clean.shape)
    means = restoration.denoise_nl_means(
        as_array(noisy), patch, h=cutoff, sigma=NOISE, channel_axis=-1
    )
    return Task(unchanged, noisy, clean[0, 0] >= 0, "Non-local means", as_image(means))


def inpainting(clean):
    size = clean.shape[-1]
    holes = torch.zeros(size, size, dtype=torch.bool)
    for row, column in torch.randint(size - 8, (size**2 // 400, 2)):
        holes[row : row + 8, column : column + 8] = True
    holed = clean * ~holes
    smooth = restoration.inpaint_biharmonic(as_array(holed), holes.numpy(), channel_axis=-1)
    return Task(lambda image: image * ~holes, holed, holes, "Biharmonic", as_image(smooth))


def super_resolution(clean):
    def shrink(image):
        return interpolate(image, scale_factor=1 / 4, mode="bicubic", antialias=True)

    # Enlarging the residual again and again lets the baseline use `shrink`, as the network does.
    small, large = shrink(clean), torch.zeros_like(clean)
    for _ in range(20):
        large += interpolate(small - shrink(large), scale_factor=4, mode="bicubic")
    return Task(shrink, small, clean[0, 0] >= 0, "Back-projected bicubic", large)


class Decoder(nn.Module):
    """Draws an image from a fixed random code, and shows it through `degrade`."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential()
        for kernel in (3, 3, 3, 1):
            convolution = nn.Conv2d(WIDTH, WIDTH, kernel, padding="same", padding_mode="replicate")
            self.layers.extend([convolution, nn.GroupNorm(WIDTH, WIDTH), nn.LeakyReLU(0.2)])
            if kernel > 1:
                self.layers.append(nn.Upsample(scale_factor=2, mode="bilinear"))
        self.layers.extend([nn.Conv2d(WIDTH, 3, 1), nn.Sigmoid()])

    def forward(self, code, degrade):
        return degrade(self.layers(code))


def fit(task, code, steps):
    model = Decoder().to(memory_format=torch.channels_last)
    optimiser = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.02, total_steps=steps)
    for _ in range(steps):
        optimiser.zero_grad()
        mse_loss(model(code, task.degrade), task.damaged).backward()
        optimiser.step()
        schedule.step()
    return model


def random_code(task):
    return torch.randn(1, WIDTH, *(side // 8 for side in task.scored.shape))


def restore(task, steps, members, samples):
    """Fit posteriors to what the networks show through the damage, and predict without it."""
    code = random_code(task)
    seen = {"code": code, "degrade": task.degrade}, task.damaged
    posteriors = [
        sublace.laplace(
            fit(task, code, steps), seen, "gaussian", structure="kfac", prior_precision="evidence"
        )
        for _ in range(members)
    ]
    mixture = sublace.ensemble(posteriors, "gaussian")
    return mixture.predict({"code": code, "degrade": unchanged}, samples=samples)


def psnr(image, clean, scored):
    return float(-10 * (image.clamp(0, 1) - clean)[..., scored].square().mean().log10())


def score(task, prediction, clean):
    error, variance, edges = (
        each[0][:, task.scored]  # (colour, pixel)
        for each in (
            (prediction.mean - clean).square(),
            prediction.epistemic,
            sum(slope.square() for slope in torch.gradient(prediction.mean, dim=(2, 3))),
        )
    )
    return {
        "classical": psnr(task.classical, clean, task.scored),
        "networks": psnr(prediction.mean, clean, task.scored),
        "rank": spearmanr(variance.mean(0), error.mean(0)).statistic,
        "edge rank": spearmanr(edges.mean(0), error.mean(0)).statistic,
        "coverage": float((error < 1.645**2 * variance).float().mean()),
    }


def draw(rows, clean, path):
    figure = Figure(figsize=(9.6, 5.7), layout="constrained")
    grid = figure.subplots(len(rows), 5, subplot_kw={"xticks": [], "yticks": []})
    for axes, (name, (task, prediction, scores)) in zip(grid, rows.items(), strict=True):
        axes[0].set_ylabel(name)
        pictures = {
            "Damaged": task.damaged,
            f"{task.baseline}\n{scores['classical']:.1f} dB": task.classical,
            f"Deep image prior\n{scores['networks']:.1f} dB": prediction.mean,
        }
        for axis, (title, image) in zip(axes[:3], pictures.items(), strict=True):
            axis.imshow(as_array(image.clamp(0, 1)), interpolation="nearest")
            axis.set_title(title, fontsize=9)
        maps = {"Its deviation": prediction.epistemic, "Its error": (prediction.mean - clean) ** 2}
        for axis, (title, squares) in zip(axes[3:], maps.items(), strict=True):
            shown = axis.imshow(squares[0].mean(0).sqrt().numpy(), "magma", vmin=0, vmax=0.2)
            axis.set_title(title, fontsize=9)
    figure.colorbar(shown, ax=grid, extend="max", shrink=0.6, pad=0.01)
    figure.savefig(path, dpi=90)


# These steps, and the settings of non-local means, did best on another photograph: a coffee cup.
TASKS = {
    "Denoising": (denoising, 600),
    "Inpainting": (inpainting, 600),
    "Super-resolution": (super_resolution, 1200),
}


def main(size=96, steps=None, members=3, samples=100, path="deep_image_prior.png"):
    torch.manual_seed(0)
    clean = photograph(data.astronaut()[:288, 80:368], size)  # Eileen Collins, by NASA
    rows = {}
    for name, (damage, chosen_steps) in TASKS.items():
        task = damage(clean)
        prediction = restore(task, steps or chosen_steps, members, samples)
        scores = score(task, prediction, clean)
        print(f"{name:<18}" + ", ".join(f"{key} {value:.2f}" for key, value in scores.items()))
        rows[name] = task, prediction, scores
    draw(rows, clean, path)
    return rows


QUICK = {"size": 32, "steps": 100, "members": 1, "samples": 16}

if __name__ == "__main__":
    main(**QUICK if "--quick" in sys.argv else {})
