"""`learners.fast` against the package `dagma` and a greedy ordering, on the same data, in float64.

    pip install --no-deps dagma tqdm

The package gets one process per core, with one thread of BLAS in each, and runs with two values of
L1. Its better mean SHD counts, with the time of that value. It is too slow for many graphs, so it
learns the first few of those that jaxdag learns. Times are CPU seconds per graph, after compiling.
The data come from NumPy, and tuning saw none of them.
"""

import contextlib
import functools
import importlib.util
import io
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

import jaxdag as jd
from benchmarks.learners import compute_shd, load_dagma
from jaxdag.engine.devices import count_cores
from jaxdag.plots import style

PEER_L1 = (0.02, 0.03)
FAMILIES = {"ER": jd.graphs.erdos_renyi, "SF": jd.graphs.scale_free}
# By the number of nodes: the graphs that the peer learns, and those that jaxdag learns.
GRAPHS = {5: (2, 4), 20: (8, 256), 30: (6, 128), 50: (4, 64), 100: (2, 32)}
FIRST_SEED = 10_000


class Case(NamedTuple):
    family: str
    edges_per_node: int
    nodes: int
    samples: int = 1000
    noise: str = "gaussian"
    noise_ratio: int = 1
    standardised: bool = False

    def __str__(self):
        others = {
            f"n = {self.samples}": self.samples != 1000,
            self.noise.title(): self.noise != "gaussian",
            f"variances 1 to {self.noise_ratio}": self.noise_ratio != 1,
            "standardised": self.standardised,
        }
        graph = f"{self.family}{self.edges_per_node}, d = {self.nodes}"
        return ", ".join([graph, *(text for text, differs in others.items() if differs)])


CASES = [
    Case(*kind, nodes) for nodes in (20, 50, 100) for kind in [("ER", 2), ("ER", 4), ("SF", 4)]
]
CASES += [
    Case("ER", 2, 20, samples=200),
    Case("ER", 4, 20, samples=200),
    Case("ER", 4, 20, noise="gumbel"),
    Case("ER", 4, 30),
    Case("ER", 2, 20, samples=50),
    Case("ER", 4, 20, noise_ratio=4),
    Case("ER", 2, 20, standardised=True),
]
# The peer for these is `learners.dagma`, which is faster than the package, with a wider range of
# L1. The values are graph counts.
HARD_CASES = {
    Case("ER", 2, 10, samples=30, noise="uniform"): 32,
    Case("ER", 1, 20, samples=20): 16,
    Case("ER", 2, 20, samples=50): 16,
    Case("ER", 4, 20, samples=50): 16,
    Case("SF", 4, 20, samples=50, noise="gumbel"): 16,
    Case("ER", 2, 20, samples=50, noise_ratio=4): 16,
    Case("SF", 2, 30, samples=60, noise="exponential"): 8,
    Case("ER", 2, 60, samples=45, noise="uniform"): 3,
    Case("ER", 2, 200, samples=100): 1,
    Case("ER", 4, 20, noise_ratio=100): 16,
}
HARD_L1 = (0.03, 0.1, 0.2)
PLOTTED, PLOTTED_GRAPHS = Case("ER", 4, 20), 16
EFFORTS = (0.15, 0.25, 0.5, 1, 2, 4)


def simulate_data(case, index):
    """Return the weights of graph `index` and the samples drawn from it."""
    rng = np.random.default_rng(FIRST_SEED + index)
    weights = FAMILIES[case.family](case.nodes, case.edges_per_node, seed=rng)
    scale = np.sqrt(rng.uniform(1, case.noise_ratio, case.nodes))
    rows = jd.graphs.simulate(weights, case.samples, rng, noise=case.noise, noise_scale=scale)
    return weights, rows / rows.std(axis=0) if case.standardised else rows


def simulate_models(case, count):
    """Return the true weights and the covariances of the first `count` graphs."""
    drawn = (simulate_data(case, index) for index in range(count))
    return map(np.array, zip(*((w, np.cov(x.T, bias=True)) for w, x in drawn), strict=True))


def fit_greedy(covariance):
    """Order the nodes by minimum residual variance (Chen, Drton and Wang 2019); return weights."""
    residuals, remaining = np.eye(len(covariance)), np.ones(len(covariance), bool)
    while remaining.any():
        node = np.where(remaining, covariance.diagonal(), np.inf).argmin()
        remaining[node] = False
        coefficients = remaining * covariance[node] / covariance[node, node]
        residuals = residuals - np.outer(residuals[:, node], coefficients)
        covariance = covariance - np.outer(covariance[:, node], coefficients)
    return np.eye(len(covariance)) - residuals


def run_peer(case, l1, index):
    """Return the package's SHD on graph `index`, and its CPU seconds."""
    learn, (truth, rows) = load_dagma(), simulate_data(case, index)
    with threadpool_limits(1), contextlib.redirect_stderr(io.StringIO()):  # its progress bar
        start_time = time.process_time()
        weights = learn(rows, lambda1=l1)
    return compute_shd(weights, truth), time.process_time() - start_time


