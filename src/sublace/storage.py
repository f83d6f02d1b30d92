"""The file format: one safetensors file, described in docs/file-format.md."""

import hashlib
import json
import operator
import os
import uuid
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from sublace import likelihoods, structures, subspaces
from sublace.curvature.record import Calibration, Fit, Record
from sublace.curvature.seeds import Curvature
from sublace.errors import SublaceError
from sublace.fingerprint import Fingerprint, checksum, difference
from sublace.jacobians.engine import Linearisation
from sublace.likelihoods import Categorical, Gaussian, Likelihood
from sublace.network import Network
from sublace.prior import Prior
from sublace.runner import Runner
from sublace.subsets import Part, Subset

FORMAT = 1


def write(path: str | os.PathLike[str], fit: Fit, fingerprint: Fingerprint) -> None:
    structure, subset = fit.structure, fit.structure.subset
    network = fit.linearisation.runner.network
    tensors = {f"structure/{name}": tensor for name, tensor in structure.tensors().items()}
    tensors |= {f"subset/{name}": tensor for name, tensor in subset.tensors().items()}
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    header = {
        "format": FORMAT,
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
        "checksums": {name: checksum(tensor) for name, tensor in tensors.items()},
    }
    text = json.dumps(header, default=operator.index)
    target = Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.touch()
        mode = (target if target.exists() else draft).stat().st_mode  # save_file makes it private
        save_file(tensors, draft, {"sublace": text, "sha256": _digest(text)})
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        os.replace(draft, target)
    except (OSError, SafetensorError) as error:
        raise SublaceError(f"Cannot save to {path}: {error}. Nothing was changed.") from error
    finally:
        draft.unlink(missing_ok=True)


def read(
    path: str | os.PathLike[str], network: Network, likelihood: str | Likelihood | None
) -> tuple[Fit, Fingerprint]:
    try:
        header, tensors = _open(path)
        if change := difference(header["fingerprint"], network.model):
            raise SublaceError(
                f"{path} was fitted to another model: {change}. Load it beside the same weights."
            )
        if header["needs_forward"] and network.forward is None:
            raise SublaceError(
                f"{path} was fitted with forward=, which a file cannot hold. Pass it to load too."
            )
        if network.forward is not None and not header["needs_forward"]:
            raise SublaceError(f"{path} was fitted without forward=. Leave it out of load too.")
        return _rebuild(header, tensors, network, likelihood), header["fingerprint"]
    except OSError as error:
        raise SublaceError(f"Cannot read {path}: {error}") from error
    except (SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise SublaceError(
            f"{path} is truncated, damaged or not a saved posterior ({error!r}). Save it again."
        ) from error


def _open(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
        header = json.loads(metadata["sublace"])
        if header["format"] > FORMAT:
            raise SublaceError(
                f"{path} has the newer format version {header['format']}, and this release reads "
                f"up to {FORMAT}. Upgrade sublace."
            )
        if _digest(metadata["sublace"]) != metadata["sha256"]:
            raise SublaceError(f"{path} is damaged: its header fails its checksum. Save it again.")
        # Cloned out of the mapped file, which may be overwritten and is not aligned for BLAS.
        tensors = {name: file.get_tensor(name).clone() for name in header["checksums"]}
    for name, tensor in tensors.items():
        if checksum(tensor) != header["checksums"][name]:
            raise SublaceError(f"{path} is damaged: {name!r} fails its checksum. Save it again.")
    return header, tensors


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _rebuild(
    header: dict[str, Any],
    tensors: dict[str, Tensor],
    network: Network,
    likelihood: str | Likelihood | None,
) -> Fit:
    subset = _subset(header["subset"], _under("subset/", tensors)).to(network.device)
    precisions, distances = header["prior"]["precisions"], header["prior"]["distances"]
    prior = Prior(tuple(precisions), tuple(subset.sizes), tuple(distances))
    own = {name: t.to(network.device) for name, t in _under("structure/", tensors).items()}
    structure = structures.BY_NAME[header["structure"]].restore(
        subset, prior, own, header.get("settings")
    )
    record = Record(**header["record"] | {"curvature": Curvature(**header["record"]["curvature"])})
    linearisation = Linearisation(Runner(network), subset)
    likelihood = _restore(header["likelihood"], likelihood)
    calibration = Calibration(**header.get("calibration", {}))
    return Fit(linearisation, likelihood, structure, record, calibration)


def _under(folder: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(folder): t for name, t in tensors.items() if name.startswith(folder)}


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
