import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import jaxdag as jd

TRUTH = jd.graphs.erdos_renyi(5, 1.4, seed=0)
DATA = jd.graphs.simulate(TRUTH, 500, seed=1)


def test_a_gradient_that_is_nan_is_a_failure():
    def compute_nonsmooth_loss(W, covariance):
        residuals = np.eye(5) - W
        return (residuals * (covariance @ residuals)).sum() / 2 + jnp.sqrt((W * W).sum())

    learner = dataclasses.replace(jd.learners.notears(), loss=compute_nonsmooth_loss)
    solution = jd.solve(jd.LinearSEM.from_data(DATA), learner)
    assert (solution.outcome[0], solution.converged[0]) == (jd.Outcome.DIVERGED, False)


def test_a_run_that_dagma_finishes_in_a_wider_domain_has_not_failed():
    solution = jd.solve(jd.LinearSEM.from_data(1e3 * DATA, truth=TRUTH), jd.learners.dagma())
    assert abs(np.linalg.eigvals(solution.point[0] ** 2)).max() > 0.6
    # The package dagma 1.1.1 ends with no edge on these data, and so with an SHD of 7.
    assert (solution.outcome[0], solution.metrics["shd"][0]) == (jd.Outcome.UNRANKED, 7)
    assert np.isfinite(solution.value[0])


def test_a_grid_with_too_many_nodes_for_a_hessian_is_rejected_before_any_run(tmp_path):
    with pytest.raises(ValueError, match="Hessian"):
        jd.sweep(
            jd.ErdosRenyi(jd.Grid([3, 40])),
            1.0,
            0,
            jd.GradientFlow(),
            runs=10,
            out=tmp_path / "late.nc",
        )
    assert not list(tmp_path.iterdir())


def test_a_logarithmic_grid_may_give_counts():
    node_counts = jd.Grid(np.geomspace(5, 80, 5))
    graphs = jd.ErdosRenyi(node_counts, samples=jd.Grid(np.geomspace(20, 2000, 3)))
    assert graphs.get_static_grids()["nodes"].tolist() == [5, 10, 20, 40, 80]
