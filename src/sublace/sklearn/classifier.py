"""Classification with calibrated probabilities."""

from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

from sublace.base.errors import SublaceError
from sublace.data.scaling import Floats
from sublace.sklearn.base import SubnetworkEstimator
from sublace.sklearn.fitting import fit_classes
from sublace.sklearn.folds import Rows


class SubnetworkClassifier(ClassifierMixin, SubnetworkEstimator):  # type: ignore[misc]
    """A scikit-learn classifier: small networks with a calibrated posterior.

    It trains a few kinds of perceptron on each of five folds. The rows that each fold held out
    weigh the kinds and set their temperature. The parameters are those of
    `SubnetworkRegressor`.

    Examples:
        >>> import numpy as np
        >>> from sublace.sklearn import SubnetworkClassifier
        >>> X = np.random.default_rng(0).normal(size=(100, 2))
        >>> y = np.where(X[:, 0] > 0, "right", "left")
        >>> classifier = SubnetworkClassifier([4], max_epochs=5).fit(X, y)
        >>> classifier.classes_.tolist()
        ['left', 'right']
        >>> classifier.predict_proba(X[:3]).shape
        (3, 2)
    """

    classes_: NDArray[Any]
    """The distinct labels, sorted."""

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, time: Any = None
    ) -> Self:
        """Train the networks, and calibrate each on the rows that it held out.

        Args:
            X: Dense numbers of the shape (row, feature).
            y: The label of each row.
            sample_weight: How many times each row counts in training and calibration.
            groups: A label for each row, such as its patient. Whole groups are then held out, so
                the uncertainty is that for a new group.
            time: A number or a date for each row. Later rows are then held out, so the uncertainty
                is that for the future.

        Returns:
            This estimator, fitted.

        Raises:
            SublaceError: If `y` holds only one class, or a parameter is invalid.
            ValueError: If scikit-learn refuses the data, as it does missing values.
        """
        self.__dict__.pop("posterior_", None)
        X, y = validate_data(self, X, y, dtype=np.float64, ensure_min_samples=2)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        rows = Rows.of(X, labels, sample_weight, None, groups, time)
        present, labels = np.unique(rows.targets[:, 0], return_inverse=True)  # with some weight
        self.classes_ = classes[present.astype(np.intp)]
        if len(self.classes_) == 1:
            raise SublaceError(
                f"y holds only one class, {self.classes_.item()!r}. Pass rows of at least two."
            )
        rows = replace(rows, targets=labels[:, None].astype(np.float64))
        self._fit(rows, True, partial(fit_classes, classes=len(present)))
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the most probable class of each row.

        Args:
            X: Dense numbers of the shape (row, feature), with the features of the fit.

        Returns:
            Labels from `classes_`, with the shape (row,).
        """
        [best] = self._predict_fields(X, lambda p: [p.probs.argmax(1)])
        return self.classes_[best.astype(np.intp)]

    def predict_proba(self, X: Any) -> Floats:
        """Return the posterior predictive probability of each class.

        Args:
            X: Dense numbers of the shape (row, feature), with the features of the fit.

        Returns:
            An array of the shape (row, class), in the order of `classes_`.
        """
        return self._predict_fields(X, lambda p: [p.probs])[0]

    def predict_log_proba(self, X: Any) -> Floats:
        """Return the log of each class's probability, finite even where that rounds to zero.

        Args:
            X: Dense numbers of the shape (row, feature), with the features of the fit.

        Returns:
            An array of the shape (row, class), in the order of `classes_`.
        """
        return self._predict_fields(X, lambda p: [p._predictive.log_probs])[0]

    def predict_epistemic(self, X: Any) -> Floats:
        """Return the uncertainty about each row's label that more data would remove.

        Args:
            X: Dense numbers of the shape (row, feature), with the features of the fit.

        Returns:
            The mutual information between the label and the member in nats, of the shape (row,).
        """
        return self._predict_fields(X, lambda p: [p.epistemic])[0]
