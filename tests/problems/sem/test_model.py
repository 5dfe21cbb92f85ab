import functools
import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxdag as jd
from jaxdag.problems.sem.acyclicity import ACYCLICITY_FUNCTIONS
from tests import oracles
from tests import sem_oracles as oracle

FORK = np.array([[0, 1, 0.5], [0, 0, 0], [0, 0, 0]])
COVARIANCE, OFF_DIAGONAL = oracle.compute_covariance(FORK), 1 - np.eye(3)
STARTS = np.random.default_rng(0).uniform(-2, 2, (200, 3, 3))


def compute_spectral_radius(weights):
    return abs(np.linalg.eigvals((weights * OFF_DIAGONAL) ** 2)).max(axis=-1)


def classify_points(covariance, points):
    unmoved = jd.GradientDescent(0.1, steps=0)
    return jd.solve(jd.LinearSEM(covariance, "polynomial"), 1.0, np.array(points), unmoved).outcome


def test_two_nodes_with_the_polynomial_follow_the_reference_flows():
    cases = oracles.load_reference("flow")
    a, mu = oracles.get_column(cases, "a", "mu").T
    starts = oracles.get_column(cases, "x0", "y0")
    edge = np.array([[0, 1], [0, 0]])
    problem = jd.LinearSEM.from_weights(a[:, None, None] * edge, "polynomial")
    matrices = starts[:, :1, None] * edge + starts[:, 1:, None] * edge.T
    actual, pair = (
        jd.solve(problem, mu[:, None], matrices),
        jd.solve(jd.Bivariate(a), mu[:, None], starts),
    )
    is_ranked = actual.outcome != jd.Outcome.UNRANKED  # at a large mu, no minimum is near a DAG
    assert is_ranked.mean() > 0.5
    np.testing.assert_array_equal(
        actual.outcome[is_ranked], np.array(oracles.get_labels(cases))[is_ranked]
    )
    np.testing.assert_allclose(actual.point[:, [0, 1], [1, 0]], pair.point, rtol=1e-8, atol=1e-12)
    np.testing.assert_allclose(actual.value, pair.value, rtol=1e-10)


def test_the_homotopy_can_miss_the_optimum_on_three_nodes():
    schedule = np.geomspace(1e3, 1e-5, 41)
    solution = jd.solve(jd.LinearSEM.from_weights(FORK, "polynomial"), schedule, STARTS[:20])
    expected = oracle.solve_flow("polynomial", COVARIANCE, schedule, STARTS[0])
    assert (solution.outcome == jd.Outcome.SPURIOUS).all() and solution.converged.all()
    np.testing.assert_allclose(
        solution.point, np.broadcast_to(expected, solution.point.shape), atol=1e-7
    )
    order = (abs(expected) > 0.01).sum(axis=0).argsort()
    assert oracle.compute_score(COVARIANCE, order) > oracle.compute_min_score(COVARIANCE) + 0.01


def test_unrolled_steps_match_numpy_and_leaving_the_domain_is_a_failure():
    starts = 0.3 * STARTS
    sizes = np.resize([0.05, 3.0], len(starts))
    solution = jd.solve(
        jd.LinearSEM(COVARIANCE), 0.5, starts, jd.GradientDescent(sizes[:, None], 3)
    )
    points, left = starts * OFF_DIAGONAL, np.zeros(len(starts), bool)
    for _ in range(3):
        gradients = [oracle.compute_gradient("logdet", point, COVARIANCE, 0.5) for point in points]
        points = points - sizes[:, None, None] * gradients
        left |= compute_spectral_radius(points) >= 1
    assert left.any() and not left.all()
    np.testing.assert_array_equal(solution.outcome == jd.Outcome.DIVERGED, left)
    np.testing.assert_allclose(solution.point[~left], points[~left], atol=1e-12)

    unmoved = jd.GradientDescent(sizes[:, None], 0)
    initial = jd.solve(jd.LinearSEM(COVARIANCE), 0.5, STARTS, unmoved).point
    inside = compute_spectral_radius(STARTS) < 1
    assert inside.any() and compute_spectral_radius(initial[~inside]).max() <= 0.5
    np.testing.assert_array_equal(initial[inside], STARTS[inside] * OFF_DIAGONAL)


@pytest.mark.parametrize(
    "method",
    [jd.GradientFlow(), jd.HeavyBall(), jd.ProximalHeavyBall(), jd.Optax.named("adam", steps=3000)],
    ids=lambda method: type(method).__name__,
)
def test_methods_stay_in_the_domain_and_reach_scipys_minimum(method):
    solution = jd.solve(jd.LinearSEM(COVARIANCE), [10, 0.1], STARTS[:16], method)
    expected = oracle.solve_flow("logdet", COVARIANCE, [10, 0.1], np.zeros((3, 3)))
    assert (solution.outcome == jd.Outcome.UNRANKED).all()  # mu = 0.1 leaves it far from any DAG
    assert abs(solution.point - expected).max() < (1e-6 if method.max_iterations is None else 1e-2)


