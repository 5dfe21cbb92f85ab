import numpy as np
import pytest

from jaxdag.core.outcome import FAILURES, Outcome
from jaxdag.engine.cpu.backend import CpuBackend
from jaxdag.engine.gpu.backend import GpuBackend
from jaxdag.engine.plan import Plan
from jaxdag.statistics.example_runs import EXAMPLE_COUNT
from jaxdag.sweeps import reductions

pytestmark = pytest.mark.x64
CAPACITY, RUNS = 320, 300


@pytest.mark.parametrize("backend", [CpuBackend(), GpuBackend()])
@pytest.mark.parametrize(("cells", "groups"), [(1, 1), (3, 4)])
def test_sums_moments_and_first_indices_match_numpy(backend, cells, groups):
    random = np.random.default_rng(0)
    outcome = random.choice(np.int8([0, 1, 3]), CAPACITY, p=[0.89, 0.1, 0.01])
    group = random.integers(cells * groups, size=CAPACITY, dtype=np.int32)
    values = np.where(np.isin(outcome, FAILURES), np.nan, random.normal(size=CAPACITY))
    values[random.random(CAPACITY) < 0.1] = np.nan
    plan = Plan(CAPACITY, 32, backend, np.dtype(float))
    arguments = outcome, group, np.empty((cells, groups, 0)), RUNS
    outcome, group, counted = outcome[:RUNS], group[:RUNS], values[:RUNS]

    sums = np.asarray(reductions.compute_sums(plan, [values], *arguments))
    for cell, local_group, label in np.ndindex(cells, groups, len(Outcome)):
        selected = counted[(group == cell * groups + local_group) & (outcome == label)]
        np.testing.assert_allclose(sums[cell, local_group, label], [len(selected), selected.sum()])

    moments = np.asarray(reductions.compute_moments(plan, [values], *arguments)).reshape(-1, 5)
    for index, row in enumerate(moments):
        selected = counted[(group == index) & ~np.isnan(counted)]
        expected = (
            len(selected),
            selected.sum(),
            selected.var() * len(selected),
            selected.min(),
            selected.max(),
        )
        np.testing.assert_allclose(row, expected)

    indices = np.asarray(reductions.find_first_indices(plan, *arguments))
    for cell, label in np.ndindex(cells, len(Outcome)):
        first = np.flatnonzero((group // groups == cell) & (outcome == label))
        assert indices[cell, label].tolist() == [*first, *[np.inf] * EXAMPLE_COUNT][:EXAMPLE_COUNT]
