"""The choice between the exact and the smoothed gradient."""

import math

import numpy as np

from jaxdag.engine.devices import choose_workers
from jaxdag.tuning import exact, smoothed
from jaxdag.tuning.hyperparameters import Raw
from jaxdag.tuning.losses import Loss
from jaxdag.tuning.task import TuningTask
from jaxdag.tuning.training import GradientFn, concatenate_gradients, is_finite_run

LEARNING_RATES = {"exact": 0.1, "smoothed": 0.3}
"""The defaults. Adam's steps on a noisy gradient are much shorter than its learning rate."""

_TEST_PAIRS = 64
# Limits on the relative error between derivative and secant: the mean over runs, and pooled.
_MAX_MEAN_ERROR, _MAX_POOLED_ERROR = 0.2, 0.5
_MAX_NONFINITE_FRACTION = 0.1  # of the runs' gradients


def choose_gradient(
    requested: str, task: TuningTask, losses: list[Loss], start: Raw, batch: int | None
) -> tuple[str, GradientFn]:
    """Return the gradient's name and its function, which draws `batch` runs from each source."""
    reason = exact.get_unsupported_reason(task.samples[0], list(start))
    if requested == "exact":
        if reason:
            raise ValueError(f'there is no exact gradient, as {reason}; use gradient="smoothed"')
        return "exact", _build_exact_gradient(task, losses, batch)
    if requested == "auto" and not reason and _is_locally_linear(task, losses, start):
        compute_gradients = _build_exact_gradient(task, losses, batch)
        if _is_mostly_finite(*compute_gradients(start, 0, 0.0)):
            return "exact", compute_gradients
    estimators = _build_smoothed_estimators(task, losses, batch)
    return "smoothed", concatenate_gradients([item.compute_gradients for item in estimators])


def _is_locally_linear(task: TuningTask, losses: list[Loss], raw: Raw) -> bool:
    """Return whether derivatives predict the effect of optimiser steps, from cheap forward runs."""
    differences = [
        estimator.compute_derivatives_and_secants(raw, iteration)
        for estimator in _build_smoothed_estimators(task, losses, None)
        for iteration in range(math.ceil(_TEST_PAIRS / len(losses) / estimator.pairs))
    ]
    derivative, secant = np.hstack(differences)
    error, scale = abs(derivative - secant), abs(derivative) + abs(secant)
    nonzero = scale > 0
    if not nonzero.any():
        return False
    mean_error = np.mean(error[nonzero] / scale[nonzero])
    return bool(mean_error <= _MAX_MEAN_ERROR and error.sum() <= _MAX_POOLED_ERROR * scale.sum())


def _is_mostly_finite(losses: np.ndarray, gradients: Raw) -> bool:
    finite_count = is_finite_run(losses, gradients).sum()
    return finite_count > (1 - _MAX_NONFINITE_FRACTION) * np.isfinite(losses).sum()


def _build_smoothed_estimators(
    task: TuningTask, losses: list[Loss], batch: int | None
) -> list[smoothed.SmoothedEstimator]:
    pairs = math.ceil(batch / 2) if batch else min(map(smoothed.choose_pair_count, task.samples))
    return [
        smoothed.SmoothedEstimator(source, loss, pairs, task.seed, task.device_options)
        for source, loss in zip(task.sources, losses, strict=True)
    ]


def _build_exact_gradient(task: TuningTask, losses: list[Loss], batch: int | None) -> GradientFn:
    workers = choose_workers(**task.device_options)
    batch = batch or 2 * min(exact.choose_shard_size(job, workers.backend) for job in task.samples)
    parts = zip(task.sources, task.samples, losses, strict=True)
    estimators = [exact.ExactEstimator(*part, batch, workers) for part in parts]
    return concatenate_gradients([item.compute_gradients for item in estimators])
