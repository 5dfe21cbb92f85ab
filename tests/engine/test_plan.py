import numpy as np
import pytest

import jaxdag as jd
from jaxdag.engine.cpu.backend import CpuBackend
from jaxdag.engine.job import make_job
from jaxdag.engine.plan import Workload, choose_chunk_size

FLOAT = np.dtype(float)


def create_plan(nodes, runs, steps):
    problem, method = jd.LinearSEM(np.eye(nodes), search=False), jd.GradientDescent(0.1, steps)
    job = make_job(problem, 0.1, np.zeros(problem.shape), method, None, FLOAT)
    return CpuBackend().create_plan(job, FLOAT, Workload.from_method(runs, 2, method, 1))


def test_only_a_large_job_is_unrolled():
    assert not create_plan(8, runs=10, steps=10**5).may_unroll
    assert not create_plan(8, runs=1000, steps=100).may_unroll
    assert create_plan(8, runs=1000, steps=10**5).may_unroll


@pytest.mark.parametrize("nodes", [10, 20, 100])
@pytest.mark.parametrize("runs", [2, 6, 70])
def test_a_few_long_runs_are_shared_by_the_threads(nodes, runs):
    plan = create_plan(nodes, runs, steps=10**5)
    assert choose_chunk_size(runs, plan, 2, None) < runs
    assert plan.capacity * nodes**2 < 10**6


def test_many_runs_on_small_matrices_are_interleaved():
    assert create_plan(20, runs=100, steps=100).interleaves
    assert not create_plan(20, runs=10, steps=100).interleaves
    assert not create_plan(50, runs=100, steps=100).interleaves
    assert create_plan(10, runs=1000, steps=10**5).width == 16
