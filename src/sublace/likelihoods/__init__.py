"""How a network's outputs explain the targets, with all that depends on the kind of target.

To add a likelihood, subclass `Likelihood` in a new file, with a `name`, and import it here. Code
outside this package calls the members of `Likelihood` and never asks which one it has.
"""

from sublace.likelihoods.base import Likelihood
from sublace.likelihoods.bernoulli import Bernoulli
from sublace.likelihoods.categorical import Categorical
from sublace.likelihoods.counts import NegativeBinomial, Poisson
from sublace.likelihoods.gaussian import Gaussian
from sublace.likelihoods.heteroscedastic import Heteroscedastic
from sublace.likelihoods.preference import Preference
from sublace.likelihoods.registry import LikelihoodLike, as_likelihood
from sublace.likelihoods.student_t import StudentT

__all__ = [
    "Bernoulli",
    "Categorical",
    "Gaussian",
    "Heteroscedastic",
    "Likelihood",
    "LikelihoodLike",
    "NegativeBinomial",
    "Poisson",
    "Preference",
    "StudentT",
    "as_likelihood",
]
