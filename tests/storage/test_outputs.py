import itertools
import os

import pytest
from matplotlib.figure import Figure

from jaxdag.storage import outputs
from jaxdag.storage.outputs import FileKind, check_output, save_figure, write_output

NOTE = FileKind("a note", rb"\Anote:")


def test_only_its_own_kind_or_an_empty_file_is_replaced(tmp_path):
    (path := tmp_path / "a.txt").touch()
    write_output(path, "note: 1", NOTE)
    write_output(path, "note: 2", NOTE)
    assert path.read_text() == "note: 2"
    path.write_text("my note: 3")
    with pytest.raises(ValueError, match=r"is not a note.*--overwrite"):
        write_output(path, "note: 4", NOTE)
    assert path.read_text() == "my note: 3"
    write_output(path, "note: 5", NOTE, overwrite=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["note: 5"]


def test_an_input_is_safe_under_any_name_even_with_overwrite(tmp_path):
    (data := tmp_path / "data").write_text("note: 1")
    os.link(data, tmp_path / "alias")
    with pytest.raises(ValueError, match="is an input"):
        check_output(tmp_path / "alias", NOTE, overwrite=True, inputs=[None, data])


def test_a_link_and_the_permissions_survive(tmp_path):
    (real := tmp_path / "real").write_text("note: 1")
    real.chmod(0o600)
    (link := tmp_path / "link").symlink_to(real)
    write_output(link, "note: 2", NOTE)
    assert link.is_symlink() and real.read_text() == "note: 2"
    assert real.stat().st_mode & 0o777 == 0o600


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    write_output(tmp_path / "a", "note: 1", NOTE)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space left"):
        write_output(tmp_path / "a", "note: 2", NOTE)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["note: 1"]


@pytest.mark.parametrize("suffix", outputs.IMAGE_SUFFIXES)
def test_an_image_replaces_only_one_from_the_same_command(tmp_path, suffix):
    figure, own_path, foreign_path = Figure(), tmp_path / f"a{suffix}", tmp_path / f"b{suffix}"
    figure.savefig(foreign_path)
    for _ in range(2):
        save_figure(figure, own_path, "sweep")
    for path, command in itertools.product((own_path, foreign_path), ("fit", "solve")):
        with pytest.raises(ValueError, match="exists already"):
            save_figure(figure, path, command)
