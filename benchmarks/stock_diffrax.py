"""The diffrax peer: jit(vmap(diffeqsolve)) with stock solvers, tuned on a sample of runs."""

import functools

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix

from benchmarks.measure import map_blocks
from jaxdag.benchmarking.hardware import time_call
from jaxdag.engine.devices import count_cores, select_backend

SOLVERS = {
    "Tsit5": diffrax.Tsit5(),
    "Bosh3": diffrax.Bosh3(),
    "Kvaerno3": diffrax.Kvaerno3(),
    "Kvaerno3 with Newton": diffrax.Kvaerno3(
        root_finder=diffrax.with_stepsize_controller_tols(optimistix.Newton)()
    ),
}
TOLERANCES = (1e-2, 1e-3, 1e-4, 1e-5)


def evaluate_field(t, z, args):
    (x, y), (a, mu) = z, args
    return mu * (a - x) - x * y * y, mu * (a - (a * a + 1) * y) - y * x * x


def compute_newton_step(z, args):
    (x, y), (a, mu), (fx, fy) = z, args, evaluate_field(0, z, args)
    xx, xy, yy = mu + y * y, 2 * x * y, mu * (a * a + 1) + x * x
    det = xx * yy - xy * xy
    return (yy * fx - xy * fy) / det, (xx * fy - xy * fx) / det, det > 0


def is_near_minimum(t, y, args, **_):
    dx, dy, convex = compute_newton_step(y, args)
    return convex & (abs(dx) + abs(dy) <= 0.02 * (abs(y[0]) + abs(y[1])))


@functools.cache
def build_program(solver):
    def solve_homotopy(a, schedule, start, rtol):
        def solve_stage(z, mu):
            solution = diffrax.diffeqsolve(
                diffrax.ODETerm(evaluate_field), SOLVERS[solver], 0.0, jnp.inf, 0.05, z, (a, mu),
                stepsize_controller=diffrax.PIDController(rtol, rtol * jnp.sqrt(mu)),
                event=diffrax.Event(is_near_minimum), adjoint=diffrax.ForwardMode(),
                max_steps=3000, throw=False,
            )  # fmt: skip
            z = tuple(jnp.where(solution.event_mask, part[0], jnp.nan) for part in solution.ys)
            for _ in range(5):
                dx, dy, _ = compute_newton_step(z, (a, mu))
                z = z[0] + dx, z[1] + dy
            return z, None

        return jnp.stack(jax.lax.scan(solve_stage, (start[0], start[1]), schedule)[0])

    options = select_backend(jax.default_backend()).get_compiler_options()
    return jax.jit(jax.vmap(solve_homotopy, (0, 0, 0, None)), compiler_options=options)


def solve_homotopies(arrays, solver, rtol, block):
    return map_blocks(lambda *rows: build_program(solver)(*rows, rtol), arrays, block)


def _solve_serially(arrays, solver, rtol, block):
    return map_blocks(lambda *rows: build_program(solver)(*rows, rtol), arrays, block, threads=1)


def solve_in_processes(pool, arrays, *settings):
    """Solve in `pool`, since the threads of the implicit solvers contend for LAPACK."""
    partitions = zip(*(np.array_split(array, count_cores()) for array in arrays), strict=True)
    return np.concatenate(
        pool.starmap(_solve_serially, [(partition, *settings) for partition in partitions])
    )


def find_fastest_settings(sample, is_accurate, blocks, solvers=SOLVERS):
    """Return the fastest (solver, rtol, block) accurate on `sample`, and its compile time."""
    seconds, compile_seconds = {}, {}
    for solver in solvers:
        for rtol in TOLERANCES:
            timing = time_call(
                functools.partial(solve_homotopies, sample, solver, rtol, blocks[0]), 1
            )
            compile_seconds.setdefault(solver, max(0.0, timing.first - timing.warm))
            if is_accurate(timing.result):
                seconds[solver, rtol, blocks[0]] = timing.warm
            # A tighter rtol is slower, so stop once the result is accurate or exceeds max_steps.
            if is_accurate(timing.result) or np.isnan(timing.result).mean() > 0.5:
                break
    solver, rtol, _ = min(seconds, key=seconds.get)
    for block in blocks[1:]:
        run = functools.partial(solve_homotopies, sample, solver, rtol, block)
        seconds[solver, rtol, block] = time_call(run, 1).warm
    return min(seconds, key=seconds.get), compile_seconds[solver]
