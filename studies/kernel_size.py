"""How near `structure="kernel"` comes to the exact posterior at each `size`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import sublace
from studies import data, pages


def train(model: nn.Module, rows: data.Labelled, loss: Callable[..., Tensor], decay: float) -> None:
    optimiser = torch.optim.Adam(model.parameters(), 3e-3, weight_decay=decay)
    for some in torch.randint(len(rows[0]), (3000, 128)):
        optimiser.zero_grad()
        loss(model(rows[0][some]), rows[1][some]).backward()
        optimiser.step()


def deviations(posterior: sublace.Posterior, inputs: Tensor) -> Tensor:
    """The root of each input's mean variance, of the centred logits if there are several."""
    covariance = posterior.predict(inputs, covariance="outputs").output_cov
    assert covariance is not None
    shared = covariance.mean((1, 2)) if covariance.shape[1] > 1 else 0
    return (covariance.diagonal(dim1=1, dim2=2).mean(1) - shared).sqrt()


def compare(
    model: nn.Module, rows: data.Labelled, likelihood: str, test: Tensor, sizes: Sequence[int]
) -> list[str]:
    exact = sublace.laplace(model, rows, likelihood, structure="full", prior_precision="evidence")

    def show(seen: data.Labelled, **options: Any) -> str:
        options["prior_precision"] = exact.prior_precision
        posterior = sublace.laplace(model, seen, exact.likelihood, **options)
        ratios = deviations(posterior, test) / deviations(exact, test)
        low, median, high = ratios.quantile(torch.tensor([0.05, 0.5, 0.95]))
        return f"{median:.2f} ({low:.2f} to {high:.2f})"

    few = rows[0][: sizes[-1]], rows[1][: sizes[-1]]
    kernels = [show(rows, structure="kernel", size=size) for size in sizes]
    return [*kernels, show(few, structure="kernel"), show(rows, structure="kfac")]


def report() -> None:
    torch.manual_seed(0)
    table = data.table("kin8nm")
    split = data.split(table, torch.arange(0, len(table), 10))
    hidden = nn.Linear(8, 50), nn.Tanh(), nn.Linear(50, 50), nn.Tanh()
    model = nn.Sequential(*hidden, nn.Linear(50, 1))
    train(model, split.train, functional.mse_loss, 1e-4)
    values = compare(model, split.train, "gaussian", split.test[0], [400, 1000, 2000])

    images, labels = data.images("mnist", "train")
    rows, test = (images[:3000], labels[:3000]), data.images("mnist", "t10k")[0][:500]
    shrink = nn.AvgPool2d(2), nn.Flatten()
    model = nn.Sequential(*shrink, nn.Linear(196, 16), nn.Tanh(), nn.Linear(16, 10))
    train(model, rows, functional.cross_entropy, 1e-3)
    classes = compare(model, rows, "categorical", test, [30, 100, 200])

    titles = [f"`size={a}` and `{b}`" for a, b in ((400, 30), (1000, 100), (2000, 200))]
    titles += ["Fitting only 2,000 and 200 examples", '`"kfac"`']
    columns = "Fit", "kin8nm: 7,372 examples, 3,051 weights", "MNIST: 3,000 examples, 3,322 weights"
    cells = zip(titles, values, classes, strict=True)
    pages.table("kernel", [dict(zip(columns, row, strict=True)) for row in cells], "choosing.md")
