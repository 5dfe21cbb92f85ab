import json
import signal

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import jaxdag as jd
from jaxdag.statistics.accumulator import SweepAccumulator
from jaxdag.statistics.intervals import compute_difference_interval
from jaxdag.sweeps.chunk_runner import ChunkRunner

FLOW = jd.GradientFlow()
CONTENDERS = {"fixed": (0.005, FLOW), "decreasing": ([0.05, 0.005], FLOW)}
TIMES = ["seconds_per_run", "compile_seconds"]


def read_records(path):
    return pd.DataFrame(np.load(path)).sort_values("run", kind="stable")


def square_reverse_weight(solution, problem):
    return solution.point[1] ** 2


def test_a_comparison_equals_separate_sweeps_with_paired_runs(tmp_path):
    # A draw of mu below 0 is invalid, so the contenders fail in different runs.
    contenders = {"low": jd.Normal(0.005, 0.005), "high": jd.Normal(0.2, 0.1)}
    problem, options = (
        jd.Bivariate(jd.Grid([0.5, 1])),
        {"runs": 500, "metrics": {"y": square_reverse_weight}},
    )
    result = jd.compare(problem, contenders, chunk_size=70, **options)
    tables = {}
    for name, mu in contenders.items():
        separate = jd.sweep(problem, mu, records=tmp_path / f"{name}.npy", **options)
        xr.testing.assert_allclose(result.sel(contender=name, drop=True)[list(separate)], separate)
        tables[name] = read_records(tmp_path / f"{name}.npy")
    for a in (0.5, 1):
        low, high = (table[table.a == a].set_index("run") for table in tables.values())
        cell, differences = result.sel(contender="high", a=a), (high.y - low.y).dropna()
        assert cell["pairs"] == len(differences) < min(low.y.count(), high.y.count()) + 1 < 500
        assert cell["diff_y"] == pytest.approx(differences.mean())
        student = stats.ttest_1samp(differences, 0).confidence_interval()
        half_width = student.high - differences.mean()
        assert half_width < cell["diff_y_high"] - cell["diff_y"] < 1.2 * half_width
        for outcome in jd.Outcome:
            signs = (high.outcome == outcome).astype(int) - (low.outcome == outcome)
            fraction = cell.sel(outcome=outcome.name.lower())
            assert fraction["diff_fraction"] == pytest.approx(signs.mean())
            margin = fraction["diff_fraction_high"] - signs.mean()
            assert 1.96 * signs.sem() < margin < 1.97 * signs.sem() + 4 / 500
    first = result.sel(contender="low")
    assert not first[["diff_y", "diff_y_low", "diff_fraction_high"]].to_dataarray().any()
    assert (first["pairs"] == 500 - first["failed"]).all()
    assert (result[TIMES].to_dataarray() > 0).all()


def test_contenders_whose_chunks_differ_are_paired_within_bins(tmp_path, monkeypatch):
    split_runs = ChunkRunner.split_runs

    def split_second_contender_finely(runner, cells, first_run, end, size):
        return split_runs(runner, cells, first_run, end, 17 if runner.contender else size)

    monkeypatch.setattr(ChunkRunner, "split_runs", split_second_contender_finely)
    contenders = {"low": jd.Normal(0.005, 0.005), "high": jd.Normal(0.02, 0.02)}
    options = {
        "bins": {"mu": 2},
        "metrics": {"y": square_reverse_weight},
        "records": tmp_path / "runs.npy",
    }
    result = jd.compare(jd.Bivariate(jd.Grid([0.5, 1])), contenders, runs=100, **options)
    table = read_records(tmp_path / "runs.npy").pivot(index=["a", "run"], columns="contender")
    groups = (table.y[1] - table.y[0]).groupby(["a", table.mu[0] > 0.005])
    np.testing.assert_allclose(result["diff_y"][1], groups.mean().unstack())
    np.testing.assert_array_equal(result["pairs"][1], groups.count().unstack())


