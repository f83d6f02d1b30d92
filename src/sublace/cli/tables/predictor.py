"""The model of one target: the encoding of its columns, and the estimator that takes them."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch

from sublace.base.files import Contents
from sublace.cli.tables.column import Column, Floats, Mask
from sublace.cli.tables.donors import choose_donors, impute
from sublace.cli.tables.drift import Drift
from sublace.cli.tables.features import KINDS, Feature, encode_rows, fit_features
from sublace.cli.tables.planning import Plan
from sublace.cli.tables.target import TargetColumn
from sublace.prediction.prediction import Prediction, mix_predictions
from sublace.sklearn import SubnetworkClassifier, SubnetworkRegressor, state
from sublace.sklearn.predictives import predict_calibrated

_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class Predictor:
    """A fitted estimator of one target, with all that is needed to apply it to new rows."""

    target: TargetColumn
    features: list[Feature]
    estimator: state.Estimator
    donors: Floats | None
    """Encoded training rows, from which gaps are filled. The first release saved none."""
    drift: Drift | None

    @classmethod
    def fit(cls, plan: Plan, seed: int, verbose: bool) -> "Predictor":
        """Learn the encoding and the estimator from every row of the `plan`."""
        features = fit_features(plan)
        kind = SubnetworkClassifier if plan.target.classes else SubnetworkRegressor
        estimator = kind(random_state=seed, verbose=verbose)
        rows = encode_rows(features, plan.inputs)
        estimator.fit(rows, plan.values, **plan.design.arguments)
        donors = choose_donors(encode_rows(features, plan.inputs, gaps=True), seed)
        estimator.set_params(verbose=False)
        return cls(plan.target, features, estimator, donors, Drift.find(plan, features, rows))

    def predict_parts(
        self, columns: Sequence[Column], bars: Floats | None
    ) -> Iterator[tuple[Any, Prediction]]:
        """Yield the positions of some rows and their prediction, until each row has had one.

        There is one of the `columns` for each feature. `bars` are the rows' error bars, with NaN
        where there is none. The predictions are in the estimator's standardised units.
        """
        rows = encode_rows(self.features, columns, gaps=True)
        bars = np.full(len(rows), np.nan) if bars is None else bars
        incomplete, barred = np.isnan(rows).any(1), ~np.isnan(bars)
        for has_gaps, has_bars in product((False, True), repeat=2):
            alike: Mask = (incomplete == has_gaps) & (barred == has_bars)
            for start in range(0, alike.sum(), _ROWS_AT_ONCE):
                part = np.flatnonzero(alike)[start : start + _ROWS_AT_ONCE]
                result = self._predict_gaps(rows[part]) if has_gaps else self._predict(rows[part])
                if has_bars:
                    noise = bars[part, None] / self.estimator.target_scaling_.scale
                    result = result.given(noise=torch.from_numpy(noise))
                yield part, self.drift.widen(result, rows[part]) if self.drift else result

    def predict(self, columns: Sequence[Column], bars: Floats | None, level: float) -> pd.DataFrame:
        """Return the output table for the rows that `predict_parts` takes.

        For regression it has the mean, an interval of probability `level` and two standard
        deviations. For classification it has the likeliest class, each class's probability and the
        epistemic uncertainty.
        """
        parts = self.predict_parts(columns, bars)
        frames = [self.tabulate(result, level).set_axis(rows) for rows, result in parts]
        return pd.concat(frames).sort_index()

    def tabulate(self, result: Prediction, level: float) -> pd.DataFrame:
        """Return the output table of one prediction, in the target's units or with its classes."""
        if isinstance(self.estimator, SubnetworkClassifier):
            classes, probs = pd.Index(self.target.classes), result.probs.numpy()
            frame = pd.DataFrame(probs, columns=[f"probability_{name}" for name in classes])
            frame.insert(0, "prediction", classes[probs.argmax(1)])
            return frame.assign(epistemic=result.epistemic.numpy())
        scaling, (lower, upper) = self.estimator.target_scaling_, result.interval(level)
        places = {"prediction": result.mean, "lower": lower, "upper": upper}
        spreads = {"epistemic": result.epistemic.sqrt(), "aleatoric": result.aleatoric.sqrt()}
        return pd.DataFrame(
            {name: scaling.restored(each.numpy().ravel()) for name, each in places.items()}
            | {name: scaling.scale * each.numpy().ravel() for name, each in spreads.items()}
        )

    def encode(self) -> Contents:
        """Return the predictor as a JSON header and named tensors."""
        estimator, tensors = state.encode_estimator(self.estimator)
        kinds = {kind: name for name, kind in KINDS.items()}
        header = {
            "target": asdict(self.target),
            "features": [{"kind": kinds[type(each)], **asdict(each)} for each in self.features],
            "estimator": estimator,
            "drift": self.drift and asdict(self.drift),
        }
        donors = {} if self.donors is None else {"donors": torch.from_numpy(self.donors)}
        return header, tensors | donors

    @classmethod
    def decode(cls, header: dict[str, Any], tensors: dict[str, torch.Tensor]) -> "Predictor":
        """Rebuild a predictor from the header and the tensors of `encode`."""
        return cls(
            TargetColumn(**header["target"]),
            [KINDS[each.pop("kind")](**each) for each in header["features"]],
            state.decode_estimator(header["estimator"], tensors),
            tensors["donors"].numpy() if "donors" in tensors else None,
            Drift(**header["drift"]) if header.get("drift") else None,
        )

    def _predict(self, rows: Floats) -> Prediction:
        """Predict complete (row, input) rows, in one pass for all the fields of the output."""
        inputs = torch.from_numpy(self.estimator.input_scaling_.standardised(rows))
        return predict_calibrated(self.estimator.posterior_, inputs)

    def _predict_gaps(self, rows: Floats) -> Prediction:
        """Predict (row, input) rows that hold NaN, as a mixture over ways to fill them."""
        assert self.donors is not None  # since the features of a file without them leave no gaps
        fillings = impute(rows, self.donors, [feature.width for feature in self.features])
        return mix_predictions([self._predict(filled) for filled in fillings])
