"""Every API function traces the user's code at each call. The problems have known minima."""

import gc
import subprocess
import sys
import weakref
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdag as jd
from jaxdag.engine.job import make_job
from jaxdag.problems.base import Problem
from jaxdag.storage.identity import compute_fingerprints
from jaxdag.sweeps.specification import build_specification

MATRIX, TARGET = np.array([[2.0, 0.5], [0.5, 1.0]]), np.array([1 / 3, -0.7])


def create_quadratic(centre):
    return jd.Objective(lambda z: jnp.sum((z - centre) ** 2), size=2)


class Quadratic(Problem):
    """Its minimum is weight * matrix^-1 target."""

    matrix: Any
    target: Any
    weight: Any = 1.0

    @property
    def shape(self):
        return (2,)

    def f(self, point):
        return point @ self.matrix @ point / 2 - self.weight * (self.target @ point)

    def h(self, point):
        return 0 * point[0]


@pytest.mark.slow
def test_a_mutated_array_is_read_again_without_compiling(compilations):
    centre = TARGET.copy()
    user_function = jax.jit(lambda z: z + centre)
    user_function(jnp.ones(2))  # JAX now caches the array in float32.
    problem = create_quadratic(centre)
    np.testing.assert_allclose(jd.solve(problem, 1.0, [0, 0]).point[0], TARGET, 1e-14)
    centre *= 2
    compilations.clear()
    for current_problem in (problem, create_quadratic(2 * TARGET)):
        np.testing.assert_allclose(
            jd.solve(current_problem, 1.0, [0, 0]).point[0], 2 * TARGET, 1e-14
        )
    assert not compilations
    assert jax.jit(lambda z: z * centre)(jnp.ones(2)).dtype == np.float32


def test_equal_functions_do_not_accumulate():
    functions = weakref.WeakSet()
    for scale in range(12):
        problem = create_quadratic(scale * TARGET)
        jd.solve(problem, 1.0, [0, 0])
        functions.add(problem.fit)
    del problem
    gc.collect()
    assert len(functions) <= 2  # JAX retains the keys of its compilation and dispatch caches.


@pytest.mark.slow
def test_a_large_table_is_shared_by_the_runs():
    rng = np.random.default_rng(0)
    table, y = rng.normal(size=(5000, 3)), rng.normal(size=5000)
    problem = jd.Objective(lambda z: jnp.mean((table @ z - y) ** 2))
    points = jd.solve(problem, 1.0, rng.normal(size=(3, 3))).point
    np.testing.assert_allclose(points, np.tile(np.linalg.lstsq(table, y)[0], (3, 1)), 1e-9)


@pytest.mark.x64
def test_grad_reaches_what_a_function_or_an_optimiser_closes_over():
    def compute_end_point(centre, rate):
        method = jd.Optax(optax.sgd(rate), steps=3)
        return jd.homotopy(create_quadratic(centre), 1.0, np.zeros(2), method).point[0]

    centre_gradient, rate_gradient = jax.grad(compute_end_point, (0, 1))(TARGET, 0.1)
    np.testing.assert_allclose(centre_gradient, [1 - 0.8**3, 0], 1e-12)
    np.testing.assert_allclose(rate_gradient, 6 * 0.8**2 * TARGET[0], 1e-12)


def test_a_subclass_reads_its_changed_global():
    settings = {"shift": np.array([0.1, 0.0])}
    user_function = jax.jit(lambda z: z + settings["shift"])
    user_function(jnp.ones(2))

    class Shifted(Quadratic):
        def f(self, point):
            return super().f(point - settings["shift"])

    for shift in (0.1, 0.3):
        settings["shift"][0] = shift
        end = jd.trajectory(Shifted(MATRIX, TARGET), 1.0, [0, 0], jd.GradientDescent(0.4, 200))
        np.testing.assert_allclose(
            end.point[-1], np.linalg.solve(MATRIX, TARGET) + np.array([shift, 0]), 1e-12
        )


def test_a_method_and_a_schedule_of_rates_read_their_changed_global():
    settings = {}

    class GlobalRateDescent(jd.GradientDescent):
        def step(self, stage, state):
            rate = jd.GradientDescent(settings["rate"], steps=1)
            return rate.step(stage, state)

    optimizer = optax.sgd(lambda count: settings["rate"])
    for settings["rate"] in (0.1, 0.2):
        for method in (GlobalRateDescent(steps=1), jd.Optax(optimizer, steps=1)):
            path = jd.trajectory(create_quadratic(TARGET), 1.0, [0, 0], method)
            np.testing.assert_allclose(path.point[-1], 2 * settings["rate"] * TARGET, 1e-12)


