import json

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxdag as jd
from jaxdag.statistics.intervals import compute_wilson_interval
from jaxdag.statistics.sampling import derive_stream_key, draw_uniforms
from tests.oracles import build_model_covariance, load_reference, solve_scipy_flow


@pytest.mark.parametrize("certify", [True, False])
def test_fractions_agree_with_the_exact_basins(certify):
    for case in load_reference("basin"):
        box = jd.Uniform([case["x_lo"], case["y_lo"]], [case["x_hi"], case["y_hi"]])
        method = jd.GradientFlow(certify=certify)
        result = jd.sweep(
            jd.Bivariate(case["a"]), case["mu"], box, method, runs=2e5, confidence=0.999
        )
        fraction = result.sel(outcome="global")
        assert fraction.ci_low <= case["p_global"] <= fraction.ci_high
        assert result["count"].sel(outcome=["global", "spurious"]).sum() == 200_000


@pytest.mark.x64
def test_a_sweep_counts_what_solve_finds_for_the_same_draws():
    starts = -2 + 4 * np.asarray(
        draw_uniforms(derive_stream_key(3, "starts"), jnp.arange(900), (2,))
    )
    a, mu = [0.5, -1.0, 2.0], [0.003, 0.03]
    result = jd.sweep(jd.Bivariate(jd.Grid(a)), jd.Grid(mu), runs=900, seed=3, chunk_size=700)
    assert result["count"].dims == ("a", "mu", "outcome")
    for i, j in np.ndindex(3, 2):
        solution, cell = jd.solve(jd.Bivariate(a[i]), mu[j], starts), result.isel(a=i, mu=j)
        np.testing.assert_array_equal(
            cell["count"], np.bincount(solution.outcome, minlength=len(jd.Outcome))
        )
        assert cell.mean_steps == pytest.approx(solution.steps.mean())
        distance = np.linalg.norm(solution.point - [a[i], 0], axis=1).mean()
        assert cell.mean_distance == pytest.approx(distance)


def test_counts_do_not_depend_on_threads_or_chunks():
    def count_outcomes(**options):
        schedule = jd.schedules.geometric(jd.LogUniform(0.1, 10), 0.1, 3, relative=True)
        problem = jd.Bivariate(jd.Uniform(0.2, 3))
        return jd.sweep(problem, schedule, runs=50_000, **options)["count"].values.tolist()

    assert (
        count_outcomes()
        == count_outcomes(threads=1)
        == count_outcomes(chunk_size=777)
        != count_outcomes(seed=1)
    )
    assert count_outcomes()[1] == pytest.approx(
        12_500, rel=0.1
    )  # half of the half that starts below tau


def test_a_distribution_shared_by_two_parameters_is_drawn_once():
    a = jd.Uniform(0.2, 3)
    result = jd.sweep(jd.Bivariate(a), jd.schedules.algorithm2(a), runs=5000)
    assert result.fraction.sel(outcome="global") == 1
    assert result.mean_distance < 1e-10


def test_draws_out_of_range_are_invalid_not_a_basin():
    result = jd.sweep(jd.Bivariate(0.5), jd.Normal(0.01, 0.01), runs=20_000, confidence=0.999)
    invalid = result.sel(outcome="invalid")
    assert invalid.ci_low < stats.norm.cdf(-1) < invalid.ci_high
    assert json.loads(result.attrs["specification"])["schedule"]["name"] == "normal"


@pytest.mark.x64
def test_draws_are_uniform_and_independent():
    index = jnp.arange(200_000) + 2**40
    draws = np.c_[
        draw_uniforms(derive_stream_key(0, "starts"), index, (2,)),
        draw_uniforms(derive_stream_key(0, "a"), index),
    ]
    for points in (draws, draws[:-2, 0].reshape(-1, 3)):
        histogram, _ = np.histogramdd(points, bins=10, range=[(0, 1)] * 3)
        assert 0.001 < stats.chisquare(histogram.ravel()).pvalue < 0.999


@given(st.integers(1, 10**6), st.floats(0, 1))
def test_wilson_matches_scipy(runs, fraction):
    count = round(fraction * runs)
    expected = stats.binomtest(count, runs).proportion_ci(0.9, "wilson")
    np.testing.assert_allclose(
        compute_wilson_interval(np.array(count), np.array(runs), 0.9), expected, atol=1e-12
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"runs": 0}, "runs"),
        ({"schedule": jd.Grid([0.1, -1])}, "mu in the schedule"),
        ({"problem": jd.Bivariate([1, 2])}, "a has a value per run"),
        ({"starts": jd.Uniform([0, 0, 0], 1)}, "starts has shape"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        jd.sweep(**({"problem": jd.Bivariate(0.5), "schedule": 0.01} | arguments))


def test_an_oversized_hessian_in_a_later_cell_is_rejected_before_any_run(monkeypatch):
    monkeypatch.setattr("jaxdag.sweeps.sweep.run_study", None)
    graphs = jd.ErdosRenyi(jd.Grid([4, 40]), loss="likelihood-ev")
    with pytest.raises(ValueError, match="a Hessian fits only up to 32 nodes; got 40"):
        jd.sweep(graphs, 1.0, 0, jd.GradientDescent(steps=10), runs=2)


def test_a_schedule_of_another_length_compiles_nothing_and_ends_at_its_last_mu(compilations):
    jd.sweep(jd.Bivariate(0.5), 0.005, runs=100)
    compilations.clear()
    result = jd.sweep(jd.Bivariate(0.5), [0.5, 0.2, 0.1], runs=100)
    assert not compilations
    final_point = solve_scipy_flow(build_model_covariance(0.5), 0.1, [0, 0])
    assert result["mean_distance"] == pytest.approx(np.linalg.norm(final_point - [0.5, 0]))
