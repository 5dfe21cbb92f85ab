"""`tune` against grid search and differential evolution, and the cost of a gradient.

Both peers run on jaxdag's engine, already compiled, on all cores. They get the wall time that
`tune` took with its compilation and its checks. All results are scored by one sweep of unseen runs.
"""

import itertools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from scipy.optimize import differential_evolution
from scipy.special import expit, logit, softmax

import jaxdag as jd
from jaxdag.benchmarking.hardware import time_call
from jaxdag.engine.devices import count_cores

STAGES, TOTAL_HORIZON = 10, 300.0
PROBLEM, STARTS = jd.Bivariate(jd.Uniform(0.5, 2)), jd.Uniform(-2, 2)
SCHEDULE = jd.schedules.geometric(0.3, 0.6, STAGES)
LOG_MU = (np.log(1e-5), np.log(1e3))
STAGE = np.arange(STAGES)


class Task(NamedTuple):
    """`method` takes one free parameter per stage, if the task has `bounds` for them."""

    name: str
    method: Callable
    over: list[str]
    target: float | None
    bounds: tuple[float, float] | None = None
    family: Callable | None = None
    """Maps one scalar within `bounds` to the free parameters, for the grid search."""


TASKS = [
    Task(
        "gradient descent",
        lambda free: jd.GradientDescent(jd.Curvature(), steps=100),
        ["mu"],
        0.0175,
    ),
    Task(
        "heavy ball",
        lambda free: jd.HeavyBall(jd.Curvature(), expit(free), steps=100),
        ["mu", "momentum"],
        0.00025,
        (0.0, logit(0.999)),
        lambda value: np.full(STAGES, value),
    ),
    Task(
        "flow, total horizon 300",
        lambda free, **options: jd.GradientFlow(TOTAL_HORIZON * softmax(free), **options),
        ["mu", "horizon"],
        None,
        (-5.0, 5.0),
        lambda value: value * STAGE / STAGES,
    ),
]


def build_schedule_and_method(task, parameters, **options):
    free = parameters[STAGES:] if task.bounds else None
    return np.exp(parameters[:STAGES]), task.method(free, **options)


class Search:
    """The mean distance of a candidate on fixed draws, with a history of all evaluations."""

    def __init__(self, task, runs=512):
        rng = np.random.default_rng(0)
        self.a, self.starts = rng.uniform(0.5, 2, 20_000), rng.uniform(-2, 2, (20_000, 2))
        self.task, self.runs, self.history = task, runs, []
        self.options = {"rtol": 1e-5} if "horizon" in task.over else {}  # as in tune's training
        self.initial_parameters = np.append(
            np.log(SCHEDULE), np.zeros(STAGES if task.bounds else 0)
        )
        self.compute_score(self.initial_parameters, runs)

    def compute_score(self, parameters, runs):
        schedule, method = build_schedule_and_method(self.task, parameters, **self.options)
        solution = jd.solve(
            jd.Bivariate(self.a[:runs]), schedule, self.starts[:runs], method, threads=1
        )
        return np.where(solution.outcome < jd.Outcome.DIVERGED, solution.distance, 10).mean()

    def __call__(self, parameters):
        self.history.append(
            (value := self.compute_score(parameters, self.runs), np.array(parameters))
        )
        return value

    def select_best(self):
        """Re-score the top candidates on more draws, untimed, to avoid overfitting `runs` draws."""
        ranked = sorted(self.history, key=lambda pair: pair[0])
        ranks = np.unique(np.geomspace(1, len(ranked), 12).astype(int)) - 1
        candidates = [ranked[rank][1] for rank in ranks]
        return min(candidates, key=lambda parameters: self.compute_score(parameters, len(self.a)))


def run_grid_search(search, pool, deadline):
    """Search geometric schedules on a grid that halves in width around its best point."""
    task = search.task
    box = np.array([np.log([1e-3, 10]), np.log([0.2, 1]), *filter(None, [task.bounds])])

    def evaluate_point(point):
        if time.perf_counter() > deadline and search.history:
            return np.inf
        free = task.family(point[2]) if task.bounds else []
        return search(np.append(point[0] + STAGE * point[1], free))

    centre, width = box.mean(axis=1), np.ptp(box, axis=1)
    while time.perf_counter() < deadline and width[0] > 1e-6:
        axes = [c + w * np.linspace(-0.5, 0.5, 7) for c, w in zip(centre, width, strict=True)]
        points = np.array(list(itertools.product(*axes)))
        centre, width = points[np.argmin(list(pool.map(evaluate_point, points)))], width / 2


