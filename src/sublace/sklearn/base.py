"""What the two estimators share: their parameters, the fit, and prediction in chunks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor, nn

from sublace.base.errors import non_negative_integer, positive_number
from sublace.base.isolation import cpu_by_default
from sublace.base.progress import track_examples
from sublace.data.batch import Known
from sublace.data.scaling import Floats, Scaling
from sublace.posteriors.posterior import Posterior
from sublace.prediction.prediction import Prediction
from sublace.sklearn.fitting import fit_posterior
from sublace.sklearn.folds import Folds, Rows
from sublace.sklearn.networks import Committee
from sublace.sklearn.predictives import predict_calibrated
from sublace.sklearn.recipes import choose_recipes, plan_steps
from sublace.sklearn.training import Schedule

_ROWS_AT_ONCE = 4096

Fields = Callable[[Prediction], Sequence[Tensor]]
"""A function that picks from a prediction the tensors to keep."""


class SubnetworkEstimator(BaseEstimator):  # type: ignore[misc]
    """An estimator that trains small networks on overlapping folds, and joins them in a posterior.

    `SubnetworkRegressor` describes the parameters.
    """

    network_: nn.Module
    """The trained network, in float64 and in standardised units."""
    posterior_: Posterior
    """The network's `Posterior`, which also works in standardised units."""
    input_scaling_: Scaling[Floats]
    """The features' scaling: `input_scaling_.standardised(X)` gives the network's inputs."""

    def __init__(
        self,
        hidden_layer_sizes: Sequence[int] | int | str = "auto",
        *,
        max_epochs: int | str = "auto",
        learning_rate: float = 1e-2,
        weight_decay: float = 1e-4,
        validation_fraction: float | str = "auto",
        size: int = 100,
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool | None = False,
    ) -> None:
        self.hidden_layer_sizes = hidden_layer_sizes
        self.max_epochs = max_epochs
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.validation_fraction = validation_fraction
        self.size = size
        self.random_state = random_state
        self.verbose = verbose

    def predict_novelty(self, X: Any) -> Floats:
        """Return a score that ranks unfamiliar rows above familiar ones.

        Args:
            X: Dense numbers of the shape (row, feature), with the features of the fit.

        Returns:
            The `Prediction.novelty` of each row, with the shape (row,).
        """
        return self._predict_fields(X, lambda prediction: [prediction.novelty], method="auto")[0]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "posterior_")

    def _fit(self, rows: Rows, classes: bool, train: Callable[..., Committee]) -> None:
        """Standardise the inputs, deal the folds, train the network and fit its posterior.

        `train` takes the rows, and the keywords `folds`, `recipes`, `schedule` and `seed`.
        """
        size = non_negative_integer("size", self.size)  # before the training, which takes long
        random = np.random.RandomState() if self.random_state is None else self.random_state
        seed = int(check_random_state(random).randint(2**31 - 1))
        rate = positive_number("learning_rate", self.learning_rate)
        penalty = self.weight_decay and positive_number("weight_decay", self.weight_decay)
        schedule = Schedule(*plan_steps(len(rows), self.max_epochs), rate, penalty, self._bars)
        recipes = choose_recipes(self.hidden_layer_sizes, len(rows), classes)
        folds = Folds.of(rows, classes, self.validation_fraction, seed)
        with cpu_by_default(), torch.inference_mode(False), torch.enable_grad():
            self.input_scaling_ = Scaling.of(rows.inputs)
            rows = replace(rows, inputs=self.input_scaling_.standardised(rows.inputs))
            network = train(rows, folds=folds, recipes=recipes, schedule=schedule, seed=seed)
        self.network_ = network
        self.posterior_ = fit_posterior(network, rows, size, seed, self._bars)

    def _predict_fields(
        self, X: Any, fields: Fields, method: str | None = None, noise: Floats | None = None
    ) -> list[Floats]:
        """Check `X`, predict it, and return an array for each tensor in `fields`.

        A `method` goes to the posterior's `predict`. `noise` holds any standardised (row, target)
        error bars. The rows go in chunks, and only those tensors are kept, so memory stays bounded.
        """
        check_is_fitted(self)
        X = validate_data(self, X, dtype=[np.float64, np.float32], reset=False)
        starts, results = range(0, len(X), _ROWS_AT_ONCE), []
        chunks = (np.arange(start, min(start + _ROWS_AT_ONCE, len(X))) for start in starts)
        for rows in track_examples(chunks, "Predicting", len(X), self._bars):
            inputs = torch.from_numpy(self.input_scaling_.standardised(X[rows]))
            if method is None:
                prediction = predict_calibrated(self.posterior_, inputs)
            else:
                prediction = self.posterior_.predict(inputs, method=method, progress=False)
            known = Known(noise=None if noise is None else torch.from_numpy(noise[rows]))
            results.append(fields(prediction._given(known)))
        return [torch.cat(field).numpy() for field in zip(*results, strict=True)]

    @property
    def _bars(self) -> bool | None:
        """The `progress` argument that `verbose` stands for."""
        return None if self.verbose is None else bool(self.verbose)