def measure_peer(pool, case, count):
    """Return the package's mean SHD and CPU seconds for the best value in PEER_L1."""
    pending = [pool.map(functools.partial(run_peer, case, l1), range(count)) for l1 in PEER_L1]
    return min(tuple(np.mean(list(results), axis=0)) for results in pending)


def run_jaxdag(learner, case, truths, covariances):
    """Return the SHD of each graph, and the CPU seconds per graph of a second call."""
    problem = jd.LinearSEM(covariances, samples=case.samples)
    jd.solve(problem, learner)
    start_time = time.process_time()
    weights = jd.solve(problem, learner).point
    seconds = (time.process_time() - start_time) / len(truths)
    return np.array(list(map(compute_shd, weights, truths, strict=True))), seconds


def measure_case(pool, case):
    peer_graph_count, graph_count = GRAPHS[case.nodes]
    peer_shd, peer_seconds = measure_peer(pool, case, peer_graph_count)
    truths, covariances = simulate_models(case, graph_count)
    shds, seconds = run_jaxdag(jd.learners.fast(), case, truths, covariances)
    greedy_shds = np.array(
        list(map(compute_shd, map(fit_greedy, covariances), truths, strict=True))
    )
    return {
        "graphs": str(case),
        "shared": peer_graph_count,
        "dagma's SHD": peer_shd,
        "fast's": shds[:peer_graph_count].mean(),
        "greedy's": greedy_shds[:peer_graph_count].mean(),
        "all": graph_count,
        "fast's on all": shds.mean(),
        "greedy's on all": greedy_shds.mean(),
        "dagma's CPU s": peer_seconds,
        "fast's CPU ms": 1000 * seconds,
        "times faster": peer_seconds / seconds,
    }


def measure_hard_case(case, count):
    """Return each learner's mean SHD on the same `count` graphs."""
    truths, covariances = simulate_models(case, count)
    problem = jd.LinearSEM(covariances, samples=case.samples)
    learners = {"fast": jd.learners.fast()} | {f"dagma({x})": jd.learners.dagma(x) for x in HARD_L1}
    row = {"graphs": str(case), "count": count, "edges": np.count_nonzero(truths) / count}
    for name, learner in learners.items():
        row[name] = np.mean(
            list(map(compute_shd, jd.solve(problem, learner).point, truths, strict=True))
        )
    return row


def measure_learners(case, count):
    """Return the mean SHD and CPU seconds of jaxdag's learners on the same `count` graphs."""
    learners = {f"fast({effort})": jd.learners.fast(effort) for effort in EFFORTS}
    learners |= {"DAGMA": jd.learners.dagma(0.02), "NOTEARS": jd.learners.notears()}
    learners |= {"GOLEM": jd.learners.golem()}
    rows = []
    for name, learner in learners.items():
        # A fast learner is timed on more graphs, which fill the engine's blocks.
        graphs = max(count, GRAPHS[case.nodes][1]) if name.startswith("fast") else count
        shds, seconds = run_jaxdag(learner, case, *simulate_models(case, graphs))
        rows.append({"learner": name, "SHD": shds[:count].mean(), "CPU s": seconds})
    return rows


def run_suite(quick):
    if importlib.util.find_spec("dagma") is None:
        raise SystemExit("dagma is missing: pip install --no-deps dagma tqdm")
    small = Case("ER", 1, 5)
    with ProcessPoolExecutor(count_cores(), multiprocessing.get_context("spawn")) as pool:
        rows = [measure_case(pool, case) for case in ([small] if quick else CASES)]
    rows += [measure_hard_case(*pair) for pair in ({small: 2} if quick else HARD_CASES).items()]
    return rows + (
        measure_learners(small, 2) if quick else measure_learners(PLOTTED, PLOTTED_GRAPHS)
    )


def plot_results(rows):
    points = {row["learner"]: (row["CPU s"], row["SHD"]) for row in rows if "learner" in row}
    fast_points = {name: points.pop(name) for name in list(points) if name.startswith("fast")}
    figure, axes = style.create_panels(size=(6, 3.6))
    axes.plot(*zip(*fast_points.values(), strict=True), "o-", color=style.BLUE, clip_on=False)
    axes.plot(*zip(*points.values(), strict=True), "s", color=style.VERMILLION)
    labelled_points = points | {
        name: fast_points[name] for name in ("fast(0.15)", "fast(0.25)", "fast(1)", "fast(4)")
    }
    for name, point in labelled_points.items():
        axes.annotate(name, point, xytext=(4, 5), textcoords="offset points")
    axes.set(xscale="log", xlabel="CPU seconds per graph", ylabel="Mean SHD", ylim=(0, None))
    axes.margins(x=0.15)
    axes.set_title(f"{PLOTTED}: {PLOTTED_GRAPHS} graphs, all learners run by jaxdag", loc="left")
    return figure
