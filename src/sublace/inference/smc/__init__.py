"""Sequential Monte Carlo, which carries particles from the prior to the posterior."""
