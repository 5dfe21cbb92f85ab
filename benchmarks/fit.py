"""`fit` against DAGMA, FLOP and the greedy equal-variance ordering, all pinned to one core.

Three environment variables configure it:

- SACHS: a directory with the two `sachs.2005.*.txt` files of
  github.com/cmu-phil/example-causal-datasets, to add the rows for that data.
- NETWORKS: a directory of tables NAME.csv, each with its true graph in NAME.edges.csv (columns
  source and target), to add a row for each.
- PEERS: which of "dagma,flop" to run; by default both, which need the `bench-fit` extra.
"""

import contextlib
import functools
import io
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from jaxdag import graphs
from jaxdag.data.tables import read_table
from jaxdag.fitting import initial_orders, noise
from jaxdag.fitting.bic import compute_default_penalty
from jaxdag.fitting.data import from_table
from jaxdag.fitting.edge_orientation import find_equivalence_class
from jaxdag.fitting.families import Families
from jaxdag.fitting.fit import fit
from jaxdag.fitting.scores import EqualVariance
from jaxdag.fitting.search import LocalSearch

FIRST_SEED = 7000  # the defaults of `fit` were chosen on seeds below 1000
Learner = Callable[[np.ndarray], np.ndarray]
Case = tuple[np.ndarray, np.ndarray]  # data, and the adjacency to find


def run_suite(quick: bool) -> list[dict]:
    sizes, seed_count = ((20,), 2) if quick else ((20, 50, 100), 10)
    with _pin_to_one_core():
        rows = [row for nodes in sizes[:2] for row in _measure_free_variance(nodes, seed_count)]
        if "NETWORKS" in os.environ:
            rows += _measure_networks(Path(os.environ["NETWORKS"]))
        rows += [row for nodes in sizes for row in _measure_equal_variance(nodes, seed_count)]
        rows += _measure_other_data(seed_count, quick)
        rows += [_measure_first_call(nodes) for nodes in sizes]
        if "SACHS" in os.environ:
            rows += _measure_sachs(Path(os.environ["SACHS"]))
    return rows


def compute_shd(learned: np.ndarray, truth: np.ndarray) -> int:
    """Count node pairs whose edge differs: absent, forward, backward or undirected."""
    differs = learned != truth
    return int(np.triu(differs | differs.T, 1).sum())


def _measure_free_variance(nodes: int, seed_count: int) -> Iterator[dict]:
    learners = {"jaxdag": _fit_default, **_select_peers("flop")}
    for density in (2, 4):
        cases = _to_equivalence_classes(
            _simulate_cases(nodes, density, seed_count, noise_scale=np.geomspace(0.5, 2, nodes))
        )
        case = f"ER{density} d={nodes}"
        yield {"table": "free variances", "case": case, **_compare_learners(learners, cases)}


def _measure_networks(directory: Path) -> Iterator[dict]:
    learners = {"jaxdag": _fit_default, **_select_peers("flop")}
    for edges in sorted(directory.glob("*.edges.csv")):
        name = edges.name.removesuffix(".edges.csv")
        table = read_table(directory / f"{name}.csv")
        dag = _build_dag(table.columns, pd.read_csv(edges, dtype=str).to_numpy())
        for parts in (1, 2, 5):
            cases = _to_equivalence_classes(
                [(X, dag) for X in np.array_split(table.to_numpy(), parts)]
            )
            case = f"{name} d={len(dag)}, {parts} x {len(table) // parts} rows"
            yield {"table": "networks", "case": case, **_compare_learners(learners, cases)}


def _measure_equal_variance(nodes: int, seed_count: int) -> Iterator[dict]:
    learners = {"jaxdag": _fit_equal_variance, **_select_peers("dagma"), "greedy": _fit_greedy}
    for density in (2, 4):
        row = _compare_learners(learners, _simulate_cases(nodes, density, seed_count))
        yield {"table": "equal variances", "case": f"ER{density} d={nodes}", **row}


def _measure_other_data(seed_count: int, quick: bool) -> Iterator[dict]:
    families = {
        "ER2 d=12": _simulate_cases(12, 2, seed_count),
        "ER2 d=16": _simulate_cases(16, 2, seed_count),
        "ER2 d=20, exponential noise": _simulate_cases(20, 2, seed_count, noise="exponential"),
        "ER2 d=20, 100 rows": _simulate_cases(20, 2, seed_count, rows=100),
        "no edges, d=50": _simulate_cases(50, 0, seed_count),
        "scale-free 4, parent hubs, d=50": _simulate_cases(
            50, 4, seed_count, draw=functools.partial(graphs.scale_free, hubs="parents")
        ),
    }
    if not quick:
        families["ER2 d=200"] = _simulate_cases(200, 2, seed_count)
        families["ER2 d=1000, 5000 rows, one seed"] = _simulate_cases(1000, 2, 1, rows=5000)
    for name, cases in families.items():
        row = _compare_learners(
            {"default": _fit_default}, _to_equivalence_classes(cases)
        ) | _compare_learners({"equal": _fit_equal_variance}, cases)
        yield {"table": "other data", "case": name, **row}