def test_a_comparison_resumes_and_extends(tmp_path, monkeypatch):
    options = {"chunk_size": 50, "sampling": "sobol", "out": tmp_path / "r.nc"}
    expected = jd.compare(jd.Bivariate(0.5), CONTENDERS, runs=2048, sampling="sobol")
    add = SweepAccumulator.add

    def interrupt_and_add(*arguments):
        signal.raise_signal(signal.SIGINT)
        add(*arguments)

    with monkeypatch.context() as patch, pytest.raises(jd.Interrupted) as caught:
        patch.setattr(SweepAccumulator, "add", interrupt_and_add)
        jd.compare(jd.Bivariate(0.5), CONTENDERS, runs=1024, **options)
    run_counts = caught.value.result["count"].sum("outcome").values
    assert 0 < run_counts[0] == run_counts[1] < 1024
    jd.compare(jd.Bivariate(0.5), CONTENDERS, runs=1024, **options)
    result = jd.compare(**jd.read_study(tmp_path / "r.nc", runs=2048), out=tmp_path / "r.nc")
    xr.testing.assert_allclose(result.drop_vars(TIMES), expected.drop_vars(TIMES))
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "r.nc"), result)
    with pytest.raises(
        ValueError, match=r"contenders\[0\] is fixed in the file and decreasing now"
    ):
        jd.compare(jd.Bivariate(0.5), dict(reversed(CONTENDERS.items())), runs=2048, **options)


def test_contenders_stop_together_at_a_precision():
    result = jd.compare(jd.Bivariate(0.5), CONTENDERS, precision=0.02)
    separate = [jd.sweep(jd.Bivariate(0.5), mu, precision=0.02) for mu, _ in CONTENDERS.values()]
    runs = [int(separate_result["count"].sum()) for separate_result in separate]
    assert runs[0] > runs[1] and (result["count"].sum("outcome") == runs[0]).all()


def test_minima_of_an_objective_are_ranked_across_contenders_and_chunks(tmp_path):
    # The lower minimum, at x < 0, is reached only from the few starts below 0.025.
    objective = jd.Objective(lambda z: (z[0] ** 2 - 1) ** 2 + 0.1 * z[0] + z[1] ** 2, size=2)
    starts = [jd.Uniform([low, -1], [2, 1]) for low in (-0.05, -0.5, 0.5)]
    contenders = {str(k): jd.Learner(1.0, FLOW, start=start) for k, start in enumerate(starts)}
    result = jd.compare(
        objective, contenders, runs=200, chunk_size=7, records=tmp_path / "runs.npy"
    )
    table = read_records(tmp_path / "runs.npy")
    is_global = table.pivot(index="run", columns="contender", values="end_0") < 0
    assert not is_global[0][:7].any() and is_global[0].any() and not is_global[2].any()
    for k in is_global:
        for outcome, runs in {"global": is_global, "spurious": ~is_global}.items():
            cell = result.sel(contender=str(k), outcome=outcome)
            assert cell["example_run"].values.tolist() == [*runs.index[runs[k]], -1, -1, -1][:3]
            signs = runs[k].astype(int) - runs[0]
            assert cell["diff_fraction"] == pytest.approx(signs.mean())
            assert cell["diff_fraction_high"] - signs.mean() == pytest.approx(
                1.972 * signs.sem(), abs=0.012 * (k > 0)
            )
    for name, outcome in ("0", "global"), ("0", "spurious"), ("2", "spurious"):
        run = result["example_run"].sel(contender=name, outcome=outcome)[0]
        replayed = jd.replay(result, run, contender=name, problem=objective)
        assert jd.Outcome(replayed.solution.outcome).name.lower() == outcome
    with pytest.raises(ValueError, match=r"replay\(file, run, problem=\.\.\.\)"):
        jd.replay(result, 0, contender="0")


def test_intervals_cover_an_exact_difference_of_fractions():
    problem = jd.Bivariate(0.5)
    # Above tau every run is global, and below it the separatrix gives the fraction.
    exact = 1 - float(jd.basin_share(problem, 0.005))
    covered_count = 0
    for seed in range(200):
        result = jd.compare(problem, CONTENDERS, runs=100, seed=seed)
        cell = result.sel(contender="decreasing", outcome="global")
        covered_count += bool(cell["diff_fraction_low"] <= exact <= cell["diff_fraction_high"])
    print(f"{covered_count} of 200 seeds")
    assert 184 <= covered_count <= 199


def compute_row_moments(rows):
    runs = np.full(len(rows), rows.shape[1])
    return np.stack([runs, rows.sum(1), runs * rows.var(1), rows.min(1), rows.max(1)], axis=-1)


