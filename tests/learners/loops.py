"""The published algorithms as plain NumPy and SciPy loops, with derivatives by hand."""

import numpy as np
from scipy import linalg, optimize

import jaxdag as jd


def sample_covariance(nodes, seed, edges_per_node=1):
    weights = jd.graphs.erdos_renyi(nodes, edges_per_node, seed=seed)
    noise = np.random.default_rng(seed).standard_normal((500, nodes))
    return np.cov((noise @ np.linalg.inv(np.eye(nodes) - weights)).T, bias=True)


def run_dagma_stage(S, W, mu, s, rate, l1, steps, check_every, rtol, events):
    """Return the stage's end point, or None if the stage must be retried."""
    eye, m, v, direction, last = np.eye(len(S)), 0, 0, 0, np.inf
    for step in range(1, steps + 1):
        while abs(np.linalg.eigvals(W * W)).max() >= s:
            if step == 1 or s <= 0.9:
                events.add("retry")
                return None
            events.add("backtrack")
            rate /= 2
            W = W + rate * direction
        gradient = mu * (S @ (W - eye) + l1 * np.sign(W)) + 2 * W * np.linalg.inv(s * eye - W * W).T
        m, v = 0.99 * m + 0.01 * gradient, 0.999 * v + 0.001 * gradient**2
        direction = m / (1 - 0.99**step) / (np.sqrt(v / (1 - 0.999**step)) + 1e-8)
        W = W - rate * direction
        if step % check_every == 0:
            loss = np.trace((eye - W).T @ S @ (eye - W)) / 2 + l1 * abs(W).sum()
            value = mu * loss - np.linalg.slogdet(eye - W * W / s)[1]
            if abs(value - last) <= rtol * abs(last) < np.inf:
                events.add("early end")
                break
            last = value
    return W


def run_dagma(S, l1, rate, steps, check_every, rtol, events):
    W = np.zeros_like(S)
    for mu, s in zip([1, 0.1, 0.01, 1e-3, 1e-4], [1, 0.9, 0.8, 0.7, 0.6], strict=True):
        stage_rate, settings = rate, (l1, steps, check_every, rtol, events)
        while (end := run_dagma_stage(S, W, mu, s, stage_rate, *settings)) is None:
            stage_rate, s = stage_rate / 2, s + 0.1
        W = end
    return W


def run_notears(S, l1):
    eye = np.eye(len(S))
    bounds = [(0, 0 if on_diagonal else None) for on_diagonal in 2 * list(eye.ravel())]

    def to_weights(parts):
        return np.subtract(*parts.reshape(2, *S.shape))

    def compute_objective(parts):
        W = to_weights(parts)
        walks = linalg.expm(W * W)
        h = np.trace(walks - eye)
        value = np.trace((eye - W).T @ S @ (eye - W)) / 2 + alpha * h + rho * h**2 / 2
        gradient = S @ (W - eye) + (alpha + rho * h) * 2 * W * walks.T
        return value + l1 * parts.sum(), np.ravel([l1 + gradient, l1 - gradient])

    parts, alpha, rho, last = np.zeros(2 * S.size), 0.0, 1.0, np.inf
    while last > 1e-8 and rho < 1e16:
        end = optimize.minimize(
            compute_objective, parts, jac=True, method="L-BFGS-B", bounds=bounds
        ).x
        h = np.trace(linalg.expm(to_weights(end) ** 2) - eye)
        if h > last / 4:
            rho *= 10
        else:
            parts, alpha, last = end, alpha + rho * h, h
    return to_weights(end)
