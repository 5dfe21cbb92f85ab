"""DAGMA and NOTEARS against the packages `dagma` and `gcastle`, on the same data and in float64.

    pip install --no-deps dagma gcastle tqdm

Each side gets one process or thread per core, and one thread of BLAS in each. A peer is too slow
for many graphs, so it learns the first few of those that jaxdag learns, and accuracy is compared
on these. Times are CPU seconds per graph, after compiling.
"""

import contextlib
import functools
import importlib.util
import io
import logging
import multiprocessing
import sys
import time
import types
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import stats
from threadpoolctl import threadpool_limits

import jaxdag as jd
from jaxdag.engine.devices import count_cores

SAMPLES, THRESHOLD = 1000, 0.3


class Case(NamedTuple):
    learner: str
    nodes: int
    edges_per_node: int
    peer_graphs: int
    graphs: int


CASES = [
    Case("dagma", 10, 2, 10, 256),
    Case("dagma", 10, 4, 10, 160),
    Case("dagma", 20, 2, 10, 192),
    Case("dagma", 20, 4, 20, 160),
    Case("dagma", 50, 2, 8, 12),
    Case("dagma", 100, 2, 2, 2),
    Case("notears", 10, 2, 20, 128),
    Case("notears", 10, 4, 10, 64),
    Case("notears", 20, 2, 6, 32),
]
QUICK_CASES = [Case("dagma", 5, 1, 2, 4), Case("notears", 5, 1, 2, 4)]


def simulate_data(case, seed):
    """Return a random graph's weights, and samples drawn from it with unit Gaussian noise."""
    weights = jd.graphs.erdos_renyi(case.nodes, case.edges_per_node, seed=seed)
    noise = np.random.default_rng([seed, 1]).standard_normal((SAMPLES, case.nodes))
    return weights, noise @ np.linalg.inv(np.eye(case.nodes) - weights)


def compute_shd(weights, truth):
    """Count node pairs whose edge differs. Scores jaxdag and the peers alike, without pruning."""
    differs = (abs(weights) > THRESHOLD) != (truth != 0)
    return int(np.triu(differs | differs.T, 1).sum())


def load_dagma():
    from dagma.linear import DagmaLinear

    # A retry raises an entry of `s` in place, so the default list would leak into later calls.
    return lambda data, **options: DagmaLinear("l2").fit(data, s=[1, 0.9, 0.8, 0.7, 0.6], **options)


def load_notears():
    # gCastle imports torch, which its NOTEARS never calls. So load that one file, without it.
    import castle

    source = Path(castle.__file__).parent / "algorithms/gradient/notears/linear.py"
    spec = importlib.util.spec_from_file_location("castle_notears", source)
    module = importlib.util.module_from_spec(spec)
    sys.modules["torch"] = types.ModuleType("torch")
    spec.loader.exec_module(module)
    del sys.modules["torch"]
    logging.disable(logging.INFO)

    def learn(data):
        model = module.Notears()
        model.learn(data)
        return np.asarray(model.weight_causal_matrix)

    return learn


PEERS = {"dagma": ("dagma", load_dagma), "notears": ("castle", load_notears)}


def run_peer(case, seed):
    """Return the peer's weights for one graph, and its CPU seconds."""
    learn, (_, data) = PEERS[case.learner][1](), simulate_data(case, seed)
    with threadpool_limits(1), contextlib.redirect_stderr(io.StringIO()):  # its progress bar
        start_time = time.process_time()
        return learn(data), time.process_time() - start_time


def run_jaxdag(case):
    """Return the weights of all graphs, the CPU seconds per graph and the mean active cores."""
    learner = getattr(jd.learners, case.learner)()
    tables = [simulate_data(case, seed)[1] for seed in range(case.graphs)]
    covariances = np.array([np.cov(data.T, bias=True) for data in tables])
    # Independent nodes are learned at once, with the same compiled program.
    jd.solve(jd.LinearSEM(np.broadcast_to(np.eye(case.nodes), covariances.shape)), learner)
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    weights = jd.solve(jd.LinearSEM(covariances), learner).point
    seconds = time.process_time() - start_cpu_time
    return weights, seconds / case.graphs, seconds / (time.perf_counter() - start_time)


def compare_results(case, result, peer_results):
    (weights, seconds, active_cores), (peer_weights, peer_seconds) = (
        result,
        zip(*peer_results, strict=True),
    )
    truths = [simulate_data(case, seed)[0] for seed in range(case.peer_graphs)]
    shds, peer_shds = (
        np.array(list(map(compute_shd, learned, truths, strict=False)))
        for learned in (weights, peer_weights)
    )
    margin = stats.t.ppf(0.975, len(shds) - 1) * stats.sem(shds - peer_shds)
    return {
        "learner": case.learner,
        "graphs": f"ER{case.edges_per_node}, d = {case.nodes}",
        "SHD": shds.mean(),
        "peer's SHD": peer_shds.mean(),
        "paired difference, 95%": f"{(shds - peer_shds).mean():+.2f} ± {margin:.2f}",
        "same SHD": f"{(shds == peer_shds).sum()} of {len(shds)}",
        "CPU s": seconds,
        "peer's CPU s": np.mean(peer_seconds),
        "times faster": np.mean(peer_seconds) / seconds,
        "cores busy": active_cores,
    }


def run_suite(quick):
    if missing := [name for name, _ in PEERS.values() if importlib.util.find_spec(name) is None]:
        raise SystemExit(f"{missing[0]} is missing: pip install --no-deps dagma gcastle tqdm")
    rows = []
    with ProcessPoolExecutor(count_cores(), multiprocessing.get_context("spawn")) as pool:
        for case in QUICK_CASES if quick else CASES:
            peer_results = list(
                pool.map(functools.partial(run_peer, case), range(case.peer_graphs))
            )
            rows.append(compare_results(case, run_jaxdag(case), peer_results))
    return rows
