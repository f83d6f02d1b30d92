"""A normalising flow as a variational family (Rezende and Mohamed 2015)."""

from typing import Any

import torch
from torch import Tensor, nn

from sublace.base.errors import import_extra
from sublace.base.randomness import own_draws
from sublace.inference.vi.families import FullRankFamily
from sublace.inference.whitening import Whitened

_LAYERS = 2
_LEAST_WIDTH = 32


class FlowFamily(FullRankFamily):
    """Pyro's inverse autoregressive flow (Kingma et al. 2016), and then the full family's factor.

    Each layer shifts and scales a coordinate by functions of those before it, and the layers take
    the coordinates in opposite orders. They start as the identity, so the family starts as the full
    Gaussian does. Its `covariance_factors` are those of that last, linear step alone.
    """

    pairs = 8

    def __init__(self, whitened: Whitened, rank: int) -> None:
        super().__init__(whitened, rank)
        transforms = import_extra("pyro.distributions.transforms", "mcmc")
        masked = import_extra("pyro.nn", "mcmc").AutoRegressiveNN
        # One coordinate has none before it to bend by, and stays Gaussian.
        size, self._layers = len(whitened.centre), nn.ModuleList()
        self._width, order = max(_LEAST_WIDTH, 2 * size), torch.arange(size)
        for _ in range(_LAYERS if size > 1 else 0):
            with own_draws():
                network = masked(size, [self._width], permutation=order, nonlinearity=nn.ELU())
            for parameter in network.layers[-1].parameters():
                nn.init.zeros_(parameter)
            self._layers.append(transforms.AffineAutoregressive(network))
            order = order.flip(0)
        self._layers.to(whitened.centre)

    def parameter_groups(self, rate: float) -> list[dict[str, Any]]:
        # Adam moves all of a unit's weights at once, so a wider network needs a lower rate.
        own = {"params": list(self._layers.parameters()), "lr": 3 * rate / self._width**0.5}
        return [*super().parameter_groups(rate), own]

    def _transform(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        log_det = noise.new_zeros(len(noise))
        layer: Any
        for layer in self._layers:
            bent = layer(noise)
            noise, log_det = bent, log_det + layer.log_abs_det_jacobian(noise, bent)
        offsets, half_log_det = super()._transform(noise)
        return offsets, half_log_det + log_det
