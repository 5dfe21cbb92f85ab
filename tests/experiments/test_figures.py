import numpy as np
import pytest
from matplotlib.image import imread
from typer.testing import CliRunner

import jaxdag as jd
from jaxdag.cli import app
from tests.oracles import build_model_covariance, compute_gradient, compute_value

BASINS = {4: "GSG", 5: "GGG", 9: "GGGG", 10: "GGGG", 11: "SG", 12: "SG", 13: "SG"}


@pytest.mark.parametrize("number", range(1, 14))
def test_each_figure_is_labelled_and_its_runs_end_as_in_the_paper(number):
    data = jd.figure_data(number)
    figure = jd.plot_figure(data)
    assert figure.legends and figure.axes[0].get_xlabel() and figure.axes[0].get_ylabel()
    if number in BASINS:
        assert "".join(run.outcome.name[0] for run in data.runs) == BASINS[number]
        assert all((run.distance < 0.01) == (run.outcome.name == "GLOBAL") for run in data.runs)


def test_figure1_shows_g_and_its_gradient():
    data = jd.figure_data(1)
    grid = np.meshgrid(data.plane.x, data.plane.y)
    np.testing.assert_allclose(data.value, compute_value(grid, 0.5, 0.005))
    expected = compute_gradient(grid, build_model_covariance(0.5), 0.005)
    np.testing.assert_allclose(data.gradient, expected, atol=1e-15)


@pytest.mark.parametrize("number", [2, 3])
def test_figures_2_and_3_cross_zero_once_above_tau_and_three_times_below(number):
    crossings = (np.diff(np.sign(jd.figure_data(number).value)) != 0).sum(axis=1)
    assert (crossings[0], crossings[2]) == (1, 3)


def test_figure13_ends_far_from_both_minima():
    run = jd.figure_data(13).runs[0]
    assert np.linalg.norm(run.points - run.path.point[-1:], axis=1).min() > 0.1


def test_the_command_writes_the_chosen_figures(tmp_path):
    arguments = ["figures", "--out", str(tmp_path / "new"), "--only", "3, 7"]
    CliRunner().invoke(app, arguments, catch_exceptions=False)
    paths = sorted((tmp_path / "new").iterdir())
    assert [path.name for path in paths] == ["figure03.png", "figure07.png"]
    assert all(imread(path).std() > 0.05 for path in paths)


def test_an_unknown_figure_is_rejected_before_any_is_written(tmp_path):
    with pytest.raises(ValueError, match="unknown figure '14'"):
        arguments = ["figures", "--out", str(tmp_path), "--only", "1,14"]
        CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert not list(tmp_path.iterdir())
