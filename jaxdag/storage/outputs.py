"""Atomic writing of output files, with protection against overwriting unrelated files.

A command may replace its own earlier output of the same `FileKind`, which it detects by the file's
content. This module imports no JAX, so that a command can check its outputs before it starts.
"""

import io
import mmap
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FileName = str | os.PathLike[str]
IMAGE_SUFFIXES = (".png", ".svg", ".pdf")
OVERWRITE_HINT = "Choose another file, or replace it with --overwrite (overwrite=True in Python)"


class FileKind(NamedTuple):
    """A kind of output.

    Attributes:
        name: Its name in messages, such as "a basin map".
        signature: A regular expression that matches every file of this kind, and no other.
        suffixes: The allowed file name suffixes. If empty, any name is allowed.
    """

    name: str
    signature: bytes
    suffixes: tuple[str, ...] = ()

    def matches(self, path: Path) -> bool:
        """Return whether the file, which must not be empty, is of this kind."""
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return re.search(self.signature, data) is not None


def get_image_kind(command: str) -> FileKind:
    """Return the kind of the images that `save_figure` writes for `command`."""
    # Only the image's own metadata matches, so a document that embeds the image is not replaced.
    png = rf"\A\x89PNG(?s:.){{0,200}}Software\0jaxdag {command}"
    svg = rf"\A<\?xml(?s:.){{0,1000}}<dc:title>jaxdag {command}</dc:title>"
    pdf = rf"/Creator \(jaxdag {command}\)\s*/Producer \(Matplotlib"
    return FileKind(
        f"an image from jaxdag {command}", f"{png}|{svg}|{pdf}".encode(), IMAGE_SUFFIXES
    )


def has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def check_output(
    name: FileName, kind: FileKind, overwrite: bool = False, inputs: Iterable[Path | None] = ()
) -> Path:
    """Raise a ValueError unless `name` is writable and may be replaced by an output of `kind`.

    Args:
        name: The file to write.
        kind: What it will hold. A file of the same kind, or an empty one, may be replaced.
        overwrite: Whether any other file may be replaced too.
        inputs: Files that the command reads, which are never replaced.

    Returns:
        The path to write to, with `~` and a symbolic link resolved.
    """
    path = Path(os.path.expanduser(name))
    if kind.suffixes and path.suffix.lower() not in kind.suffixes:
        hint = ". For an image, use --plot" if path.suffix.lower() in IMAGE_SUFFIXES else ""
        suffixes = " or ".join(kind.suffixes)
        raise ValueError(f"cannot write {path}: end its name with {suffixes}{hint}")
    if path.is_symlink():
        path = Path(os.path.realpath(path))
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: the directory {path.parent} does not exist")
    if os.path.lexists(path) and not (path.is_file() and os.access(path, os.W_OK)):
        raise ValueError(f"cannot write {path}: it is read-only, or not a file")
    sources = [Path(os.path.expanduser(source)) for source in inputs if source]
    if path.exists() and any(source.exists() and path.samefile(source) for source in sources):
        raise ValueError(f"{path} is an input and would be overwritten; choose another file")
    if has_content(path) and not overwrite and not kind.matches(path):
        raise ValueError(f"{path} exists already and is not {kind.name}. {OVERWRITE_HINT}")
    probe = get_sidecar_path(path, f"{os.getpid()}")
    try:
        probe.touch()
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}; choose another file") from None
    probe.unlink(missing_ok=True)
    return path


def check_outputs(
    kinds: Iterable[tuple[Path | None, FileKind]],
    overwrite: bool,
    inputs: Sequence[Path | None] = (),
) -> None:
    """Call `check_output` for each pair whose path is not None. No file may have two kinds."""
    kind_by_path: dict[Path, FileKind] = {}
    for name, kind in kinds:
        if name is not None:
            path = check_output(name, kind, overwrite, inputs).resolve()
            if (other := kind_by_path.setdefault(path, kind)) != kind:
                raise ValueError(
                    f"{name} cannot hold both {other.name} and {kind.name}; choose another file"
                )


def write_output(
    name: FileName, content: str | bytes, kind: FileKind, overwrite: bool = False
) -> None:
    """Check as `check_output` does, and write the file. Text is written as UTF-8."""
    path = check_output(name, kind, overwrite)
    try:
        replace_file(path, content.encode() if isinstance(content, str) else content)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error


def save_figure(figure: "Figure", name: FileName, command: str, overwrite: bool = False) -> None:
    """Write a figure as `write_output` does, with the command's name in its metadata."""
    image_format = Path(name).suffix.lower().lstrip(".")
    metadata = {"Software" if image_format == "png" else "Creator": f"jaxdag {command}"}
    content = io.BytesIO()
    figure.savefig(content, format=image_format, metadata=metadata)
    write_output(name, content.getvalue(), get_image_kind(command), overwrite)


def get_sidecar_path(path: Path, suffix: str) -> Path:
    """Return the path of a hidden file next to `path`."""
    return path.with_name(f".{path.name}.{suffix}")


def replace_file(path: Path, content: bytes) -> None:
    """Replace the file atomically, without checking its current content."""
    partial = get_sidecar_path(path, "partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
