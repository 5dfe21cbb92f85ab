"""The Numba peer: jaxdag's integrator, controller and stopping rule, with derivatives by hand."""

import math

import numba
import numpy as np
from numba.extending import register_jitable

from jaxdag.statistics.sampling import derive_stream_key

RTOL, RETRY_RTOL, MAX_STEPS = 1e-3, 5e-6, 100_000
EPS = float(np.finfo(float).eps)
NEWTON_RTOL = 6 * math.sqrt(EPS)
GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
PARTITION_COUNT = 64  # partitions of a sweep, each with separate sums


def solve_flow(a, mu, x, y, certify):
    """Return a stage's limit and step count. Scalar Python, which compiles for CPU and CUDA."""
    c = a * a + 1
    width = min(math.sqrt(mu), a)
    dt = 0.4 / (max(mu + y * y, mu * c + x * x) + abs(2 * x * y))
    x0, y0, rtol, trapped = x, y, RTOL, False
    lower_bound = -1.0  # computed on first use
    for step in range(1, MAX_STEPS):
        if certify and not trapped:
            if x >= y and (x >= 0 or 6 * (x - y) ** 3 > mu * a**4 * x * x * abs(y)):
                y = mu * a / (mu * c + a * a)
                x = mu * a / (mu + y * y)
                y, trapped = mu * a / (mu * c + x * x), True
            elif 4 * mu < a * a:
                q = min(y, max(mu * a / (mu * c + x * x), y - abs(x)))
                if x < 0 and q < 0.7 * a / c:
                    if lower_bound < 0:
                        root = math.exp(math.log(mu * a / 0.17) / 3)
                        lower_bound = max(0.0, root * (1 - root * (1 + 1.4 * a * a) / (3 * a)))
                    q = max(q, 0.7 * min(lower_bound, 2 * y - x))
                q = min(q, 0.7 * a / c)
                if q > 0 and q * q > mu and (a - c * q) * (q * q + mu) ** 2 > mu * a * a * q:
                    x = mu * a / (mu + (a / c) ** 2)
                    y = mu * a / (mu * c + x * x)
                    x, trapped = mu * a / (mu + y * y), True
        fx, fy = mu * (a - x) - x * y * y, mu * (a - c * y) - y * x * x
        hxx, hxy, hyy = mu + y * y, 2 * x * y, mu * c + x * x
        length = max(abs(x) + abs(y), width)
        det = hxx * hyy - hxy * hxy
        dx, dy = hyy * fx - hxy * fy, hxx * fy - hxy * fx
        if det > 0:
            if trapped or abs(dx) + abs(dy) <= 5 * rtol * length * det:
                dx, dy, atol = dx / det, dy / det, 500 * EPS * width
                x, y = x + dx, y + dy
                if abs(dx) <= NEWTON_RTOL * x + atol and abs(dy) <= NEWTON_RTOL * y + atol:
                    return x, y, step
                continue
        elif rtol == RTOL and abs(dx) + abs(dy) <= -0.02 * length * det:
            x, y, rtol = x0, y0, RETRY_RTOL
            continue

        rate = 1 / dt
        if (hxx + rate) * (hyy + rate) <= hxy * hxy:
            dt *= 0.5
            continue
        p, q = hxx + 2 * rate, hyy + 2 * rate
        inverse = 1 / (p * q - hxy * hxy)
        p, q, r = p * inverse, q * inverse, hxy * inverse
        k1x, k1y = q * fx - r * fy, p * fy - r * fx
        bx, by = fx + 4 * rate * k1x, fy + 4 * rate * k1y
        k2x, k2y = q * bx - r * by, p * by - r * bx
        sx, sy = rate * (k1x - k2x), rate * (k1y - k2y)
        u, v = x + 2 * k1x, y + 2 * k1y
        bx, by = mu * (a - u) - u * v * v + sx, mu * (a - c * v) - v * u * u + sy
        k3x, k3y = q * bx - r * by, p * by - r * bx
        u, v = u + k3x, v + k3y
        bx = mu * (a - u) - u * v * v + sx - 8 / 3 * rate * k3x
        by = mu * (a - c * v) - v * u * u + sy - 8 / 3 * rate * k3y
        k4x, k4y = q * bx - r * by, p * by - r * bx
        u, v = u + k4x, v + k4y

        accuracy = rtol * length / (abs(k4x) + abs(k4y) + 1e-300)
        step_norm = abs(u - x) + abs(v - y) + 1e-300
        if accuracy >= 1 and step_norm <= 0.5 * length:
            x, y = u, v
        max_growth = 0.5 * max(abs(x) + abs(y), width) / step_norm
        dt *= min(max(0.9 * min(max_growth, math.sqrt(math.sqrt(accuracy))), 0.2), 6.0)
    return math.nan, math.nan, MAX_STEPS


