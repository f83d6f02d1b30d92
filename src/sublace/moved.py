"""The names that have moved since a release, so that its pickled estimators still open.

A pickle finds each class by its module and name. The former modules are registered here with those
classes in them, which also keeps a program working that imported a public class from one.
"""

import sys
from pkgutil import resolve_name
from types import ModuleType

_NAMESPACE = "types.SimpleNamespace"  # for the parts that `Posterior.__setstate__` rearranges

MOVED = {
    "beliefs.base.Pinned": "sublace.posteriors.base:FittedModel",
    "beliefs.laplace.LaplaceBelief": _NAMESPACE,
    "curvature.record.Calibration": _NAMESPACE,
    "curvature.record.Fit": _NAMESPACE,
    "curvature.record.Record": "sublace.structures.record:Record",
    "curvature.seeds.Curvature": "sublace.curvature.kinds:Curvature",
    "errors.SublaceError": "sublace:SublaceError",
    "jacobians.layout.Regular": "sublace.jacobians.tracing.layout:Regular",
    "jacobians.verification.Verifier": "sublace.jacobians.tracing.verification:Verifier",
    "likelihoods.classification.Bernoulli": "sublace:Bernoulli",
    "likelihoods.classification.Categorical": "sublace:Categorical",
    "likelihoods.regression.Gaussian": "sublace:Gaussian",
    "likelihoods.regression.Heteroscedastic": "sublace:Heteroscedastic",
    "metrics.evaluate": "sublace:evaluate",
    "network.Network": "sublace.model.network:Network",
    "posterior.Posterior": "sublace:Posterior",
    "posterior.load": "sublace:load",
    "predictive.prediction.Prediction": "sublace:Prediction",
    "probing.Traits": "sublace.model.probing:Traits",
    "runner.Footprint": "sublace.model.runner:Footprint",
    "runner.Runner": "sublace.model.runner:Runner",
    "sklearn.scaling.Scaling": "sublace.data.scaling:Scaling",
    "structures.block.Block": "sublace.subsets:Block",
    "subspaces.Eigenbasis": "sublace.subsets:Eigenbasis",
    "subspaces.Subspace": "sublace.subsets:Subspace",
}
"""For each former path under `sublace`, what takes its place."""


def register_moved_names() -> None:
    """Put each moved name back where a release had it, once the package is imported."""
    for former, present in MOVED.items():
        module, _, name = f"sublace.{former}".rpartition(".")
        setattr(sys.modules.setdefault(module, ModuleType(module)), name, resolve_name(present))
        parent, _, child = module.rpartition(".")
        if parent in sys.modules:  # so that `sublace.errors.SublaceError` is found too
            setattr(sys.modules[parent], child, sys.modules[module])
