"""Every method and learner, compiled for an H100. With -s, it prints the model's estimates."""

import re

import jax.numpy as jnp
import numpy as np
import pytest

import jaxdag as jd
from jaxdag.storage.serialization import METHODS
from tests.h100.compiler import THREAD_BYTES_8_GB, compile_sweep
from tests.h100.model import Model

pytestmark = pytest.mark.h100
both_precisions = pytest.mark.parametrize("dtype", ["float64", "float32"])

SCALAR_METHODS = {
    "flow": jd.GradientFlow(),
    "gd": jd.GradientDescent(),
    "hbgd": jd.HeavyBall(steps=100),
    "hbppa": jd.ProximalHeavyBall(),
    "algorithm6": METHODS["algorithm6"](),
    "adam": jd.Optax.named("adam", steps=100),
}
LEARNER_METHODS = {"guarded_adam", "orthant_lbfgs", "admm"}


def test_every_method_is_covered():
    assert set(METHODS) == {*SCALAR_METHODS, *LEARNER_METHODS, *jd.Optax.NAMES}


def report_widest_iteration(program, label):
    iteration = Model(program).compute_iteration_costs()[0]
    print(
        f"\n{label}: {program.plan.width:,} lanes, {len(iteration.launches)} launches. "
        f"Estimates: {iteration.seconds * 1e6:,.0f} microseconds per iteration, "
        f"{iteration.arithmetic_fraction:.0%} arithmetic, "
        f"{iteration.product_fraction:.0%} matrix products"
    )
    return iteration


def assert_no_spills(program, iteration):
    for kernel in {launch.kernel for launch in iteration.launches} & program.ptx.keys():
        assert program.count_spilled_bytes(kernel) == 0, kernel


def assert_fits_8_gb_without_tf32(programs):
    result_bytes = sum(program.result_bytes for program in programs.values())
    workspace_bytes = max(program.workspace_bytes for program in programs.values())
    print(f"\nResults: {result_bytes / 1e6:,.0f} MB. Workspace: {workspace_bytes / 1e6:,.0f} MB")
    assert result_bytes + workspace_bytes < THREAD_BYTES_8_GB
    for program in programs.values():
        assert not any("tf32" in ptx for ptx in program.ptx.values())
        for instruction in Model(program).instructions:
            if instruction.is_product and re.match(r"\(?f32", instruction.shape):
                assert "highest" in instruction.details.lower(), instruction.scope


@both_precisions
@pytest.mark.parametrize("name", SCALAR_METHODS)
def test_an_iteration_on_two_nodes_is_three_launches_and_mostly_arithmetic(name, dtype):
    if (name, dtype) == ("algorithm6", "float32"):
        pytest.skip("Algorithm 6 rejects float32")
    arguments = jd.Bivariate(0.5), 0.005, None, SCALAR_METHODS[name]
    program = compile_sweep(*arguments, dtype=dtype, only="run_chunk_stages")["run_chunk_stages"]
    iteration = report_widest_iteration(program, f"{name}, {dtype}")
    assert_no_spills(program, iteration)
    assert all(
        len(iteration.launches) <= 3 for iteration in Model(program).compute_iteration_costs()
    )
    assert iteration.arithmetic_fraction >= 0.5


@both_precisions
@pytest.mark.parametrize("name", jd.learners.__all__)
def test_a_learner_on_20_nodes_fits_a_small_gpu(name, dtype):
    graphs, learner = jd.ErdosRenyi(20, 2, samples=1000), getattr(jd.learners, name)()
    only = None if name == "fast" else "run_chunk_stages"  # The other programs are similar.
    programs = compile_sweep(graphs, learner, dtype=dtype, free_bytes=THREAD_BYTES_8_GB, only=only)
    assert_fits_8_gb_without_tf32(programs)
    assert (
        len(report_widest_iteration(programs["run_chunk_stages"], f"{name}, {dtype}").launches)
        < 200
    )


def compute_objective(point):
    mixed = (np.tri(len(point), dtype=np.float32) / len(point)) @ point
    return jnp.sum(jnp.cos(mixed) + point**4)


LARGEST_CASES = {
    "fast, 200 nodes": lambda: (jd.ErdosRenyi(200, 2, samples=1000), jd.learners.fast()),
    "flow, 20 nodes": lambda: (jd.ErdosRenyi(20, 2), 0.01),
    "lbfgs, 1,000 numbers": lambda: (
        jd.Objective(compute_objective, size=1000),
        1.0,
        None,
        jd.Optax.named("lbfgs", steps=10),
    ),
}


@pytest.mark.parametrize("name", LARGEST_CASES)
def test_the_largest_problems_fit_a_small_gpu(name):
    dtype = "float32" if name.startswith("lbfgs") else "float64"
    programs = compile_sweep(*LARGEST_CASES[name](), dtype=dtype, free_bytes=THREAD_BYTES_8_GB)
    assert_fits_8_gb_without_tf32(programs)
    report_widest_iteration(programs["run_chunk_stages"], name)
