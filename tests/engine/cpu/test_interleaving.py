import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdag as jd
from jaxdag.engine.cpu.interleaving import call_interleaved, move_lanes_first, move_lanes_last
from jaxdag.graphs.matrices import invert_shifted

LANES = 5
RANDOM = np.random.default_rng(0)
PER_LANE, SHARED = RANDOM.normal(size=(LANES, 5, 7)), RANDOM.normal(size=(1, 5, 7))


def compute_running_sums(x, y):
    def scan_body(total, rows):
        return total * x[0] + rows[0] @ rows[1], total.sum()

    return jax.lax.scan(scan_body, y[0], (x, y), reverse=True)


@pytest.mark.x64
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x.T @ y, y @ x.T, x @ y[0], x.ravel() @ y.ravel(), y * 2),
        lambda x, y: (x.sum(), x.max(axis=0), (x > y).any(axis=1), x.ravel().min(), x.argmax()),
        lambda x, y: jnp.concatenate([x[::2, 1:], y[:1, :6]]).T.reshape(-1) * x[0, 0],
        lambda x, y: (jnp.pad(x, 1), jnp.sort(x), x[x[:, 0].argmin()], jnp.outer(x[0], y[:, 1])),
        lambda x, y: invert_shifted(x[:, :5] ** 2 / 20, 1 + y[0, 0] ** 2),
        lambda x, y: jax.grad(lambda x: jnp.linalg.slogdet(x @ y.T)[1])(x),
        lambda x, y: x + jax.random.normal(jax.random.key((x > 0).sum()), x.shape),
        lambda x, y: ((x > 1) @ (y > 0).T, (x[0] > 1) @ (y[0] > 0), (x > 0).max(axis=0)),
        compute_running_sums,
    ],
)
def test_each_lane_matches_the_unbatched_function(function):
    def apply_to_lanes(*arrays):
        return move_lanes_first(
            call_interleaved(lambda pair: function(*pair), move_lanes_last(arrays))
        )

    batched, single = jax.jit(apply_to_lanes)(PER_LANE, SHARED), jax.jit(function)
    for lane in range(LANES):
        expected = jax.tree.leaves(single(PER_LANE[lane], SHARED[0]))
        for actual, reference in zip(jax.tree.leaves(batched), expected, strict=True):
            np.testing.assert_allclose(actual[lane], reference, rtol=1e-10)


def test_many_runs_of_different_lengths_follow_adam_in_numpy():
    runs, identity = 70, np.eye(5)
    graphs = [jd.graphs.erdos_renyi(5, 1, seed=seed) for seed in range(runs)]
    covariances = jd.LinearSEM.from_weights(graphs).covariance
    starts, steps = RANDOM.normal(size=(runs, 5, 5)) / 9, RANDOM.integers(1, 60, runs)
    problem = jd.LinearSEM(covariances, l1=0.03, diagonal=True)
    solution = jd.solve(problem, 0.1, starts, jd.GuardedAdam(steps=steps[:, None]))

    W, mean, square = starts, 0, 0
    for count in range(1, steps.max() + 1):
        gradient = 0.1 * (covariances @ (W - identity) + 0.03 * np.sign(W))
        gradient += 2 * W * np.linalg.inv(identity - W * W).swapaxes(1, 2)
        mean, square = 0.99 * mean + 0.01 * gradient, 0.999 * square + 0.001 * gradient**2
        direction = mean / (1 - 0.99**count) / (np.sqrt(square / (1 - 0.999**count)) + 1e-8)
        W = W - 3e-4 * direction * (count <= steps)[:, None, None]
    np.testing.assert_array_equal(solution.steps, steps)
    np.testing.assert_allclose(solution.point, W, atol=1e-10)
