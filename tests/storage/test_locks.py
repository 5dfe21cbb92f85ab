import errno

import pytest

import jaxdag as jd
from jaxdag.storage import locks
from jaxdag.storage.locks import Locks

fcntl = pytest.importorskip("fcntl")


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP], autouse=True)
def disable_flock(request, monkeypatch):
    def flock(*_):
        raise OSError(request.param, "no locks here")

    monkeypatch.setattr(fcntl, "flock", flock)


def test_a_sweep_resumes_after_a_killed_one_left_its_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", 0.01)
    out = tmp_path / "r.nc"
    jd.sweep(jd.Bivariate(0.5), 0.005, runs=100, out=out)
    (tmp_path / ".r.nc.lock").write_text("a killed process 17")
    assert jd.sweep(jd.Bivariate(0.5), 0.005, runs=200, out=out)["count"].sum() == 200
    assert list(tmp_path.iterdir()) == [out]


def test_a_held_lock_rejects_a_second_owner(tmp_path):
    with (first := Locks([tmp_path / "r.nc"])).acquire():
        with pytest.raises(OSError, match="another sweep"), Locks(first.paths).acquire():
            pass
        first.verify_ownership()


def test_a_suspended_owner_detects_that_it_lost_the_lock(tmp_path):
    with (first := Locks([tmp_path / "r.nc"])).acquire():
        (tmp_path / ".r.nc.lock").write_text("another process")
        with pytest.raises(OSError, match="another sweep"):
            first.verify_ownership()
    assert (tmp_path / ".r.nc.lock").read_text() == "another process"
