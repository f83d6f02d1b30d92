"""Inference beyond Laplace: the exact density, samplers, variational fits, Gaussian processes."""
