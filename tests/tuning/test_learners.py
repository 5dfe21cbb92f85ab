"""`tune` on learners and random graphs."""

import dataclasses
import json

import numpy as np
import pytest

import jaxdag as jd
from jaxdag.storage import tuned as files

GRAPHS = jd.ErdosRenyi(8, 2, samples=500)
UNTUNED = jd.Learner([3.0, 1.0, 0.3], jd.ADMM(steps=20), l1=0.3)
SMALL = {"iterations": 40, "batch": 64, "runs": 100, "gradient": "smoothed"}


def compute_numpy_shd(learner, nodes=8, graphs=100):
    """Return the mean SHD on independently generated graphs and data, computed in NumPy."""
    truth = np.array([jd.graphs.erdos_renyi(nodes, 2, seed=seed) for seed in range(graphs)])
    noise = np.random.default_rng(0).normal(size=(graphs, 500, nodes))
    covariances = [np.cov(rows.T) for rows in noise @ np.linalg.inv(np.eye(nodes) - truth)]
    weights = jd.solve(jd.LinearSEM(covariances), learner).point
    differs = (abs(weights) > 0.3) != (truth != 0)
    return np.triu(differs | differs.swapaxes(1, 2)).sum(axis=(1, 2)).mean()


@pytest.fixture(scope="module")
def tuned():
    return jd.tune(GRAPHS, UNTUNED, **SMALL)


@pytest.mark.slow
def test_a_tuned_learner_finds_better_graphs(tuned):
    assert tuned.improved and tuned.loss == "shd"
    assert {"mu", "l1", "penalty", "damping"} <= set(tuned.stages)
    assert compute_numpy_shd(tuned.learner) < compute_numpy_shd(UNTUNED) / 2
    # The held-out evaluation uses the integer SHD, on paired runs.
    assert 100 * tuned.loss_after.mean == pytest.approx(round(100 * tuned.loss_after.mean))
    assert tuned.gain.mean == pytest.approx(tuned.loss_before.mean - tuned.loss_after.mean)
    assert tuned.gain.low > 0 and tuned.after["mean_shd"] < tuned.before["mean_shd"]


@pytest.mark.slow
def test_the_file_holds_the_whole_learner(tuned, tmp_path):
    tuned.save(tmp_path / "t.json")
    learner, method = jd.load_tuned(tmp_path / "t.json")
    assert method is None
    np.testing.assert_array_equal(learner.l1, tuned.learner.l1)
    np.testing.assert_array_equal(learner.method.damping, tuned.learner.method.damping)
    assert compute_numpy_shd(learner) == compute_numpy_shd(tuned.learner)
    assert json.loads((tmp_path / "t.json").read_text())["record"]["gradient"] == "smoothed"


@pytest.mark.parametrize("name", jd.learners.__all__)
def test_each_learner_round_trips_through_a_file(name, tmp_path):
    data = files.serialize_learner(getattr(jd.learners, name)())
    files.save_tuned(data, tmp_path / "t.json", False)
    learner = files.build_learner({"name": "t.json", "threshold": "0.2"}, tmp_path)
    data["learner"]["threshold"] = 0.2
    data["learner"]["defaults"].remove("threshold")  # It is now explicit.
    assert files.serialize_learner(learner) == data


@pytest.mark.slow
def test_a_learner_with_python_code_is_not_saved_without_it(tuned, tmp_path):
    def expm(weights):
        return (weights**2).sum()

    custom = dataclasses.replace(tuned, learner=dataclasses.replace(UNTUNED, acyclicity=expm))
    with pytest.raises(ValueError, match="Python code"):
        custom.save(tmp_path / "t.json")


@pytest.mark.slow
def test_an_unimproved_learner_is_returned_unchanged(tuned):
    retuned = jd.tune(GRAPHS, tuned.learner, **SMALL | {"iterations": 2, "learning_rate": 30})
    assert retuned.learner is tuned.learner and retuned.gain.mean == 0


@pytest.mark.slow
def test_one_learner_is_tuned_for_a_mixture_of_sizes_and_families():
    mixture = [jd.ErdosRenyi(jd.Grid([6, 8]), 2, samples=500), jd.ScaleFree(8, 2, samples=500)]
    result = jd.tune(mixture, UNTUNED, over="mu,l1,s,steps", iterations=20, batch=64, runs=96)
    assert result.gradient == "smoothed" and result.method.steps.sum() == 60
    assert result.learner.s.shape == (3,)
    for before, after in zip(result.before, result.after, strict=True):
        assert (after["mean_shd"] < before["mean_shd"]).all()
    assert compute_numpy_shd(result.learner, 6) < compute_numpy_shd(UNTUNED, 6) / 2


@pytest.mark.parametrize(
    ("problem", "options", "message"),
    [
        ([], {}, "list of problems is empty"),
        ([GRAPHS, 3], {}, "must be a problem"),
        (GRAPHS, {"method": jd.HeavyBall(steps=5)}, "has its own method"),
        (GRAPHS, {"over": "dampnig"}, "Did you mean 'damping'"),
        (GRAPHS, {"over": "momentum"}, "must list some of mu, l1, s, penalty, damping"),
        (GRAPHS, {"over": "steps", "gradient": "exact"}, "steps are integers"),
        (GRAPHS, {"gradient": "smooth"}, "Did you mean 'smoothed'"),
        (GRAPHS, {"loss": "distance"}, "needs a known optimum.*loss='shd'"),
        (GRAPHS, {"seconds": 0}, "seconds"),
        (jd.LinearSEM(np.eye(3)), {"loss": "shd"}, "with a truth"),
    ],
)
def test_bad_input_names_its_cause(problem, options, message):
    with pytest.raises(ValueError, match=message):
        jd.tune(problem, UNTUNED, **options)
