"""The exact covariance of the outputs, where only a last linear layer is random.

The outputs are then linear in the weights, and their covariance is a quadratic form in the layer's
input.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sublace.data.batch import Batch, tensor_leaves
from sublace.likelihoods import Likelihood
from sublace.model.outputs import COUPLED_OUTPUTS, Outputs
from sublace.model.runner import Runner
from sublace.prediction.head import spread_over_classes
from sublace.serving.module import Pass
from sublace.structures import Structure
from sublace.structures.diagonal import Diagonal
from sublace.structures.kronecker import Kfac

_MOST_ROOT_ENTRIES = 2**25


@dataclass(frozen=True, eq=False)
class LastLayer:
    """A Gaussian over the last layer's (output, feature) matrix, whose last column is the bias.

    It has either a dense `root`, or `variances` that are independent in two bases.
    """

    likelihood: Likelihood
    weight: str
    root: Tensor | None = None
    """A (feature, direction, output) square root of the covariance."""
    variances: Tensor | None = None
    """The (output direction, feature direction) variances."""
    left: Tensor | None = None
    right: Tensor | None = None
    """With `left`, the bases of the outputs and of the features. None is the identity."""

    @classmethod
    def find(
        cls, runner: Runner, batch: Batch, likelihood: Likelihood, structure: Structure
    ) -> Self | None:
        """Return a structure's Gaussian in this form, or None if it is over anything else."""
        subset, parameters = structure.subset, runner.network.parameters
        weight, *biases = sorted(subset.names, key=lambda name: -parameters[name].dim())
        if len(biases) > 1 or not _is_output_layer(runner, batch, likelihood, subset.names):
            return None
        zeros = {
            name: torch.zeros_like(parameters[name]).to(structure.like) for name in subset.names
        }

        def as_matrix(coordinates: Tensor) -> Tensor:
            values = subset.displaced(zeros, coordinates)
            bias = values[biases[0]] if biases else zeros[weight][:, 0]
            return torch.cat([values[weight], bias[:, None]], 1)

        if isinstance(structure, Diagonal) and subset.support is subset:
            return cls(likelihood, weight, variances=as_matrix(structure.variances()))
        if isinstance(structure, Kfac) and len(structure.layers) == 1:
            [block], [curvature] = structure.layers, structure.eigenvalues
            left, right = (
                None if basis is None else basis[0] for basis in (block.left, block.right)
            )
            variances = 1 / (curvature[0] + structure.prior.precisions[0])
            if not biases:
                right = torch.eye(block.shape[2]).to(variances) if right is None else right
                right = functional.pad(right, (0, 0, 0, 1))
            return cls(likelihood, weight, variances=variances, left=left, right=right)
        if structure.columns * zeros[weight].numel() > _MOST_ROOT_ENTRIES:
            return None
        columns = structure.apply_covariance_root(torch.eye(structure.columns).to(structure.like))
        return cls(likelihood, weight, torch.stack([as_matrix(each).T for each in columns], 1))

    def __call__(self, seen: Pass) -> Outputs:
        """Return the distribution of the outputs of one pass."""
        assert seen.head_input is not None
        mean, features = seen.output, seen.head_input.to(seen.output)
        features = features.reshape(mean.shape[0], -1, features.shape[-1])
        features = functional.pad(features, (0, 1), value=1)  # (example, position, feature)
        groups = self.likelihood.output_groups(mean).to(mean.device)
        if self.root is not None:
            root = self.root.to(mean)
            columns = (features @ root.flatten(1)).unflatten(2, root.shape[1:])
            return _from_columns(mean, groups, self._centre(columns, 3))
        assert self.variances is not None
        rotated = features if self.right is None else features @ self.right.to(mean)
        variances = rotated.square() @ self.variances.to(mean).T
        basis = self.left
        if basis is None and self.likelihood.shift_invariant and groups.shape[1] <= COUPLED_OUTPUTS:
            basis = torch.eye(groups.shape[1])
        basis = None if basis is None else self._centre(basis, 0).to(mean)
        if groups.shape[1] == variances.shape[2]:
            return spread_over_classes(mean, groups, basis, variances)
        variances = variances if basis is None else variances @ basis.square().T
        return Outputs(mean, variances.view_as(mean), groups)

    def _centre(self, factor: Tensor, axis: int) -> Tensor:
        """Remove what a softmax ignores, which may be so large that rounding hides the rest."""
        return factor - factor.mean(axis, True) if self.likelihood.shift_invariant else factor


def _from_columns(mean: Tensor, groups: Tensor, columns: Tensor) -> Outputs:
    """Return the outputs whose covariance has the (example, position, direction, output) root."""
    if groups.shape[1] == columns.shape[3] <= COUPLED_OUTPUTS:
        return Outputs.from_blocks(mean, groups, columns.mT @ columns)
    outputs = Outputs(mean, columns.square().sum(2).view_as(mean), groups)
    centred = columns - columns.mean(3, True)
    return replace(outputs, centred_var=centred.square().sum(2).view_as(mean))


def _is_output_layer(
    runner: Runner, batch: Batch, likelihood: Likelihood, names: list[str]
) -> bool:
    """Say whether the named parameters serve one linear layer alone, which gives the output."""
    with _Uses([runner.network.parameters[name] for name in names]) as uses:
        output = runner(batch)
    if len(uses.calls) != 1:
        return False
    function, places, result = uses.calls[0]
    groups = likelihood.output_groups(output)
    in_order = torch.equal(groups.flatten(), torch.arange(groups.numel()))
    whole = not likelihood.shift_invariant or groups.shape[1] == result.shape[-1]
    linear = function is functional.linear and places == [1, 2][: len(names)]
    return linear and in_order and whole and torch.equal(result.flatten(), output.flatten())


class _Uses(TorchFunctionMode):
    """Lists the calls that compute with some parameters: function, their places, and result."""

    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__()
        self._wanted = set(map(id, parameters))
        self.calls: list[tuple[Any, list[int], Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        tensors = tensor_leaves((args, kwargs))
        places = [place for place, tensor in enumerate(tensors) if id(tensor) in self._wanted]
        if places and isinstance(result, Tensor) and id(result) not in self._wanted:
            self.calls.append((func, places, result))
        return result
