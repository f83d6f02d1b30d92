"""Baseline selection rules, which know nothing of the posterior."""

import numpy as np
import torch

from sublace.selection.request import Choice, Request


def magnitude(request: Request) -> Choice:
    """Choose the weights of the largest absolute value."""
    return request.best(request.weights.abs_())


def random(request: Request) -> Choice:
    """Choose weights uniformly at random, without replacement."""
    generator = np.random.default_rng(request.problem.seed)
    indices = generator.choice(len(request.candidates), request.size, replace=False)
    return Choice(request.candidates, torch.from_numpy(np.sort(indices)))


def gradient(request: Request) -> Choice:
    """Choose the weights of the largest mean squared output gradient (Raha et al. 2026)."""
    return request.best(request.squared_gradients)
