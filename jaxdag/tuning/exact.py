"""The gradient of each run's loss, by differentiating its steps."""

import functools
import math
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxdag.engine.cancellation import CancellationFlag, get_cancellation_flag
from jaxdag.engine.devices import Workers
from jaxdag.engine.job import Job
from jaxdag.engine.plan import Backend
from jaxdag.methods.flow import GradientFlow
from jaxdag.single_run.homotopy import SingleRunDriver, run_job
from jaxdag.single_run.reverse_mode import choose_checkpoint_tree
from jaxdag.tracing import compilation
from jaxdag.tracing.traced_function import replace_fields
from jaxdag.tuning import hyperparameters
from jaxdag.tuning.hyperparameters import Raw
from jaxdag.tuning.losses import Loss
from jaxdag.tuning.minibatches import FIRST_TRAINING_RUN, FLOAT64, Source, draw_runs, get_run_axes

_TRAINING_RTOL = 1e-5  # a minibatch's noise is far larger than the error that this leaves


def get_unsupported_reason(job: Job, names: list[str]) -> str | None:
    """Return why `job` has no exact gradient with respect to `names`, or None if it has one."""
    if "steps" in names:
        return "steps are integers"
    if job.method.max_iterations is None:
        return "the method has no budget"
    if job.method.steering is not None and job.method.steering.REPEATS:
        return "the schedule repeats stages"
    return None


def _differentiate_shard(
    runs: int,
    driver: SingleRunDriver,
    loss: Loss,
    source: Source,
    first_index: int,
    raw: Raw,
    cancellation: CancellationFlag,
) -> tuple[Array, Raw]:
    """Return the loss and the compressed loss's gradient for `runs` runs from `first_index` on."""

    def compute_loss(raw: Raw, job: Job) -> tuple[Array, Array]:
        job = hyperparameters.apply_to_job(raw, job)
        if isinstance(job.method, GradientFlow) and job.method.rtol is None:
            job = job._replace(method=replace_fields(job.method, rtol=_TRAINING_RTOL))
        solution, status = run_job(job, driver, FLOAT64, loss.is_custom, cancellation)
        value = loss.compute_for_run(solution, job.problem, status)
        return loss.compress(value), value

    jobs = draw_runs(source, first_index, runs)
    differentiate = jax.vmap(jax.grad(compute_loss, has_aux=True), (None, get_run_axes(jobs)))
    gradients, losses = differentiate(raw, jobs)
    return losses, gradients


@functools.cache
def _jit_shard(backend: Backend) -> compilation.jit:
    options = backend.get_compiler_options()
    return compilation.jit(_differentiate_shard, static_argnums=(0, 1), compiler_options=options)


def choose_shard_size(job: Job, backend: Backend) -> int:
    """Return the number of runs that fit in a core's cache, or fill a GPU."""
    return max(8, backend.SHARD_COORDINATES // max(2, math.prod(job.problem.shape)))


class ExactEstimator(NamedTuple):
    """Draws `batch` new runs in each iteration, and splits them into shards for the workers."""

    source: Source
    sample: Job
    loss: Loss
    batch: int
    workers: Workers

    def compute_gradients(self, raw: Raw, iteration: int, elapsed: float) -> tuple[np.ndarray, Raw]:
        """Return each run's loss, NaN if it failed, and its gradient."""
        backend = self.workers.backend
        shard_count = math.ceil(self.batch / choose_shard_size(self.sample, backend))
        runs = math.ceil(self.batch / shard_count)
        driver = SingleRunDriver(choose_checkpoint_tree(self.sample.method))
        shard = functools.partial(_jit_shard(backend), runs, driver, self.loss, self.source)

        def run_shard(index: int) -> tuple[Array, Raw]:
            first_index = FIRST_TRAINING_RUN + (iteration * shard_count + index) * runs
            return jax.device_get(shard(first_index, raw, get_cancellation_flag()))

        parts = self.workers.map(run_shard, range(shard_count))
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
