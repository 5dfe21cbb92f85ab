"""GPU plans, run on the CPU. tests/h100 compiles them for an H100."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdag as jd
from jaxdag.engine import solve
from jaxdag.engine.devices import Workers, choose_workers
from jaxdag.engine.gpu.backend import GpuBackend
from jaxdag.engine.gpu.config import GpuConfig, use_gpu_config
from jaxdag.tracing.memory import estimate_peak_bytes
from jaxdag.tracing.traced_function import TracedFunction
from tests.oracles import get_column, load_reference


@pytest.fixture
def as_on_gpu(monkeypatch):
    monkeypatch.setattr(Workers, "backend", property(lambda _: GpuBackend()))
    monkeypatch.setattr(Workers, "bytes_per_thread", 3 * 10**9)
    config = GpuConfig(block_bytes=2**12, operations=2600)  # 256 lanes, and two flow steps.
    with use_gpu_config(config):
        yield


@pytest.mark.parametrize("copies", [1, 70])
def test_flows_match_the_reference_and_transfer_only_their_rows(as_on_gpu, monkeypatch, copies):
    transfers, write, slice_chunk = [], solve._ResultBuffer.write, solve._slice_chunk
    monkeypatch.setattr(
        solve, "_slice_chunk", lambda *a: transfers.append(a[3:]) or slice_chunk(*a)
    )
    monkeypatch.setattr(
        solve._ResultBuffer,
        "write",
        lambda *a: transfers.append((a[2], len(a[3].point))) or write(*a),
    )
    cases = load_reference("flow") * copies
    problem, mu = jd.Bivariate(get_column(cases, "a")), get_column(cases, "mu")[:, None]
    solution = jd.solve(problem, mu, get_column(cases, "x0", "y0"))
    np.testing.assert_allclose(solution.point, get_column(cases, "x", "y"), 1e-8)
    assert transfers and all(runs <= rows < 2 * runs for runs, rows in transfers)


def test_a_plan_shrinks_to_the_memory_and_keeps_its_results(as_on_gpu, monkeypatch):
    plans, run_chunk = [], solve.run_chunk
    monkeypatch.setattr(solve, "run_chunk", lambda *a: plans.append(a[0]) or run_chunk(*a))
    monkeypatch.setattr(Workers, "bytes_per_thread", 10**5)
    starts = np.random.default_rng(0).normal(size=(100, 3, 3)) * (1 - np.eye(3)) / 10
    problem = jd.LinearSEM(np.eye(3), search=False)
    arguments = problem, 1.0, starts, jd.GradientDescent(0.2, tol=1e-9)
    np.testing.assert_allclose(jd.solve(*arguments).point, 0, atol=1e-8)
    assert plans[0].width < plans[0].capacity < 100
    monkeypatch.setattr(Workers, "bytes_per_thread", 100)
    with pytest.raises(ValueError, match="one run needs about"):
        jd.solve(*arguments)


def test_the_peak_counts_simultaneously_live_arrays_inside_loops_too():
    def reduce_outer_product(vector):
        square = jnp.sin(jnp.outer(vector, vector))  # two of 100 x 100 at once
        return jnp.cos(square).sum(axis=0)

    def reduce_in_loop(vector):
        return jax.lax.fori_loop(0, 3, lambda _, vector: reduce_outer_product(vector), vector)

    for function in (reduce_outer_product, reduce_in_loop):
        peak = estimate_peak_bytes(jax.make_jaxpr(function)(np.ones(100, np.float32)).jaxpr)
        assert peak == pytest.approx(2 * 100**2 * 4, rel=0.02)


def test_a_sweep_has_the_same_counts_and_records_as_on_a_cpu(request, tmp_path):
    def run_sweep(name):
        arguments = jd.Bivariate(jd.Grid([0.5, 2])), 0.005
        return jd.sweep(*arguments, runs=300, records=tmp_path / name)["count"].values

    expected = run_sweep("cpu.npy")
    request.getfixturevalue("as_on_gpu")
    np.testing.assert_array_equal(run_sweep("gpu.npy"), expected)
    outcomes = (np.load(tmp_path / name)["outcome"] for name in ("cpu.npy", "gpu.npy"))
    np.testing.assert_array_equal(*map(np.sort, outcomes))


def test_a_users_float32_products_use_the_highest_precision(as_on_gpu):
    matrix = np.eye(3, dtype=np.float32)

    def square_in_loop(matrix):
        return jax.lax.fori_loop(0, 2, lambda _, matrix: matrix @ matrix, matrix)

    def lower_to_text(function):
        return jax.jit(function).lower(matrix).as_text()

    traced = TracedFunction.trace(square_in_loop, matrix)
    assert "HIGHEST" not in lower_to_text(square_in_loop)
    assert "HIGHEST" in lower_to_text(lambda matrix: traced(matrix))
    assert "HIGHEST" in choose_workers().call(lambda: lower_to_text(square_in_loop))
