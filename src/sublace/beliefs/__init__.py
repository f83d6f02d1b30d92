"""What a `Posterior` holds. There is a kind for each way to predict, not for each method."""

from sublace.beliefs.base import Belief
from sublace.beliefs.dropout import DropoutBelief
from sublace.beliefs.laplace import LaplaceBelief
from sublace.beliefs.mixture import Mixture
from sublace.beliefs.networks import Alone
from sublace.beliefs.weights import WeightBelief
from sublace.gp.belief import ProcessBelief

KINDS: dict[str, type[Belief]] = {
    kind.kind: kind
    for kind in (LaplaceBelief, WeightBelief, DropoutBelief, Alone, Mixture, ProcessBelief)
}
