"""Discrete methods, compared with Numba loops of the same iteration and with plain optax.

To limit both compilers to AVX2 on a processor that has AVX-512:

    export XLA_FLAGS=--xla_cpu_max_isa=AVX2 NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx2,+fma
    python -m benchmarks descent
"""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numba
import numpy as np
import optax

import jaxdag as jd
from benchmarks.measure import map_blocks, time_interleaved
from jaxdag.benchmarking.hardware import time_call
from jaxdag.engine.cpu.backend import CpuBackend

A, MU, STEP_SIZE, MOMENTUM, TOL, STEP_COUNT = 0.5, 0.005, 0.1, 0.4, 1e-6, 1000
C = A * A + 1
EPS = float(np.finfo(float).eps)
njit = functools.partial(numba.njit, fastmath=True, error_model="numpy")


@njit(inline="always")
def compute_gradient(x, y):
    return MU * (x - A) + x * y * y, MU * (C * y - A) + y * x * x


@njit(inline="always")
def compute_gd_step(x, y, gx, gy, vx, vy):
    return -STEP_SIZE * gx, -STEP_SIZE * gy


@njit(inline="always")
def compute_hbgd_step(x, y, gx, gy, vx, vy):
    return MOMENTUM * vx - STEP_SIZE * gx, MOMENTUM * vy - STEP_SIZE * gy


@njit(inline="always")
def compute_hbppa_step(x, y, gx, gy, vx, vy):
    """Solve the proximal step by Newton's method. STEP_SIZE needs none of jaxdag's safeguards."""
    u, v, stiffness = x, y, 1 / STEP_SIZE
    while True:
        sx, sy = gx + stiffness * (u - x - MOMENTUM * vx), gy + stiffness * (v - y - MOMENTUM * vy)
        converged = abs(sx) + abs(sy) <= math.sqrt(EPS) * stiffness * (abs(u) + abs(v))
        xx, xy, yy = MU + v * v + stiffness, 2 * u * v, MU * C + u * u + stiffness
        inverse = 1 / (xx * yy - xy * xy)
        u, v = u - (yy * sx - xy * sy) * inverse, v - (xx * sy - xy * sx) * inverse
        if converged:
            return u - x, v - y
        gx, gy = compute_gradient(u, v)


def make_numba_loop(step, to_tolerance):
    @njit(parallel=True)
    def run_loop(starts):
        final_points = np.empty_like(starts)
        for run in numba.prange(len(starts)):
            x, y, vx, vy = starts[run, 0], starts[run, 1], 0.0, 0.0
            for _ in range(10**7 if to_tolerance else STEP_COUNT):
                gx, gy = compute_gradient(x, y)
                if to_tolerance and gx * gx + gy * gy <= TOL * TOL:
                    break
                vx, vy = step(x, y, gx, gy, vx, vy)
                x, y = x + vx, y + vy
            final_points[run, 0], final_points[run, 1] = x, y
        return final_points

    return run_loop


def make_optax_loop(optimizer, sample_size):
    """Return `jit(vmap)` on all cores, with the block size and unrolling fastest on a sample."""

    def g(z):
        x, y = z
        return MU * ((1 - A * y) ** 2 + y * y + (A - x) ** 2 + 1) / 2 + x * x * y * y / 2

    def take_step(carry, _):
        z, state = carry
        updates, state = optimizer.update(jax.grad(g)(z), state)
        return (optax.apply_updates(z, updates), state), None

    def run_loop(unroll, start):
        z = start[0], start[1]  # Two scalars vectorise over the runs, and a vector of two does not.
        final_point, _ = jax.lax.scan(
            take_step, (z, optimizer.init(z)), length=STEP_COUNT, unroll=unroll
        )[0]
        return jnp.stack(final_point)

    def make_variant(unroll, block):
        batched_loop = jax.vmap(functools.partial(run_loop, unroll))
        jitted = jax.jit(batched_loop, compiler_options=CpuBackend().get_compiler_options())
        return lambda starts: map_blocks(jitted, [starts], block)

    sample = np.random.default_rng(1).uniform(-2, 2, (sample_size, 2))
    variants = itertools.starmap(make_variant, itertools.product((1, 2), (512, 2048, 8192)))
    return min(variants, key=lambda call: time_call(lambda: call(sample), 2).warm)


def measure_method(name, method, peer_name, peer, runs):
    starts = np.random.default_rng(0).uniform(-2, 2, (runs, 2))
    functions = {0: lambda: jd.solve(jd.Bivariate(A), MU, starts, method), 1: lambda: peer(starts)}
    timing, peer_timing = time_interleaved(functions, 3).values()
    steps = timing.result.steps.sum()
    return {
        "method": name,
        "runs": runs,
        "steps/s": steps / timing.warm,
        "peer": peer_name,
        "peer steps/s": steps / peer_timing.warm,
        "x peer": peer_timing.warm / timing.warm,
        "median gap": float(np.median(abs(timing.result.point - peer_timing.result).max(axis=1))),
        "compile s": timing.first - timing.warm,
    }


def run_suite(quick):
    divisor, rows = 64 if quick else 1, []
    for name, make_method, step in (
        ("GD", functools.partial(jd.GradientDescent, STEP_SIZE), compute_gd_step),
        ("HBGD", functools.partial(jd.HeavyBall, STEP_SIZE, MOMENTUM), compute_hbgd_step),
        ("HBPPA", functools.partial(jd.ProximalHeavyBall, STEP_SIZE, MOMENTUM), compute_hbppa_step),
    ):
        for criterion, method, runs in (
            (f"to {TOL:g}", make_method(tol=TOL), 2**14),
            (f"{STEP_COUNT} steps", make_method(steps=STEP_COUNT), 2**18),
        ):
            peer = make_numba_loop(step, method.steps is None)
            rows.append(
                measure_method(f"{name}, {criterion}", method, "Numba", peer, runs // divisor)
            )
    adam = optax.adam(0.01)
    method, peer = jd.Optax(adam, steps=STEP_COUNT), make_optax_loop(adam, 2**15 // divisor)
    return [
        *rows,
        measure_method(f"Adam, {STEP_COUNT} steps", method, "jit(vmap)", peer, 2**18 // divisor),
    ]
