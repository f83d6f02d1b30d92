"""Markov chain Monte Carlo.

To add a sampler, write a generator from a whitened density, the chains' starts and a schedule to
rounds of draws with their diagnostics, and name it here.
"""

from sublace.inference.mcmc.chains import metropolis
from sublace.inference.mcmc.hamiltonian import hmc, nuts
from sublace.inference.mcmc.minibatch import sghmc, sgld

ON_MINIBATCHES = {"sgld": sgld, "sghmc": sghmc}
SAMPLERS = {"nuts": nuts, "hmc": hmc, "metropolis": metropolis} | ON_MINIBATCHES
