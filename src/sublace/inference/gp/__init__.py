"""Gaussian processes. `kernels`, `process` and `fitting` load GPyTorch, so import them late."""