@pytest.mark.slow
def test_array_fields_combine_with_a_grid_and_with_a_value_per_run():
    minimum = np.linalg.solve(MATRIX, TARGET)
    weights = np.array([1.0, 2.0, 3.0])
    points = jd.solve(Quadratic(MATRIX, TARGET, weights), 1.0, [0, 0]).point
    np.testing.assert_allclose(points, weights[:, None] * minimum, 1e-12)
    result = jd.sweep(Quadratic(MATRIX, TARGET, jd.Grid([1, 2])), 1.0, runs=20)
    np.testing.assert_allclose(result.minimum_point, [minimum, 2 * minimum], 1e-12)
    assert result["count"].sel(outcome="global").values.tolist() == [20, 20]
    with pytest.raises(ValueError, match="weight has a value per run"):
        jd.sweep(Quadratic(MATRIX, TARGET, weights), 1.0, runs=20)


def test_a_field_that_may_be_a_vector_or_a_number_per_run_is_decided_by_its_annotation():
    def create_problem(annotation):
        class Centred(Problem):
            centre: annotation
            shape = (2,)

            def f(self, point):
                return jnp.sum((point - self.centre) ** 2)

            def h(self, point):
                return 0 * point[0]

        return Centred(TARGET)

    def is_per_run(annotation):
        job = make_job(create_problem(annotation), 1.0, np.eye(2), None, None, np.dtype(float))
        return "centre" in job.get_run_counts()

    assert is_per_run(float) and not is_per_run(jax.Array)
    with pytest.raises(ValueError, match="annotate it"):
        is_per_run(Any)


def get_fingerprints(problem, method=None, starts=(0, 0)):
    return compute_fingerprints(
        build_specification(problem, 0.1, starts, method, 0, np.dtype(float)).template
    )


def create_custom_problem(value):
    class Custom(jd.Bivariate):
        def h(self, point):
            return value * super().h(point)

    return Custom(jd.Grid([0.5, 1])), None


def create_custom_solver(value):
    class Custom(diffrax.Heun):
        def step(self, terms, t0, t1, *rest):
            return super().step(terms, t0, value * t1, *rest)

    return jd.Bivariate(1), jd.GradientFlow(solver=Custom())


def create_custom_starts(value):
    class Custom(jd.Uniform):
        def quantile(self, u):
            return value * u

    return jd.Bivariate(1), None, Custom(0, 1)


@pytest.mark.parametrize(
    "make",
    [
        create_custom_problem,
        create_custom_solver,
        create_custom_starts,
        lambda value: (create_quadratic(np.array([value, 0])),),
        lambda value: (jd.Bivariate(1), jd.Optax(optax.adam(0.01, b1=value), steps=5)),
        lambda value: (jd.Bivariate(1), jd.Optax(optax.lbfgs(value), steps=5)),
        lambda value: (
            jd.Bivariate(1),
            jd.GradientFlow(solver=diffrax.Kvaerno3(root_finder=diffrax.VeryChord(value, 1e-9))),
        ),
    ],
)
def test_fingerprints_distinguish_code(make):
    first, repeated, other = (get_fingerprints(*make(value)) for value in (0.9, 0.9, 0.8))
    assert first == repeated != other


def test_a_fingerprint_is_the_same_in_another_process_and_under_another_name():
    program = (
        "import jax, numpy, optax, jaxdag as jd\n"
        "from tests.engine.test_user_code import get_fingerprints\n"
        "def renamed(x): return jax.nn.softplus(x - numpy.arange(2.0)).sum()\n"
        "print(get_fingerprints(jd.Objective(renamed, size=2), jd.Optax(optax.lbfgs())))"
    )
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    problem = jd.Objective(lambda z: jax.nn.softplus(z - np.arange(2.0)).sum(), size=2)
    assert process.stdout.strip() == str(get_fingerprints(problem, jd.Optax(optax.lbfgs())))


def test_a_job_reports_which_runs_share_a_function():
    def create_specification(weight):
        problem, mus = Quadratic(MATRIX, TARGET, weight), jd.Grid([1, 2, 3])
        return build_specification(problem, mus, [0, 0], None, 0, np.dtype(float))

    def create_job(weight):
        return make_job(
            Quadratic(MATRIX, TARGET, weight), 1, np.ones((3, 2)), None, None, np.dtype(float)
        )

    assert (
        create_specification(jd.Grid([1, 2])).cells_per_problem
        == create_specification(1).cells_per_problem
        == 3
    )
    assert (
        create_specification(jd.Uniform(1, 2)).draws_problem
        and not create_specification(jd.Grid([1])).draws_problem
    )
    assert create_job(np.ones(3)).has_problem_per_run and not create_job(1.0).has_problem_per_run


@pytest.mark.x64
def test_a_class_that_closes_over_a_tracer_is_rejected():
    def compute_end_point(weight):
        problem, _ = create_custom_problem(weight)
        return jd.homotopy(type(problem)(0.5), 0.1, [1, 1]).point[0]

    with pytest.raises(ValueError, match="Make that value a field"):
        jax.grad(compute_end_point)(1.0)
