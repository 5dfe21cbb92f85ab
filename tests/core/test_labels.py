"""Labelled inputs are matched by label, and node names reach every output."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import jaxdag as jd
from jaxdag.cli import app

NAMES = ["dose", "$x^$", "=effect"]
WEIGHTS = pd.DataFrame([[0, 1.5, 0], [0, 0, -1], [0, 0, 0]], NAMES, NAMES)
TABLE = pd.DataFrame(jd.graphs.simulate(WEIGHTS.to_numpy(), 400, seed=0), columns=NAMES)
SHUFFLED = WEIGHTS.iloc[[2, 0, 1], [1, 2, 0]]
LEARNER = jd.Learner([1, 0.1, 0.01], jd.GradientDescent(0.02, steps=200))


@given(st.permutations(range(5)), st.permutations(range(5)), st.booleans())
def test_matrices_are_aligned_for_any_order_of_their_axes(rows, columns, is_numbered):
    names = list(range(5)) if is_numbered else list("vwxyz")
    truth = pd.DataFrame(jd.graphs.erdos_renyi(5, 1, seed=2), names, names)
    table = pd.DataFrame(jd.graphs.simulate(truth.to_numpy(), 30, seed=1), columns=names)
    shuffled = truth.iloc[rows, columns]
    for labelled in shuffled, xr.DataArray(shuffled):
        np.testing.assert_array_equal(jd.LinearSEM.from_data(table, truth=labelled).truth, truth)
    problem = jd.LinearSEM(table.cov().iloc[rows, columns], truth=[truth, shuffled])
    np.testing.assert_allclose(problem.covariance, table.iloc[:, columns].cov())
    np.testing.assert_array_equal(problem.truth, [truth.iloc[columns, columns]] * 2)
    problem = jd.LinearSEM.from_weights(shuffled)
    np.testing.assert_array_equal(problem.optimum, truth.iloc[columns, columns])


def test_unlabelled_inputs_are_matched_by_position():
    for truth in WEIGHTS.to_numpy(), pd.DataFrame(WEIGHTS.to_numpy()):
        problem = jd.LinearSEM.from_data(TABLE, truth=truth)
        np.testing.assert_array_equal(problem.truth, WEIGHTS)
        assert problem.names == tuple(NAMES)
    assert jd.LinearSEM.from_data(TABLE.to_numpy(), truth=WEIGHTS).names == tuple(NAMES)
    assert jd.LinearSEM.from_data(TABLE.to_numpy()).names is None


def test_mismatched_labels_are_named():
    renamed = WEIGHTS.rename(index={"dose": "Dose"}, columns={"dose": "Dose"})
    with pytest.raises(ValueError, match=r"truth .*missing \['dose'\], unexpected \['Dose'\]"):
        jd.LinearSEM.from_data(TABLE, truth=renamed)
    with pytest.raises(ValueError, match=r"starts .*missing \['=effect'\]"):
        jd.solve(jd.LinearSEM.from_data(TABLE), LEARNER, WEIGHTS.iloc[:2, :2])
    with pytest.raises(ValueError, match="names must be 3 distinct"):
        jd.LinearSEM(np.eye(3), names=["a", "b", "a"])


def test_simulate_aligns_weights_and_noise_scales():
    scales = pd.Series([1, 2, 3], NAMES)
    rows = jd.graphs.simulate(WEIGHTS.iloc[::-1], 5, seed=0, noise_scale=scales[::-1])
    expected = jd.graphs.simulate(WEIGHTS.to_numpy(), 5, seed=0, noise_scale=[1, 2, 3])
    np.testing.assert_array_equal(rows, expected)


def test_starts_are_aligned_and_names_compile_nothing(caplog):
    expected = jd.solve(jd.LinearSEM.from_data(TABLE.to_numpy()), LEARNER, WEIGHTS.to_numpy())
    problem = jd.LinearSEM.from_data(TABLE)
    jax.config.update("jax_log_compiles", True)
    try:
        solution = jd.solve(problem, LEARNER, SHUFFLED)
    finally:
        jax.config.update("jax_log_compiles", False)
    assert "Compiling" not in caplog.text
    np.testing.assert_allclose(solution.point, expected.point, atol=1e-12)
    assert solution.minima.names == tuple(NAMES)
    learner = dataclasses.replace(LEARNER, start=SHUFFLED)
    np.testing.assert_array_equal(jd.solve(problem, learner).point, solution.point)


def test_names_reach_files_replay_and_plots(tmp_path):
    result_path, records_path = tmp_path / "r.nc", tmp_path / "r.csv"
    problem = jd.LinearSEM.from_data(TABLE)
    jd.sweep(problem, LEARNER, runs=2, out=result_path, records=records_path)
    run = jd.replay(result_path, 1)
    assert run.problem.names == run.solution.names == tuple(NAMES)
    recorded = pd.read_csv(records_path)["end_$x^$->=effect"][1]
    assert recorded == pytest.approx(run.solution.point[1, 2])
    assert "dose -> $x^$" in CliRunner().invoke(app, ["replay", str(result_path), "1"]).output
    figure = jd.plot_replay(run)
    figure.draw_without_rendering()
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == NAMES


def test_a_sweep_without_names_extends_with_them_and_keeps_its_draws(tmp_path):
    options = {
        "starts": jd.Uniform(-0.3, 0.3),
        "out": tmp_path / "r.nc",
        "records": tmp_path / "r.csv",
    }
    jd.sweep(jd.LinearSEM.from_data(TABLE.to_numpy()), LEARNER, runs=2, **options)
    problem = jd.LinearSEM.from_data(TABLE)
    jd.sweep(problem, LEARNER, runs=4, **options)
    jd.sweep(problem, LEARNER, options["starts"], runs=4, records=tmp_path / "named.csv")
    extended, named = pd.read_csv(tmp_path / "r.csv"), pd.read_csv(tmp_path / "named.csv")
    np.testing.assert_array_equal(extended["start_0_1"], named["start_dose->$x^$"])


def test_basins_take_and_keep_names():
    plane = [("dose", "=effect"), ("=effect", "dose")]
    problem = jd.LinearSEM.from_data(TABLE)
    result = jd.basins(problem, LEARNER, plane=plane, origin=SHUFFLED / 4, resolution=5)
    np.testing.assert_array_equal(result["origin"], WEIGHTS / 4)
    assert result["plane"].sel(coordinate="dose", coordinate_2="=effect").values.tolist() == [1, 0]
    assert result["x"].attrs["long_name"] == "weight dose→=effect"


@pytest.mark.parametrize("matrix", [SHUFFLED, xr.DataArray(SHUFFLED)])
def test_a_distribution_rejects_a_labelled_matrix(matrix):
    with pytest.raises(ValueError, match="labelled matrix"):
        jd.Normal(matrix, 0.1)
    with pytest.raises(ValueError, match="labelled matrix"):
        jd.Uniform(-3, matrix)


def test_a_distribution_accepts_a_frame_with_default_labels():
    values = WEIGHTS.to_numpy()
    np.testing.assert_array_equal(jd.Normal(pd.DataFrame(values), 0.1).mean, values)
