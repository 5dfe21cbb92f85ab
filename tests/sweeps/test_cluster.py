import contextlib
import os
import pickle
import signal
import threading

import jax
import numpy as np
import pytest
import xarray as xr

import jaxdag as jd
from jaxdag.core.interrupts import defer_signals, wait_for_result
from jaxdag.statistics.accumulator import SweepAccumulator
from jaxdag.sweeps import cluster as dask_backend

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    cache = os.environ.get("JAX_COMPILATION_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            env={"JAX_COMPILATION_CACHE_DIR": cache, "JAX_NUM_CPU_DEVICES": "3"},
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def test_a_cluster_measures_the_same_metrics(client):
    problem = jd.LinearSEM.from_weights([[0, 1], [0, 0]], search=False)
    options = {"method": jd.GradientDescent(0.1, steps=5), "runs": 500, "chunk_size": 100}
    options["metrics"] = {"miss": lambda solution, sem: abs(solution.point - sem.truth).sum()}
    expected = jd.sweep(problem, 1.0, **options)
    assert expected.mean_shd > 0 and expected.mean_miss > 0
    xr.testing.assert_allclose(jd.sweep(problem, 1.0, client=client, **options), expected)


@pytest.mark.slow
def test_a_cluster_finds_the_same_minima_and_counts_though_a_worker_is_killed(client, monkeypatch):
    with jax.enable_x64(True):
        linear_term = jax.numpy.array([0.3, 1 / 3])  # A worker must not round it to float32.
    problem = jd.Objective(lambda z: (z[0] ** 2 - 1) ** 2 + z[1] ** 2 + linear_term @ z, size=2)
    options = {"runs": 30_000, "chunk_size": 1000}
    expected = jd.sweep(problem, 1.0, **options)
    first = jd.sweep(problem, 1.0, client=client.scheduler.address, **options)
    xr.testing.assert_allclose(first, expected, rtol=1e-9)

    pids_to_kill, add = [min(client.run(os.getpid).values())], SweepAccumulator.add

    def kill_worker_and_add(*arguments):
        if pids_to_kill:
            os.kill(pids_to_kill.pop(), signal.SIGKILL)
        add(*arguments)

    monkeypatch.setattr(SweepAccumulator, "add", kill_worker_and_add)
    second = jd.sweep(problem, 1.0, client=client, **options)
    assert not pids_to_kill
    for name in ("count", "minimum_runs"):
        np.testing.assert_array_equal(second[name], expected[name])


def test_a_worker_error_propagates_to_the_caller(client):
    with pytest.raises(ValueError, match="device 'cpu:9' is not available"):
        jd.sweep(jd.Bivariate(0.5), 0.005, client=client, device="cpu:9")


def test_ctrl_c_ends_the_wait_for_a_stalled_cluster(client):
    resume_event = distributed.Event(client=client)
    stalled = client.submit(distributed.Event.wait, resume_event)
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt), defer_signals():
        wait_for_result(stalled)
    resume_event.set()
    assert wait_for_result(stalled) is True


@pytest.mark.slow
def test_a_cluster_gives_the_same_comparison(client):
    problem = jd.Bivariate(jd.Grid([0.5, 1]))
    contenders = {"fixed": 0.005, "decreasing": [0.05, 0.005]}
    actual = jd.compare(problem, contenders, runs=3000, chunk_size=500, client=client)
    times = ["seconds_per_run", "compile_seconds"]
    expected = jd.compare(problem, contenders, runs=3000)
    xr.testing.assert_allclose(actual.drop_vars(times), expected.drop_vars(times))
    assert (actual[times].to_dataarray() > 0).all()


def test_workers_on_one_host_reserve_different_devices(client):
    def get_device_id(_):
        return os.getpid(), jax.default_device.value.id

    arguments = dask_backend.dumps(get_device_id), pickle.dumps([0, 1]), "cpu"
    futures = [
        client.submit(
            dask_backend._run_batch,
            *arguments,
            dask_backend._get_versions(),
            workers=address,
            pure=False,
        )
        for address in client.nthreads()
    ]
    assignments = {pair for result in client.gather(futures) for pair in pickle.loads(result)[0]}
    assert len(assignments) == len({device_id for _, device_id in assignments}) == 2


@pytest.mark.parametrize("package", ["jaxdag", "jax", "jaxlib", "diffrax"])
def test_every_task_checks_package_versions(client, monkeypatch, package):
    with dask_backend.connect(client, "cpu") as workers:
        monkeypatch.setattr(f"{package}.__version__", "99.1")
        with pytest.raises(ValueError, match=f"install {package}==99.1 on every worker"):
            list(workers.map(abs, [-1]))


@pytest.mark.slow
@pytest.mark.parametrize("max_submissions", [1, 10])
def test_tasks_are_resubmitted_after_repeated_worker_loss(
    client, monkeypatch, tmp_path, max_submissions
):
    def square_after_crashes(number):
        if number == 3 and (crash_count := len(list(tmp_path.iterdir()))) < 2:
            (tmp_path / str(crash_count)).touch()
            os._exit(1)
        return number**2

    monkeypatch.setattr(client.cluster.scheduler, "allowed_failures", 0)
    monkeypatch.setattr(dask_backend, "_MAX_SUBMISSIONS", max_submissions)
    expectation = contextlib.nullcontext()
    if max_submissions == 1:
        expectation = pytest.raises(OSError, match="the cluster failed")
    with expectation, dask_backend.connect(client, "cpu") as workers:
        assert list(workers.map(square_after_crashes, range(6))) == [0, 1, 4, 9, 16, 25]
    client.wait_for_workers(2)
