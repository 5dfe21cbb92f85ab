"""`tune`: the best schedule or learner for a budget and a range of problems."""

import functools
import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np
import xarray as xr
from jaxtyping import ArrayLike

from jaxdag.core import validation
from jaxdag.core.interrupts import defer_signals
from jaxdag.core.parameters import Distribution
from jaxdag.core.progress import show_progress_bar
from jaxdag.core.schedule import ScheduleLike
from jaxdag.engine.devices import Device
from jaxdag.learners.learner import Learner
from jaxdag.methods.base import Method
from jaxdag.methods.stateful_schedule import Steering
from jaxdag.storage.serialization import match_name
from jaxdag.sweeps.execution import Interrupted
from jaxdag.tuning import held_out_evaluation as held_out
from jaxdag.tuning import hyperparameters, training
from jaxdag.tuning.gradient_selection import LEARNING_RATES, choose_gradient
from jaxdag.tuning.hyperparameters import Raw
from jaxdag.tuning.losses import Loss, LossFunction, choose_default_loss, get_loss_name
from jaxdag.tuning.minibatches import choose_loss
from jaxdag.tuning.result import Tuned
from jaxdag.tuning.task import AnyProblem, TuningTask
from jaxdag.tuning.training import Budget, GradientFn

_DEFAULT_ITERATIONS, _MAX_ITERATIONS = 500, 10**6
_DEFAULT_SECONDS = 300

_log = logging.getLogger(__name__)


@jax.enable_x64(True)
def tune(
    problem: AnyProblem | Sequence[AnyProblem],
    schedule: ScheduleLike | Steering | Learner,
    starts: Distribution | ArrayLike | Sequence[float] | None = None,
    method: Method | None = None,
    *,
    over: str | Iterable[str] | None = None,
    loss: str | LossFunction | None = None,
    gradient: str = "auto",
    iterations: int | None = None,
    seconds: float | None = None,
    batch: int | None = None,
    learning_rate: float | None = None,
    runs: int | float | None = None,
    seed: int = 0,
    confidence: float = 0.95,
    device: Device = None,
    threads: int | None = None,
    progress: bool | None = None,
) -> Tuned:
    """Improve a learner, or a schedule and a method, and evaluate the result on held-out runs.

    Grids and distributions work as in `sweep`. One setting is found for all their values, and it
    is never worse than the initial one.

    Args:
        problem: Such as random graphs, or a list of problems. Its numbers may be grids or
            distributions.
        schedule: The initial values of mu, or a `Learner`. The number of stages is preserved.
        starts: A distribution, or one point. By default `Uniform(-2, 2)`, or a learner's own.
        method: It needs a budget: `steps`, or a flow's `horizon`.
        over: What to tune, per stage: "mu", "l1", "s" and any numeric field of the method. "steps"
            and "horizon" keep their total. By default mu and any momentum or, of a learner, all
            but "s", "steps" and tolerances.
        loss: "shd" (the default where there is a truth), "distance" (elsewhere), "failure", or a
            JAX function of one run, `loss(solution, problem)`.
        gradient: "exact" differentiates each run. "smoothed" compares pairs of runs with nearby
            hyperparameters. "auto" measures whether derivatives predict such changes, and chooses.
        iterations: Steps of Adam: 500, or with `seconds` as many as fit.
        seconds: The approximate time limit, evaluations included: 300, or with `iterations` none.
            If the initial evaluation leaves no time, no iteration runs.
        batch: New runs in each iteration, for each problem and size (400 for two nodes, fewer for
            more).
        learning_rate: The first step, in the logarithm of mu: 0.1, or 0.3 on the smoothed
            gradient. It falls to 0 along a cosine.
        runs: The run count of each evaluation (100,000 for two nodes, fewer for more).
        seed: Fixes every draw.
        confidence: The level of the intervals, and of the test that the loss has fallen.
        device, threads, progress: As for `sweep`.

    Returns:
        The learner, schedule and method to use, with the losses and sweeps before and after.

    Raises:
        Interrupted: On Ctrl-C, after the completed iterations have been evaluated. Its `result`
            is their `Tuned`. Ctrl-C before the initial setting has been evaluated, or a second
            one, raises a plain `KeyboardInterrupt`.

    Example:
        >>> import jaxdag as jd
        >>> method = jd.GradientDescent(0.1, steps=20)
        >>> tuned = jd.tune(jd.Bivariate(0.5), [0.1, 0.01], [0, 0], method, iterations=20, runs=10)
        >>> tuned.improved, tuned.loss_after.mean < tuned.loss_before.mean
        (True, True)
    """
    validation.validate_range("seconds", seconds, validation.POSITIVE)
    budget = _build_budget(iterations, seconds)
    batch = None if batch is None else validation.validate_count(batch, "batch", 1, 10**6)
    gradient = match_name(gradient, ("auto", "exact", "smoothed"), "gradient")
    validation.validate_range("learning_rate", learning_rate, validation.POSITIVE)
    validation.validate_range("confidence", confidence, validation.FRACTION)

    seed, options = validation.validate_seed(seed), {"device": device, "threads": threads}
    task = TuningTask.create(problem, schedule, starts, method, runs, seed, options)
    sample, is_learner = task.samples[0], isinstance(schedule, Learner)
    if sample.method.max_iterations is None and not is_learner and gradient != "smoothed":
        raise ValueError(
            "tune needs a method with a budget, such as GradientDescent(steps=100) or "
            "GradientFlow(horizon=100): a converged stage does not depend on those before it"
        )
    names = hyperparameters.choose_hyperparameters(over, task.samples, is_learner)
    hyperparameters.validate_budgets(names, task.learner.method)
    if loss is None:
        loss = choose_default_loss(job.problem for job in task.samples)
    losses = [choose_loss(loss, job, **options) for job in task.samples]
    start = hyperparameters.compute_initial_raw(task.samples, names)
    gradient, gradient_fn = choose_gradient(gradient, task, losses, start, batch)
    learning_rate = learning_rate or LEARNING_RATES[gradient]

    start_time = time.monotonic()
    evaluate = functools.partial(task.compute_held_out_losses, losses)
    run_sweeps = functools.partial(task.run_sweeps, confidence=confidence, progress=progress)
    old_losses, before = evaluate({}), run_sweeps(task.learner)
    # Reserve the same time for the final evaluation.
    budget = budget._replace(deadline=budget.deadline - (time.monotonic() - start_time))

    # All sources have the same lower bound, so this is the widest range.
    bounds = max(map(Loss.get_bounds, losses, (job.problem for job in task.samples), strict=True))
    history: list[float] = []
    path: list[Raw] = []

    def build_result() -> Tuned:
        end, learner, new_losses, after = start, task.learner, old_losses, before
        best = held_out.select_iterate(path, start, evaluate, old_losses, confidence, bounds)
        if best:
            candidate = hyperparameters.apply_to_learner(best[0], task.learner)
            sweeps = run_sweeps(candidate)
            if not held_out.has_regression(sweeps, before, losses[0].name):
                (end, new_losses), learner, after = best, candidate, sweeps
        is_list = isinstance(problem, Sequence)
        return Tuned(
            learner=learner,
            improved=learner is not task.learner,
            gradient=gradient,
            loss=get_loss_name(loss),
            loss_before=held_out.estimate_loss(old_losses, confidence, bounds),
            loss_after=held_out.estimate_loss(new_losses, confidence, bounds),
            gain=held_out.estimate_gain(new_losses, old_losses, confidence, bounds),
            history=np.array(history),
            stages=_tabulate_stages(start, end, sample.method),
            before=before if is_list else before[0],
            after=after if is_list else after[0],
        )

    try:
        with defer_signals():
            for mean_loss, raw in _train(gradient_fn, start, budget, learning_rate, progress):
                history.append(mean_loss)
                path.append(raw)
            return build_result()
    except KeyboardInterrupt:
        _log.warning("Checking the best setting so far. Another Ctrl-C discards it.")
        raise Interrupted(build_result(), f"interrupted after {len(path):,} iterations") from None


