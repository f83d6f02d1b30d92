"""Variational inference, which fits a distribution by maximising the evidence lower bound."""
