import contextlib
import json
import os
import shutil
import signal
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import jaxdag as jd
from jaxdag.statistics.accumulator import SweepAccumulator
from jaxdag.statistics.sampling import derive_stream_key, draw_uniforms
from jaxdag.storage import checkpoints, results
from jaxdag.storage.checkpoints import SweepOutput

FORMAT_1 = Path(__file__).parent / "fixtures" / "format_1.nc"
MU = [0.003, 0.01, 0.05]


def run_sweep(a=0.5, mu=MU, **options):
    return jd.sweep(jd.Bivariate(a), jd.Grid(mu), **({"runs": 3000} | options))


def compute_expected_counts(index=range(3000)):
    with jax.enable_x64(True):
        starts = -2 + 4 * np.asarray(
            draw_uniforms(derive_stream_key(0, "starts"), jnp.asarray(index), (2,))
        )
    return [np.bincount(jd.solve(jd.Bivariate(0.5), m, starts).outcome, minlength=7) for m in MU]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "result.nc"


@pytest.fixture
def on_nth_chunk(monkeypatch):
    """Call `action` when the nth chunk is accumulated. Return the list of later chunk sizes."""
    add = SweepAccumulator.add

    def install_hook(n, action):
        sizes = []

        def add_with_hook(accumulator, cells, sums, *rest):
            sizes.append(sums[..., 0].sum())
            if len(sizes) == n:
                action()
            add(accumulator, cells, sums, *rest)

        monkeypatch.setattr(SweepAccumulator, "add", add_with_hook)
        return sizes

    return install_hook


def send_sigint():
    signal.raise_signal(signal.SIGINT)


def test_more_runs_extend_a_checkpoint_that_xarray_opens(out, on_nth_chunk):
    run_sweep(runs=1000, out=out)
    result = run_sweep(out=out)
    np.testing.assert_array_equal(result["count"], compute_expected_counts())
    xr.testing.assert_identical(xr.load_dataset(out), result)
    on_nth_chunk(1, lambda: pytest.fail("finished work was done again"))
    xr.testing.assert_identical(run_sweep(out=out), result)


def test_sigint_saves_the_completed_runs(out, on_nth_chunk):
    sizes = on_nth_chunk(2, send_sigint)
    with pytest.raises(jd.Interrupted) as error_info:
        run_sweep(out=out, chunk_size=375)
    saved = xr.load_dataset(out)
    assert saved["count"].sum() == sum(sizes) < 9000
    assert not saved.complete and saved.fraction[2].isnull().all()
    xr.testing.assert_identical(error_info.value.result, saved)
    resumed = run_sweep(out=out, chunk_size=777, threads=3)
    np.testing.assert_array_equal(resumed["count"], compute_expected_counts())
    assert list(out.parent.iterdir()) == [out]


def test_ctrl_c_is_not_lost_in_a_finaliser_while_saving(out, monkeypatch):
    replace_file = checkpoints.replace_file

    def replace_with_sigint(path, content):
        if path == out and not out.exists():
            weakref.finalize(set(), send_sigint)
        replace_file(path, content)

    monkeypatch.setattr(checkpoints, "replace_file", replace_with_sigint)
    with pytest.raises(jd.Interrupted):
        run_sweep(out=out, chunk_size=375, checkpoint_every=0)
    assert 0 < xr.load_dataset(out)["count"].sum() <= 375


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": 0.6}, r"problem.a is 0.5 in the file and 0.6 now"),
        ({"mu": [0.003, 0.02, 0.05]}, r"schedule.values\[1\] is 0.01"),
        ({"seed": 1}, "seed is 0"),
        ({"sampling": "sobol"}, "sampling"),
        ({"precision": 0.01}, "precision is not set"),
        ({"method": jd.HeavyBall()}, "method is flow in the file and hbgd now"),
        ({"runs": 10}, "holds 3,000 runs"),
    ],
)
def test_a_different_sweep_is_rejected_by_name(out, change, message):
    run_sweep(out=out)
    before = out.read_bytes()
    with pytest.raises(ValueError, match=message):
        run_sweep(out=out, **change)
    assert out.read_bytes() == before


@pytest.mark.parametrize("kept_fraction", [0, 0.01, 0.5, 0.999])
def test_a_truncated_checkpoint_resumes_from_its_backup(out, on_nth_chunk, caplog, kept_fraction):
    before = on_nth_chunk(4, send_sigint)
    with pytest.raises(KeyboardInterrupt):
        run_sweep(out=out, chunk_size=1000)
    os.truncate(out, int(kept_fraction * out.stat().st_size))
    after = on_nth_chunk(0, None)
    np.testing.assert_array_equal(
        run_sweep(out=out, chunk_size=1000)["count"], compute_expected_counts()
    )
    assert "backup copy" in caplog.text and sum(before + after) == 9000


def test_unrelated_files_are_not_modified(out):
    out.write_text("my notes")
    with pytest.raises(ValueError, match="damaged or not a result"):
        run_sweep(out=out)
    xr.Dataset({"x": 1}).to_netcdf(other := out.with_name("other.nc"), engine="h5netcdf")
    with pytest.raises(ValueError, match="no checkpoint"):
        run_sweep(out=other)
    run_sweep(out=(checkpoint_path := out.with_name("own.nc")))
    with pytest.raises(ValueError, match="exists already"):
        run_sweep(out=[checkpoint_path, shutil.copy(out, out.with_name("data.csv"))])
    assert out.read_text() == out.with_name("data.csv").read_text() == "my notes"


