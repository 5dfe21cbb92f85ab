import io

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import jaxdag as jd
from tests import sem_oracles

FORK = np.array([[0, 1, 0.5], [0, 0, 0], [0, 0, 0]])
MUS = np.geomspace(11, 0.11, 5)


def continue_quartic(f, h, mus=MUS, unit=1.0, **options):
    """Run continuation on g = mu f + h for polynomials in z / unit. All share one executable."""
    coefficients = np.array([f, h, np.full(5, unit)], float)

    def make_polynomial(row):
        return lambda z: jnp.polyval(
            jnp.asarray(coefficients)[row], z[0] / jnp.asarray(coefficients)[2, 0]
        )

    problem = jd.Objective(make_polynomial(0), make_polynomial(1), size=1)
    return jd.continuation(problem, mus, unit * np.linspace(-2, 2, 8)[:, None], **options)


@pytest.mark.parametrize("a", [1e-3, 0.5, -3, 300])
def test_tau_is_where_the_spurious_branch_appears(a, monkeypatch):
    tau = float(jd.tau(jd.Bivariate(a)))
    monkeypatch.setattr("jaxdag.bivariate.two_node_model.compute_standard_tau", None)
    result = jd.continuation(jd.Bivariate(a), tau * np.geomspace(1e-9, 1e3, 8), runs=50)
    np.testing.assert_allclose(result.appears, [np.nan, tau], rtol=1e-9)
    assert result.vanishes.isnull().all()
    assert (result.followed == [[True, False]]).all()
    np.testing.assert_allclose(result.point[-1, 0], [a, 0], atol=1e-6 * abs(a))
    np.testing.assert_allclose(result.share.sum("branch"), 1)


@pytest.mark.parametrize(("unit", "height"), [(1, 1), (1e-6, 1), (1e6, 1e-20)])
@pytest.mark.parametrize("depth", [1, 1e-4])
def test_the_homotopy_jumps_at_a_fold_however_narrow_the_loop(unit, height, depth):
    """g' = z^3 - depth z + mu - 1.2. The narrow loop lies wholly between two values of mu."""
    f, h = np.array([[0, 0, 0, 1, 0], [1 / 4, 0, -depth / 2, -1.2, 0]]) * height
    result = continue_quartic(f, h, unit=unit)
    half_width = 2 * (depth / 3) ** 1.5
    np.testing.assert_allclose(result.appears, [1.2 + half_width, np.nan], rtol=1e-9)
    np.testing.assert_allclose(result.vanishes, [np.nan, 1.2 - half_width], rtol=1e-9)
    np.testing.assert_allclose(result.last_point[1], -unit * np.sqrt(depth / 3), rtol=0.05)
    assert (result.followed[:, 0] == (1.2 - half_width > MUS)).all()
    assert (result.followed.sum("branch") == 1).all()


@pytest.mark.parametrize("mus", [MUS, [4, 1, 0.25], [4, 0.25]])
def test_a_symmetric_branch_splits_and_the_homotopy_may_take_either(mus):
    result = continue_quartic([0, 0, 1 / 2, 0, 0], [1 / 4, 0, -1 / 2, 0, 0], mus)
    np.testing.assert_allclose(result.appears, [1, 1, np.nan], rtol=1e-8)
    np.testing.assert_allclose(result.vanishes, [np.nan, np.nan, 1], rtol=1e-8)
    np.testing.assert_allclose(abs(result.point[-1, :2, 0]), np.sqrt(1 - mus[-1]))
    assert result.followed[-1].values.tolist() == [True, True, False]
    assert result.outcome[-1].values.tolist() == [0, 0, -1]
    jd.plot_continuation(result).savefig(io.BytesIO(), dpi=20)


def test_tied_minima_are_plotted_at_equal_values():
    result = continue_quartic([0, 0, 1 / 2, 0, 0], [1 / 4, 0, -1 / 2, 0, 0], [0.5, 0.25])
    result["value"][:, 0] *= 1 + 4e-16
    assert not any(
        line.get_ydata().any() for line in jd.plot_continuation(result).axes[1].lines[::2]
    )


@pytest.mark.slow
def test_a_kink_is_rejected_after_one_long_flow():
    kinked = jd.Objective(lambda z: abs(z[0] - 1), lambda z: z[0] ** 2, size=1)
    with pytest.raises(ValueError, match="at mu = 10 a flow did not converge"):
        jd.continuation(kinked, [10, 1], runs=4)


@pytest.mark.parametrize("tilt", [1e-9, -1e-9])
def test_branches_that_pass_close_are_not_confused(tilt):
    result = continue_quartic([0, 0, 1 / 2, 0, 0], [1 / 4, 0, -1 / 2, tilt, 0])
    assert (result.followed == [[True, False]]).all()
    assert (np.sign(result.point[:, 0]) == -np.sign(tilt)).all()
    gap = 3 * (abs(tilt) / 2) ** (2 / 3)
    assert 1 - result.appears[1].item() == pytest.approx(gap, rel=1e-3)


def test_branches_that_cross_exchange_their_kind():
    """g' = z (z^2 + z + mu - 1): a saddle passes through the minimum at 0, at mu = 1."""
    result = continue_quartic([0, 0, 1 / 2, 0, 0], [1 / 4, 1 / 3, -1 / 2, 0, 0])
    np.testing.assert_allclose(result.appears, [1.25, 1, np.nan], rtol=1e-8)
    np.testing.assert_allclose(result.vanishes, [np.nan, np.nan, 1], rtol=1e-8)
    np.testing.assert_allclose(result.point[-1, :2, 0], np.sort(np.roots([1, 1, MUS[-1] - 1])))