def _build_budget(iterations: int | None, seconds: float | None) -> Budget:
    now = time.monotonic()
    if iterations is None and seconds is None:
        # Time counts only from halfway, so that a short call is reproducible.
        return Budget(_DEFAULT_ITERATIONS, now + _DEFAULT_SECONDS, now + _DEFAULT_SECONDS / 2)
    if iterations is None:
        iterations = _MAX_ITERATIONS
    iterations = validation.validate_count(iterations, "iterations", 1, _MAX_ITERATIONS)
    return Budget(iterations, math.inf if seconds is None else now + seconds)


def _train(
    gradient_fn: GradientFn, start: Raw, budget: Budget, rate: float, progress: bool | None
) -> Iterator[tuple[float, Raw]]:
    """Yield each iteration's mean loss and raw values, or nothing if the deadline has passed."""
    if time.monotonic() >= budget.deadline:
        return
    with show_progress_bar("Tuning", 1000, progress) as advance:

        def report_fractions() -> Iterator[float]:
            reported = 0
            for fraction in budget.iterate_fractions():
                advance(int(1000 * fraction) - reported)
                reported = int(1000 * fraction)
                yield fraction

        yield from training.train_hyperparameters(gradient_fn, start, report_fractions(), rate)


def _tabulate_stages(start: Raw, end: Raw, method: Method) -> xr.Dataset:
    before, after = (hyperparameters.from_raw(raw, method) for raw in (start, end))
    stages = xr.Dataset(
        {name: (("when", "stage"), np.stack([before[name], after[name]])) for name in start}
    )
    return stages.assign_coords(when=["before", "after"], stage=np.arange(stages.sizes["stage"]))
