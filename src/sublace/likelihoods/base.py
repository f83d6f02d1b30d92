"""The base class of likelihoods, which derives all that the library needs from a log-density."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from sublace.base.errors import SublaceError, positive_number
from sublace.base.randomness import own_draws, seeded
from sublace.data.batch import Batch, Known
from sublace.likelihoods import shapes
from sublace.likelihoods.predictive import Predictive
from sublace.likelihoods.residuals import NoiseSums
from sublace.likelihoods.values import DrawMixture
from sublace.model.outputs import COUPLED_OUTPUTS, Outputs

LIKELIHOODS: dict[str, type[Likelihood]] = {}
"""The built-in likelihoods, by the name that stands for each in a call and in a file."""


class Likelihood:
    """The density p(target | output) of a target given the network's output.

    For a likelihood of your own, subclass this. Define `distribution`, or only `log_prob`, which is
    enough to fit and to score targets but not for moments, samples or intervals. Every other member
    has a default that follows from those. Define `cdf` for exact intervals where torch's
    distribution has none. To have a noise level tuned on validation data, read it from
    `noise_scale` and set `tunable = "noise"`.

    Examples:
        >>> import torch, sublace
        >>> class Waiting(sublace.Likelihood):
        ...     def distribution(self, output):
        ...         return torch.distributions.Exponential(output.exp())
        >>> x, times = torch.randn(20, 2), torch.ones(20, 1)
        >>> posterior = sublace.laplace(torch.nn.Linear(2, 1), (x, times), Waiting())
        >>> posterior.predict(x[:3]).mean.shape
        torch.Size([3, 1])
    """

    tunable: str | None = None
    """What validation data may scale: `"noise"`, `"predicted noise"`, `"logits"` or nothing.

    A `"noise"` belongs to the likelihood, and the curvature falls with its square. The other two
    are in the outputs, where `scale_outputs` applies the scale at each prediction.
    """
    conjugate: bool = False
    """Whether the log-density is exactly quadratic in the outputs."""
    noise_scale: float = 1.0
    """The level of the noise, which is tuned and saved where `tunable` is `"noise"`."""
    shift_invariant: ClassVar[bool] = False
    """Whether adding one number to all the outputs of a group changes nothing, as in a softmax."""
    allows_infinite_outputs: ClassVar[bool] = True
    """Whether an output may be minus infinity, as the logit of a masked class is."""
    output_forms: tuple[str, ...] = ()
    """What else a model may return for it: a "softmax", a "sigmoid", or a mean and a "variance".

    With "pairs", the model gives a reward for each side of a pair of inputs.
    """
    counts: ClassVar[bool] = False
    """Whether the targets are whole numbers from zero up."""
    noise_first: ClassVar[bool] = False
    """Whether an unknown noise must be estimated before any curvature is taken."""
    noise_scales_curvature: ClassVar[bool] = True
    """Whether the curvature is proportional to a power of a tunable `"noise"`."""
    temperature: float = 1.0
    """A fit raises the likelihood to the power of one over this."""
    in_target_units: ClassVar[bool] = False
    """Whether each output estimates a target directly, and so has the target's units."""

    def __init_subclass__(cls, name: str | None = None, **others: Any) -> None:
        """Register a class that is declared as `class Poisson(Likelihood, name="poisson")`."""
        super().__init_subclass__(**others)
        if name is not None:
            LIKELIHOODS[name] = cls

    def distribution(self, output: Tensor) -> Distribution:
        """Return the distribution of the targets, given the network's (example, ...) output."""
        raise SublaceError(
            f"{type(self).__name__} does not define distribution(output), which predictive "
            "moments, samples and the Monte Carlo Fisher need. Add that method."
        )

    def log_prob(self, output: Tensor, target: Tensor) -> Tensor:
        """Return the (example,) log-densities of the targets, given the network's output."""
        return shapes.sum_per_example(self.distribution(output).log_prob(target))

    def cdf(self, output: Tensor, value: Tensor) -> Tensor:
        """Return the probability that each target is at most `value`, given the outputs."""
        cumulative: Tensor = self.distribution(output).cdf(value)
        return cumulative

    def mean_and_variance(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance of the targets, given the outputs."""
        distribution = self.distribution(output)
        return distribution.mean, distribution.variance

    # Settings, targets and outputs

    def __repr__(self) -> str:
        tempered = "" if self.temperature == 1 else f".tempered({self.temperature:g})"
        return self._describe() + tempered

    def _describe(self) -> str:
        """Return the call that makes this likelihood, apart from its temperature."""
        return type(self).__name__

    def tempered(self, temperature: float) -> Self:
        """Return a copy that a fit raises to the power `1 / temperature` (Wenzel et al. 2020).

        Above 1, the data count for less and the posterior is wider. The noise of a prediction
        stays as it is.

        Args:
            temperature: A positive number.

        Returns:
            The tempered likelihood, which any method takes.
        """
        return self.with_settings(temperature=positive_number("temperature", temperature))

    def given(self, known: Known) -> Self:
        """Return the likelihood of some examples whose error bars or exposures are `known`.

        Its methods take those examples' outputs, or several copies of them one after another.
        """
        if known.noise is None and known.exposure is None:
            return self
        field, takers = (
            ("noise", '"gaussian" or "student_t"')
            if known.noise is not None
            else ("exposure", '"poisson" or "negative_binomial"')
        )
        raise SublaceError(f"{self!r} takes no {field} for each example. Use {takers}.")

    def with_typical_noise(self, noise: Tensor) -> Self:
        """Return the likelihood with any open noise set to the data's typical error bars.

        `noise` is their root mean square, for all the columns or for each.
        """
        return self

    def weigh_labels(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return checked targets as the training loss reads them, and the weight of each.

        Those differ under label smoothing or class weights. Any weights have the output's shape.
        """
        return target, None

    def weighted_log_prob(self, output: Tensor, target: Tensor, weights: Tensor) -> Tensor:
        """Return the (example,) log-densities under the weights from `weigh_labels`."""
        raise NotImplementedError

    @property
    def of_single_inputs(self) -> Likelihood | None:
        """The likelihood under which `predict` scores single inputs, if a fit takes pairs."""
        return None

    def with_settings(self, **settings: Any) -> Self:
        """Return a copy with these attributes replaced, without calling its constructor."""
        changed = copy.copy(self)
        vars(changed).update(settings)
        return changed

    def infer_settings(self, output: Tensor, batch: Batch) -> Likelihood:
        """Return the likelihood with open settings, such as a class axis, read off a batch.

        `output` is the network's output for `batch`. The result may be of another class, as when a
        single logit turns a `Categorical` into a `Bernoulli`.
        """
        return self

    def check_targets(self, output: Tensor, batch: Batch) -> Tensor:
        """Check the batch's targets, and return them in the shape that the other methods take.

        Raises:
            SublaceError: If a target is not finite, or does not fit the network's `output`.
        """
        target = shapes.finite_targets(output, batch)
        if type(self).distribution is not Likelihood.distribution:
            distribution = self.distribution(output)
            shape = distribution.batch_shape + distribution.event_shape
            return shapes.reshape_targets(target, shape, batch)
        alike = shapes.squeeze_shape(target.shape) == shapes.squeeze_shape(output.shape)
        return target.reshape(output.shape) if alike else target

    def count_observations(self, target: Tensor) -> int:
        """Count the observed targets. A mean log-likelihood divides by this."""
        return len(target)

    def ignored_mask(self, target: Tensor) -> Tensor | None:
        """Return a boolean (example, position) mask of ignored targets, or None if none can be."""
        return None

    def output_groups(self, output: Tensor) -> Tensor:
        """Return (group, member) indices that group an example's flattened outputs.

        A prediction needs the covariance only within each group, such as a pixel's classes. By
        default a few outputs form one group, and many outputs have a group each.
        """
        count = output[0].numel()
        return torch.arange(count).view((1, -1) if count <= COUPLED_OUTPUTS else (-1, 1))

    def output_units(self, output: Tensor) -> Tensor:
        """Return (1, output or 1) variances that put the outputs' own on a common scale."""
        return output.new_ones(1, 1)

    def identify(self, output: Tensor) -> Tensor:
        """Return the outputs in a form that differs only where the targets' distribution does."""
        return output

    def output_confidence(self, output: Tensor) -> Tensor | None:
        """Return how sure the outputs alone are at each (example, position), or None.

        Logits express a confidence, which the novelty score uses. Other outputs do not.
        """
        return None

    def class_scores(self, output: Tensor) -> Tensor:
        """Return the (example, *position, class) log-probabilities, if the targets are labels."""
        raise NotImplementedError

    def one_label(self, output: Tensor, batch: Batch) -> Tensor | None:
        """Return the (example, class) truth if each example has a single label, or else None."""
        return None

    def column_axis(self, output: Tensor) -> int:
        """Return the axis along which the outputs are different quantities, such as channels."""
        return output.dim() - 1

    def by_column(self, values: Tensor) -> Tensor:
        """Rearrange values shaped like the outputs or the targets as (observation, column)."""
        if values.dim() == 1:
            return values[:, None]
        return values.movedim(self.column_axis(values), -1).flatten(0, -2)

    def spread_columns(self, levels: Tensor, like: Tensor) -> Tensor:
        """Repeat a level for each column into the shape of `like`, or their mean if they differ."""
        axis = self.column_axis(like)
        levels = levels if axis and like.shape[axis] == len(levels) else levels.mean(0, True)
        return levels.to(like).view(-1, *[1] * (like.dim() - 1 - axis)).expand_as(like)

    # Predictions

    def predictive_kind(self, sampled: bool) -> type[Predictive]:
        """Return the `Predictive` class for outputs that are `sampled`, or else Gaussian."""
        return DrawMixture

    def bound_noise(self, outputs: Outputs, most: Tensor) -> Outputs:
        """Return the outputs with any noise that they predict held near a variance of `most`."""
        return outputs

    def departs(self, trained: Tensor, sampled: Tensor) -> Tensor:
        """Mark where (draw, example, *output) sampled outputs are centred away from the trained.

        A network that is linear in its weights gives draws whose mean is off only by chance.
        """
        chance: Tensor = sampled.std(0) * (0.5 + 3 / len(sampled) ** 0.5)
        return (sampled.mean(0) - trained).abs() > chance + 1e-4 * trained.abs()

    def as_outputs(self, target: Tensor) -> Tensor | None:
        """Return outputs that would about give these targets, if there are such."""
        return target if self.in_target_units else None

    def best_constant(self, output: Tensor, target: Tensor) -> Tensor:
        """Return, in the shape of `output`, about the best that ignores the inputs."""
        return (target if self.in_target_units else output).mean(0).expand_as(output)

    def admits(self, other: Likelihood) -> bool:
        """Say whether an ensemble with this likelihood may have a member with the `other`."""
        return isinstance(other, type(self))

    # Tuning

    def scale_noise(self, factor: float) -> Self:
        """Return a copy whose own noise is `factor` times as wide."""
        return self.with_settings(noise_scale=self.noise_scale * factor)

    @property
    def holds_noise(self) -> bool:
        """Whether it has a noise of its own that `scale_noise` changes, tunable or not."""
        return self.tunable == "noise"

    def scale_outputs(self, output: Tensor, factor: float) -> Tensor:
        """Return outputs whose logits, or whose predicted noise, are multiplied by `factor`."""
        raise NotImplementedError

    @property
    def needs_noise(self) -> bool:
        """Whether the likelihood has a noise, one level a column, still to be estimated."""
        return False

    def count_noise_levels(self, output: Tensor) -> int:
        """Count the noise levels that would be estimated for outputs of this shape."""
        return 1

    def start_residuals(self) -> NoiseSums | None:
        """Return an empty sum of residuals to estimate the noise from, or None if it has none."""
        return None

    @property
    def portable(self) -> bool:
        """Whether it works in any dtype and on any device. A user's may hold tensors of its own."""
        return type(self).__module__.startswith("sublace.")

    # Files

    def saved_settings(self) -> dict[str, Any]:
        """Return the settings that a file must hold of this likelihood, as JSON values."""
        return {"noise_scale": float(self.noise_scale)} if self.tunable == "noise" else {}

    def with_saved(self, settings: dict[str, Any]) -> Self:
        """Return a copy with the `settings` that `saved_settings` wrote to a file."""
        return self.with_settings(**settings)

    def could_become(self, fitted: Likelihood) -> bool:
        """Say whether a fit that was given this likelihood could have ended with `fitted`."""
        return isinstance(fitted, type(self))

    # Gaussian processes

    def latent_shape(self, batch: Batch) -> tuple[int, ...]:
        """Return the shape of the outputs that a Gaussian process needs for these targets."""
        raise SublaceError(
            f"A Gaussian process cannot take the likelihood {self!r}. Use one with an output "
            'for each target or class, such as "gaussian" or "categorical".'
        )

    # Curvature

    def score(self, output: Tensor, target: Tensor) -> Tensor:
        """Return the gradient of the log-density with respect to `output`, in its shape."""
        with torch.enable_grad():
            output = output.detach().requires_grad_()
            return torch.autograd.grad(self.log_prob(output, target).sum(), output)[0]

    def hessian_rank(self, output: Tensor) -> int:
        """Count the backward passes that one example's exact curvature takes."""
        return output[0].numel()

    def hessian_root(self, output: Tensor, target: Tensor, passes: int) -> Iterator[Tensor]:
        """Yield a square root of the Hessian of `-log_prob` with respect to the output.

        Each block has the shape (pass, example, *output), with at most `passes` passes. For each
        example, the sum of v v^T over the vectors v of all blocks is its Hessian. This default
        differentiates `log_prob` twice, and drops any negative eigenvalues with a warning.
        """
        with torch.enable_grad():
            flat = output.detach().flatten().view(len(output), -1).requires_grad_()
            loss = -self.log_prob(flat.view(output.shape), target).sum()
            # Adding zero keeps a graph where the density is linear in an output.
            slope = torch.autograd.grad(loss, flat, create_graph=True)[0] + 0 * flat
            rows = [torch.autograd.grad(s, flat, retain_graph=True)[0] for s in slope.sum(0)]
        hessian = torch.stack(rows, dim=1).double()
        if not hessian.isfinite().all():
            raise SublaceError(f"The Hessian of {self!r} is not finite. Check its log_prob.")
        values, vectors = torch.linalg.eigh(hessian)
        if (values < -(torch.finfo(output.dtype).eps ** 0.5) * values.abs().max()).any():
            warnings.warn(
                f"{self!r} is not log-concave in the outputs, so the negative part of its Hessian "
                'is dropped. curvature="mc_fisher" avoids this.',
                stacklevel=1,
            )
        root = (vectors * values.clamp(min=0).sqrt()[:, None]).permute(2, 0, 1)
        yield from root.reshape(-1, *output.shape).to(output.dtype).split(passes)

    def simulate(
        self, output: Tensor, target: Tensor, count: int, random: np.random.Generator
    ) -> Tensor:
        """Draw `count` targets for each output from the likelihood, as (draw, example, ...).

        Positions that are ignored in `target` are ignored in the draws too. `random` is consumed
        example by example, so that the size of a chunk has no effect.
        """
        draws = []
        for row in output.split(1):
            with seeded(int(random.integers(2**62))), own_draws():
                draws.append(self.distribution(row).sample((count,)))
        return torch.cat(draws, dim=1)