def test_the_homotopy_may_be_given_a_start():
    f, h = [0, 0, 0, 0.01, 0], [1 / 4, 0, -1 / 2, 0, 0]
    for start, side in ((None, -1), ([2.0], 1)):
        result = continue_quartic(f, h, start=start)
        assert (np.sign(result.point.values[result.followed.values]) == side).all()
        assert result.followed.sum() == len(MUS)


@pytest.mark.slow
@pytest.mark.parametrize("mus", [[10, 1.3, 0.1, 0.01], [10, 1, 0.1]])
def test_a_jump_in_curvature_does_not_end_a_branch(mus):
    """g is strictly convex. Its minimum passes the kink at z = 2 when mu is 1."""

    def compute_penalty(z):
        return jnp.maximum(z[0] - 1, 0) ** 2 + 10 * jnp.maximum(2 - z[0], 0) ** 2

    result = jd.continuation(
        jd.Objective(lambda z: (z[0] - 3) ** 2, compute_penalty), mus, [[0.0], [4.0]]
    )
    mu = np.array(mus)[:, None]
    expected = np.where(mu > 1, (3 * mu + 1) / (mu + 1), (3 * mu + 21) / (mu + 11))
    np.testing.assert_allclose(result.point[..., 0], expected)
    assert result.followed.all()


def test_a_function_without_a_strict_minimum_is_rejected():
    with pytest.raises(ValueError, match="singular Hessian"):
        continue_quartic([1, 0, 0, 0, 0], [0] * 5, [1, 0.5])
    with pytest.raises(ValueError, match="no start flowed"):
        continue_quartic([0, 0, -1, 0, 0], [0] * 5, [1, 0.5])


@pytest.mark.slow
def test_on_the_fork_the_homotopy_follows_a_branch_that_ends_in_the_wrong_graph():
    mus = [100, 1, 1e-3, 1e-10]
    result = jd.continuation(jd.LinearSEM.from_weights(FORK, "polynomial"), mus)
    followed = result.isel(branch=result.followed[-1].values.argmax())
    assert followed.followed.all() and followed.outcome[-1] == jd.Outcome.SPURIOUS
    np.testing.assert_allclose(followed.point[-1], [[0, 1, 0], [0, 0, 0], [0.4, 0, 0]], atol=1e-6)
    np.testing.assert_allclose(result.point[-1, 0], FORK, atol=1e-6)
    labels = [text.get_text() for text in jd.plot_continuation(result).legends[0].texts]
    assert labels[:2] == ["branch 0, global, score 1.5", "branch 1, spurious, score 1.525"]

    covariance, free = sem_oracles.compute_covariance(FORK), ~np.eye(3, dtype=bool)

    def g(entries):
        weights = np.zeros((3, 3))
        weights[free] = entries
        residuals = np.eye(3) - weights
        fit = np.trace(residuals.T @ covariance @ residuals) / 2
        cycles = np.trace(np.linalg.matrix_power(np.eye(3) + weights**2 / 3, 3)) - 3
        gradient = sem_oracles.compute_gradient("polynomial", weights, covariance, mus[2])
        return fit + cycles / mus[2], np.reshape(gradient, (3, 3))[free] / mus[2]

    starts = np.random.default_rng(1).uniform(-2, 2, (200, 6))
    approximate = [optimize.minimize(g, z, jac=True).x for z in starts]
    expected = np.array([optimize.root(lambda z: g(z)[1], z, tol=1e-12).x for z in approximate])
    actual = result.point[2].dropna("branch").values[:, free]
    is_match = abs(expected[:, None] - actual).max(axis=-1) < 1e-8
    assert (is_match.sum(axis=1) == 1).all() and is_match.any(axis=0).all()


@pytest.mark.parametrize(
    ("problem", "options", "message"),
    [
        (jd.ErdosRenyi(3), {}, "one problem"),
        (jd.Bivariate([0.5, 1]), {}, "no other number by run"),
        (jd.LinearSEM(np.eye(2), s=[1, 0.9]), {}, "no other number by run or stage"),
        (jd.LinearSEM(np.eye(2), l1=0.1), {}, "set l1 to 0"),
        (jd.LinearSEM(np.eye(40), search=False), {}, "a Hessian fits only"),
        (jd.Objective(jnp.sum), {}, "length of the vector"),
        (jd.Bivariate(0.5), {"mus": [1, -1]}, "mu in the schedule"),
        (jd.Bivariate(0.5), {"starts": [0, 1], "runs": 5}, "starts are given"),
        (jd.Bivariate(0.5), {"starts": jd.Uniform([0, 0, 0], 1)}, "points of shape"),
        (jd.Bivariate(0.5), {"start": [0, 1, 2]}, "one point"),
        (jd.Bivariate(0.5), {"start": [np.nan, 1]}, "from start leads to no minimum"),
        (jd.Bivariate(0.5), {"runs": 10**12}, "runs must be"),
    ],
)
def test_invalid_input_is_rejected(problem, options, message):
    with pytest.raises(ValueError, match=message):
        jd.continuation(problem, **{"mus": [1, 0.1]} | options)


def test_the_default_starts_follow_the_problems_scale():
    def compute_triple_well(z):  # at -1000, 0 and 1000
        return (z[0] / 1000) ** 2 * ((z[0] / 1000) ** 2 - 1) ** 2

    result = jd.continuation(
        jd.Objective(compute_triple_well, size=1, scale=1000), [1, 0.5], runs=30
    )
    actual = np.sort(result["point"].values[0, :, 0])
    np.testing.assert_allclose(actual, [-1000, 0, 1000], atol=1e-6)
