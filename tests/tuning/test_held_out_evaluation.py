import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxdag as jd
from jaxdag.tuning.held_out_evaluation import estimate_gain, estimate_loss

SHD_BOUNDS = 0, 45
shd_samples = st.lists(st.sampled_from([0, 0, 0, 1, 7, 45, np.nan]), min_size=1, max_size=60)


@given(shd_samples)
def test_intervals_have_positive_width_within_the_bounds(values):
    losses = np.array([*values, 0], float)
    loss = estimate_loss(losses, 0.95, SHD_BOUNDS)
    assert 0 <= loss.low <= loss.mean <= loss.high <= 45 and loss.low < loss.high
    assert loss.mean == pytest.approx(np.nanmean(losses))
    assert (loss.runs, loss.failed) == (len(losses), np.isnan(losses).sum())
    gain = estimate_gain(losses, losses, 0.95, SHD_BOUNDS)
    assert -45 <= gain.low < 0 < gain.high <= 45


def test_a_large_normal_sample_has_students_interval():
    losses = np.random.default_rng(0).normal(50, 2, 20_000)
    expected = stats.t.interval(0.9, len(losses) - 1, losses.mean(), stats.sem(losses))
    loss = estimate_loss(losses, 0.9, (0, np.inf))
    assert (loss.low, loss.high) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("run_count", "error_rate"), [(40, 0.02), (100, 0.05), (400, 0.01)])
def test_intervals_cover_the_mean_of_rare_errors(run_count, error_rate):
    rng, shape = np.random.default_rng(0), (400, run_count)
    samples = (rng.random(shape) < error_rate) * rng.geometric(0.5, shape).astype(float)
    estimates = [estimate_loss(sample, 0.95, SHD_BOUNDS) for sample in samples]
    assert np.mean([loss.low <= 2 * error_rate <= loss.high for loss in estimates]) > 0.9


def test_the_result_and_its_plot_count_failed_runs():
    def compute_loss(solution, problem):
        return jnp.where(problem.a > 1, jnp.nan, solution.distance)

    tuned = jd.tune(
        jd.Bivariate(jd.Grid([0.5, 0.6, 0.7, 2])),
        [0.1],
        [0, 0],
        jd.GradientDescent(steps=2),
        loss=compute_loss,
        gradient="smoothed",
        seconds=1e-3,
        runs=32,
    )
    record = tuned.to_dict()["record"]["loss_before"]
    assert (record["failed"], record["runs"]) == (8, 32)
    labels = jd.plot_tuning(tuned).axes[0].get_legend_handles_labels()[1]
    assert "before, held out: 8 of 32 failed" in labels
