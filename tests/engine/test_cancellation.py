"""Each case would run for hours, so a flag that is never read causes a test timeout."""

import signal
import sys
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jaxdag as jd
from jaxdag.engine.cancellation import CancellationFlag, get_cancellation_flag
from jaxdag.engine.devices import choose_workers
from jaxdag.engine.job import make_job
from jaxdag.single_run.homotopy import SingleRunDriver, run_job
from jaxdag.single_run.reverse_mode import CheckpointTree

PROBLEM, SCHEDULE, FLOAT = jd.Bivariate(0.5), np.ones(60), np.dtype(float)


def create_slow_method(steps):
    return jd.GradientDescent(1e-12, steps=steps)


def create_gradient_case(parameter_count):
    """Differentiate as `tune` does: few parameters in forward mode, and many in reverse mode."""

    def compute_loss(mus, steps, start, flag):
        job = make_job(PROBLEM, SCHEDULE, start, create_slow_method(steps), None, FLOAT)
        job = job._replace(problem=PROBLEM if parameter_count == 1 else quartic, schedule=mus)
        job = job._replace(starts=jax.numpy.resize(start, job.problem.shape))
        driver = SingleRunDriver(CheckpointTree(depth=6))
        return run_job(job, driver, FLOAT, False, flag)[0].point.sum()

    quartic = jd.Objective(lambda z: (z**4).sum(), size=parameter_count + 1)
    program = jax.jit(jax.vmap(jax.grad(compute_loss), (None, None, 0, None)))
    return lambda steps: choose_workers().call(
        lambda: np.asarray(program(SCHEDULE, steps, np.ones((4, 2)), get_cancellation_flag()))
    )


CASES = {
    "solve": lambda steps: jd.solve(
        PROBLEM, SCHEDULE, np.ones((5000, 2)), create_slow_method(steps)
    ),
    "single run": lambda steps: jd.solve(PROBLEM, SCHEDULE, [1, 1], create_slow_method(steps)),
    "sweep": lambda steps: jd.sweep(PROBLEM, SCHEDULE, method=create_slow_method(steps), runs=5000),
    "trajectory": lambda steps: jd.trajectory(PROBLEM, SCHEDULE, [1, 1], create_slow_method(steps)),
    "homotopy": lambda steps: jd.homotopy(
        PROBLEM, SCHEDULE, [1, 1], create_slow_method(steps), dtype="float32"
    ),
    "forward mode": create_gradient_case(1),
    "reverse mode": create_gradient_case(11),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_one_ctrl_c_ends_the_call_and_its_threads(case):
    before = CASES[case](3)
    main = threading.main_thread().ident
    threading.Timer(0.3, signal.pthread_kill, (main, signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        CASES[case](2 * 10**9)
    for thread in threading.enumerate():
        if thread.name.startswith("jaxdag"):
            thread.join()
    after = CASES[case](3)
    if case == "sweep":
        before, after = before["count"], after["count"]
    jax.tree.map(np.testing.assert_array_equal, before, after)


def test_abandoned_work_is_cancelled():
    started, ended = threading.Event(), threading.Event()

    @jax.jit
    def loop_until_cancelled(flag):
        return jax.lax.while_loop(flag.should_continue, lambda count: count + 1, 0)

    def run_loop(_):
        started.set()
        loop_until_cancelled(get_cancellation_flag()).block_until_ready()
        ended.set()

    def is_abandoned():
        time.sleep(0.3)
        return started.is_set()

    with pytest.raises(CancelledError):
        list(choose_workers().map(run_loop, [0], is_abandoned))
    assert ended.wait(60)


def test_threads_may_access_a_new_flag_concurrently():
    flags = [CancellationFlag.for_device(jax.devices("cpu")[0]) for _ in range(5000)]
    barrier = threading.Barrier(4)

    def request_all(_):
        barrier.wait()
        for flag in flags:
            flag.request()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(request_all, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert all(np.asarray(flag.flags).all() for flag in flags)