@pytest.mark.parametrize("runs", [5, 30, 1000])
@pytest.mark.parametrize("fraction", [0.05, 0.2, 1])
def test_intervals_cover_skewed_differences_that_are_mostly_zero(runs, fraction):
    rng, shape = np.random.default_rng(0), (2000, runs)
    first = rng.geometric(0.35, shape) - 1.0
    differences = (rng.random(shape) < fraction) * rng.geometric(0.25, shape)
    values = compute_row_moments(np.hstack([first, first + differences]))[:, None]
    bounds = np.array([-np.inf, np.inf])
    _, low, high = compute_difference_interval(
        compute_row_moments(differences)[:, None, None], values, bounds, 0.05
    )
    coverage = np.mean((low <= 4 * fraction) & (4 * fraction <= high))
    student = np.nan_to_num(stats.sem(differences, axis=1)) * stats.t.ppf(0.975, runs - 1)
    student_coverage = np.mean(abs(differences.mean(axis=1) - 4 * fraction) <= student)
    print(f"{runs} runs, {fraction:.0%} not zero: {coverage:.1%} ({student_coverage:.1%})")
    assert (0.88 if runs == 5 else 0.91) <= coverage <= (0.985 if runs == 1000 else 1)


@pytest.mark.parametrize(
    ("contenders", "options", "message"),
    [
        ([FLOW, FLOW], {}, "must map names to learners"),
        ({"one": 0.1}, {}, "from 2 to 21 contenders"),
        ({"a": 0.1, "two\nlines": 0.1}, {}, "one line of text"),
        ({"a": 0.1, "b": FLOW}, {}, "contender 'b': a method needs a schedule"),
        ({"a": 0.1, "b": (FLOW, 0.1)}, {}, "the schedule comes first"),
        ({"a": 0.1, "b": (0.1, "adam")}, {}, "contender 'b': method must be a method"),
        ({"a": 0.1, "b": jd.learners.dagma}, {}, r"write dagma\(\)"),
        ({"a": 0.1, "b": jd.learners.dagma()}, {}, "contender 'b': the learner sets"),
        ({"a": 0.1, "b": jd.Grid([0.1, 0.2])}, {}, "differ in the Grid of mu"),
        ({"a": 0.1, "b": jd.Uniform(1, 2)}, {"sampling": "sobol"}, "use random sampling"),
        (CONTENDERS, {"metrics": {"fraction": square_reverse_weight}}, "clashes"),
        (CONTENDERS, {"metrics": {"global": square_reverse_weight}}, "clashes"),
    ],
)
def test_invalid_contenders_are_rejected(contenders, options, message):
    with pytest.raises(ValueError, match=message):
        jd.compare(jd.Bivariate(0.5), contenders, runs=10, **options)


def test_a_study_file_names_its_contenders(tmp_path):
    (tmp_path / "study.toml").write_text("""
        [problem]
        nodes = 5
        [[contenders]]
        name = "Sparse DAGMA"
        learner = { name = "dagma", l1 = 0.1 }
        [[contenders]]
        name = "adam"
        schedule = [1, 0.1]
        method = { name = "adam", steps = 10 }
    """)
    contenders = jd.read_study(tmp_path / "study.toml")["contenders"]
    assert list(contenders) == ["Sparse DAGMA", "adam"]
    assert contenders["Sparse DAGMA"].l1 == 0.1 and contenders["adam"][0] == [1, 0.1]


@pytest.mark.slow
def test_learners_and_pairs_share_graphs_and_pairing_narrows_the_intervals():
    graphs = jd.ErdosRenyi(6, 2, samples=jd.Grid([30, 100]))
    contenders = {
        "fast": jd.learners.fast(),
        "adam": ([1, 0.1], jd.Optax.named("adam", 0.02, steps=300)),
    }
    result = jd.compare(graphs, contenders | {"coarse": jd.learners.fast(0.5)}, runs=100)
    # Varsortability depends on the graph and its data alone.
    np.testing.assert_allclose(result["diff_varsortability"], 0, atol=1e-12)
    assert json.loads(result.attrs["specification"])["contenders"][1]["starts"] == 0
    widths = result["mean_shd_high"] - result["mean_shd_low"]
    paired = result["diff_shd_high"] - result["diff_shd_low"]
    assert (paired[1:] < np.hypot(widths[1:], widths[0])).all()
