"""Variational inference, which fits a Gaussian by maximising the evidence lower bound."""
