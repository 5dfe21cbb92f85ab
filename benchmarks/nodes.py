"""Sweeps in d nodes: jaxdag compared with plain jit(vmap(...)) of the same iteration.

Each run has its own random graph. jaxdag's time includes drawing the graphs and starts, checking
every step and classifying the final points. The peer receives its inputs, only iterates, and is
timed with the fastest of its block sizes and of three gradient implementations.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jaxdag as jd
from benchmarks.measure import map_blocks
from jaxdag.benchmarking.hardware import time_call
from jaxdag.engine.cpu.backend import CpuBackend

SCHEDULE, STEP_SIZE, STEPS, START = np.geomspace(0.1, 1e-3, 6), 1e-3, 300, 0.2


def compute_penalty(acyclicity, W):
    identity = jnp.eye(len(W))
    if acyclicity == "logdet":
        return -jnp.linalg.slogdet(identity - W * W)[1]
    return jnp.trace(jnp.linalg.matrix_power(identity + W * W / len(W), len(W)))


def compute_autodiff_gradient(acyclicity, W, covariance, mu):
    def g(W):
        residuals = jnp.eye(len(W)) - W
        return mu * jnp.sum(residuals * (covariance @ residuals)) / 2 + compute_penalty(
            acyclicity, W
        )

    return jax.grad(g)(W)


def compute_analytic_gradient(acyclicity, W, covariance, mu):
    identity = jnp.eye(len(W))
    if acyclicity == "logdet":
        h_gradient = jnp.linalg.inv(identity - W * W)
    else:
        h_gradient = jnp.linalg.matrix_power(identity + W * W / len(W), len(W) - 1)
    return mu * covariance @ (W - identity) + 2 * W * h_gradient.T


def compute_elementwise_gradient(acyclicity, W, covariance, mu):
    """Return the gradient without LAPACK or BLAS, which process one small matrix at a time."""
    identity = np.eye(len(W))

    def matmul(left, right):
        return sum(left[:, k, None] * right[k] for k in range(len(W)))

    if acyclicity == "logdet":  # Gauss-Jordan elimination in place. This matrix needs no pivoting.
        h_gradient = identity - W * W
        for k, unit in enumerate(identity):
            row = jnp.where(unit, 1, h_gradient[k]) / h_gradient[k, k]
            h_gradient = jnp.where(
                unit[:, None], row, h_gradient * (1 - unit) - h_gradient[:, k, None] * row
            )
    else:
        h_gradient = base = identity + W * W / len(W)
        for bit in f"{len(W) - 1:b}"[1:]:
            h_gradient = (
                matmul(matmul(h_gradient, h_gradient), base)
                if bit == "1"
                else matmul(h_gradient, h_gradient)
            )
    return mu * matmul(covariance, W - identity) + 2 * W * h_gradient.T


def make_vmap_loop(gradient, runs_axis):
    """Return the jitted loop. With `runs_axis=-1`, each vector instruction serves several runs."""

    def take_step(W, covariance, mu):
        return W - STEP_SIZE * (1 - jnp.eye(len(W))) * gradient(W, covariance, mu)

    batched_step = jax.vmap(take_step, (runs_axis, runs_axis, None), runs_axis)

    def loop(starts, covariances):
        starts *= 1 - jnp.eye(starts.shape[-1])
        starts, covariances = (jnp.moveaxis(x, 0, runs_axis) for x in (starts, covariances))
        mus = np.repeat(SCHEDULE, STEPS)
        final_points, _ = jax.lax.scan(
            lambda W, mu: (batched_step(W, covariances, mu), None), starts, mus
        )
        return jnp.moveaxis(final_points, runs_axis, 0)

    return jax.jit(loop, compiler_options=CpuBackend().get_compiler_options())


def measure_case(nodes, acyclicity, quick):
    method = jd.GradientDescent(STEP_SIZE, steps=STEPS)
    models, starts = jd.ErdosRenyi(nodes, 1, acyclicity), jd.Uniform(-START, START)
    runs = 5120 * {3: 16, 5: 4, 8: 1}[nodes] // (4 if quick else 1)
    jaxdag_timing = time_call(lambda: jd.sweep(models, SCHEDULE, starts, method, runs=runs), 2)

    rng, peer_runs = np.random.default_rng(0), 128 if quick else 1024 if nodes == 3 else 256
    weights = np.array([jd.graphs.erdos_renyi(nodes, 1, rng) for _ in range(peer_runs)])
    problem = jd.LinearSEM.from_weights(weights, acyclicity)
    inputs = rng.uniform(-START, START, weights.shape), problem.covariance
    variants = [
        (compute_elementwise_gradient, -1),
        (compute_analytic_gradient, 0),
        (compute_autodiff_gradient, 0),
    ]
    blocks = (peer_runs // 2,) if quick else (peer_runs // 2, peer_runs // 8)
    loops = [
        make_vmap_loop(functools.partial(gradient, acyclicity), axis)
        for gradient, axis in variants[: 1 if quick else None]
    ]
    candidates = itertools.product(loops, blocks)
    peer_timing = min(
        (
            time_call(functools.partial(map_blocks, loop, inputs, block), 1)
            for loop, block in candidates
        ),
        key=lambda timing: timing.warm,
    )
    final_points = jd.solve(problem, SCHEDULE, inputs[0], method).point
    return {
        "nodes": nodes,
        "h": acyclicity,
        "runs/s": runs / jaxdag_timing.warm,
        "jit(vmap) runs/s": peer_runs / peer_timing.warm,
        "x peer": runs / jaxdag_timing.warm * peer_timing.warm / peer_runs,
        "largest gap": float(abs(final_points - peer_timing.result).max()),
        "compile s": jaxdag_timing.first - jaxdag_timing.warm,
    }


def run_suite(quick):
    cases = [(3, "logdet")] if quick else itertools.product((3, 5, 8), ("logdet", "polynomial"))
    return [measure_case(nodes, acyclicity, quick) for nodes, acyclicity in cases]
