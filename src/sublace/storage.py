"""A Laplace fit as the contents of a file."""

from dataclasses import asdict
from typing import Any

from torch import Tensor

from sublace import likelihoods, structures, subspaces
from sublace.curvature.record import Calibration, Fit, Record
from sublace.curvature.seeds import Curvature
from sublace.errors import SublaceError
from sublace.files import Contents, into, under
from sublace.fingerprint import Fingerprint, difference
from sublace.jacobians.engine import Linearisation
from sublace.likelihoods import Categorical, Gaussian, Likelihood
from sublace.network import Network
from sublace.prior import Prior
from sublace.runner import Runner
from sublace.subsets import Part, Subset


def encoded(fit: Fit, fingerprint: Fingerprint) -> Contents:
    structure, subset = fit.structure, fit.structure.subset
    network = fit.linearisation.runner.network
    tensors = into("structure", structure.tensors()) | into("subset", subset.tensors())
    header = {
        "method": "laplace",
        "structure": structure.name,
        "settings": structure.settings(),
        "subset": {
            "origin": subset.origin,
            "kind": subset.kind,
            "settings": subset.settings(),
            "parts": [
                {"name": part.name, "shape": part.shape, "offset": part.offset}
                for part in subset.support.parts
            ],
        },
        "prior": {"precisions": structure.prior.precisions, "distances": structure.prior.distances},
        "likelihood": _describe(fit.likelihood),
        "needs_forward": network.forward is not None,
        "record": asdict(fit.record),
        "calibration": asdict(fit.calibration),
        "fingerprint": fingerprint,
    }
    return header, tensors


def decoded(
    contents: Contents, network: Network, likelihood: str | Likelihood | None, source: object
) -> tuple[Fit, Fingerprint]:
    header, tensors = contents
    if header["method"] != "laplace":
        raise SublaceError(f"{source} holds a {header['method']}, which sublace.load cannot open.")
    if change := difference(header["fingerprint"], network.model):
        raise SublaceError(
            f"{source} was fitted to another model: {change}. Load it beside the same weights."
        )
    if header["needs_forward"] and network.forward is None:
        raise SublaceError(
            f"{source} was fitted with forward=, which a file cannot hold. Pass it to load too."
        )
    if network.forward is not None and not header["needs_forward"]:
        raise SublaceError(f"{source} was fitted without forward=. Leave it out of load too.")
    return _rebuild(header, tensors, network, likelihood), header["fingerprint"]


def _rebuild(
    header: dict[str, Any],
    tensors: dict[str, Tensor],
    network: Network,
    likelihood: str | Likelihood | None,
) -> Fit:
    subset = _subset(header["subset"], under("subset", tensors)).to(network.device)
    precisions, distances = header["prior"]["precisions"], header["prior"]["distances"]
    prior = Prior(tuple(precisions), tuple(subset.sizes), tuple(distances))
    own = {name: t.to(network.device) for name, t in under("structure", tensors).items()}
    structure = structures.BY_NAME[header["structure"]].restore(
        subset, prior, own, header.get("settings")
    )
    record = Record(**header["record"] | {"curvature": Curvature(**header["record"]["curvature"])})
    linearisation = Linearisation(Runner(network), subset)
    likelihood = _restore(header["likelihood"], likelihood)
    calibration = Calibration(**header.get("calibration", {}))
    return Fit(linearisation, likelihood, structure, record, calibration)


def _subset(saved: dict[str, Any], tensors: dict[str, Tensor]) -> Subset:
    kind = saved.get("kind", "weights")
    chosen = {} if kind == "eigenbasis" else tensors  # whose indices count rotated coordinates
    parts = tuple(
        Part(p["name"], tuple(p["shape"]), p["offset"], chosen.get(p["name"]))
        for p in saved["parts"]
    )
    support = Subset(parts, saved["origin"])
    return subspaces.KINDS[kind].restore(support, tensors, saved.get("settings"))


def _describe(likelihood: Likelihood) -> dict[str, Any]:
    names = {kind: name for name, kind in likelihoods.BY_NAME.items()}
    settings: dict[str, Any] = {}
    if isinstance(likelihood, Gaussian) and likelihood.noise is not None:
        settings = {"noise": likelihood.noise.tolist(), "dim": likelihood.dim}
    elif isinstance(likelihood, Categorical):
        settings = {"dim": likelihood.dim, "ignore_index": likelihood.ignore_index}
    if type(likelihood) in names:
        return {"name": names[type(likelihood)], "settings": settings}
    return {"name": "user", "class": type(likelihood).__name__, "settings": settings}


def _restore(saved: dict[str, Any], given: str | Likelihood | None) -> Likelihood:
    if saved["name"] != "user":
        restored = likelihoods.BY_NAME[saved["name"]](**saved["settings"])
        if given is None or _compatible(likelihoods.as_likelihood(given), restored):
            return restored
        raise SublaceError(
            f"The posterior was fitted with {restored!r}, not {given!r}. Leave likelihood= out."
        )
    if not isinstance(given, Likelihood) or type(given).__name__ != saved["class"]:
        raise SublaceError(
            f"The posterior was fitted with the likelihood {saved['class']}, which a file cannot "
            f"hold. Pass likelihood={saved['class']}(...) to load."
        )
    if isinstance(given, Gaussian):
        return given.with_settings(**vars(Gaussian(**saved["settings"])))
    return given.with_settings(**saved["settings"])


def _compatible(given: Likelihood, saved: Likelihood) -> bool:
    """Whether a fit that was given one could have ended with the other."""
    if isinstance(given, Gaussian) and given.noise is not None:
        return _describe(given) == _describe(saved)
    return isinstance(saved, type(given)) or (
        isinstance(given, Categorical) and isinstance(saved, likelihoods.Bernoulli)
    )
