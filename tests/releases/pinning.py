"""Pins a release: writes its saved files, what they predict, and its public interface.

    PYTHONPATH=<the release's src> python tests/releases/pinning.py tests/releases/<commit>

A release's folder is written once, by that release, and is never regenerated. So this file uses
only public names.
"""

import inspect
import json
import pickle
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from torch import nn
from typer.main import get_command

import sublace
import sublace.plot
import sublace.sklearn
from sublace.cli import app


class Poisson(sublace.Likelihood):
    def distribution(self, output):
        return torch.distributions.Poisson(output.exp())


class OwnGaussian(sublace.Gaussian):
    pass


def wave(*shape):
    """Return values that are exact in binary, and so the same on every platform."""
    count = torch.Size(shape).numel()
    return ((torch.arange(count) * 7 % 17 - 8) / 8).double().reshape(shape)


def network(ending=None):
    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 4)).double()
    model.load_state_dict({name: wave(*value.shape) for name, value in model.state_dict().items()})
    return model.append(ending().double()) if ending else model


X, HELD_OUT, NEW = wave(12, 2), wave(12, 2) / 2 + 0.25, 2 * wave(3, 2)
TARGETS = {
    "categorical": network()(X).argmax(1).where(torch.arange(12) % 4 > 0, 1),
    "bernoulli": (wave(12, 4) > 0).double(),
    "gaussian": wave(12, 4),
    "heteroscedastic": wave(12, 2).flip(0),
    "Poisson": (4 * wave(12, 4)).abs().round(),
    "OwnGaussian": wave(12, 4),
}
OWN = {"Poisson": Poisson(), "OwnGaussian": OwnGaussian()}
ENDINGS = {"snapshots": lambda: nn.BatchNorm1d(4), "dropout": nn.Dropout}

# For each file: the method, the likelihood, and the other arguments.
POSTERIORS = {
    "full": ("laplace", "categorical", {"structure": "full", "validation": True}),
    "diag": ("laplace", "gaussian", {"structure": "diag", "validation": True}),
    "kfac": ("laplace", "bernoulli", {"structure": "kfac", "validation": True}),
    "ekfac": ("laplace", "heteroscedastic", {"structure": "ekfac", "validation": True}),
    "inf": ("laplace", "categorical", {"structure": "inf", "rank": 6}),
    "low_rank": ("laplace", "Poisson", {"structure": "low_rank", "rank": 4}),
    "implicit": ("laplace", "categorical", {"structure": "implicit", "rank": 8}),
    "last_layer": ("laplace", "OwnGaussian", {"subset": "last_layer"}),
    "remainder": ("subnetwork", "categorical", {"size": 5, "validation": True}),
    "eigenbasis": ("subnetwork", "gaussian", {"size": 5, "remainder": False}),
    "subspace": ("subnetwork", "categorical", {"size": 3, "rule": "optimal"}),
    "swag": ("swag", "gaussian", {"epochs": 4, "rank": 3}),
    "snapshots": ("snapshots", "categorical", {"cycles": 3, "epochs": 1, "batch_size": 6}),
    "variational": ("variational", "bernoulli", {"family": "low_rank", "rank": 2, "steps": 20}),
    "mcmc": ("mcmc", "gaussian", {"sampler": "metropolis", "chains": 2, "draws": 8, "warmup": 8}),
    "smc": ("smc", "categorical", {"particles": 16, "learn_others": True, "epochs": 2}),
    "prior": ("prior", "categorical", {}),
    "dropout": ("dropout", "gaussian", {"validation": True}),
    "ensemble": ("ensemble", "categorical", {}),
    "regression_ensemble": ("ensemble", "heteroscedastic", {}),
    "gaussian_process": ("gaussian_process", "gaussian", {"inducing": 4, "steps": 5}),
    "deep_kernel": ("gaussian_process", "categorical", {"inducing": 4, "steps": 5}),
}
ESTIMATORS = {
    f"{name}_{kind}": (estimator, size)
    for name, estimator in [
        ("regressor", sublace.sklearn.SubnetworkRegressor),
        ("classifier", sublace.sklearn.SubnetworkClassifier),
    ]
    for kind, size in [("full", 1000), ("remainder", 6)]
}
TABLE_TARGETS = ("price", "grade")


def model_of(name):
    return None if name == "gaussian_process" else network(ENDINGS.get(name))


def fit(name):
    method, likelihood, options = POSTERIORS[name]
    model, data = model_of(name), (X, TARGETS[likelihood])
    likelihood = OWN.get(likelihood, likelihood)
    validation = HELD_OUT, data[1]
    options = options | ({"validation": validation} if "validation" in options else {})
    if method == "gaussian_process":
        return sublace.gaussian_process(data, features=model, likelihood=likelihood, **options)
    if method == "ensemble":
        calibrated = sublace.laplace(model, data, likelihood, validation=validation)
        return sublace.ensemble([model, calibrated], likelihood)
    if method in ("prior", "dropout"):
        return getattr(sublace, method)(model, likelihood, **options)
    return getattr(sublace, method)(model, data, likelihood, **options)


def load(folder, name):
    likelihood = OWN.get(POSTERIORS[name][1])
    return sublace.load(folder / f"{name}.safetensors", model_of(name), likelihood=likelihood)


