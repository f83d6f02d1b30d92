"""The linearised variance by brute force. Nothing here uses sublace."""

import copy
from contextlib import suppress
from inspect import signature

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from sweep.case import Case
from sweep.models import IGNORED

Chosen = list[tuple[str, int]]
"""Single weights, each as the name of its parameter and its flat index there."""

FEWEST, MOST_PARAMETERS = 32, 96
_STEP = 1e-3  # A smaller one would be lost in those parts of a model that stay in float32.
_NO_GRADIENT = RuntimeError, AssertionError


class Oracle:
    """A copy of the model, in float64 if it runs in that, and a few of its weights."""

    def __init__(self, case: Case) -> None:
        self._case = case
        try:
            self._copy(torch.float64)
        except Exception:
            self._copy(torch.float32)

    def _copy(self, dtype: torch.dtype) -> None:
        self.dtype, self._model = dtype, copy.deepcopy(self._case.model).to(dtype)
        self._model.requires_grad_(False)
        parameters = dict(self._model.named_parameters())
        self._weights = {name: parameters[name].requires_grad_() for name in self._case.weights}
        # In float64 the masks of a few models overflow.
        with torch.no_grad():
            theirs = self._case.model(**self._case.batch).logits.to(dtype)
            torch.testing.assert_close(self._logits(self._case.batch), theirs, rtol=1e-3, atol=1e-3)
        self.chosen = self._choose()

    def _choose(self) -> Chosen:
        """Take from each parameter the weights that move the logits most, so that each counts."""
        names = [name for name, weight in self._weights.items() if weight.numel()]
        logits = self._logits(self._case.batch)
        slopes = [self._weights[name] for name in names]  # The largest serve without a gradient.
        with suppress(*_NO_GRADIENT):
            slopes = _gradients(logits, slopes, torch.randn_like(logits))
        places = torch.linspace(0, len(names) - 1, min(len(names), MOST_PARAMETERS)).round().long()
        each = -(-FEWEST // len(names))
        return [
            (names[place], index)
            for place in places
            for index in sorted(slopes[place].flatten().abs().argsort()[-each:].tolist())
        ]

    def predict(self, targets: Tensor, prior_precision: float) -> tuple[Tensor, Tensor]:
        """Return the logits of the case's inputs and the diagonal of `J (GGN + prior)^-1 J^T`."""
        logits, jacobian = self._linearise(self._case.batch)
        observed = targets != IGNORED
        probs, jacobian = logits[observed].softmax(-1), jacobian[observed]
        hessian = probs.diag_embed() - probs[:, :, None] * probs[:, None]  # (label, class, class)
        ggn = (jacobian.mT @ hessian @ jacobian).sum(0)
        covariance = (ggn + prior_precision * torch.eye(len(ggn))).inverse()
        logits, jacobian = self._linearise(self._case.inputs)
        return logits, (jacobian @ covariance * jacobian).sum(-1)

    def _logits(self, inputs: dict[str, Tensor]) -> Tensor:
        inputs = {
            key: value.to(self.dtype) if value.is_floating_point() else value.clone()
            for key, value in inputs.items()
        }
        # With a cache, FSMT drops its causal mask. Its own loss is computed without one.
        takes_cache = "use_cache" in signature(self._model.forward).parameters
        with sdpa_kernel(SDPBackend.MATH):  # which can be differentiated twice
            return self._model(**inputs, **{"use_cache": False} if takes_cache else {}).logits

    def _linearise(self, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return the (..., class) logits and their (..., class, weight) Jacobian.

        The ways are tried in the order of their cost, since some models cannot be differentiated
        twice, and a few not even once in eval mode.
        """
        logits = self._logits(inputs)
        many = logits.numel() > len(self.chosen)
        for way in (self._by_columns, self._by_rows) if many else (self._by_rows,):
            with suppress(*_NO_GRADIENT):
                return logits.detach().double(), way(logits).double()
        return logits.detach().double(), self._by_differences(inputs).double()

    def _pull_back(self, logits: Tensor, vector: Tensor) -> list[Tensor]:
        """Return the entries of `J^T v`."""
        slopes = _gradients(logits, [self._weights[name] for name, _ in self.chosen], vector)
        pairs = zip(slopes, self.chosen, strict=True)
        return [slope.flatten()[index] for slope, (_, index) in pairs]

    def _by_columns(self, logits: Tensor) -> Tensor:
        """`J^T v` is linear in v, so the gradient of each of its entries is a column of J."""
        vector = torch.randn_like(logits).requires_grad_()
        entries = self._pull_back(logits, vector)
        jacobian = torch.stack([_gradients(entry, [vector], None)[0] for entry in entries], -1)
        again = vector.flatten() @ jacobian.flatten(0, -2)
        assert torch.allclose(again, torch.stack(entries).to(again), 1e-4, 1e-4)
        return jacobian

    def _by_rows(self, logits: Tensor) -> Tensor:
        units = torch.eye(logits.numel(), dtype=logits.dtype).view(-1, *logits.shape)
        rows = [torch.stack(self._pull_back(logits, unit)) for unit in units]
        return torch.stack(rows).view(*logits.shape, -1)

    @torch.no_grad()
    def _by_differences(self, inputs: dict[str, Tensor]) -> Tensor:
        columns = []
        for name, index in self.chosen:
            flat = self._weights[name].view(-1)
            value, sides = float(flat[index]), []
            for step in _STEP, -_STEP:
                flat[index] = value + step
                sides.append(self._logits(inputs))
            flat[index] = value
            columns.append((sides[0] - sides[1]) / (2 * _STEP))
        return torch.stack(columns, -1)


def flat_indices(model: nn.Module, names: list[str], chosen: Chosen) -> Tensor:
    """Return the places of the chosen weights among the flattened parameters with these names."""
    parameters, offsets, total = dict(model.named_parameters()), {}, 0
    for name in names:
        offsets[name], total = total, total + parameters[name].numel()
    return torch.tensor([offsets[name] + index for name, index in chosen])


def _gradients(output: Tensor, inputs: list[Tensor], vector: Tensor | None) -> list[Tensor]:
    """Return the gradient in each input, which is zero if the output does not depend on it."""
    if not output.requires_grad:
        return [torch.zeros_like(each) for each in inputs]
    twice = vector is not None and vector.requires_grad
    found = torch.autograd.grad(output, inputs, vector, True, twice, allow_unused=True)
    pairs = zip(found, inputs, strict=True)
    return [torch.zeros_like(each) if slope is None else slope for slope, each in pairs]
