import math
import sys
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdag as jd
from jaxdag.engine import classification, memory, sizing, solve
from jaxdag.engine.cpu.backend import CpuBackend
from jaxdag.engine.devices import Workers
from jaxdag.engine.job import make_job
from jaxdag.engine.metrics import Metrics
from jaxdag.engine.plan import Workload
from jaxdag.problems.base import Problem, Stage
from jaxdag.problems.classifiers import Unranked
from jaxdag.tracing.memory import estimate_peak_bytes, sum_array_bytes

FLOAT64 = np.dtype(float)


def create_pairwise_function(row_count):
    """Return a function whose data has `row_count` elements, and its intermediates the square."""
    data = np.linspace(0, 1, row_count)
    return lambda z: jnp.mean((data[:, None] * z[0] + data[None] * z[-1] - 1) ** 2)


class Pairwise(Problem):
    data: jax.Array
    shape = (3,)
    judge = Unranked()

    def f(self, point):
        return jnp.mean(jnp.square(self.data[:, None] * self.data[None] - point.sum()))

    def h(self, point):
        return 0 * point[0]


def choose_plan(problem, method, run_count, bytes_per_thread=10**10):
    job = make_job(problem, 1.0, np.zeros(problem.shape), method, None, FLOAT64)
    workers = SimpleNamespace(backend=CpuBackend(), bytes_per_thread=bytes_per_thread)
    metrics, workload = Metrics.create(None, job.problem, FLOAT64), Workload(run_count, 2)
    plan = sizing.choose_plan(job, metrics, workers, FLOAT64, workload)
    return plan, CpuBackend().create_plan(job, FLOAT64, workload)


@pytest.mark.parametrize(
    ("problem", "method"),
    [
        (jd.Bivariate(0.5), None),
        (jd.Objective(lambda z: (z[0] ** 2 - 1) ** 2 + z[1] ** 2, size=2), None),
        (jd.LinearSEM(np.eye(20)), jd.ADMM(steps=10)),
        (jd.LinearSEM(np.eye(200)), jd.ADMM(steps=10)),
    ],
)
def test_a_small_program_keeps_its_plan_and_is_not_traced_again(problem, method):
    with mock.patch.object(sizing, "count_chunk_bytes", side_effect=AssertionError):
        plan, default_plan = choose_plan(problem, method, run_count=1)
    assert plan == default_plan


def test_one_run_of_a_large_program_gets_one_lane():
    problem = jd.Objective(create_pairwise_function(100), size=5)
    plan, default_plan = choose_plan(problem, None, run_count=1)
    assert (plan.capacity, plan.width) == (1, 1) and default_plan.capacity > 1000


def test_a_reduced_plan_fits_by_xlas_own_count_and_gives_the_right_results(monkeypatch):
    monkeypatch.setattr(Workers, "bytes_per_thread", 10**7)
    executables, compile_program = [], sizing.compilation.jit.compile

    def record_executable(*arguments):
        executables.append(compile_program(*arguments))
        return executables[-1]

    monkeypatch.setattr(sizing.compilation.jit, "compile", record_executable)
    data = np.linspace(0, 1, 100)
    starts = np.random.default_rng(0).normal(size=(300, 3))
    with mock.patch.object(solve, "run_chunk", wraps=solve.run_chunk) as run_chunk:
        solution = jd.solve(Pairwise(data), 1.0, starts, jd.GradientDescent(0.1, steps=40))
    np.testing.assert_allclose(solution.point.sum(axis=1), data.mean() ** 2)
    assert 1 < run_chunk.call_args.args[0].capacity < 150
    assert max(x.memory_analysis().temp_size_in_bytes for x in executables) <= 10**7


@pytest.mark.parametrize(
    "run_problem",
    [
        lambda problem, method: jd.solve(problem, 1.0, np.zeros(3), method),
        lambda problem, method: jd.homotopy(problem, 1.0, np.zeros(3), method, dtype="float32"),
        lambda problem, method: jd.sweep(problem, 1.0, method=method, starts=0.0, runs=1),
    ],
)
def test_a_run_that_cannot_fit_is_rejected_before_compiling(run_problem):
    problem, method = Pairwise(np.ones(10**6)), jd.GradientDescent(0.1, steps=1)
    with (
        mock.patch.object(jax.stages.Lowered, "compile", side_effect=AssertionError),
        pytest.raises(ValueError, match=r"one run needs about .* GB of memory.*less data"),
    ):
        run_problem(problem, method)


def test_the_sum_of_array_sizes_counts_each_iteration_of_a_scan():
    def iterate(vector):
        return jax.lax.scan(lambda x, _: (jnp.sin(x), None), vector, length=1000)[0]

    jaxpr = jax.make_jaxpr(iterate)(np.ones(10, np.float32))
    assert sum_array_bytes(jaxpr) == 1000 * 2 * 10 * 4


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/job/step", {"job/step/memory.max": "max\n", "job/memory.max": "2000\n"}, 2000),
        ("0::/", {"memory.max": "3000\n"}, 3000),
        ("4:memory:/docker/id\n3:cpu:/", {"memory/memory.limit_in_bytes": "4000\n"}, 4000),
        ("0::/", {}, math.inf),
    ],
)
def test_the_lowest_cgroup_limit_applies(tmp_path, membership, files, expected):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert memory.read_cgroup_limit(tmp_path, tmp_path / "membership") == expected


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups are a feature of Linux")
def test_threads_divide_the_remainder_of_the_container_limit(monkeypatch):
    limit = memory.psutil.Process().memory_info().rss + 4 * 10**8
    monkeypatch.setattr(memory, "read_cgroup_limit", lambda *paths: limit)
    workers = Workers(tuple(jax.devices("cpu")), threads=4)
    assert workers.bytes_per_thread == pytest.approx(10**8, rel=0.1)


def test_an_expensive_hessian_is_computed_in_batches_of_columns():
    rng = np.random.default_rng(0)
    data = rng.normal(size=(30_000, 23)).astype(np.float32)
    objective = jd.Objective(lambda z: jnp.sum(jnp.cosh(data @ z)), size=23)
    stage = Stage(objective.with_traced_functions(np.float32), np.float32(1))
    point = rng.normal(size=23).astype(np.float32) / 10
    expected = data.T @ (np.cosh(data @ point.astype(float))[:, None] * data)
    np.testing.assert_allclose(jax.jit(stage.hessian)(point).entries, expected, 1e-3, 0.1)
    batched = estimate_peak_bytes(jax.make_jaxpr(stage.hessian)(point))
    unbatched = estimate_peak_bytes(jax.make_jaxpr(jax.hessian(stage.value))(point))
    assert batched < 0.7 * unbatched


def test_the_classifying_flow_of_an_expensive_problem_has_fewer_steps():
    def get_max_steps(row_count):
        problem = jd.Objective(create_pairwise_function(row_count), size=3).with_traced_functions(
            np.float32
        )
        driver = SimpleNamespace(minimise=lambda task, *_: int(task.method.max_steps))
        return classification._run_flow(driver, Stage(problem, np.float32(1)), None)

    assert get_max_steps(10) == 100_000 > get_max_steps(300) > get_max_steps(3000) == 1000
