"""A fitted table model, and its file."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import pandas as pd
import torch

from sublace import files
from sublace.errors import SublaceError
from sublace.predictive.prediction import Prediction
from sublace.sklearn import SubnetworkRegressor, state
from sublace.sklearn.scaling import Scaling
from sublace.tables.column import Column
from sublace.tables.features import KINDS, Feature, inputs
from sublace.tables.options import ReadOptions
from sublace.tables.target import Target

_METHOD = "table model"


@dataclass(frozen=True)
class Source:
    """How the training table was written."""

    suffix: str
    options: ReadOptions
    names: list[str]

    def options_for(self, path: Path) -> ReadOptions:
        """Another kind of file has a layout of its own, but the same missing values."""
        same = path.suffix.lower() == self.suffix
        return self.options if same else ReadOptions(missing=self.options.missing)


@dataclass(frozen=True)
class TableModel:
    source: Source
    target: Target
    features: list[Feature]
    estimator: state.Estimator

    def predict(self, columns: Sequence[Column], level: float) -> pd.DataFrame:
        """The output's columns, from a column for each feature."""
        rows = self.estimator.input_scaling_.standardised(inputs(self.features, columns))
        # Each of the estimator's own methods would be another pass through the posterior.
        result = self.estimator.posterior_.predict(torch.from_numpy(rows), progress=False)
        if isinstance(self.estimator, SubnetworkRegressor):
            return _with_intervals(result, self.estimator.target_scaling_, level)
        classes, probs = pd.Index(self.target.classes), result.probs.numpy()
        frame = pd.DataFrame(probs, columns=[f"probability_{name}" for name in classes])
        frame.insert(0, "prediction", classes[probs.argmax(1)])
        return frame.assign(epistemic=result.epistemic.numpy())

    def save(self, path: Path) -> None:
        estimator, tensors = state.encoded(self.estimator)
        kinds = {kind: name for name, kind in KINDS.items()}
        header = {
            "method": _METHOD,
            "source": asdict(self.source),
            "target": asdict(self.target),
            "features": [{"kind": kinds[type(each)], **asdict(each)} for each in self.features],
            "estimator": estimator,
        }
        files.write(path, header, tensors)

    @classmethod
    def load(cls, path: Path) -> "TableModel":
        with files.opened(path) as (header, tensors):
            if header["method"] != _METHOD:
                raise SublaceError(
                    f"{path} holds a {header['method']}, not a {_METHOD}. Pass a file that "
                    "`sublace fit` wrote."
                )
            source, flags = header["source"], header["source"]["options"]
            options = ReadOptions(**flags | {"missing": tuple(flags["missing"])})
            return cls(
                Source(source["suffix"], options, source["names"]),
                Target(**header["target"]),
                [KINDS[each.pop("kind")](**each) for each in header["features"]],
                state.decoded(header["estimator"], tensors),
            )


def _with_intervals(result: Prediction, scaling: Scaling, level: float) -> pd.DataFrame:
    lower, upper = result.interval(level)
    places = {"prediction": result.mean, "lower": lower, "upper": upper}
    variances = {"epistemic": result.epistemic, "aleatoric": result.aleatoric}
    return pd.DataFrame(
        {name: scaling.restored(each.numpy().ravel()) for name, each in places.items()}
        | {name: scaling.scale * each.sqrt().numpy().ravel() for name, each in variances.items()}
    )