@functools.cache
def compile_curvature(name):
    return jax.jit(lambda problem, mu, W: problem.curvature(mu, problem.pack(W)))


@pytest.mark.x64
@pytest.mark.parametrize("name", ACYCLICITY_FUNCTIONS)
@given(seed=st.integers(0, 9999), power=st.floats(-4, 4), size=st.floats(0.001, 0.999))
def test_the_default_step_descends_and_stays_in_the_domain(name, seed, power, size):
    covariance, mu = oracle.draw_covariance(3, seed), 10**power
    point = STARTS[seed % 200] ** 3 * OFF_DIAGONAL
    point *= np.sqrt(size / compute_spectral_radius(point)) * (1 if name == "logdet" else 3)
    bound = float(compile_curvature(name)(jd.LinearSEM(covariance, name), mu, point))
    gradient = oracle.compute_gradient(name, point, covariance, mu)
    moved = point - gradient / bound

    def g(W):
        residuals = np.eye(3) - W
        return (
            mu * np.trace(residuals.T @ covariance @ residuals) / 2
            + oracle.compute_penalty(name, W)[0]
        )

    assert name != "logdet" or compute_spectral_radius(moved) < 1
    assert g(moved) <= g(point) - (gradient**2).sum() / (2 * bound)


def regress_in_order(covariance, order):
    weights = np.zeros_like(covariance)
    for index, node in enumerate(order):
        before = list(order[:index])
        weights[before, node] = np.linalg.solve(
            covariance[before][:, before], covariance[before, node]
        )
    return weights


@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
def test_a_run_is_ranked_by_its_order_only_if_its_own_weights_fit(scale):
    truth = np.zeros((4, 4))
    truth[0, 1], truth[1, 2], truth[0, 3] = 30, -20, 0.02
    covariance = scale * oracle.compute_covariance(truth)
    dags = np.array([regress_in_order(covariance, p) for p in itertools.permutations(range(4))])
    is_truth = abs(dags - truth).max(axis=(1, 2)) < 1e-6
    assert is_truth.sum() == 3
    np.testing.assert_array_equal(classify_points(covariance, dags), np.where(is_truth, 0, 1))
    off_by = [truth + error * np.eye(4, k=3) for error in (0.05, 0.2, 38)]
    assert classify_points(covariance, off_by).tolist() == [
        0,
        jd.Outcome.UNRANKED,
        jd.Outcome.UNRANKED,
    ]
    exchangeable = scale * (0.7 * np.eye(4) + 0.3)  # all orders tie
    dags = [regress_in_order(exchangeable, p) for p in itertools.permutations(range(4))]
    assert not classify_points(exchangeable, dags).any()


@pytest.mark.slow
def test_the_flow_at_tiny_mu_ends_where_scipy_does():
    mu, starts = np.resize([1e-5, 1e-7, 1e-10], 20), STARTS[:20]
    solution = jd.solve(jd.LinearSEM.from_weights(FORK, "polynomial"), mu[:, None], starts)
    expected = [
        oracle.solve_flow("polynomial", COVARIANCE, [m], z) for m, z in zip(mu, starts, strict=True)
    ]
    np.testing.assert_allclose(solution.point, expected, atol=1e-5)


@pytest.mark.x64
def test_distance_is_differentiable_through_the_homotopy_in_both_modes():
    problem, method = jd.LinearSEM.from_weights(FORK), jd.GradientDescent(steps=5)

    @jax.jit
    def compute_distance(mu):
        return jd.homotopy(problem, mu, STARTS[0], method).distance

    expected = float(compute_distance(0.3 + 1e-6) - compute_distance(0.3 - 1e-6)) / 2e-6
    assert float(jax.grad(compute_distance)(0.3)) == pytest.approx(expected, rel=1e-5)
    assert float(jax.jacfwd(compute_distance)(0.3)) == pytest.approx(expected, rel=1e-5)


def test_data_gives_its_centred_covariance():
    rows = jd.graphs.simulate(FORK, 50, 0) + 5
    problem = jd.LinearSEM.from_data(pd.DataFrame(rows))
    np.testing.assert_allclose(problem.covariance, np.cov(rows.T, bias=True))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jd.LinearSEM(np.ones((2, 3))), "square"),
        (lambda: jd.LinearSEM(2 - np.eye(3)), "positive semidefinite"),
        (lambda: jd.LinearSEM(np.eye(3) + FORK), "symmetric"),
        (lambda: jd.LinearSEM(np.eye(3), "cubic"), "unknown acyclicity"),
        (lambda: jd.LinearSEM.from_weights(FORK + np.eye(3, k=-2)), r"\[0, 2\] lie on cycles"),
        (
            lambda: jd.LinearSEM.from_data(pd.DataFrame({"u": [1, 2, 4, 3, 9], "v": 1})),
            "constant in column",
        ),
        (lambda: jd.exact_optimum(jd.Bivariate(1)), "LinearSEM"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
