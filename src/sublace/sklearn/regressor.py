"""Regression with error bars."""

from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from sublace.data.scaling import Floats, Scaling
from sublace.sklearn.base import SubnetworkEstimator
from sublace.sklearn.fitting import fit_values
from sublace.sklearn.folds import Rows, check_noise


class SubnetworkRegressor(MultiOutputMixin, RegressorMixin, SubnetworkEstimator):  # type: ignore[misc]
    """A scikit-learn regressor: small networks with a calibrated posterior.

    It trains a few kinds of perceptron on each of five folds. The rows that each fold held out
    weigh the kinds, and set a noise that depends on the inputs and has heavy tails if need be.
    A target that is never negative gets intervals that are not.
    Every prediction is in the target's units, and has a column for each that `y` had.

    Args:
        hidden_layer_sizes: The hidden layers' widths. `"auto"` grows with the number of rows.
        max_epochs: The most passes over the rows. `"auto"` allows up to 10,000 steps.
        learning_rate: Adam's rate, which one kind of network halves.
        weight_decay: An L2 penalty on the mean loss.
        validation_fraction: The share of the rows that each fold holds out, to stop the training
            and to calibrate. `"auto"` is a fifth, and at most about 2,000 rows.
        size: The number of the last layers' coordinates that have a full covariance in
            `posterior_`. Of the predictions, it affects only the novelty.
        random_state: A seed, a `RandomState`, or `None` for a fresh seed.
        verbose: Whether to show progress bars. `None` shows them only in a terminal or notebook.

    Examples:
        >>> import numpy as np
        >>> from sublace.sklearn import SubnetworkRegressor
        >>> X = np.random.default_rng(0).normal(size=(100, 2))
        >>> regressor = SubnetworkRegressor([4], max_epochs=5).fit(X, X.sum(axis=1))
        >>> mean, deviation = regressor.predict(X[:3], return_std=True)
        >>> mean.shape, deviation.shape
        ((3,), (3,))
    """

    target_scaling_: Scaling[Floats]
    """The targets' scaling: `target_scaling_.restored(outputs)` gives outputs in their units."""

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        noise: Any = None,
        groups: Any = None,
        time: Any = None,
    ) -> Self:
        """Train the networks, and calibrate each on the rows that it held out.

        Args:
            X: Dense numbers of the shape (row, feature).
            y: The targets, of the shape (row,) or (row, target).
            sample_weight: How many times each row counts in training and calibration.
            noise: The known standard deviation of each row's measurement, in the shape (row,) or
                that of `y`. The fit learns what scatter there is besides.
            groups: A label for each row, such as its patient. Whole groups are then held out, so
                the uncertainty is that for a new group.
            time: A number or a date for each row. Later rows are then held out, so the uncertainty
                is that for the future.

        Returns:
            This estimator, fitted.

        Raises:
            SublaceError: If a parameter is invalid.
            ValueError: If scikit-learn refuses the data, as it does missing values.
        """
        self.__dict__.pop("posterior_", None)
        X, y = validate_data(self, X, y, dtype=np.float64, multi_output=True, ensure_min_samples=2)
        y = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")
        rows = Rows.of(X, y, sample_weight, noise, groups, time)
        scaling = self.target_scaling_ = Scaling.of(rows.targets.reshape(-1, *y.shape[1:]))
        bars = None if rows.noise is None else rows.noise / scaling.scale
        rows = replace(rows, targets=scaling.standardised(rows.targets), noise=bars)
        zeros = scaling.standardised(np.zeros(rows.targets.shape[1]))
        self._fit(rows, False, partial(fit_values, zeros=zeros))
        return self

    def predict(self, X: Any, return_std: bool = False) -> Floats | tuple[Floats, Floats]:
        """Return the predictive mean of each row, and optionally its standard deviation.

        Args:
            X: Dense numbers of the shape (row, feature), with the features of the fit.
            return_std: Whether to return a new target's standard deviation too, noise included.

        Returns:
            The mean, or the mean and the standard deviation. Each has the shape
            (row,), or (row, target) if `y` had columns.
        """
        if not return_std:
            [mean] = self._predict_fields(X, lambda p: [p.mean], method="map")
            return self._restore_location(mean)
        mean, variance = self._predict_fields(X, lambda p: [p.mean, p.total])
        return self._restore_location(mean), self._restore_deviation(variance)

    def predict_interval(
        self, X: Any, level: float = 0.9, *, noise: Any = None
    ) -> tuple[Floats, Floats]:
        """Return the central interval that holds a new target with probability `level`.

        Args:
            X: Dense numbers of the shape (row, feature), with the features of the fit.
            level: A probability between 0 and 1.
            noise: The new rows' error bars, as for `fit`. Zero leaves the measurement's error out.
                By default each has the root mean square of the fit's.

        Returns:
            The lower and the upper ends, each in the shape of the mean.

        Raises:
            SublaceError: If `level` is not between 0 and 1.
        """
        if noise is not None:
            check_is_fitted(self)
            scale = self.target_scaling_.scale
            noise = check_noise(noise, (np.shape(X)[0], scale.size)) / scale
        lower, upper = self._predict_fields(X, lambda p: p.interval(level), noise=noise)
        return self._restore_location(lower), self._restore_location(upper)

    def predict_uncertainty(self, X: Any) -> tuple[Floats, Floats]:
        """Split the uncertainty into what more data would remove and the noise that would stay.

        Args:
            X: Dense numbers of the shape (row, feature), with the features of the fit.

        Returns:
            The epistemic and the aleatoric standard deviations, each in the shape of the mean.
            Their squares sum to the predictive variance.
        """
        epistemic, aleatoric = self._predict_fields(X, lambda p: [p.epistemic, p.aleatoric])
        return self._restore_deviation(epistemic), self._restore_deviation(aleatoric)

    def predict_epistemic(self, X: Any) -> Floats:
        """Return the standard deviation of the mean, which more data would shrink.

        Args:
            X: Dense numbers of the shape (row, feature), with the features of the fit.

        Returns:
            An array in the shape of the mean.
        """
        return self.predict_uncertainty(X)[0]

    def _restore_location(self, standardised: Floats) -> Floats:
        """Convert standardised means or interval ends to the targets' units and shape."""
        values, scaling = self._shape_like_targets(standardised), self.target_scaling_
        at_zero = values == scaling.standardised(np.zeros(1))  # which rounding would not restore
        return np.where(at_zero, 0.0, scaling.restored(values))

    def _restore_deviation(self, variance: Floats) -> Floats:
        """Convert standardised variances to standard deviations in the targets' units and shape."""
        return self.target_scaling_.scale * np.sqrt(self._shape_like_targets(variance))

    def _shape_like_targets(self, columns: Floats) -> Floats:
        """Drop the last axis of a (row, target) array if the fit's `y` was one-dimensional."""
        return columns.reshape(len(columns), *self.target_scaling_.scale.shape)
