"""A convolution's factors are the same from its pixels as from its patches."""

import oracle
import pytest
import torch
from torch import nn

import sublace
from sublace.curvature.pixels import PixelSums

LAYERS = {
    "plain": (lambda: nn.Conv2d(2, 3, 3), (2, 6, 5)),
    "strided": (lambda: nn.Conv2d(2, 3, (3, 2), stride=(2, 1), padding=1, bias=False), (2, 6, 5)),
    "dilated": (lambda: nn.Conv1d(2, 3, 3, dilation=2, padding=2), (2, 9)),
    "volume": (lambda: nn.Conv3d(1, 3, 2), (1, 3, 4, 3)),
    "transposed": (lambda: nn.ConvTranspose2d(2, 3, 3, stride=2), (2, 3, 4)),
    "grouped": (lambda: nn.Conv2d(3, 3, 2, groups=3), (3, 4, 4)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_pixels_give_the_factors_that_patches_do(name, monkeypatch):
    make, shape = LAYERS[name]
    model = nn.Sequential(make(), nn.Tanh(), nn.Flatten(2), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    wider = *shape[:-1], shape[-1] + 1
    images = [torch.randn(7, *each).double() for each in (shape, wider, shape)]
    images.append(images[0].flip(0).movedim(1, -1).contiguous().movedim(-1, 1))  # channels last
    data, precisions = [(x, torch.randint(3, (7,))) for x in images], []
    for pays in (False, True):
        monkeypatch.setattr(PixelSums, "pays", lambda _, pays=pays: pays)
        options = {"structure": "kfac", "prior_precision": 1.0}
        precisions.append(
            sublace.laplace(model.double(), data, "categorical", **options).precision()
        )
    oracle.assert_exact(*precisions)