def _measure_first_call(nodes: int) -> dict:
    """Time a new process: imports with the first fit, the first fit alone, and the command."""
    script = (
        "import sys, time; t0 = time.perf_counter(); import numpy; from jaxdag import fit;"
        "X = numpy.load(sys.argv[1]); t1 = time.perf_counter(); fit(X);"
        "t2 = time.perf_counter(); print(t2 - t0, t2 - t1)"
    )
    [(X, _)] = _simulate_cases(nodes, 4, 1)
    with tempfile.TemporaryDirectory() as directory:
        np.save(f"{directory}/X.npy", X)
        np.savetxt(f"{directory}/X.csv", X, delimiter=",")
        output = subprocess.check_output([sys.executable, "-c", script, f"{directory}/X.npy"])
        command = [sys.executable, "-c", "from jaxdag.cli import main; main()"]
        start_time = time.perf_counter()
        subprocess.check_output([*command, "fit", f"{directory}/X.csv"])
        seconds = time.perf_counter() - start_time
    with_imports, fit_seconds = map(float, output.split())
    return {
        "table": "first call",
        "case": f"ER4 d={nodes}",
        "first_seconds": fit_seconds,
        "with_imports_seconds": with_imports,
        "command_seconds": seconds,
    }


def _measure_sachs(directory: Path) -> Iterator[dict]:
    table = read_table(directory / "sachs.2005.continuous.txt")
    consensus = (directory / "sachs.2005.ground.truth.graph.txt").read_text()
    dag = _build_dag(table.columns, re.findall(r"(\w+) --> (\w+)", consensus))
    learners = {"jaxdag": _fit_default, **_select_peers("dagma", "flop")}
    for rows in (len(table), 853):
        raw = table.to_numpy()[:rows]
        for form, X in (("raw", raw), ("log-standardised", np.log(raw) / np.log(raw).std(0))):
            row = {"table": "Sachs", "case": f"{rows} rows, {form}", "empty_shd": int(dag.sum())}
            for name, learner in learners.items():
                learned = learner(X)
                pairs = np.triu(learned | learned.T, 1)
                row[f"{name}_shd"] = compute_shd(learned, dag)
                row[f"{name}_edges"] = int(pairs.sum())
                row[f"{name}_true_pairs"] = int((pairs & (dag | dag.T)).sum())
                row[f"{name}_undirected"] = int((pairs & learned & learned.T).sum())
            yield row


def _build_dag(names: pd.Index, edges: Iterable[Sequence[str]]) -> np.ndarray:
    dag = pd.DataFrame(False, names, names)
    for source, target in edges:
        dag.loc[source, target] = True
    return dag.to_numpy()


def _to_equivalence_classes(cases: list[Case]) -> list[Case]:
    """Return `cases` with each DAG replaced by its equivalence class."""
    return [(X, find_equivalence_class(dag, np.zeros_like(dag))) for X, dag in cases]


def _simulate_cases(
    nodes: int,
    density: int,
    seed_count: int,
    rows: int = 1000,
    draw: Callable = graphs.erdos_renyi,
    **options: object,
) -> list[Case]:
    generators = [np.random.default_rng(FIRST_SEED + seed) for seed in range(seed_count)]
    models = [(draw(nodes, density, rng), rng) for rng in generators]
    return [(graphs.simulate(W, rows, rng, **options), W != 0) for W, rng in models]


def _compare_learners(learners: dict[str, Learner], cases: list[Case]) -> dict:
    """Return mean SHD and seconds. Interleaving makes machine load affect all learners equally."""
    row = {f"{name}_{metric}": 0.0 for name in learners for metric in ("shd", "seconds")}
    _fit_default(cases[0][0][:, :5])
    for X, truth in cases:
        for name, learner in learners.items():
            start_time = time.process_time()
            learned = learner(X)
            row[f"{name}_seconds"] += (time.process_time() - start_time) / len(cases)
            row[f"{name}_shd"] += compute_shd(learned, truth) / len(cases)
    return row


def _fit_default(X: np.ndarray) -> np.ndarray:
    return fit(X).adjacency


def _fit_equal_variance(X: np.ndarray) -> np.ndarray:
    return fit(X, model="equal-variance").adjacency


def _select_peers(*names: str) -> dict[str, Learner]:
    peers = {"dagma": _fit_dagma, "flop": _fit_flop}
    requested = os.environ.get("PEERS", "dagma,flop").split(",")
    return {name: peers[name] for name in names if name in requested}


def _fit_dagma(X: np.ndarray) -> np.ndarray:
    from dagma.linear import DagmaLinear

    with contextlib.redirect_stderr(io.StringIO()):  # its progress bar
        # A retry changes `s` in place, so the default list would leak into later calls.
        return DagmaLinear("l2").fit(X.copy(), lambda1=0.02, s=[1, 0.9, 0.8, 0.7, 0.6]) != 0


def _fit_flop(X: np.ndarray) -> np.ndarray:
    import flopsearch

    return flopsearch.flop((X - X.mean(0)) / X.std(0), 2.0, restarts=50) != 0


def _fit_greedy(X: np.ndarray) -> np.ndarray:
    """Run the initial ordering and parent selection of the equal-variance model, without search."""
    data, (rows, nodes) = from_table(X), X.shape
    no_edges = np.zeros((nodes, nodes), bool)
    penalty = compute_default_penalty("equal-variance", rows, nodes)
    families = Families(data.correlation, rows, penalty, no_edges, no_edges)
    covariance = noise.scale_to_noise_units(data)
    score = EqualVariance(rows, np.diag(covariance))
    return LocalSearch(families, score, initial_orders.order_sources_first(covariance), seed=0).dag


@contextlib.contextmanager
def _pin_to_one_core() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(threadpool_limits(1))
        if sys.platform == "linux":
            cores = os.sched_getaffinity(0)
            stack.callback(os.sched_setaffinity, 0, cores)
            os.sched_setaffinity(0, {max(cores)})
        yield
