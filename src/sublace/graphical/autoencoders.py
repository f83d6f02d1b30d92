"""Trains the autoencoders that turn raw data into an uncertain code."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sublace.base.errors import one_of, positive_integer
from sublace.base.randomness import normal, own_draws, permutation, uniform
from sublace.data.scaling import Scaling

_BATCH = 128
_RATE = 4e-3
# The strongest noise that corrupts an example, in units of the data's standard deviation.
_MOST_NOISE = 2.0
_LOG_VARIANCES = -10.0, 2.0
_LEAST_ERROR = 1e-6


@dataclass(frozen=True)
class Autoencoder:
    """The kind of a column in which each cell is an array of raw data, such as an image.

    An autoencoder turns a cell x into a Gaussian `q(z | x)` over a short code z, and the code takes
    the column's place in the graph (Wang and Yeung 2020). Its encoder then learns to predict each
    example's code from corrupted copies, so noise or missing entries widen q.

    Args:
        size: The length of the code.
        kind: `"variational"` (Kingma and Welling 2014), or `"denoising"` for a stacked denoising
            autoencoder (Vincent et al. 2010), whose two layers first train one at a time.
        hidden: The width of the hidden layers.
        steps: The number of Adam's steps, on 128 examples each, for the autoencoder and again for
            the corrupted copies.

    Raises:
        SublaceError: If `kind` is not known, or a number is not a positive integer.

    Examples:
        >>> import numpy as np, pandas as pd
        >>> from sublace.graphical import Autoencoder, BayesianNetwork
        >>> frame = pd.DataFrame({"scan": list(np.random.default_rng(0).random((20, 3, 3)))})
        >>> network = BayesianNetwork({"scan": []}, kinds={"scan": Autoencoder(2, steps=4)})
        >>> network.fit(frame).sample(1)["scan"][0].shape
        (3, 3)
    """

    size: int = 8
    kind: str = "variational"
    hidden: int = 128
    steps: int = 1500

    def __post_init__(self) -> None:
        one_of("kind", self.kind, ["variational", "denoising"])
        for name in ("size", "hidden", "steps"):
            positive_integer(name, getattr(self, name))


class Coder(nn.Module):
    """An encoder and a decoder between standardised data and codes. A missing entry is NaN."""

    centre: Tensor
    scale: Tensor
    code_centre: Tensor
    code_scale: Tensor
    noise: Tensor
    """The standard deviation of the standardised data about the decoder's output."""

    def __init__(self, entries: int, hidden: int, size: int) -> None:
        super().__init__()
        with own_draws():
            # The encoder also reads which entries are missing, and gives a mean and a log-variance.
            self.encoder = _perceptron(2 * entries, hidden, 2 * size)
            self.decoder = _perceptron(size, hidden, entries)
        for name, length in {"": entries, "code_": size}.items():
            self.register_buffer(f"{name}centre", torch.zeros(length, dtype=torch.float64))
            self.register_buffer(f"{name}scale", torch.ones(length, dtype=torch.float64))
        self.register_buffer("noise", torch.ones((), dtype=torch.float64))

    def encode(self, raw: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the standard deviation of raw data's code, in standard units."""
        mean, log_variance = _encode(self.encoder, ((raw - self.centre) / self.scale).float())
        return (mean - self.code_centre) / self.code_scale, (
            log_variance / 2
        ).exp() / self.code_scale

    def decode(self, codes: Tensor) -> Tensor:
        """Return the mean of the raw data, given codes in standard units."""
        decoded: Tensor = self.decoder((self.code_centre + self.code_scale * codes).float())
        return self.centre + self.scale * decoded


def train_coder(raw: Tensor, settings: Autoencoder) -> Coder:
    """Train an autoencoder on (example, entry) raw data, inside an `isolated` block."""
    coder = Coder(raw.shape[1], settings.hidden, settings.size)
    filled = raw.where(~raw.isnan(), raw.nanmean(0).nan_to_num())
    scaling = Scaling.of(filled, pooled=True)
    coder.centre, coder.scale = scaling.centre, scaling.scale.contiguous()
    data, variational = scaling.standardised(raw).float(), settings.kind == "variational"
    (_train_variational if variational else _train_denoising)(coder, data, settings.steps)

    # Either objective gives a corrupted example as narrow a code as a clean one. So the encoder
    # now learns the distribution of the clean example's code, by maximum likelihood.
    mean, log_variance = _encode(coder.encoder, data)
    spread = (log_variance / 2).exp() * variational
    codes = mean + spread * _normal_like(mean)
    coder.noise = _squared_error(coder.decoder(codes), data).sqrt().double()
    units = Scaling.of(codes.double())
    coder.code_centre, coder.code_scale = units.centre, units.scale

    def surprise(rows: Tensor) -> Tensor:
        guess, log_doubt = _encode(coder.encoder, _corrupt(data[rows]))
        squares = (guess - mean[rows]).square() + spread[rows].square()
        return (squares / log_doubt.exp() + log_doubt).mean()

    _descend(coder.encoder.parameters(), surprise, len(data), settings.steps)
    return coder.requires_grad_(False).eval()


def _train_variational(coder: Coder, data: Tensor, steps: int) -> None:
    """Maximise the evidence lower bound, with the decoder's noise at its best for each batch."""
    entries = float((~data.isnan()).sum()) / len(data)

    def loss(rows: Tensor) -> Tensor:
        mean, log_variance = _encode(coder.encoder, data[rows])
        codes = mean + (log_variance / 2).exp() * _normal_like(mean)
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1).mean()
        return entries * _squared_error(coder.decoder(codes), data[rows]).log() + divergence

    _descend(coder.parameters(), loss, len(data), steps)


