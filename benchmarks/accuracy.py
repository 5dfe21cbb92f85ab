"""Final points of default flows, compared with SciPy's LSODA at a tight tolerance.

Each run has its own mu from 1e-10 to 1 and, on d nodes, its own graph. SciPy integrates
hand-written gradients.
"""

import functools
import itertools
import multiprocessing

import jax.numpy as jnp
import numba
import numpy as np
from scipy.integrate import odeint

import jaxdag as jd
from jaxdag.engine.devices import count_cores

MUS = 10.0 ** np.arange(-10, 1, 2)


@numba.njit
def evaluate_graph_field(z, t, mu, covariance, acyclicity):
    d = len(covariance)
    weights, identity = z.reshape(d, d), np.eye(d).astype(z.dtype)
    squares = weights * weights
    if acyclicity == "logdet":
        # Elimination without pivoting preserves the precision of the inverse's tiny entries.
        h_gradient = squares.copy()
        for k in range(d):
            h_gradient = h_gradient + np.outer(h_gradient[:, k], h_gradient[k]) / (
                1 - h_gradient[k, k]
            )
        h_gradient += identity
    elif acyclicity == "polynomial":
        h_gradient = np.linalg.matrix_power(identity + squares / d, d - 1)
    else:
        term, h_gradient = identity.copy(), identity.copy()
        for k in range(1, 12):
            term = term @ squares / (128 * k)
            h_gradient += term
        h_gradient = np.linalg.matrix_power(h_gradient, 128)
    gradient = mu * covariance.astype(z.dtype) @ (weights - identity) + 2 * weights * h_gradient.T
    return (gradient * (identity - 1)).ravel()


def evaluate_paper_field(z, t, mu):
    x, y = z
    return -np.array([mu * (x - 0.5) + x * y * y, mu * (1.25 * y - 0.5) + y * x * x])


def compute_paper_fit(z):
    return ((1 - z[1] / 2) ** 2 + z[1] ** 2 + (0.5 - z[0]) ** 2 + 1) / 2


def compute_paper_penalty(z):
    return (z[0] * z[1]) ** 2 / 2


def evaluate_translated_field(z, t, mu):
    return evaluate_paper_field(z - [0.7, -0.4], t, mu)


def evaluate_himmelblau_field(z, t, mu):
    p, q = z[0] ** 2 + z[1] - 11, z[0] + z[1] ** 2 - 7
    return -mu * np.array([4 * z[0] * p + 2 * q, 2 * p + 4 * z[1] * q])


def evaluate_product_field(z, t, mu):
    others = np.array([z[1] * z[2], z[0] * z[2], z[0] * z[1]])
    return -mu * (z - [0.5, -0.8, 1.1]) - z * others**2


def evaluate_ring_field(z, t, mu):
    return -mu * np.array([0.3 - 2 * z[0], 0]) - z * (z @ z - 1)


OBJECTIVES = {
    "the paper's f and h": (
        jd.Objective(compute_paper_fit, compute_paper_penalty, size=2),
        evaluate_paper_field,
    ),
    "the same, moved": (
        jd.Objective(
            lambda z: compute_paper_fit(z - np.array([0.7, -0.4])),
            lambda z: compute_paper_penalty(z - np.array([0.7, -0.4])),
            size=2,
        ),
        evaluate_translated_field,
    ),
    "Himmelblau": (
        jd.Objective(lambda z: (z[0] ** 2 + z[1] - 11) ** 2 + (z[0] + z[1] ** 2 - 7) ** 2, size=2),
        evaluate_himmelblau_field,
    ),
    "three planes": (
        jd.Objective(
            lambda z: jnp.sum((z - np.array([0.5, -0.8, 1.1])) ** 2) / 2,
            lambda z: (z[0] * z[1] * z[2]) ** 2 / 2,
            size=3,
        ),
        evaluate_product_field,
    ),
    "two wells on a ring": (
        jd.Objective(lambda z: 0.3 * z[0] - z[0] ** 2, lambda z: (z @ z - 1) ** 2 / 4, size=2),
        evaluate_ring_field,
    ),
}


def solve_with_scipy(field, start, mu, *arguments):
    def compute_jacobian(z, t, *arguments):
        """Use complex steps, since finite differences would lose a small mu to rounding."""
        steps = z + 1e-30j * np.eye(len(z))
        return np.array([field(step, t, *arguments).imag for step in steps]).T / 1e-30

    options = {"rtol": 1e-9, "atol": 1e-13, "mxstep": 10**5}
    path = odeint(
        field, start.ravel(), [0, 1e4 / mu], (mu, *arguments), compute_jacobian, **options
    )
    return path[-1].reshape(start.shape)


def build_graph_case(nodes, acyclicity, runs):
    """Return the problem, each run's mu and start, and SciPy's arguments."""
    rng = np.random.default_rng(nodes)
    weights = np.array([jd.graphs.erdos_renyi(nodes, 1, rng) for _ in range(runs)])
    problem, mu = jd.LinearSEM.from_weights(weights, acyclicity), np.resize(MUS, runs)
    starts = rng.uniform(-2, 2, weights.shape) * (1 - np.eye(nodes))
    if acyclicity == "logdet":
        radius = abs(np.linalg.eigvals(starts**2)).max(axis=1)
        starts *= np.sqrt(rng.uniform(0.05, 0.95, runs) / radius)[:, None, None]
    rows = zip(starts, mu, problem.covariance, strict=True)
    return problem, mu, starts, [(evaluate_graph_field, *row, acyclicity) for row in rows]


def build_objective_case(name, runs):
    (problem, field), mu = OBJECTIVES[name], np.resize(MUS, runs)
    starts = np.random.default_rng(0).uniform(-2, 2, (runs, problem.size))
    return problem, mu, starts, [(field, *row) for row in zip(starts, mu, strict=True)]


CASES = {
    f"{nodes} nodes, {acyclicity}": functools.partial(build_graph_case, nodes, acyclicity)
    for nodes, acyclicity in itertools.product((3, 4, 5), ("logdet", "polynomial", "expm"))
} | {name: functools.partial(build_objective_case, name) for name in OBJECTIVES}


def measure_case(name, runs, pool):
    problem, mu, starts, arguments = CASES[name](runs)
    solution = jd.solve(problem, mu[:, None], starts)
    errors = (
        abs(solution.point - pool.starmap(solve_with_scipy, arguments))
        .reshape(runs, -1)
        .max(axis=1)
    )
    return {
        "problem": name,
        "runs": runs,
        "end elsewhere": int((~(errors < 1e-4) | ~solution.converged).sum()),
        "mean steps": float(solution.steps.mean()),
    }


def run_suite(quick):
    names, runs = (["the paper's f and h"], 24) if quick else (CASES, 600)
    with multiprocessing.get_context("spawn").Pool(count_cores()) as pool:
        return [measure_case(name, runs, pool) for name in names]
