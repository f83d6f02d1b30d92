"""The 8 x 8 handwritten digits that come with scikit-learn, and an ordinary network for them.

They are from the UCI data set "Optical Recognition of Handwritten Digits" (Alpaydin and Kaynak).
"""

import torch
from scipy import ndimage
from sklearn.datasets import load_digits
from torch import Tensor, nn

from sublace.base.randomness import own_draws, seeded
from sublace.methods.train import train

CLASSES = 10

_HELD_OUT = 500
_VALIDATION = 300


def split_digits() -> list[tuple[Tensor, Tensor]]:
    """Return the held-out, validation and training digits, each as (images, labels).

    The images have the shape (example, 1, 8, 8) and values from 0 to 1.
    """
    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32)[:, None] / 16
    labels = torch.tensor(data.target)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    parts = order.tensor_split([_HELD_OUT, _HELD_OUT + _VALIDATION])
    return [(images[rows], labels[rows]) for rows in parts]


def rotate(images: Tensor, degrees: float) -> Tensor:
    """Turn the images anticlockwise, with bilinear interpolation on a blank background."""
    turned = ndimage.rotate(
        images.numpy(), degrees, axes=(2, 3), reshape=False, order=1, mode="grid-constant"
    )
    return torch.from_numpy(turned)


def train_network(images: Tensor, labels: Tensor) -> nn.Module:
    """Return a small CNN trained on the digits, from a fixed seed."""
    with seeded(0), own_draws():
        model = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * 4 * 4, 32),
            nn.ReLU(),
            nn.Linear(32, CLASSES),
        )
    data = images, labels
    return train(model, data, "categorical", epochs=40, batch_size=64, learning_rate=3e-3)
