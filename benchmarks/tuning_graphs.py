"""`tune` on ER4 graphs of 20 nodes, against DAGMA, differential evolution and CMA-ES.

The peers search the same hyperparameters from the same start, by the same loss on the same engine.
Their budget is the run count of `tune`, validation included, so machine load has no effect. All
results are scored on the same held-out graphs.
"""

import functools
import time
from typing import NamedTuple

import jax
import numpy as np
from scipy import stats
from scipy.optimize import differential_evolution

import jaxdag as jd
from jaxdag.tuning import hyperparameters, minibatches
from jaxdag.tuning.task import TuningTask

GRAPHS = jd.ErdosRenyi(20, 4, samples=1000)
STAGES = 8
BATCH, CHECK_RUNS, TUNE_OVERHEAD = 64, 200, 4 * 200 + 256
"""`tune` validates four times, and spends 256 runs on selecting the gradient estimator."""


def build_initial_learner(steps):
    schedule = jd.schedules.geometric(1, last=1e-3, stages=STAGES)
    return jd.Learner(schedule, jd.ADMM(steps=steps // STAGES), l1=0.03)


class Settings(NamedTuple):
    knots: int
    """Each hyperparameter's offset is interpolated over the stages between this many knots."""
    members: int
    graphs: int
    """For each member in each generation."""
    spread: float


# The best of 7 and of 8 settings, tried on runs of 240 steps. A knot for each stage was far worse.
EVOLUTION, CMA = Settings(3, 24, 16, 1.5), Settings(3, 8, 8, 1.0)


class Search:
    """Scores a generation in one engine call. A member is an offset from the initial values."""

    def __init__(self, learner, settings, seed):
        task = TuningTask.create(GRAPHS, learner, None, None, None, seed, {})
        self.learner, self.settings, (self.source,) = learner, settings, task.sources
        self.start = hyperparameters.compute_initial_raw(
            task.samples, hyperparameters.choose_hyperparameters(None, task.samples, True)
        )
        self.loss = minibatches.choose_loss("shd", task.samples[0])
        self.size = len(self.start) * settings.knots
        positions, knots = np.linspace(0, 1, STAGES), np.linspace(0, 1, settings.knots)
        self.curves = np.array([np.interp(positions, knots, row) for row in np.eye(settings.knots)])

    def compute_raw_values(self, members):
        offsets = np.reshape(members, (*np.shape(members)[:-1], len(self.start), -1)) @ self.curves
        return {name: x + offsets[..., row, :] for row, (name, x) in enumerate(self.start.items())}

    def compute_scores(self, members, batch_index):
        """Return each member's mean loss on the graphs of batch `batch_index`."""
        graphs = self.settings.graphs
        job = self.source.draw_batch(minibatches.FIRST_TRAINING_RUN + batch_index * graphs, graphs)
        job = minibatches.select_rows(job, np.tile(np.arange(graphs), len(members)))
        job = hyperparameters.apply_to_job(
            self.compute_raw_values(np.repeat(members, graphs, axis=0)), job
        )
        losses = self.loss.compress(minibatches.compute_engine_losses(self.loss, job))
        return np.nan_to_num(losses, nan=GRAPHS.nodes).reshape(-1, graphs).mean(axis=1)

    def build_learner(self, member):
        return hyperparameters.apply_to_learner(self.compute_raw_values(member), self.learner)


def run_differential_evolution(search, generations, seed):
    """Optimise on one fixed batch of graphs, since SciPy caches each parent's score."""
    settings = search.settings
    population = settings.spread * np.random.default_rng(seed).normal(
        size=(settings.members, search.size)
    )
    population[0] = 0
    result = differential_evolution(
        lambda columns: search.compute_scores(columns.T, 0),
        [(-8, 8)] * search.size,
        init=population,
        recombination=0.9,
        maxiter=generations - 1,
        tol=0,
        polish=False,
        rng=seed,
        updating="deferred",
        vectorized=True,
    )
    return result.x


def run_cma_es(search, generations, seed):
    """Return the CMA-ES mean. It ranks only within a generation, so each draws new graphs."""
    import cma

    options = {"popsize": search.settings.members, "seed": seed + 1, "verbose": -9}
    strategy = cma.CMAEvolutionStrategy(np.zeros(search.size), search.settings.spread, options)
    for generation in range(generations):
        members = strategy.ask()
        strategy.tell(members, search.compute_scores(np.array(members), generation).tolist())
    return strategy.mean


@jax.enable_x64(True)
def tune_with_peer(peer, settings, start, budget, seed):
    search = Search(start, settings, seed)
    generations = max(2, round(budget / (settings.members * settings.graphs)))
    return search.build_learner(peer(search, generations, seed))


def tune_with_jaxdag(start, budget, seed):
    iterations = max(2, (budget - TUNE_OVERHEAD) // BATCH)
    options = {"iterations": iterations, "batch": BATCH, "runs": CHECK_RUNS, "seed": seed}
    return jd.tune(GRAPHS, start, **options).learner


def compute_held_out_shd(learner, graphs):
    """Return each run's SHD. Seed 12345 is reserved, and a failed run gets the maximum SHD."""
    with jax.enable_x64(True):
        task = TuningTask.create(GRAPHS, learner, None, None, graphs, 12345, {})
        losses = task.compute_held_out_losses([minibatches.choose_loss("shd", task.samples[0])], {})
    return np.nan_to_num(losses, nan=GRAPHS.nodes * (GRAPHS.nodes - 1) / 2)


def format_interval(values):
    low, high = stats.norm.interval(0.95, values.mean(), stats.sem(values))
    return f"{values.mean():.2f} ({low:.2f} to {high:.2f})"


TUNERS = {
    "tune": tune_with_jaxdag,
    "CMA-ES": functools.partial(tune_with_peer, run_cma_es, CMA),
    "differential evolution": functools.partial(
        tune_with_peer, run_differential_evolution, EVOLUTION
    ),
}


def compare_with_dagma(steps, budget, graphs):
    start, dagma = (
        build_initial_learner(steps),
        compute_held_out_shd(jd.learners.dagma(l1=0.02), graphs),
    )

    def make_row(name, shd, seconds=None):
        return {
            f"{steps} steps, {budget} runs": name,
            f"mean SHD on {graphs} graphs": format_interval(shd),
            "less DAGMA's": format_interval(shd - dagma),
            "seconds of tuning": seconds,
        }

    rows = [make_row("DAGMA", dagma), make_row("the start", compute_held_out_shd(start, graphs))]
    for name, tuner in TUNERS.items():
        start_time = time.perf_counter()
        learner = tuner(start, budget, seed=0)
        seconds = time.perf_counter() - start_time
        rows.append(make_row(name, compute_held_out_shd(learner, graphs), seconds))
    return rows


def compare_across_seeds(steps, budget, graphs, seeds):
    """Compare tuners over `seeds`, which matter as much as the tuner. Settings come from seed 0."""
    start = build_initial_learner(steps)
    return [
        {f"{steps} steps, {budget} runs": name}
        | {
            f"seed {seed}": compute_held_out_shd(tuner(start, budget, seed), graphs).mean()
            for seed in seeds
        }
        for name, tuner in TUNERS.items()
    ]


def run_suite(quick):
    if quick:
        return compare_with_dagma(80, 1500, 10)
    return compare_with_dagma(1000, 6000, 200) + compare_across_seeds(240, 6000, 400, (1, 2, 3))
