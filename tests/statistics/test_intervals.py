import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxdag as jd
from jaxdag.statistics.accumulator import SweepAccumulator
from jaxdag.statistics.intervals import InterimAnalyses, compute_clopper_pearson_interval
from jaxdag.sweeps.summary import Design
from tests.oracles import load_reference


@given(st.integers(1, 10**6), st.floats(0, 1))
def test_clopper_pearson_matches_scipy(runs, fraction):
    count = round(fraction * runs)
    expected = stats.binomtest(count, runs).proportion_ci(0.99, "exact")
    np.testing.assert_allclose(
        compute_clopper_pearson_interval(count, runs, 0.01), expected, atol=1e-10
    )


@given(st.floats(1e-7, 0.25), st.floats(0.01, 0.99999), st.booleans())
def test_interim_analyses_spend_at_most_alpha(precision, confidence, sobol):
    analyses = InterimAnalyses.create(precision, confidence, sobol)
    assert analyses.alphas.sum() <= (1 - confidence) * (1 + 1e-12)
    if not sobol:
        low, high = compute_clopper_pearson_interval(
            analyses.runs[-1] // 2, analyses.runs[-1], analyses.alphas[-1]
        )
        assert (high - low) / 2 <= precision


@pytest.mark.parametrize("fraction", [0.0005, 0.002, 0.01, 0.05, 0.2, 0.5])
def test_stopped_intervals_cover_rare_and_common_fractions(fraction):
    design, accumulator = Design.create(None, "random", 0.01, 0.95), SweepAccumulator.empty(2000, 1)
    rng = np.random.default_rng(0)
    for run_count in design.analyses.runs:
        for cells, first, end in accumulator.find_missing_ranges(run_count):
            accumulator.sums[cells, 0, :2, 0] += rng.multinomial(
                end - first, [fraction, 1 - fraction], len(cells)
            )
        design.stop_precise_cells(accumulator, run_count)
    low, high = design.compute_fraction_interval(
        accumulator.count_outcomes()[:, None], accumulator.run_counts, accumulator.stopped
    )
    assert accumulator.stopped.all() and (high - low).max() <= 0.02
    assert np.mean((low[..., 0] <= fraction) & (fraction <= high[..., 0])) >= 0.945


@pytest.mark.slow
@pytest.mark.parametrize("sampling", ["random", "sobol"])
@pytest.mark.parametrize("stopping", [{"runs": 5000}, {"precision": 0.01}])
def test_intervals_cover_the_exact_fraction_over_200_seeds(sampling, stopping):
    case = load_reference("basin")[5]
    box = jd.Uniform([case["x_lo"], case["y_lo"]], [case["x_hi"], case["y_hi"]])
    covered_count = 0
    for seed in range(200):
        fraction = jd.sweep(
            jd.Bivariate(case["a"]), case["mu"], box, seed=seed, sampling=sampling, **stopping
        ).sel(outcome="global")
        covered_count += bool(fraction.ci_low <= case["p_global"] <= fraction.ci_high)
    print(sampling, stopping, covered_count)
    assert covered_count >= stats.binom.ppf(0.005, 200, 0.95)


def test_sobol_is_far_more_precise_than_random_sampling():
    result = jd.sweep(jd.Bivariate(0.5), 0.005, sampling="sobol", precision=3e-4)
    fraction = result.sel(outcome="global")
    assert fraction.ci_low <= load_reference("basin")[0]["p_global"] <= fraction.ci_high
    assert fraction.ci_high - fraction.ci_low <= 6e-4
    assert result["count"].sum() < (1.96 / 6e-4) ** 2 / 20
    assert (result.ci_high > result.ci_low).all()  # Also for outcomes that never occurred.


def test_cells_stop_independently_for_any_chunking(tmp_path):
    def run_sweep(**options):
        return jd.sweep(jd.Bivariate(0.5), jd.Grid([0.005, 0.05]), precision=0.004, **options)

    result = run_sweep()
    mixed, certain = result["count"].sum("outcome").values
    assert mixed > 60_000 and certain <= 2048
    assert result.reached_precision.all() and (result.ci_high - result.ci_low).max() <= 0.008
    capped = run_sweep(runs=5000, out=tmp_path / "a.nc", chunk_size=999)
    assert capped.reached_precision.values.tolist() == [False, True]
    extended = run_sweep(out=tmp_path / "a.nc", threads=1)
    for name in ("count", "ci_low", "ci_high"):
        np.testing.assert_array_equal(extended[name], result[name])
