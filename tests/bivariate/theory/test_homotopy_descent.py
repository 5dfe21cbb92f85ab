import json

import numpy as np
import pytest
from typer.testing import CliRunner

import jaxdag as jd
from jaxdag import Outcome
from jaxdag.cli import app
from tests.oracles import get_column, get_labels, load_reference, pad_rows

CASES = load_reference("descent", "algorithm6")
FINISHED = [case for case in CASES if case["status"] == "finished"]


def run_command(arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def run_cases(cases, sign=1, **options):
    """Solve `cases`. `floor` keeps each at its last mu, where further stages take no step."""
    a, beta, delta, mu0 = get_column(cases, "a", "beta", "delta", "mu0").T
    floor = pad_rows(cases, "mu")[:, -1]
    settings = {"stages": 12, "floor": floor, "run_anyway": True, **options}
    schedule, _ = jd.algorithm6(sign * a, beta, delta, mu0, **settings)
    _, method = jd.algorithm6(beta=beta[:, None], **options)
    starts = sign * get_column(cases, "x0", "y0")
    return schedule, jd.solve(jd.Bivariate(sign * a), schedule, starts, method, keep_stages=True)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_printed_rule_matches_the_reference(sign):
    schedule, solution = run_cases(FINISHED, sign, printed=True)
    np.testing.assert_allclose(schedule, pad_rows(FINISHED, "mu"), 1e-12)
    expected = np.stack([pad_rows(FINISHED, "x"), pad_rows(FINISHED, "y")], axis=-1)
    np.testing.assert_allclose(solution.stages, sign * expected, 1e-8)
    np.testing.assert_array_equal(solution.outcome, get_labels(FINISHED))
    assert solution.steps.tolist() == [sum(case["steps"]) for case in FINISHED]


def test_the_default_takes_the_printed_steps_from_region_a():
    cases = [case for case in FINISHED if case["x0"] == 0]
    _, solution = run_cases(cases)
    assert solution.steps.tolist() == [sum(case["steps"]) for case in cases]


def test_the_printed_rule_diverges_where_the_reference_does_and_the_default_does_not():
    cases = [case | {"mu": [case["mu0"]]} for case in CASES if case["status"] == "diverged"]
    assert (run_cases(cases, printed=True)[1].outcome == Outcome.DIVERGED).all()
    assert run_cases(cases)[1].converged.all()


def test_the_printed_rule_diverges_from_a_third_of_the_default_box():
    figure10 = FINISHED[6] | {"mu": [FINISHED[6]["mu0"]]}
    starts = np.random.default_rng(0).uniform(-2, 2, (10_000, 2))
    outcome = run_cases([figure10 | {"x0": x, "y0": y} for x, y in starts], printed=True)[1].outcome
    assert np.mean(outcome == Outcome.DIVERGED) == pytest.approx(0.35, abs=0.015)


def test_the_defaults_finish_for_every_weight_from_every_start():
    rng = np.random.default_rng(1)
    a = np.repeat(np.geomspace(1e-3, 500, 12), 4) * rng.choice([-1, 1], 48)
    starts = rng.normal(size=(48, 2)) * 10 ** rng.uniform(-2, 9, (48, 1))
    starts[::4] = np.c_[0 * a, 1e6 * a][::4]  # the slowest path, past the spurious minimum
    schedule, method = jd.algorithm6(a)
    solution = jd.solve(jd.Bivariate(a), schedule, starts, method)
    assert (solution.outcome == Outcome.GLOBAL).all() and solution.converged.all()
    assert (np.hypot(solution.point[:, 0] - a, solution.point[:, 1]) < 0.004 * abs(a)).all()


def test_it_follows_a_problem_in_other_units():
    case = FINISHED[7]
    # A point here is -0.8 times that of the standard model, with x and y exchanged.
    problem = jd.Bivariate.from_covariance([[125, -40], [-40, 100]])
    schedule, method = jd.algorithm6(None, 0.01, 0.1, stages=12, floor=0, printed=True)
    solution = jd.solve(problem, schedule, [-0.8 * case["y0"], -0.8 * case["x0"]], method)
    np.testing.assert_allclose(solution.point[0] / -0.8, [case["y"][-1], case["x"][-1]], 1e-8)
    assert solution.steps[0] == sum(case["steps"])


def test_the_command_line_runs_it():
    case = FINISHED[6]
    arguments = "solve --method algorithm6 --beta 0.01 --delta 0.1 --stages 12 --start 0,0 --json"
    (result,) = json.loads(run_command(arguments))["runs"]
    assert (result["steps"], result["x"]) == (sum(case["steps"]), pytest.approx(case["x"][-1]))


def test_on_the_command_line_a_grid_of_beta_is_one_dimension_with_invalid_cells():
    arguments = "sweep --method algorithm6 --beta grid:0.01,0.3 --delta 0.1 --floor 1e-3 --runs 100"
    (sweep,) = json.loads(run_command(f"{arguments} --json"))["sweeps"]
    counts = [(cell["count"]["global"], cell["count"]["invalid"]) for cell in sweep["cells"]]
    assert counts == [(100, 0), (0, 100)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((2, 0.6, 0.4), r"beta must be in \(0, 0.381966\).*run_anyway"),
        ((0.1, 0.01), r"beta must be in \(0, 0.00248"),
        ((-0.5, 0.01, 0.4), r"delta must be in \(0, 0.16735\]"),
        ((0.5, 0.01, 0.1, 0.05), r"mu0 must be in \[0.0339\d+, 0.0429048\]"),
        (([2, 0.5], 0.01, 0.4), "a = 0.5"),
        ((0.5, 1), "beta must be between 0 and 1"),
        ((0,), "a must be"),
        ((1e4,), "use algorithm2"),
    ],
)
def test_inadmissible_settings_are_rejected_with_their_range(arguments, message):
    with pytest.raises(ValueError, match=message):
        jd.algorithm6(*arguments)
