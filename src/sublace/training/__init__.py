"""Stochastic gradient descent, on a private copy of the model."""
