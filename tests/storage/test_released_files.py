"""Files of format 2 open, replay and extend, and the random streams are those of the release.

Running this module with the jaxdag that wrote format 2 on the path writes the fixtures.
"""

import contextlib
import dataclasses
import json
import shutil
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr

import jaxdag as jd
from jaxdag.benchmarking.report import Measurement, Report, read_report
from jaxdag.core.parameters import Distribution
from jaxdag.methods.base import count_field, no_steps, number_field
from jaxdag.methods.descent import Descent
from jaxdag.problems.base import Problem

FIXTURES = Path(__file__).parent / "fixtures" / "format_2"
STORED_RUNS, EXTENDED_RUNS, REPLAYED_RUN = 16, 32, 5


class Ring(Problem):
    radius: float
    center: np.ndarray

    @property
    def shape(self):
        return (2,)

    def f(self, point):
        return jnp.sum((point - self.center) ** 2)

    def h(self, point):
        return (jnp.sum(point**2) - self.radius**2) ** 2


class ClippedState(NamedTuple):
    point: jax.Array
    gradient: jax.Array
    steps: jax.Array


class ClippedDescent(Descent):
    gain: float = number_field("gain", 0.05)
    steps: int = count_field("steps", 20)
    tol: float = number_field("tol")
    max_steps: int = count_field("max_steps", 1000)

    def init(self, stage, point, previous):
        return ClippedState(point, stage.gradient(point), no_steps())

    def step(self, stage, state):
        point = state.point - self.gain * jnp.tanh(state.gradient)
        return ClippedState(point, stage.gradient(point), state.steps + 1)


class Triangular(Distribution):
    width: np.ndarray

    def quantile(self, uniforms):
        return self.width * jnp.sqrt(uniforms)

    def get_extreme_values(self):
        return np.array([0.01, self.width])


def compute_ridge_loss(weights, covariance):
    residuals = jnp.eye(len(weights)) - weights
    return jnp.trace(residuals.T @ covariance @ residuals) / 2 + 0.1 * jnp.sum(weights**2)


def make_user_code():
    """For each sweep, the arguments that its file cannot hold."""
    descent = jd.GradientDescent(0.01, steps=30)
    return {
        "two_nodes": {},
        "graphs": {},
        "objective": {
            "problem": jd.Objective(lambda z: (z[0] ** 2 - 1) ** 2 + z[1] ** 2 + z[0] / 3, size=2)
        },
        "user_classes": {
            "problem": Ring(jd.Uniform(0.5, 1), np.array([2.0, 1])),
            "starts": Triangular(np.array(2.0)),
            "method": ClippedDescent(jd.Uniform(0.02, 0.05)),
            "metrics": {"norm": lambda run, problem: jnp.sum(run.point**2) / problem.radius},
        },
        "noisy": {"method": jd.Optax(optax.noisy_sgd(0.01, key=0), steps=10)},
        "comparison": {
            "contenders": {
                "plain": ([1, 0.1], descent),
                "ridge": jd.Learner([1, 0.1], descent, loss=compute_ridge_loss, l1=0.01),
            }
        },
    }


def make_arguments(name):
    step_size, momentum = jd.Curvature(jd.Uniform(0.5, 1)), jd.Uniform(0.3, 0.6)
    graphs = jd.ErdosRenyi(3, high=jd.Uniform(1, 2), samples=30, noise="gumbel", noise_ratio=2)
    dagma = dataclasses.replace(jd.learners.dagma(), method=jd.GuardedAdam(0.01, steps=20))
    arguments = {
        "two_nodes": {
            "problem": jd.Bivariate(jd.Uniform(0.3, 1)),
            "schedule": jd.schedules.geometric(jd.Grid([0.01, 0.1]), jd.Uniform(0.1, 0.5), 2),
            "method": jd.HeavyBall(step_size, momentum, steps=300),
            "sampling": "sobol",
            "bins": {"a": 2},
        },
        "graphs": {"problem": graphs, "schedule": dagma},
        "objective": {"schedule": 1.0, "method": jd.GradientDescent(0.02, steps=500)},
        "user_classes": {"schedule": [1, 0.1]},
        "noisy": {
            "problem": jd.Bivariate.from_covariance([[4, 3], [3, 9]]),
            "schedule": jd.LogUniform(0.01, 0.1),
            "starts": jd.Normal(0, 1),
        },
        "comparison": {"problem": jd.ErdosRenyi(3)},
    }
    return arguments[name] | make_user_code()[name] | {"seed": 7}


def run_study(name, arguments, runs):
    entry_point = jd.compare if "contenders" in arguments else jd.sweep
    return entry_point(**arguments | {"runs": runs}, out=f"{name}.nc", records=f"{name}.npy")


def select_totals(result):
    """The variables that depend on the runs alone, without the intervals and the times."""
    names = [name for name in result if not name.endswith(("_low", "_high", "_error"))]
    return result[[name for name in names if "seconds" not in name]].drop_attrs()


