"""scikit-learn estimators, for when there is a table and no network."""

from sublace.sklearn.classifier import SubnetworkClassifier
from sublace.sklearn.regressor import SubnetworkRegressor

__all__ = ["SubnetworkClassifier", "SubnetworkRegressor"]
