"""The d-node problem in NumPy and SciPy alone."""

import itertools

import numpy as np
from scipy import linalg
from scipy.integrate import solve_ivp


def compute_covariance(weights):
    effects = np.linalg.inv(np.eye(len(weights)) - weights)
    return effects.T @ effects


def draw_covariance(nodes, seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(nodes + 3, nodes)) * rng.uniform(0.5, 2, nodes)
    return rows.T @ rows / len(rows)


def compute_score(covariance, order):
    return (np.diag(np.linalg.cholesky(covariance[np.ix_(order, order)])) ** 2).sum() / 2


def compute_min_score(covariance):
    return min(
        compute_score(covariance, order) for order in itertools.permutations(range(len(covariance)))
    )


def compute_penalty(name, weights):
    """Return h and its gradient with respect to the squared weights."""
    squares, d, identity = weights**2, len(weights), np.eye(len(weights))
    if name == "logdet":
        return -np.linalg.slogdet(identity - squares)[1], np.linalg.inv(identity - squares).T
    if name == "expm":
        return np.trace(linalg.expm(squares)) - d, linalg.expm(squares).T
    power = np.linalg.matrix_power(identity + squares / d, d - 1)
    return np.trace(power @ (identity + squares / d)) - d, power.T


def compute_gradient(name, weights, covariance, mu):
    identity = np.eye(len(weights))
    full_gradient = (
        mu * covariance @ (weights - identity) + 2 * weights * compute_penalty(name, weights)[1]
    )
    return full_gradient * (1 - identity)


def solve_flow(name, covariance, schedule, start):
    point = start * (1 - np.eye(len(start)))
    for mu in schedule:

        def evaluate_field(t, z, mu=mu):
            return -compute_gradient(name, z.reshape(start.shape), covariance, mu).ravel()

        path = solve_ivp(
            evaluate_field, (0, 1e4 / mu), point.ravel(), "LSODA", rtol=1e-9, atol=1e-12
        )
        point = path.y[:, -1].reshape(start.shape)
    return point