def read_records(name):
    records = np.load(f"{name}.npy")
    keys = [key for key in ("contender", "mu0", "run") if key in records.dtype.names]
    records = np.sort(records, order=keys)
    return {key: records[key].tolist() for key in records.dtype.names}


def assert_matches_release(actual, expected):
    for key, values in expected.items():
        np.testing.assert_allclose(actual[key], values, rtol=1e-6, atol=1e-9, err_msg=key)


@pytest.fixture(autouse=True)
def enter_fixture_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "released"))


@pytest.mark.parametrize("name", make_user_code())
def test_sweep_extends_to_released_totals_and_records(name):
    """The records hold each drawn number, and their end points depend on all other streams."""
    user_code, stored = make_user_code()[name], xr.load_dataset(f"{name}.nc")
    if user_code and stored.attrs["jax_version"] != jax.__version__:
        pytest.skip("the fingerprint of user code depends on the JAX version")
    expected = json.loads(Path(f"{name}_extended.json").read_text())
    result = run_study(name, jd.read_study(f"{name}.nc", **user_code), EXTENDED_RUNS)
    assert_matches_release(result, expected["totals"])
    assert_matches_release(read_records(name), expected["records"])
    assert set(stored.variables) <= set(result.variables) and set(stored.attrs) <= set(result.attrs)


@pytest.mark.parametrize("name", ["two_nodes", "graphs"])
def test_replay_reaches_released_end_point(name):
    cell = {"mu0": 0.01} if name == "two_nodes" else {}
    replayed, records = jd.replay(f"{name}.nc", REPLAYED_RUN, **cell), read_records(name)
    expected = [values[REPLAYED_RUN] for key, values in records.items() if key.startswith("end_")]
    np.testing.assert_allclose(np.ravel(replayed.solution.point), expected, rtol=1e-6, atol=1e-9)


def test_study_file_extends_its_result():
    result = run_study("two_nodes", jd.read_study("two_nodes.toml"), EXTENDED_RUNS)
    expected = json.loads(Path("two_nodes_extended.json").read_text())
    assert_matches_release(result, expected["totals"])


def test_basin_map_is_reproduced_from_its_specification():
    stored, study = xr.load_dataset("basins.nc"), jd.read_study("basins.nc")
    result = jd.basins(**study, resolution=stored.attrs["resolution"])
    np.testing.assert_array_equal(result["outcome"], stored["outcome"])
    assert set(stored.variables) <= set(result.variables) and set(stored.attrs) <= set(result.attrs)


def test_a_call_with_changed_defaults_names_the_way_to_extend_a_stored_result():
    stored = Path("graphs.nc").read_bytes()
    with pytest.raises(ValueError, match=r"different sweep.*format 2.*pass the file as the study"):
        jd.sweep(jd.ScaleFree(4), jd.learners.fast(), runs=EXTENDED_RUNS, out="graphs.nc")
    assert Path("graphs.nc").read_bytes() == stored


def test_tuned_file_loads_every_setting():
    stored, learner = (
        json.loads(Path("tuned.json").read_text()),
        jd.load_tuned("tuned.json").learner,
    )
    assert isinstance(learner.method, jd.ADMM)
    np.testing.assert_array_equal(learner.schedule, stored["schedule"])
    del stored["method"]["name"]
    for instance, settings in (learner, stored["learner"]), (learner.method, stored["method"]):
        for key, value in settings.items():
            np.testing.assert_array_equal(getattr(instance, key), value)


def test_benchmark_report_is_rewritten_unchanged():
    path = Path("bench.json")
    assert read_report(path).to_dict() == json.loads(path.read_text())


def write_fixtures():
    for name in make_user_code():
        result = run_study(name, make_arguments(name), EXTENDED_RUNS)
        totals = {key: array.values.tolist() for key, array in select_totals(result).items()}
        expected = {"totals": totals, "records": read_records(name)}
        Path(f"{name}_extended.json").write_text(json.dumps(expected))
        for suffix in (".nc", ".npy"):
            Path(name + suffix).unlink()
        run_study(name, make_arguments(name), STORED_RUNS)
    method = jd.GradientDescent(steps=500)
    jd.basins(jd.Bivariate(0.5), 0.01, method=method, resolution=8).to_netcdf("basins.nc")
    learner = jd.Learner([1, 0.1], jd.ADMM(steps=2), l1=0.02, threshold=0.25, diagonal=False)
    tuned = jd.tune(jd.ErdosRenyi(3), learner, over="l1", iterations=1, batch=4, runs=16)
    tuned.save("tuned.json")
    rows = [
        Measurement("flows", "float64", device, 100, rate, 1.5, {"global": 0.5})
        for device, rate in (("cpu", 1e3), ("gpu", 2e3))
    ]
    report = Report({"cores": 2}, {"cpu": "cpu", "gpu": "test"}, rows, rows[1:], ["example"])
    Path("bench.json").write_text(json.dumps(report.to_dict()))


if __name__ == "__main__":
    with contextlib.chdir(FIXTURES):
        write_fixtures()