def _train_denoising(coder: Coder, data: Tensor, steps: int) -> None:
    """Teach the outer layers to undo a corruption, then the inner ones, and then all together."""
    outer = nn.Sequential(coder.encoder[:2], coder.decoder[2:])
    up, down = coder.encoder[2:], coder.decoder[:2]

    def outer_loss(rows: Tensor) -> Tensor:
        return _squared_error(outer(_with_mask(_corrupt(data[rows]))), data[rows])

    _descend(outer.parameters(), outer_loss, len(data), steps // 4)
    hidden = coder.encoder[:2](_with_mask(data))

    def inner_loss(rows: Tensor) -> Tensor:
        kept = uniform(len(rows), hidden.shape[1]) > 0.25
        return _squared_error(down(up(hidden[rows] * kept).chunk(2, 1)[0]), hidden[rows])

    _descend([*up.parameters(), *down.parameters()], inner_loss, len(data), steps // 4)

    def whole_loss(rows: Tensor) -> Tensor:
        codes = _encode(coder.encoder, _corrupt(data[rows]))[0]
        return _squared_error(coder.decoder(codes), data[rows])

    _descend(coder.parameters(), whole_loss, len(data), steps - 2 * (steps // 4))


def _descend(
    parameters: Iterable[nn.Parameter], loss: Callable[[Tensor], Tensor], count: int, steps: int
) -> None:
    """Take Adam's steps on the `loss` of random rows among `count`, at a rate that falls to 0."""
    adam, waiting = torch.optim.Adam(parameters, _RATE, fused=True), list[Tensor]()
    with torch.enable_grad():
        for step in range(steps):
            waiting = waiting or list(permutation(count).chunk(max(1, count // _BATCH)))
            adam.param_groups[0]["lr"] = _RATE * min(1, 2 - 2 * step / steps)
            loss(waiting.pop()).backward()
            adam.step()
            adam.zero_grad()


def _corrupt(data: Tensor) -> Tensor:
    """Give some examples noise, some scattered gaps and some one long gap, of any strength."""
    noise, scattered, long = uniform(3, len(data), 1) * (uniform(3, len(data), 1) < 0.3)
    places = torch.arange(data.shape[1]) / data.shape[1] + uniform(len(data), 1)
    missing = (uniform(*data.shape) < scattered) | (places % 1 < long)
    noisy: Tensor = data + _MOST_NOISE * noise.float() * _normal_like(data)
    return noisy.masked_fill(missing, torch.nan)


def _encode(encoder: nn.Module, data: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the log-variance of the code of standardised data."""
    mean, log_variance = encoder(_with_mask(data)).chunk(2, 1)
    least, most = _LOG_VARIANCES
    return mean, least + (most - least) * (log_variance / 2 + 1).sigmoid()


def _with_mask(data: Tensor) -> Tensor:
    """Return data with zeros for the missing entries, beside a mark on each of those."""
    return torch.cat([data.nan_to_num(), data.isnan().to(data.dtype)], 1)


def _squared_error(guess: Tensor, data: Tensor) -> Tensor:
    """Return the mean squared error over the entries that are present."""
    present = ~data.isnan()
    errors = (guess - data.nan_to_num()) * present
    mean: Tensor = errors.square().sum() / present.sum()
    return mean + _LEAST_ERROR


def _normal_like(values: Tensor) -> Tensor:
    """Draw standard normal numbers of the same shape and dtype."""
    return normal(*values.shape, dtype=values.dtype)


def _perceptron(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    """Return a float32 network with one hidden layer."""
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs)).float()
