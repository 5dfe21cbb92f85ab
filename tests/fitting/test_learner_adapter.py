import dataclasses
import json
import re

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import jaxdag as jd
from jaxdag.cli import app
from jaxdag.fitting import learner_adapter

TRUTH = jd.graphs.erdos_renyi(12, 1.5, seed=0)
DATA = jd.graphs.simulate(TRUTH, 2000, seed=0)


def is_acyclic(adjacency):
    return not np.linalg.matrix_power(np.asarray(adjacency, float), len(adjacency)).any()


def test_a_learner_finds_the_graph_and_states_its_assumption():
    result = jd.fit(DATA, learner=jd.learners.fast())
    np.testing.assert_array_equal(result.adjacency, TRUTH != 0)
    centred = DATA - DATA.mean(0)
    for node, parents in enumerate(result.adjacency.T):
        coefficients = np.linalg.lstsq(centred[:, parents], centred[:, node])[0]
        np.testing.assert_allclose(result.weights[parents, node], coefficients)
    assert "equal-variance model" in result.summary
    assert "by the learner fast" in result.summary
    assert result.warning is None
    with pytest.warns(UserWarning, match="scaled to one variance"):
        assert "speaks against the model" in jd.fit(DATA / DATA.std(0), learner="fast").summary


@pytest.mark.parametrize(("factor", "message"), [(1e3, "of 'x3' is"), (1e-3, "that of 'x3'")])
def test_the_summary_starts_with_the_units_warning(factor, message):
    table = pd.DataFrame(DATA).add_prefix("x")
    with pytest.warns(UserWarning, match=f"units .* {message}.* Rescale"):
        result = jd.fit(table.assign(x3=factor * table.x3), learner="fast")
    assert result.summary.startswith(result.warning)


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_overall_scale_is_reported_only_if_it_degrades_the_graph():
    assert jd.fit(DATA / 500, learner="fast").warning is None
    rows = jd.graphs.simulate([[0, 0], [1.5, 0]], 500, seed=0)
    learner = jd.Learner([1, 0.1, 0.01], jd.ADMM(steps=200), l1=0.05)
    with pytest.warns(UserWarning, match="data's scale"):
        result = jd.fit(rows / 500, learner=learner)
    assert not result.adjacency.any()
    divisor = float(re.search(r"every column by ([\d.]+)", result.summary)[1])
    assert divisor == pytest.approx(1 / 500, rel=0.1)
    assert jd.fit(rows / 500 / divisor, learner=learner).adjacency.tolist() == [[0, 0], [1, 0]]


def test_the_command_line_output_starts_with_the_units_warning(tmp_path):
    np.savetxt(tmp_path / "data.txt", DATA * np.geomspace(1, 1e4, 12))
    arguments = ["fit", str(tmp_path / "data.txt"), "--learner", "fast"]
    assert CliRunner().invoke(app, arguments).stdout.startswith("The columns' units")


def test_the_graph_is_acyclic_although_the_learners_weights_are_not():
    dense = dataclasses.replace(jd.learners.fast(), threshold=0, l1=0)
    assert is_acyclic(jd.fit(DATA, learner=dense).adjacency)


def test_forbidden_edges_are_masked_during_the_run_and_not_after_it():
    # With a -> b forbidden, the link can only be explained by b -> a, which then has to be found.
    weights = np.zeros((12, 12))
    weights[0, 1] = weights[2, 3] = weights[4, 5] = 1
    data = jd.graphs.simulate(weights, 2000, seed=0)
    result = jd.fit(data, learner="fast", forbidden=[(0, "*")], tiers=[3, 2], bootstrap=3)
    assert np.argwhere(result.adjacency).tolist() == [[1, 0], [3, 2], [4, 5]]
    np.testing.assert_array_equal(result.bootstrap.directed, result.adjacency)


def test_the_resamples_take_one_call_and_failures_are_counted_separately(monkeypatch):
    calls = []

    def solve(problem, *arguments, **options):
        calls.append(problem.covariance)
        solution = jd.solve(problem, *arguments, **options)
        solution.outcome[-1] = jd.Outcome.DIVERGED
        return solution

    monkeypatch.setattr(learner_adapter, "solve", solve)
    result = jd.fit(DATA, learner="fast", bootstrap=5)
    [covariances] = calls
    np.testing.assert_allclose(covariances[0], np.cov(DATA.T, bias=True))
    assert len(np.unique(covariances, axis=0)) == 6
    assert result.summary.endswith("from 4 resamples (1 more failed)")
    assert (result.edges["forward"] > 0.7).all()
    with pytest.raises(ValueError, match="run ended DIVERGED"):
        jd.fit(DATA, learner="fast")
    with pytest.raises(ValueError, match=r"^The columns' units.*run ended DIVERGED"):
        jd.fit(DATA * np.geomspace(1, 1e4, 12), learner="fast")


@pytest.mark.slow
def test_the_command_line_takes_a_tuned_file(tmp_path):
    setting = {"schedule": [1, 0.1, 0.01, 0.001], "method": {"name": "gd", "steps": 2000}}
    file = tmp_path / "mine.json"
    file.write_text(json.dumps({"format": "jaxdag-tuned", "version": 1, **setting}))
    rows = jd.graphs.simulate([[0, 0], [1, 0]], 500, seed=0)
    pd.DataFrame(rows, columns=["a", "b"]).to_csv(tmp_path / "data.csv")
    arguments = ["fit", str(tmp_path / "data.csv"), "--learner", str(file)]
    output = CliRunner().invoke(app, arguments, catch_exceptions=False).output
    assert "by the learner mine.json" in output
    assert "b -> a" in output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"required": [(0, 1)]}, "cannot take required edges"),
        ({"penalty": 3}, "takes no penalty"),
        ({"model": "free-variance"}, "loss makes the model equal-variance"),
        ({"learner": jd.learners.dagma}, "must be a Learner"),
        ({"learner": "best"}, "dagma"),
        ({"learner": jd.learners.fast(threshold=[0.1, 0.2])}, "threshold must be one number"),
        ({"learner": jd.Learner(1, jd.ADMM(), start=np.zeros((3, 12, 12)))}, "starts for 3 runs"),
        ({"X": np.eye(201), "samples": 999}, "at most 200 columns"),
        ({"X": np.eye(200), "samples": 999, "bootstrap": 2000}, "at most 1,250"),
    ],
)
def test_options_that_a_learner_does_not_support_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        jd.fit(**{"X": DATA, "learner": "fast", **options})
