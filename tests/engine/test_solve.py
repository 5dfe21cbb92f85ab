import re

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxdag as jd
from jaxdag import Outcome
from jaxdag.engine import chunks
from jaxdag.engine.cancellation import NEVER_CANCELLED
from jaxdag.engine.cpu.backend import CpuBackend
from jaxdag.engine.job import make_job
from jaxdag.engine.lane_fusion import fuse_lanes
from jaxdag.engine.plan import Workload
from jaxdag.problems.base import Problem

RNG = np.random.default_rng(0)
A, STARTS = RNG.uniform(0.2, 3, 3000), RNG.uniform(-2, 2, (3000, 2))
MU = 10 ** RNG.uniform(-6, -1, (3000, 1))


def assert_same(left, right, rows=slice(None)):
    for actual, expected in zip(jax.tree.leaves(left), jax.tree.leaves(right), strict=True):
        np.testing.assert_array_equal(actual, expected[rows])


@pytest.mark.parametrize("certify", [True, False])
@given(st.integers(1, 3000), st.integers(1, 4000), st.integers(1, 3), st.integers(0, 99))
def test_results_do_not_depend_on_the_batch(certify, count, chunk_size, threads, seed):
    method = jd.GradientFlow(certify=certify)
    rows = np.random.default_rng(seed).permutation(3000)[: min(count, 20 * chunk_size)]
    options = {"chunk_size": chunk_size, "threads": threads}
    subset = jd.solve(jd.Bivariate(A[rows]), MU[rows], STARTS[rows], method, **options)
    assert_same(subset, jd.solve(jd.Bivariate(A), MU, STARTS, method), rows)


@pytest.mark.x64
def test_homotopy_and_shared_parameters_give_the_same_runs():
    batch = jd.solve(jd.Bivariate(A), MU, STARTS)
    mapped = jax.vmap(lambda a, mu, z: jd.homotopy(jd.Bivariate(a), mu, z))(A, MU, STARTS)
    np.testing.assert_array_equal(mapped.outcome, batch.outcome)
    np.testing.assert_allclose(mapped.point, batch.point, 1e-12)
    assert_same(jd.solve(jd.Bivariate(A[7]), MU[7], STARTS[7]), batch, [7])


def test_invalid_starts_are_flagged_and_do_not_affect_other_runs():
    starts = STARTS.copy()
    starts[:4] = [[np.nan, 1], [1e200, 0], [0, -np.inf], [1e200, 1e200]]
    solution = jd.solve(jd.Bivariate(A), MU, starts)
    assert solution.outcome[:4].tolist() == [Outcome.INVALID, Outcome.DIVERGED] * 2
    assert not solution.converged[:4].any()
    np.testing.assert_array_equal(solution.point[:4], starts[:4])
    rest = jax.tree.map(lambda leaf: leaf[4:], solution)
    assert_same(rest, jd.solve(jd.Bivariate(A), MU, STARTS), slice(4, None))


def test_parameter_values_and_run_counts_do_not_recompile(compilations):
    jd.solve(jd.Bivariate(0.5), [0.01, 0.001], STARTS, jd.GradientFlow(rtol=1e-3))
    assert compilations
    compilations.clear()
    for count in (0, 1, 2, 700):
        method = jd.GradientFlow(rtol=1e-4, max_steps=500)
        assert len(jd.solve(jd.Bivariate(2), 0.002, STARTS[:count], method).point) == count
    assert not compilations


