"""Bayesian networks over a table's columns, whose nodes are posteriors (Wang and Yeung 2020)."""

from sublace.graphical.autoencoders import Autoencoder
from sublace.graphical.events import PoissonProcess
from sublace.graphical.network import BayesianNetwork

__all__ = ["Autoencoder", "BayesianNetwork", "PoissonProcess"]
