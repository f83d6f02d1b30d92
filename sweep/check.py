"""Builds one type of model and says what sublace makes of it."""

import time
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import isclose
from typing import Any

import torch
from torch import Tensor, nn

import sublace
from sweep import adapters, models
from sweep.case import Case
from sweep.oracle import Oracle, flat_indices
from sweep.own_loss import own_loss

_ADAPTERS = [*adapters.TYPES, "lora+head", "prompt_tuning+head"]
TYPES = {kind: list(names) for kind, names in models.CLASS_NAMES.items()}
TYPES |= {"adapter": _ADAPTERS, "reloaded": _ADAPTERS}

WORKS, REFUSED, CRASHES = "works", "refused", "crashes"
WRONG, UNBUILT, UNCHECKED = "silently wrong", "does not build", "has no reference"
OUTCOMES = WORKS, REFUSED, CRASHES, WRONG, UNCHECKED, UNBUILT

# sublace gets the model in float32, as it would from a user.
NLL_TOLERANCE, VARIANCE_TOLERANCE = 1e-4, 1e-3
PRIOR_PRECISION = 1.0


@dataclass(frozen=True)
class Result:
    """What came of one type."""

    outcome: str
    reason: str = ""
    """One line, by which types are grouped."""
    details: str = ""
    """The numbers, the last frames of a traceback, and any warnings."""
    seconds: float = 0.0


def check(kind: str, name: str) -> Result:
    """Return the result for one type, whatever it raises."""
    start = time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = _check(kind, name)
    said = sorted({f"Warning: {each.message}" for each in caught})
    details = "\n".join([result.details, *said]).strip()
    return replace(result, details=details, seconds=round(time.perf_counter() - start, 2))


def _check(kind: str, name: str) -> Result:
    try:
        if kind in models.CLASS_NAMES:
            case = models.build(kind, name)
        else:
            case = adapters.build(name, reloaded=kind == "reloaded")
    except Exception as error:
        return _raised(UNBUILT, error)
    try:
        own, oracle = own_loss(case), Oracle(case)
        expected = oracle.predict(own.targets, PRIOR_PRECISION)
        assert expected[1].isfinite().all() and expected[1].any(), "The variance says nothing."
    except Exception as error:
        return _raised(UNCHECKED, error)
    try:
        indices = flat_indices(case.model, case.weights, oracle.chosen)
        findings = list(_compare(case, indices, own.nll, *expected))
    except sublace.SublaceError as error:
        return _raised(REFUSED, error)
    except Exception as error:
        return _raised(CRASHES, error)
    numbers = [f"The reference is in {oracle.dtype}. {own.note}", *(each[2] for each in findings)]
    faults = [fault for right, fault, _ in findings if not right]
    return Result(WRONG if faults else WORKS, " ".join(faults[:1]), "\n".join(numbers))


def _compare(
    case: Case, indices: Tensor, nll: float, logits: Tensor, variance: Tensor
) -> Iterator[tuple[bool, str, str]]:
    """Yield for each comparison whether it holds, what it means if not, and its numbers."""
    before = _state(case.model)
    names = sublace.prior(case.model, "categorical").subset.names
    parameters = dict(case.model.named_parameters())
    odd = set(names) ^ {name for name in case.weights if parameters[name].numel()}
    if odd:
        yield False, "The wrong weights are random.", f"{len(odd)} are odd, such as {min(odd)}."
        return

    options = {"structure": "full", "curvature": "ggn", "prior_precision": PRIOR_PRECISION}
    batch, inputs = _cloned(case.batch), _cloned(case.inputs)
    posterior = sublace.laplace(case.model, batch, "categorical", subset=indices, **options)
    ours = -sublace.evaluate(posterior, batch, method="map")["log_likelihood"]
    right = isclose(ours, nll, rel_tol=NLL_TOLERANCE)
    yield right, "The NLL is not the model's loss.", f"The NLL is {ours:.5f} for {nll:.5f}."

    prediction = posterior.predict(inputs, method="glm")
    window = _window(prediction.output_mean, logits)
    if window is None:
        shapes = f"Their shape is {prediction.output_mean.shape} for {logits.shape}."
        yield False, "The logits are not the model's.", shapes
    else:
        gaps = (prediction.output_var - variance[:, window]).abs()
        error = float((gaps / (variance[:, window] + 0.01 * variance.mean())).max())
        numbers = f"The variances, of mean {variance.mean():.2g}, are off by up to {error:.1e}."
        yield error < VARIANCE_TOLERANCE, "The variance is not the brute-force one.", numbers

    after = _state(case.model)
    changed = sorted(key for key in before | after if before.get(key) != after.get(key))
    yield not changed, "The model was changed.", f"Changed: {changed[:3]}." if changed else ""


def _window(ours: Tensor, logits: Tensor) -> slice | None:
    """Return the positions of `logits` that were predicted, as a prompt's own may be left out."""
    length = ours.shape[1]
    if length >= min(logits.shape[1], models.LENGTH - 1):
        for start in reversed(range(logits.shape[1] - length + 1)):
            part = logits[:, start : start + length]
            if part.shape == ours.shape and (part - ours).abs().max() <= 1e-3 * part.abs().max():
                return slice(start, start + length)
    return None


def _cloned(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: value.clone() for key, value in batch.items()}


def _state(model: nn.Module) -> dict[str, Any]:
    state: dict[str, Any] = {
        name: (type(module), module.training, len(module._forward_hooks))
        for name, module in model.named_modules()
    }
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        bits = tensor.detach().to_dense().flatten().contiguous().view(torch.uint8).numpy().tobytes()
        state[name] = tensor.dtype, tensor.requires_grad, tensor.grad is None, bits
    return state


def _raised(outcome: str, error: Exception) -> Result:
    message = " ".join(str(error).split())
    reason = message if outcome == REFUSED else f"{type(error).__name__}: {message}"
    return Result(outcome, reason, "".join(traceback.format_exception(error, limit=-6)))