def run_differential_evolution(search, pool, deadline, **options):
    bounds = [LOG_MU] * STAGES + [search.task.bounds] * (len(search.initial_parameters) - STAGES)
    # Initialising around tune's start performs better than SciPy's sampling of the whole box.
    spread = np.random.default_rng(0).normal(size=(options.pop("members", 30), len(bounds)))
    differential_evolution(
        search,
        bounds,
        **{"init": search.initial_parameters + 1.5 * spread, "recombination": 0.9, **options},
        maxiter=10**6,
        tol=0,
        polish=False,
        rng=0,
        updating="deferred",
        workers=pool.map,
        callback=lambda intermediate_result: time.perf_counter() > deadline,
    )


def compare_tuners(task, quick):
    runs = 10**4 if quick else 2 * 10**5
    options = {"iterations": 30, "runs": 2000} if quick else {}
    start_time = time.perf_counter()
    tuned = jd.tune(
        PROBLEM, SCHEDULE, STARTS, task.method(np.zeros(STAGES)), over=task.over, **options
    )
    seconds = time.perf_counter() - start_time

    def make_row(name, schedule, method, seconds=0.0, target=None):
        result = jd.sweep(PROBLEM, schedule, STARTS, method, runs=runs, seed=12345)
        return {
            "task": task.name,
            "schedule": name,
            "mean distance": float(result["mean_distance"]),
            "runs not global": runs - int(result["count"].sel(outcome="global")),
            "seconds": seconds,
            "target": "" if target is None else f"{target} in 30 s",
        }

    rows = [
        make_row("Algorithm 3", jd.schedules.algorithm3(STAGES), task.method(np.zeros(STAGES))),
        make_row("geometric(0.3, 0.6)", SCHEDULE, task.method(np.zeros(STAGES))),
    ]
    for name, peer in (
        ("grid search", run_grid_search),
        ("differential evolution", run_differential_evolution),
    ):
        search = Search(task)
        with ThreadPoolExecutor(count_cores()) as pool:
            start_time = time.perf_counter()
            peer(search, pool, start_time + (0.5 if quick else seconds))
            elapsed = time.perf_counter() - start_time
        rows.append(make_row(name, *build_schedule_and_method(task, search.select_best()), elapsed))
    return [*rows, make_row("tune", tuned.schedule, tuned.method, seconds, task.target)]


@jax.enable_x64(True)
def measure_gradient_cost(name, problem, runs):
    """Time the mean distance under `vmap`, and its gradient in each stage's mu and momentum."""
    starts = np.random.default_rng(0).uniform(-0.1, 0.1, (runs, *problem.shape))
    parameters = SCHEDULE, np.full(STAGES, 0.5)

    def compile_loss(transform, steps):
        def compute_loss(parameters, starts):
            method = jd.HeavyBall(momentum=parameters[1], steps=steps)
            solutions = jax.vmap(lambda start: jd.homotopy(problem, parameters[0], start, method))(
                starts
            )
            return solutions.distance.mean()

        return jax.jit(transform(compute_loss)).lower(parameters, starts).compile()

    def time_program(program):
        return time_call(lambda: jax.block_until_ready(program(parameters, starts)), 5).warm

    short, long = compile_loss(jax.grad, 100), compile_loss(jax.grad, 1000)
    forward, gradient = (
        time_program(compile_loss(lambda compute_loss: compute_loss, 100)),
        time_program(short),
    )
    memory = [program.memory_analysis().temp_size_in_bytes for program in (short, long)]
    return {
        "gradient of": f"{name}, {runs} runs of 10 x 100 steps",
        "forward ms": 1e3 * forward,
        "gradient ms": 1e3 * gradient,
        "forward passes (target 5)": gradient / forward,
        "MB": memory[0] / 1e6,
        "memory for 10x the steps (target 2)": memory[1] / memory[0],
    }


def run_suite(quick):
    rows = [row for task in TASKS[: 1 if quick else None] for row in compare_tuners(task, quick)]
    rows.append(measure_gradient_cost("two nodes", jd.Bivariate(1.0), 512))
    if not quick:
        rows.append(
            measure_gradient_cost("six nodes", jd.LinearSEM.from_weights(np.eye(6, k=1)), 32)
        )
    return rows
