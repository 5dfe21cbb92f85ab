"""Which value applies when a problem and a learner both have a setting."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdag as jd
from jaxdag.learners.learner import expand_learner
from jaxdag.storage import tuned

COVARIANCE = [[1, 2], [2, 5]]
# The first value of each setting is the problem's own default.
VALUES = {
    "loss": ["least-squares", "likelihood-nv"],
    "acyclicity": ["logdet", "polynomial"],
    "l1": [0, 0.25],
    "s": [1, 3],
    "threshold": [0.3, 10],
    "diagonal": [False, True],
}
EXPLICIT = st.fixed_dictionaries({}, optional={k: st.sampled_from(x) for k, x in VALUES.items()})
PROBLEM_FACTORIES = [
    lambda **values: jd.LinearSEM(COVARIANCE, **values),
    lambda **values: jd.LinearSEM(COVARIANCE).replace(**values),
    lambda **values: jd.LinearSEM.from_data([[0, 1], [1, 3], [2, 2]], **values),
    lambda **values: jd.ErdosRenyi(4, **values),
    lambda **values: jd.ScaleFree(4).replace(**values),
    lambda **values: replace(jd.ErdosRenyi(4, **values), samples=50),
]


@settings(max_examples=100, deadline=None, derandomize=True)
@given(EXPLICIT, st.sampled_from(PROBLEM_FACTORIES), st.sampled_from(jd.learners.__all__))
def test_a_problems_explicit_setting_replaces_a_built_in_default(explicit, create_problem, name):
    learner = getattr(jd.learners, name)()
    problem = expand_learner(create_problem(**explicit), learner).problem
    for key, (default, _) in VALUES.items():
        expected = explicit.get(key, getattr(learner, key))
        actual = getattr(problem, key)
        np.testing.assert_array_equal(
            0 if actual is None else actual, default if expected is None else expected
        )


@pytest.mark.parametrize("name", VALUES)
def test_two_explicit_settings_must_be_equal(name):
    first, second = VALUES[name]
    learner = jd.Learner(1, jd.GradientDescent(), **{name: first})
    assert expand_learner(jd.ErdosRenyi(4, **{name: first}), learner).method is learner.method
    with pytest.raises(ValueError, match=f"problem sets {name}=.* learner sets {name}="):
        jd.solve(jd.LinearSEM(COVARIANCE, **{name: second}), learner)


@pytest.mark.parametrize(
    "learner", [jd.learners.dagma(threshold=0.3), replace(jd.learners.fast(), threshold=0.3)]
)
def test_an_argument_that_equals_the_learners_default_is_explicit(learner):
    with pytest.raises(ValueError, match=r"threshold=0\.5.*threshold=0\.3"):
        jd.sweep(jd.ErdosRenyi(4, threshold=0.5), learner, runs=2)


def test_defaults_survive_pickling_replacing_and_saving(tmp_path):
    learner = replace(pickle.loads(pickle.dumps(jd.learners.dagma())), l1=0.1)
    tuned.save_tuned(tuned.serialize_learner(learner), tmp_path / "tuned.json", overwrite=False)
    for copy in (learner, jd.load_tuned(tmp_path / "tuned.json").learner):
        problem = expand_learner(jd.ErdosRenyi(4, threshold=0.5), copy).problem
        assert (problem.threshold, problem.l1) == (0.5, 0.1)


def test_a_result_stores_which_settings_were_explicit():
    graphs = jd.ErdosRenyi(3, samples=100, threshold=jd.Grid([0.3, 10]))
    result = jd.sweep(graphs, jd.learners.fast(), runs=2)
    assert (result["mean_edges"].values > 0).tolist() == [True, False]
    notears = jd.learners.notears()
    problem = expand_learner(jd.replay(result, 0, threshold=10).problem, notears).problem
    assert (problem.threshold, problem.acyclicity) == (10, "expm")
    problem = expand_learner(jd.read_study(result)["problem"], notears).problem
    assert (problem.threshold.values.tolist(), problem.acyclicity) == ([0.3, 10], "expm")


def test_a_study_follows_the_same_rule(tmp_path):
    path = tmp_path / "study.toml"
    path.write_text('problem = {nodes = 3, l1 = 0, acyclicity = "logdet"}\nlearner = "notears"')
    study = jd.read_study(path)
    problem = expand_learner(study["problem"], study["schedule"]).problem
    assert (problem.l1, problem.acyclicity) == (None, "logdet")
    path.write_text('problem = {nodes = 3, l1 = 0}\nlearner = {name = "notears", l1 = 0.1}')
    with pytest.raises(ValueError, match="set l1 on only one"):
        jd.read_study(path)


@pytest.mark.slow
def test_tune_may_change_a_problems_explicit_l1():
    graphs = jd.ErdosRenyi(3, samples=100, l1=3)
    method = jd.ADMM(steps=20)
    result = jd.tune(graphs, [1, 0.01], np.zeros((3, 3)), method, over="l1", iterations=15, runs=40)
    assert result.improved and np.mean(result.learner.l1) < 3


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (jd.learners.dagma, r"write dagma\(\)$"),
        (jd.schedules.AugmentedLagrangian, r"write AugmentedLagrangian\(\)$"),
        (jd.schedules.geometric, r"write geometric\(mu0"),
        (jd.fit, "callable fit, which"),
        (jd.compare, "callable compare, which"),
        (jd.GradientFlow, "callable GradientFlow, which"),
        (print, "callable print, which"),
        (lambda rows: rows, "callable <lambda>, which"),
    ],
)
def test_a_call_is_suggested_only_for_a_factory(value, message):
    with pytest.raises(ValueError, match=message):
        jd.solve(jd.LinearSEM(COVARIANCE), value)
    with pytest.raises(ValueError, match=message):
        jd.compare(jd.ErdosRenyi(3), {"first": value, "second": jd.learners.fast()}, runs=2)
