"""Peers made for GPUs: a CUDA kernel with one thread per flow, and gradsolve."""

import functools
import math
import types

import jax
import jax.numpy as jnp
import numpy as np
from numba import cuda

from benchmarks import numba_flow, stock_diffrax

_THREADS_PER_BLOCK = 128
_SWEEP_THREADS = 2**20  # Each thread loops over many runs and updates the totals only once.


@functools.cache
def _build_flow_kernel(certify):
    flow = cuda.jit(device=True, fastmath=True)(numba_flow.solve_flow)

    @cuda.jit(fastmath=True)
    def kernel(a, mu, points):
        run = cuda.grid(1)
        if run < points.shape[0]:
            x, y, _ = flow(a, mu, points[run, 0], points[run, 1], certify)
            points[run, 0], points[run, 1] = x, y

    return kernel


def solve_cuda_flows(a, mu, starts, certify):
    points, blocks = cuda.to_device(starts), math.ceil(len(starts) / _THREADS_PER_BLOCK)
    _build_flow_kernel(certify)[blocks, _THREADS_PER_BLOCK](a, mu, points)
    return points.copy_to_host()


@functools.cache
def _build_sweep_kernel(stages, certify):
    simulate_run = cuda.jit(device=True, fastmath=True)(numba_flow.simulate_run)

    @cuda.jit(fastmath=True)
    def kernel(keys, runs, a, mu, totals):
        global_count = spurious_count = total_distance = total_steps = 0.0
        for run in range(cuda.grid(1), runs, cuda.gridsize(1)):
            outcome, distance, steps = simulate_run(keys, run, a, mu, stages, certify)
            global_count, spurious_count = (
                global_count + (outcome == 0),
                spurious_count + (outcome == 1),
            )
            total_distance, total_steps = total_distance + distance, total_steps + steps
        for index, total in enumerate((global_count, spurious_count, total_distance, total_steps)):
            cuda.atomic.add(totals, (index, cuda.threadIdx.x), total)

    return kernel


def run_cuda_sweep(runs, a, mu, stages, certify):
    """Return the counts of global and spurious runs, the mean distance and the mean steps."""
    keys = cuda.to_device(numba_flow.derive_stream_keys())
    totals = cuda.to_device(np.zeros((4, _THREADS_PER_BLOCK)))
    blocks = math.ceil(min(runs, _SWEEP_THREADS) / _THREADS_PER_BLOCK)
    _build_sweep_kernel(stages, certify)[blocks, _THREADS_PER_BLOCK](keys, runs, a, mu, totals)
    *counts, distance, steps = totals.copy_to_host().sum(axis=1)
    return np.array(counts), distance / runs, steps / runs


def _evaluate_field(t, z, parameters):
    return jnp.stack(stock_diffrax.evaluate_field(t, (z[0], z[1]), (parameters[0], parameters[1])))


@functools.cache
def _build_gradsolve_problem(end_time):
    import gradsolve

    gradsolve.register_jax_field("bivariate", _evaluate_field, 2, 2)
    return types.SimpleNamespace(
        name="bivariate", dim=2, t0=0.0, t1=end_time, is_stiff=False, f_jax=_evaluate_field
    )


def solve_gradsolve_flows(a, mu, starts, span, rtol):
    """Integrate until `span / mu`, since gradsolve has no events, then apply Newton steps."""
    import gradsolve

    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    parameters = np.tile([a, mu], (len(starts), 1))
    options = {"rtol": rtol, "atol": rtol * mu**0.5, "device": device, "engine": "warp_ode"}
    x, y = np.asarray(
        gradsolve.solve(_build_gradsolve_problem(span / mu), starts, parameters, **options).y_final
    ).T
    for _ in range(6):
        dx, dy, _ = stock_diffrax.compute_newton_step((x, y), (a, mu))
        x, y = x + dx, y + dy
    return np.c_[x, y]
