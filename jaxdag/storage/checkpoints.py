"""A sweep's output files: validation, locking, periodic checkpoints and resumption."""

import contextlib
import itertools
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import xarray as xr

from jaxdag.statistics.accumulator import SweepAccumulator
from jaxdag.storage import outputs, records, results
from jaxdag.storage.identity import find_differences
from jaxdag.storage.locks import Locks
from jaxdag.storage.migration import FORMAT_VERSION, upgrade_accumulator, upgrade_identity
from jaxdag.storage.outputs import OVERWRITE_HINT, FileName, check_output, replace_file
from jaxdag.storage.records import EncodedRows, RecordFile
from jaxdag.storage.serialization import Record

_MIN_SAVE_INTERVAL = 2.0
_INTERVAL_PER_SAVE_TIME = 100  # saving takes about 1% of the time, however large the result
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"

_log = logging.getLogger(__name__)


class SweepOutput:
    """The output files of a sweep. The checkpoint is the .nc file in `out`, or `out[0] + ".nc"`.

    The checkpoint stores the relative paths of the other files, so the directory can be moved,
    and a file of the same name in another directory is never mistaken for one of them.
    """

    def __init__(
        self,
        out: FileName | Sequence[FileName] | None,
        record_name: FileName | None,
        save_interval: float | None,
        overwrite: bool = False,
    ) -> None:
        self.save_interval, self.overwrite = save_interval, overwrite
        self.next_save_time, self.has_saved = 0.0, False
        self.records: RecordFile | None = None

        # `resume` checks which sweep an existing file belongs to, so pass overwrite=True here.
        names = [out] if isinstance(out, str | os.PathLike) else out or []
        paths = list(dict.fromkeys(check_output(name, results.RESULT_FILE, True) for name in names))
        self.exports = [path for path in paths if path.suffix.lower() != ".nc"]
        netcdf = [path for path in paths if path not in self.exports]
        if len(netcdf) > 1:
            raise ValueError(f"give one .nc file, not both {netcdf[0]} and {netcdf[1]}")
        if self.exports and not netcdf:
            netcdf = [check_output(f"{self.exports[0]}.nc", results.RESULT_FILE, True)]
        self.path = netcdf[0] if netcdf else None
        self.record_path = None
        if record_name is not None:
            self.record_path = check_output(record_name, records.RECORDS_FILE, True)
            if self.record_path.resolve() in [path.resolve() for path in paths]:
                raise ValueError(f"{self.record_path} cannot hold both the result and the records")
        self.paths = [path for path in (self.path, self.record_path, *self.exports) if path]
        self.locks = Locks(self.paths)

    @property
    def record_format(self) -> str | None:
        return None if self.record_path is None else self.record_path.suffix.lower()

    def resume(self, initial: SweepAccumulator, identity: Record, runs: int) -> SweepAccumulator:
        """Return the checkpoint's accumulator, or `initial`. Reject the files of another sweep."""
        self.identity = identity | {
            "records": self.record_path and self._to_relative(self.record_path)
        }
        saved = None
        try:
            saved = self._load_checkpoint(runs)
        except ValueError as error:
            if not self.overwrite:
                raise ValueError(f"{error}. Nothing was changed. {OVERWRITE_HINT}") from None
        saved = saved or results.Checkpoint(initial, self.identity, written=[])

        kinds = dict.fromkeys(self.exports, results.RESULT_FILE)
        if self.record_path is not None:
            kinds[self.record_path] = records.RECORDS_FILE
        for path, kind in kinds.items():
            is_foreign = outputs.has_content(path) and self._to_relative(path) not in saved.written
            if is_foreign and not self.overwrite:
                raise ValueError(
                    f"{path} exists already, and is not from this sweep. {OVERWRITE_HINT}"
                )
            check_output(path, kind, self.overwrite)
        self.written = sorted({*saved.written, *map(self._to_relative, kinds)})
        if self.record_path is not None:
            node_names = identity["problem"].get("names")
            self.records = RecordFile(self.record_path, saved.record_end, node_names)
        return saved.accumulator

    def _to_relative(self, path: Path) -> str:
        """Return `path` relative to the checkpoint's directory."""
        directory = (self.path or path).resolve().parent
        return Path(os.path.relpath(path.resolve(), directory)).as_posix()

    def _load_checkpoint(self, runs: int) -> results.Checkpoint | None:
        """Return the checkpoint or None. Raise a ValueError if this sweep cannot resume from it."""
        if self.path is None or (saved := _recover_checkpoint(self.path)) is None:
            return None
        identity = upgrade_identity(saved.identity, saved.version, self.identity, self.path)
        if differences := list(itertools.islice(find_differences(identity, self.identity), 4)):
            hint = (
                f". It has format {saved.version}, and defaults have changed since. To extend it "
                "with its stored settings, pass the file as the study (read_study in Python)"
            ) * (saved.version < FORMAT_VERSION)
            raise ValueError(f"{self.path} holds a different sweep: {'; '.join(differences)}{hint}")
        if (run_count := saved.accumulator.run_counts.max()) > runs:
            raise ValueError(
                f"{self.path} holds {run_count:,} runs in a cell, more than runs={runs}"
            )
        if self.record_path is not None:
            saved.record_end.verify(self.record_path)
        upgrade_accumulator(saved.accumulator, saved.version, identity)
        return saved

    def append_records(self, rows: EncodedRows | None) -> None:
        if self.records is not None and rows is not None:
            with self._guard_write(self.records.path):
                self.records.append(rows)

    def start(self, accumulator: SweepAccumulator, summarize: Callable[[], xr.Dataset]) -> None:
        """Check for disk space. With records, save a checkpoint, which identifies their file."""
        if self.path is not None and self.records is not None:
            self.save(accumulator, summarize())
        elif self.path is not None:
            probe = outputs.get_sidecar_path(self.path, "probe")
            with self._guard_write(self.path):
                replace_file(probe, accumulator.sums.tobytes())
            probe.unlink()
        self._schedule_save(0)

    def _schedule_save(self, save_seconds: float) -> None:
        default = max(_MIN_SAVE_INTERVAL, _INTERVAL_PER_SAVE_TIME * save_seconds)
        seconds = default if self.save_interval is None else self.save_interval
        self.next_save_time = time.monotonic() + seconds

    def save_if_due(
        self, accumulator: SweepAccumulator, summarize: Callable[[], xr.Dataset]
    ) -> None:
        if self.path is not None and time.monotonic() >= self.next_save_time:
            start_time = time.thread_time()
            self.save(accumulator, summarize())
            # The first save also imports the libraries that write it.
            self._schedule_save(time.thread_time() - start_time if self.has_saved else 0)
            self.has_saved = True

    def save(self, accumulator: SweepAccumulator, result: xr.Dataset) -> None:
        """Write the checkpoint and, until the sweep is complete, a backup copy of it."""
        end = records.RecordOffset()
        if self.records is not None:
            with self._guard_write(self.records.path):
                self.records.flush(int(accumulator.run_counts.sum()))
            end = self.records.end
        if self.path is None:
            return
        checkpoint = results.Checkpoint(accumulator, self.identity, self.written, end)
        content = results.to_netcdf(result, checkpoint)
        backup = outputs.get_sidecar_path(self.path, "spare")
        with self._guard_write(self.path):
            replace_file(self.path, content)
            if result.attrs["complete"]:
                backup.unlink(missing_ok=True)
            else:
                replace_file(backup, content)

    def export(self, result: xr.Dataset) -> None:
        for path in self.exports:
            encode = results.to_csv if path.suffix.lower() == ".csv" else results.to_json
            outputs.write_output(path, encode(result), results.RESULT_FILE, self.overwrite)

    @contextlib.contextmanager
    def _guard_write(self, path: Path) -> Iterator[None]:
        self.locks.verify_ownership()
        try:
            yield
        except OSError as error:
            hint = "Free some disk space or choose another directory"
            if self.path is not None and self.path.exists():
                hint = (
                    f"The last checkpoint in {self.path} is intact; once there is disk space, "
                    "the same command resumes from it"
                )
            raise OSError(f"cannot write {path}: {error.strerror or error}. {hint}") from error


def _recover_checkpoint(path: Path) -> results.Checkpoint | None:
    """Return the checkpoint, its backup if it is corrupt, or None if it is absent or empty."""
    if not path.exists():
        return None
    try:
        return results.read_checkpoint(path)
    except results.CorruptFileError as error:
        content, backup = path.read_bytes(), outputs.get_sidecar_path(path, "spare")
        # A backup may outlive its sweep, and `path` may now be an unrelated file.
        is_truncated = _HDF5_SIGNATURE.startswith(content[:8])
        if backup.exists() and (is_truncated or len(content) == backup.stat().st_size):
            with contextlib.suppress(results.CorruptFileError):
                saved = results.read_checkpoint(backup)
                _log.warning("%s; resuming from its backup copy", error)
                return saved
        if content:
            raise
        _log.warning("%s is empty; starting from the first run", path)
        return None