def test_a_failed_write_keeps_the_last_checkpoint(out, on_nth_chunk):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with contextlib.ExitStack() as stack, pytest.raises(OSError, match=r"checkpoint.*is intact"):
        stack.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
        # The kernel now truncates writes, as it does on a full disk.
        sizes = on_nth_chunk(
            4, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        )
        run_sweep(out=out, chunk_size=1000, checkpoint_every=0)
    assert xr.load_dataset(out)["count"].sum() == sum(sizes[:3])
    np.testing.assert_array_equal(run_sweep(out=out)["count"], compute_expected_counts())


def test_a_second_sweep_on_the_same_file_is_rejected(out):
    with (
        SweepOutput(out, None, None).locks.acquire(),
        pytest.raises(OSError, match="another sweep"),
    ):
        run_sweep(out=out)


@pytest.mark.parametrize(
    ("name", "message"),
    [("no/r.nc", "does not exist"), ("r.txt", "end its name"), ("d.nc", "not a file")],
)
def test_an_unwritable_output_fails_before_any_run(tmp_path, on_nth_chunk, name, message):
    (tmp_path / "d.nc").mkdir()
    on_nth_chunk(1, lambda: pytest.fail("the computation started"))
    with pytest.raises(ValueError, match=message):
        run_sweep(out=tmp_path / name)


def test_counts_exceed_32_bits(out):
    run_sweep(runs=1, out=out)
    saved, base = results.read_checkpoint(out), 2**32 - 1000
    saved.accumulator.sums[...] = 0
    saved.accumulator.sums[:, 0, 0, 0] = base
    out.write_bytes(results.to_netcdf(xr.load_dataset(out), saved))
    run_sweep(runs=base + 3000, out=out)
    expected = compute_expected_counts(base + np.arange(3000)) + base * np.eye(7, dtype=int)[0]
    np.testing.assert_array_equal(xr.load_dataset(out)["count"], expected)


def test_csv_and_json_hold_the_result_and_resume(tmp_path):
    paths = [tmp_path / "r.csv", tmp_path / "r.json"]
    run_sweep(runs=10, out=paths)
    result = run_sweep(out=paths)
    table = pd.read_csv(paths[0]).set_index(["mu", "outcome"])
    assert (
        table.loc[(0.01, "spurious"), "count"] == compute_expected_counts()[1][1]
        and len(table) == 21
    )
    cell = json.loads(paths[1].read_text())["cells"][1]
    assert (cell["mu"], cell["count"]["spurious"]) == (0.01, compute_expected_counts()[1][1])
    for source in (result, paths[1], tmp_path / "r.csv.nc"):
        np.testing.assert_array_equal(
            jd.sweep(**jd.read_study(source))["count"], compute_expected_counts()
        )


def test_a_file_of_format_1_opens_runs_again_and_extends(out):
    shutil.copy(FORMAT_1, out)
    expected = np.array(compute_expected_counts(np.arange(1000)))[:, :6]
    np.testing.assert_array_equal(xr.load_dataset(out)["count"], expected)
    extended = jd.sweep(**jd.read_study(out, runs=3000), out=out)
    np.testing.assert_array_equal(extended["count"], compute_expected_counts())
    assert xr.load_dataset(out).format_version == 3


def test_overwrite_replaces_other_files_but_still_resumes_its_own(out, on_nth_chunk):
    table = out.with_name("data.csv")
    for path in (out, table):
        path.write_text("my notes")
    run_sweep(out=[out, table], seed=1, overwrite=True)
    run_sweep(out=[out, table], overwrite=True)
    assert pd.read_csv(table)["count"].tolist() == np.ravel(compute_expected_counts()).tolist()
    on_nth_chunk(1, lambda: pytest.fail("finished work was done again"))
    run_sweep(out=out, overwrite=True)


def test_an_export_that_was_replaced_by_another_file_is_safe(out):
    run_sweep(runs=10, out=[out, table := out.with_name("t.csv")])
    table.write_text("my notes")
    with pytest.raises(ValueError, match="is not the result of a sweep"):
        run_sweep(out=[out, table])
    assert table.read_text() == "my notes"


def test_a_stale_backup_does_not_allow_overwriting_an_unrelated_file(out, on_nth_chunk):
    on_nth_chunk(2, send_sigint)
    with pytest.raises(KeyboardInterrupt):
        run_sweep(out=out, chunk_size=1000)
    out.write_text("my notes")
    with pytest.raises(ValueError, match="not a result"):
        run_sweep(out=out)
    assert out.read_text() == "my notes"


def test_an_objectives_minima_survive_and_a_changed_one_is_rejected(out):
    def make_double_well(tilt):
        tilts = np.array([tilt, 0.0])
        return jd.Objective(lambda z: (z[0] ** 2 - 1) ** 2 + z[1] ** 2 + z @ tilts, size=2)

    problem, options = make_double_well(0.3), {"sampling": "sobol", "out": out}
    jd.sweep(problem, 1.0, runs=1000, **options)
    result = jd.sweep(problem, 1.0, runs=2**14, **options)
    low, maximum, high = np.sort(np.roots([4, 0, -4, 0.3]))
    np.testing.assert_allclose(result.minimum_point[:, 0], [low, high])
    np.testing.assert_array_equal(result.minimum_runs, result["count"][:2])
    assert result.ci_low[0] <= (maximum + 2) / 4 <= result.ci_high[0] < result.ci_low[0] + 0.002
    xr.testing.assert_identical(jd.sweep(make_double_well(0.3), 1.0, runs=2**14, **options), result)
    with pytest.raises(ValueError, match="the code of the problem"):
        jd.sweep(make_double_well(0.31), 1.0, runs=2**14, **options)
    with pytest.raises(ValueError, match=r"read_study\(file, problem=...\)"):
        jd.read_study(out)
    assert jd.read_study(out, problem=problem)["runs"] == 2**14
    assert len(results.to_dict(result)["minima"]) == 2 and results.to_csv(result).count(b"\n") == 8