def answers(name, posterior):
    """Return what a posterior predicts, as lists of numbers by name."""
    method, likelihood, _ = POSTERIORS[name]
    targets = TARGETS[likelihood]
    classifies = likelihood in ("categorical", "bernoulli")
    calls = {"auto": {}}
    if method in ("laplace", "subnetwork", "ensemble"):
        calls |= {"map": {"method": "map"}, "mc": {"method": "mc", "samples": 8}}
    if classifies:
        calls |= {link: {"link": link} for link in ("probit", "mc", "bridge")}
    found = {}
    for call, options in calls.items():
        prediction = posterior.predict(NEW, **options)
        fields = ["output_mean", "output_var", "epistemic", "aleatoric", "total", "novelty"]
        values = {field: getattr(prediction, field) for field in fields}
        values["log_prob"] = prediction.log_prob(targets[: len(NEW)])
        if classifies:
            values["probs"] = prediction.probs
        else:
            values |= {"mean": prediction.mean, "interval": torch.stack(prediction.interval())}
        found |= {f"{call}.{field}": value.flatten().tolist() for field, value in values.items()}
    scores = sublace.evaluate(posterior, (HELD_OUT, targets))
    return found | {f"evaluate.{score}": [value] for score, value in scores.items()}


def table(rows=60):
    area, age = wave(rows, 2).T.numpy() + np.arange(rows) / 64
    side = np.where(np.arange(rows) % 3, "north", "south")
    price = 100 + 20 * area - 5 * age + 4 * (side == "south") + np.arange(rows) % 5
    grade = np.where(price > np.median(price), "high", np.where(age > 0.5, "low", "middle"))
    return pd.DataFrame({"area": area, "age": age, "side": side, "price": price, "grade": grade})


def estimator_answers(estimator):
    rows = table()[["area", "age"]][:3] * 1.5
    found = {"novelty": estimator.predict_novelty(rows)}
    found["epistemic"] = estimator.predict_epistemic(rows)
    found["inputs"] = estimator.input_scaling_.standardised(rows.to_numpy())
    if hasattr(estimator, "classes_"):
        found["probabilities"] = estimator.predict_proba(rows)
    else:
        found["moments"] = estimator.predict(rows, return_std=True)
        found["interval"] = estimator.predict_interval(rows)
    return {name: np.ravel(values).tolist() for name, values in found.items()}


def predict_table(folder, target, out):
    arguments = [folder / f"table_{target}.safetensors", folder / "table.csv", "--out", out]
    app(["predict", *map(str, arguments)], standalone_mode=False)


def interface():
    """Return the arguments of each public name, or None for one that is not called."""
    found = {}
    for module in (sublace, sublace.diagnostics, sublace.plot, sublace.sklearn):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = _arguments(value)
            for member in dir(value) if inspect.isclass(value) else ():
                if member in _MEMBERS.get(name, "").split() or (
                    module is sublace.sklearn and member.startswith(("fit", "predict", "score"))
                ):
                    found[f"{path}.{member}"] = _arguments(getattr(value, member))
    for name, command in get_command(app).commands.items():
        found[f"sublace {name}"] = [
            [" ".join(each.opts + each.secondary_opts), "FLAG", repr(each.default)]
            for each in command.params
        ]
    return found


_LIKELIHOOD = "distribution log_prob"
_MEMBERS = {
    "Subset": "names indices support lift gather",
    "Request": "model weights precisions kfac_variances squared_gradients",
    "Posterior": "subset core likelihood prior_precision diagnostics predict sample mean "
    "log_evidence to_arviz with_prior update penalty precision summary save",
    "Prediction": "output_mean output_var output_cov output_draws mean probs epistemic aleatoric "
    "total novelty log_prob sample interval",
    "SwagCollector": "collect posterior",
} | dict.fromkeys(
    ["Likelihood", "Gaussian", "Heteroscedastic", "Categorical", "Bernoulli"], _LIKELIHOOD
)
_ONLY_RETURNED = (sublace.Subset, sublace.Request, sublace.Posterior, sublace.Prediction)


def _arguments(value):
    if not callable(value) or value in (*_ONLY_RETURNED, sublace.SublaceError):
        return None
    parameters = inspect.signature(value).parameters.values()
    return [
        [p.name, p.kind.name, "" if p.default is p.empty else repr(p.default)] for p in parameters
    ]


def pin(folder):
    expected = {}
    for name in POSTERIORS:
        posterior = fit(name)
        posterior.save(folder / f"{name}.safetensors")
        expected[name] = answers(name, posterior)
    frame = table()
    for name, (kind, size) in ESTIMATORS.items():
        target = frame.price if name.startswith("regressor") else frame.grade
        estimator = kind([4], max_epochs=20, size=size).fit(frame[["area", "age"]], target)
        expected[name] = estimator_answers(estimator)  # first, so that its caches are pickled too
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(estimator))
    frame.to_csv(folder / "table.csv", index=False)
    for target, other in (TABLE_TARGETS, TABLE_TARGETS[::-1]):
        out = folder / f"table_{target}.safetensors"
        arguments = [folder / "table.csv", "--target", target, "--drop", other, "--out", out]
        # A narrow network keeps the file small.
        with patch.object(sublace.sklearn.SubnetworkRegressor.__init__, "__defaults__", ([4],)):
            app(["fit", *map(str, arguments)], standalone_mode=False)
        predict_table(folder, target, folder / f"table_{target}.csv")
    for name, contents in [("predictions", expected), ("interface", interface())]:
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in contents.items())
        (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    torch.set_num_threads(1)
    (folder := Path(sys.argv[1])).mkdir()
    pin(folder)
