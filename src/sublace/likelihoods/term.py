"""One batch's term in the log-likelihood that a fit rests on."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from sublace.base.transfers import send
from sublace.data.batch import Batch, Known
from sublace.likelihoods.base import Likelihood
from sublace.likelihoods.shapes import for_each_output, repeat_rows, sum_per_example


@dataclass(frozen=True, eq=False)
class Term:
    """Some targets as a fit counts them: with their weights, error bars and exposures."""

    likelihood: Likelihood
    """The likelihood, given any error bars or exposures of these examples."""
    target: Tensor
    """The checked targets, after any label smoothing."""
    weight: Tensor | None
    """The (example,) powers of the examples' likelihoods, which include the temperature."""
    label_weights: Tensor | None
    """The weights that each label has from its class, in the shape of the outputs."""

    @classmethod
    def of(cls, likelihood: Likelihood, output: Tensor, batch: Batch) -> Self:
        """Check a batch's targets against the network's `output` for it."""
        return cls.around(likelihood, output, likelihood.check_targets(output, batch), batch.known)

    @classmethod
    def around(cls, likelihood: Likelihood, output: Tensor, target: Tensor, known: Known) -> Self:
        """Make the term of targets that have been checked."""
        weight = None if known.weight is None else send(known.weight, output.device, output.dtype)
        if likelihood.temperature != 1:
            weight = output.new_ones(len(output)) if weight is None else weight
            weight = weight / likelihood.temperature
        target, label_weights = likelihood.weigh_labels(output, target)
        return cls(likelihood.given(known), target, weight, label_weights)

    def log_probs(self, output: Tensor) -> Tensor:
        """Return the weighted log-likelihood of each row of `output`.

        The output may hold several copies of the examples, one after another.
        """
        rows = len(output)
        target = repeat_rows(self.target, rows)
        if self.label_weights is None:
            found = sum_per_example(self.likelihood.log_prob(output, target))
        else:
            weights = repeat_rows(self.label_weights, rows)
            found = self.likelihood.weighted_log_prob(output, target, weights)
        return found if self.weight is None else found * repeat_rows(self.weight, rows)

    def weigh_cotangents(self, cotangents: Tensor) -> Tensor:
        """Scale (pass, example, *output) cotangents so that their squares carry the weights."""
        if self.weight is not None:
            cotangents = cotangents * for_each_output(self.weight.sqrt(), cotangents[0])
        return cotangents if self.label_weights is None else cotangents * self.label_weights.sqrt()
