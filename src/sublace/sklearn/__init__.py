"""The scikit-learn estimators, for when there is a table and no network yet."""

from sublace.sklearn.classifier import SubnetworkClassifier
from sublace.sklearn.regressor import SubnetworkRegressor

__all__ = ["SubnetworkClassifier", "SubnetworkRegressor"]
