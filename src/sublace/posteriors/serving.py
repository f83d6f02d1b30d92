"""Hands a posterior's backend to the builder of its module."""

from typing import Any

from sublace.base import memory
from sublace.base.ranks import Ranks
from sublace.calibration.distances import find_distances
from sublace.model.reader import Reader
from sublace.posteriors.base import PosteriorBackend
from sublace.posteriors.laplace import LaplaceBackend
from sublace.posteriors.networks import PointEstimate, SampledNetworks
from sublace.prediction.options import Options
from sublace.problem import Problem
from sublace.serving.building import Teacher
from sublace.serving.module import ServedModel


def serve(
    backend: PosteriorBackend, inputs: Any, level: float | None, risk: float | None, seed: int
) -> ServedModel:
    """Return the module of a posterior over one network's weights, given example `inputs`."""
    if not isinstance(backend, LaplaceBackend | SampledNetworks):
        backend.refuse_missing("single network to serve in one forward pass")
    if any(step.reads_inputs for step in backend.steps) and not find_distances(backend.steps):
        backend.refuse_missing("module, since its estimator calibrates it. Use the estimator")
    backend = backend.for_single_inputs()
    runner, options = backend.fitted.runner, Options(seed=seed, progress=False)
    device = runner.network.device
    with backend.fitted.in_use(seed):
        backend.fitted.check(thoroughly=True)
        structure = (
            backend.fit.structure.to(device) if isinstance(backend, LaplaceBackend) else None
        )
        reader = Reader(inputs, runner, backend.count_arguments(), "the example inputs")
        likelihood, budget = (
            backend.infer_settings(reader.first).likelihood,
            memory.budget(None, device),
        )
        teacher = Teacher(
            Problem(runner, reader, likelihood, budget, seed, False, Ranks()),
            lambda batch: backend.predict([batch], options, differentiable=False),
            backend.steps,
            {} if structure or isinstance(backend, PointEstimate) else backend.mean(),
            structure,
            certain=type(backend) is PointEstimate,
        )
        return teacher.build(level, risk)