@pytest.mark.x64
def test_the_fused_kernel_supports_more_shared_scalars_and_results_than_arrays():
    def function(x, n, shared):
        scaled = x**2 / n * shared["scale"] - shared["shift"]
        return {"x": scaled, "n": n + shared["count"], "sign": x > 0, "square": x * x}

    arguments = STARTS[:, 0], np.arange(1, 3001), {"scale": 3.0, "shift": -1.0, "count": 2}
    actual = jax.jit(fuse_lanes(function))(*arguments)
    for name, expected in function(*arguments).items():
        np.testing.assert_allclose(actual[name].astype(float), expected, 1e-15)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"schedule": [0.1, 0]}, "mu in the schedule must be positive"),
        ({"schedule": []}, "schedule must have"),
        ({"schedule": np.ones((2, 2, 2))}, "schedule has too many axes"),
        ({"starts": np.ones((4, 3))}, "starts must be points of shape"),
        ({"problem": jd.Bivariate([1, 2, 3])}, "a has 3, starts has 4"),
        ({"problem": 0.5}, "problem must be"),
        ({"method": jd.GradientDescent([1, 2, 3, 4])}, r"step_size has shape \(4,\)"),
        ({"method": jd.GradientFlow(rtol=1e-9), "dtype": "float32"}, "rtol .* in float32"),
        ({"method": jd.GradientDescent(tol=1e-12), "dtype": "float32"}, "tol .* in float32"),
        ({"schedule": 1e-20, "dtype": "float32"}, "mu .* in float32"),
        ({"starts": jd.Uniform(0, 1)}, "sweep and tune only"),
        ({"dtype": "int8"}, "dtype"),
        ({"device": "abacus"}, "device 'abacus' is not available"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    valid_arguments = {"problem": jd.Bivariate(0.5), "schedule": 0.01, "starts": STARTS[:4]}
    with pytest.raises(ValueError, match=message):
        jd.solve(**(valid_arguments | arguments))


def test_only_homotopy_needs_x64_enabled():
    with jax.enable_x64(False):
        assert jd.solve(jd.Bivariate(0.5), 0.01, [1, 0]).point.dtype == np.float64
        assert jd.homotopy(jd.Bivariate(0.5), 0.01, [0, 1], dtype="float32").outcome == 1
        with pytest.raises(ValueError, match="jax_enable_x64"):
            jd.homotopy(jd.Bivariate(0.5), 0.01, [1, 0])


@pytest.mark.slow
def test_a_large_shared_array_is_stored_once():
    data, targets = RNG.normal(size=(2000, 2)), RNG.normal(size=2000)
    problem = jd.Objective(lambda z: ((data @ z - targets) ** 2).mean() / 2, size=2)
    starts, method = RNG.normal(size=(700, 2)), jd.GradientDescent(0.5, steps=100)
    solution = jd.solve(problem, 1.0, starts, method)
    np.testing.assert_allclose(solution.point - np.linalg.lstsq(data, targets)[0], 0, atol=1e-12)
    reversed_solution = jd.solve(problem, 1.0, starts[::-1], method, chunk_size=70)
    np.testing.assert_array_equal(reversed_solution.point[::-1], solution.point)

    job = make_job(problem, 1.0, starts, method, None, np.dtype(float))
    plan = CpuBackend().create_plan(job, np.dtype(float), Workload())
    job = job._replace(starts=np.zeros((plan.capacity, 2)))
    with jax.enable_x64(True):
        text = (
            jax.jit(chunks.run_chunk_stages, static_argnums=0)
            .lower(plan, job, 5, 1, NEVER_CANCELLED)
            .as_text()
        )
    assert set(re.findall(r"tensor<(\d*)x?2000x2x", text)) == {"", "1"}


def test_later_chunks_and_jobs_reuse_memory_without_compiling_or_changing_results(compilations):
    def run_sweep(runs):
        return jd.sweep(jd.Bivariate(0.5), 0.01, runs=runs, chunk_size=1000, threads=1)

    first = run_sweep(1000)
    solution = jd.solve(jd.Bivariate(0.5), 0.01, STARTS, threads=1)
    solution_copy, counts = jax.tree.map(np.copy, solution), first["count"].values.copy()
    compilations.clear()
    assert run_sweep(5000)["count"].sum() == 5000
    jd.solve(jd.Bivariate(0.5), 0.01, -STARTS, chunk_size=1000, threads=1)
    assert not compilations
    assert_same(solution, solution_copy)
    np.testing.assert_array_equal(first["count"], counts)


class Quadratic(Problem):
    centre: float
    shape = (2,)

    def f(self, point):
        return ((point - self.centre) ** 2).sum() + self.centre

    def h(self, point):
        return 0 * point[0]


@pytest.mark.slow
def test_minima_of_different_functions_are_not_ranked_against_each_other():
    grid = jd.sweep(Quadratic(jd.Grid([1, 2])), 1.0, runs=20)
    assert grid["count"].sel(outcome="global").values.tolist() == [20, 20]
    sampled = jd.sweep(Quadratic(jd.Uniform(1, 2)), 1.0, runs=20)
    assert sampled["count"].sel(outcome="unranked") == 20
    solution = jd.solve(Quadratic(np.array([1.0, 2.0])), 1.0, [0, 0])
    assert (solution.outcome == Outcome.UNRANKED).all()
