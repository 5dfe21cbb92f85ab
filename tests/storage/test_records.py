import numpy as np
import pandas as pd
import pytest

import jaxdag as jd
from jaxdag.storage import records as record_files

ARGUMENTS = jd.Bivariate(jd.Uniform(0.2, 3)), jd.Grid([0.003, 0.01])


@pytest.mark.parametrize("name", ["runs.npy", "runs.csv"])
def test_records_hold_each_run_once_and_agree_with_solve_and_the_bins(tmp_path, name):
    path = tmp_path / name
    options = {"records": path, "out": tmp_path / "r.nc", "bins": {"a": 4}, "chunk_size": 900}
    jd.sweep(*ARGUMENTS, runs=1200, **options)
    with path.open("ab") as file:
        file.write(b"half a row, written after the last checkpoint")
    result = jd.sweep(*ARGUMENTS, runs=2000, **options)

    is_csv = name.endswith("csv")
    rows = pd.read_csv(path) if is_csv else pd.DataFrame(np.load(path))
    codes = rows.outcome.map(lambda text: jd.Outcome[text.upper()]) if is_csv else rows.outcome
    for _, cell in rows.groupby("mu"):
        assert sorted(cell.run) == list(range(2000))
    a, mu, starts = rows.a.values, rows[["mu"]].values, rows[["start_0", "start_1"]].values
    solution = jd.solve(jd.Bivariate(a), mu, starts)
    np.testing.assert_array_equal(codes, solution.outcome)
    np.testing.assert_allclose(rows[["end_0", "end_1"]], solution.point, 1e-9)

    edges = np.linspace(0.2, 3, 5)
    expected, _ = np.histogramdd((mu[:, 0], a, codes), ([0, 0.005, 1], edges, np.arange(8)))
    np.testing.assert_array_equal(result["count"], expected)
    np.testing.assert_allclose([result.a_low, result.a_high], [edges[:-1], edges[1:]])
    np.testing.assert_allclose(result.fraction.sum("outcome"), 1)


def test_records_are_never_overwritten_or_left_with_gaps(tmp_path):
    options = {"records": tmp_path / "r.npy", "bins": {"a": 4}, "runs": 100}
    jd.sweep(*ARGUMENTS, out=tmp_path / "r.nc", **options)
    with pytest.raises(ValueError, match="exists already"):
        jd.sweep(*ARGUMENTS, **options)
    options["records"].write_bytes(b"short")
    with pytest.raises(ValueError, match="missing or shorter"):
        jd.sweep(*ARGUMENTS, out=tmp_path / "r.nc", **options)


def test_files_are_identified_by_relative_path_and_content(tmp_path):
    def run_sweep(directory, export_directory, **options):
        out = [tmp_path / directory / "r.nc", tmp_path / export_directory / "t.csv"]
        records = tmp_path / export_directory / "runs.npy"
        return jd.sweep(*ARGUMENTS, bins={"a": 4}, out=out, records=records, **options)

    for directory, seed in (("a", 0), ("b", 1)):
        (tmp_path / directory).mkdir()
        run_sweep(directory, directory, runs=100, seed=seed)
    before = {path: path.read_bytes() for path in tmp_path.glob("*/*")}
    with pytest.raises(ValueError, match=r'records is "runs.npy" in the file and "../b/runs.npy"'):
        run_sweep("a", "b", runs=200)
    assert {path: path.read_bytes() for path in tmp_path.glob("*/*")} == before

    (tmp_path / "a").rename(tmp_path / "moved")
    run_sweep("moved", "moved", runs=200)
    assert len(np.load(tmp_path / "moved" / "runs.npy")) == 400
    (tmp_path / "moved" / "runs.npy").replace(tmp_path / "b" / "runs.npy")
    with pytest.raises(ValueError, match="does not hold the records"):
        run_sweep("b", "b", runs=200, seed=1)
    assert len(np.load(tmp_path / "b" / "runs.npy")) == 400


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bins": {"mu": 3}}, "unknown drawn number 'mu'"),
        ({"bins": {"a": 0}}, "bins must be"),
        ({"bins": {"a": 3}, "precision": 0.01}, "cannot be combined with precision"),
        ({"bins": {"a": 10**5}, "sampling": "sobol"}, "too many"),
    ],
)
def test_bad_bins_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        jd.sweep(*ARGUMENTS, **options)


def test_large_points_load_with_defaults_and_a_file_of_columns_is_extended(tmp_path, monkeypatch):
    def record_sweep(name, runs, **load_options):
        path, method = tmp_path / f"{name}.npy", jd.GradientDescent(1e-9, steps=1)
        graphs = jd.ErdosRenyi(15, acyclicity="polynomial")
        jd.sweep(graphs, 1.0, method=method, runs=runs, records=path, out=path.with_suffix(".nc"))
        return np.sort(np.load(path, **load_options), order="run")

    with monkeypatch.context() as earlier_version:
        earlier_version.setattr(record_files, "_MAX_COORDINATES", 400)
        record_sweep("old", 2, max_header_size=10**5)
    old, new = record_sweep("old", 4, max_header_size=10**5), record_sweep("new", 4)
    assert new["end_point"].shape == (4, 15, 15)
    np.testing.assert_array_equal(new["start_point"][:, 14, 3], old["start_14_3"])
    np.testing.assert_array_equal(new["shd"], old["shd"])
