"""The gradient of the loss averaged over nearby hyperparameters, from pairs of forward runs.

A tiny perturbation may change the node order that a long run finds. The run's derivative then
either misses that change or is huge, but the mean loss over a neighbourhood stays smooth. Both runs
of a pair use one draw and opposite random perturbations (antithetic evolution strategies).
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from jaxdag.engine.job import Job
from jaxdag.tuning.hyperparameters import Raw, apply_to_job
from jaxdag.tuning.losses import Loss
from jaxdag.tuning.minibatches import FIRST_TRAINING_RUN, Source, compute_engine_losses, select_rows

# Standard deviation of a perturbation of the raw values. A large sigma dominates the noise, and a
# small one at the end finds the best values rather than the best neighbourhood.
_INITIAL_SIGMA, _FINAL_SIGMA = 0.6, 0.15
_CORRELATION_LENGTH = 0.25  # of a perturbation, as a fraction of the stages
_INDEPENDENT_FRACTION = 0.1  # of a perturbation's variance, which is uncorrelated between stages
# The first sigma approximates the derivative; the second is the size of a few optimiser steps.
_DERIVATIVE_SIGMA, _SECANT_SIGMA = 1e-6, 0.25


def choose_pair_count(job: Job) -> int:
    """Return the pair count that fills two of the engine's blocks, clipped to [8, 200]."""
    pair_count = 2 ** math.floor(math.log2(max(1, 2**14 / math.prod(job.problem.shape))))
    return min(200, max(8, pair_count))


@functools.cache
def _compute_kernel_factor(stages: int) -> np.ndarray:
    """Return the Cholesky factor that correlates independent normal samples across the stages."""
    t = np.arange(stages) / stages
    kernel = np.exp(-(((t[:, None] - t) / _CORRELATION_LENGTH) ** 2) / 2)
    covariance = (1 - _INDEPENDENT_FRACTION) * kernel + _INDEPENDENT_FRACTION * np.eye(stages)
    return np.linalg.cholesky(covariance).T


class SmoothedEstimator(NamedTuple):
    """Draws new runs and perturbations in each iteration. `device_options` go to `solve`."""

    source: Source
    loss: Loss
    pairs: int
    seed: int
    device_options: dict[str, Any]

    def compute_gradients(self, raw: Raw, iteration: int, elapsed: float) -> tuple[np.ndarray, Raw]:
        """Return each pair's mean loss, NaN if both runs failed, and its gradient estimate."""
        sigma = _INITIAL_SIGMA + elapsed * (_FINAL_SIGMA - _INITIAL_SIGMA)
        directions, losses = self._run_pairs(raw, iteration, sigma)
        differences = self._compute_differences(losses, sigma)
        mean = np.ma.masked_invalid(losses).mean(axis=0).filled(np.nan)
        return mean, {name: differences[:, None] * d for name, d in directions.items()}

    def compute_derivatives_and_secants(self, raw: Raw, iteration: int) -> np.ndarray:
        """Return two rows: each pair's directional derivative, and its secant slope."""
        return np.array([
            self._compute_differences(self._run_pairs(raw, iteration, sigma)[1], sigma)
            for sigma in (_DERIVATIVE_SIGMA, _SECANT_SIGMA)
        ])  # fmt: skip

    def _run_pairs(self, raw: Raw, iteration: int, sigma: float) -> tuple[Raw, np.ndarray]:
        """Return the directions d and two rows of losses, at raw + sigma d and raw - sigma d."""
        job = self.source.draw_batch(FIRST_TRAINING_RUN + iteration * self.pairs, self.pairs)
        rng = np.random.default_rng([self.seed, self.source.offset, iteration])
        shape, factor = (self.pairs, job.stages), _compute_kernel_factor(job.stages)
        directions = {name: rng.normal(size=shape) @ factor for name in sorted(raw)}
        perturbed = {name: raw[name] + sigma * np.vstack([d, -d]) for name, d in directions.items()}
        if job.method.is_noisy:
            # A run's noise depends on its row and the seed, and must be equal within a pair.
            job = job._replace(method=job.method.with_seed(int(rng.integers(2**62))))
            halves = [{name: np.split(x, 2)[i] for name, x in perturbed.items()} for i in (0, 1)]
            return directions, np.array([self._compute_losses(half, job) for half in halves])
        paired_job = select_rows(job, np.tile(np.arange(self.pairs), 2))
        return directions, self._compute_losses(perturbed, paired_job).reshape(2, -1)

    def _compute_losses(self, raw: Raw, job: Job) -> np.ndarray:
        return compute_engine_losses(self.loss, apply_to_job(raw, job), **self.device_options)

    def _compute_differences(self, losses: np.ndarray, sigma: float) -> np.ndarray:
        """Return central differences. A failed run gets a loss above all others, as a penalty."""
        losses = np.asarray(self.loss.compress(losses))
        finite = losses[np.isfinite(losses)]
        failure_loss = finite.max() + np.ptp(finite) if finite.size else 0.0
        forward, backward = np.where(np.isfinite(losses), losses, failure_loss)
        return (forward - backward) / (2 * sigma)