_solve_flow = numba.njit(solve_flow, fastmath=True, error_model="numpy", inline="always")
_jitable = register_jitable(fastmath=True, error_model="numpy")


@numba.njit(parallel=True, fastmath=True, error_model="numpy")
def solve_homotopies(a, schedules, starts, certify):
    final_points = np.empty_like(starts)
    for run in numba.prange(len(starts)):
        x, y = starts[run, 0], starts[run, 1]
        for stage in range(schedules.shape[1]):
            x, y, _ = _solve_flow(a[run], schedules[run, stage], x, y, certify)
        final_points[run, 0], final_points[run, 1] = x, y
    return final_points


@_jitable
def _mix_bits(bits):
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@_jitable
def _draw_uniform(key, run_bits):
    """Draw with SplitMix64 as jaxdag does, so that both generate the same runs."""
    return (np.int64(_mix_bits(run_bits + key) >> np.uint64(12)) + 0.5) * 2.0**-52


@_jitable
def _compute_tau(a):
    square = a * a
    v = math.exp(math.log(4 * square) / 3) + 16 / 3 * square
    for _ in range(4):
        w, u = 1 + v, 3 * v + 4
        v -= (v * v * v * u - 16 * square * w * w * w) * w / (3 * v * v * (u + v * w))
    return square * (3 * v + 2) / ((square + 1) * (2 + v) ** 3)


def simulate_run(keys, run, a, mu, stages, certify):
    """Draw and solve a run. Return its outcome (global, spurious, unfinished), distance and steps.

    With several stages it draws its own a and mu, as the workload `schedules` does.
    """
    bits = _mix_bits(GOLDEN_GAMMA * np.uint64(run))
    x, y = 4 * _draw_uniform(keys[0], bits) - 2, 4 * _draw_uniform(keys[1], bits) - 2
    decay, steps = 1.0, 0
    if stages > 1:
        a = 0.2 + 2.8 * _draw_uniform(keys[2], bits)
        mu = _compute_tau(a) * 0.01 * math.exp(math.log(1000) * _draw_uniform(keys[3], bits))
        decay = math.exp(math.log(1e-8 / mu) / (stages - 1))
    for _ in range(stages):
        x, y, stage_steps = _solve_flow(a, mu, x, y, certify)
        mu, steps = mu * decay, steps + stage_steps
    outcome = 2 if steps >= MAX_STEPS else 1 if y > x else 0
    return outcome, math.sqrt((x - a) ** 2 + y * y), steps


_simulate_run = numba.njit(simulate_run, fastmath=True, error_model="numpy", inline="always")


def derive_stream_keys():
    """Return the stream keys of x, y, a and mu0 in a sweep with seed 0."""
    names = "starts", "starts", "a", "mu0"
    keys = np.array([derive_stream_key(0, name) for name in names])
    return _mix_bits(keys + GOLDEN_GAMMA * np.array([0, 1, 0, 0], np.uint64))


@numba.njit(parallel=True, fastmath=True, error_model="numpy")
def run_sweep(keys, runs, a, mu, stages):
    """Return the count, total distance and total steps per outcome, with `certify=True`."""
    sums = np.zeros((PARTITION_COUNT, 3, 3))
    for partition in numba.prange(PARTITION_COUNT):
        local_sums = np.zeros((3, 3))
        for run in range(
            partition * runs // PARTITION_COUNT, (partition + 1) * runs // PARTITION_COUNT
        ):
            outcome, distance, steps = _simulate_run(keys, run, a, mu, stages, True)
            local_sums[outcome, 0] += 1
            local_sums[outcome, 1] += distance
            local_sums[outcome, 2] += steps
        sums[partition] = local_sums
    return sums.sum(axis=0)
