"""How a table model does on rows that it never saw."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.metrics import r2_score

from sublace import files
from sublace.metrics import evaluate
from sublace.sklearn import SubnetworkRegressor
from sublace.sklearn.state import Estimator
from sublace.tables.column import Floats


def scores(
    estimator: Estimator, rows: Floats, values: NDArray[Any], training_values: NDArray[Any]
) -> dict[str, str]:
    """Each beside what ignoring the columns would give, where that helps to judge it."""
    data = _standardised(estimator, rows, values)
    metrics = evaluate(estimator.posterior_, data, progress=False)
    if isinstance(estimator, SubnetworkRegressor):
        scale = float(estimator.target_scaling_.scale)
        constant = scale * float(data[1].square().mean().sqrt())
        lines = {
            "RMSE": f"{scale * metrics['rmse']:.4g} (the mean alone: {constant:.4g})",
            "R2": f"{r2_score(values, estimator.predict(rows)):.3f}",
            "90% interval coverage": f"{metrics['coverage']:.1%}",
            "log-likelihood": f"{metrics['log_likelihood'] - np.log(scale):.3f}",
        }
    else:
        constant = np.mean(values == np.bincount(training_values).argmax())
        lines = {
            "accuracy": f"{metrics['accuracy']:.1%} (the commonest class alone: {constant:.1%})",
            "log-likelihood": f"{metrics['log_likelihood']:.3f}",
        }
    return lines | {"calibration error": f"{metrics['calibration_error']:.3f}"}


def draw(estimator: Estimator, rows: Floats, values: NDArray[Any], path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import

    from sublace.plot import reliability

    inputs, targets = _standardised(estimator, rows, values)
    figure = Figure(figsize=(5, 5), layout="constrained")
    prediction = estimator.posterior_.predict(inputs, progress=False)
    axes = reliability(prediction, targets, ax=figure.subplots())
    axes.set_title(f"Calibration on {len(rows):,} held-out rows")
    with files.replacing(path) as draft:
        figure.savefig(draft, format=path.suffix[1:].lower(), dpi=150)


def _standardised(
    estimator: Estimator, rows: Floats, values: NDArray[Any]
) -> tuple[torch.Tensor, torch.Tensor]:
    if isinstance(estimator, SubnetworkRegressor):
        values = estimator.target_scaling_.standardised(values)[:, None]
    return torch.from_numpy(estimator.input_scaling_.standardised(rows)), torch.from_numpy(values)
