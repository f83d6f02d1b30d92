"""Markov chain Monte Carlo.

To add a sampler, write a function from a whitened density, the chains' starts and a schedule to the
draws and their diagnostics, and name it here.
"""

from sublace.inference.mcmc.chains import metropolis, sghmc, sgld
from sublace.inference.mcmc.hamiltonian import hmc, nuts

ON_MINIBATCHES = {"sgld": sgld, "sghmc": sghmc}
SAMPLERS = {"nuts": nuts, "hmc": hmc, "metropolis": metropolis} | ON_MINIBATCHES
