"""The file of a tuned learner, or of a tuned schedule and method."""

import dataclasses
import inspect
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike

from jaxdag.core import validation
from jaxdag.core.schedule import Schedule
from jaxdag.learners.learner import OVERRIDES, Learner
from jaxdag.methods.base import Method
from jaxdag.storage import serialization
from jaxdag.storage.migration import FORMAT_VERSION, read_version, upgrade_specification
from jaxdag.storage.outputs import FileKind, FileName, write_output
from jaxdag.storage.serialization import Record, match_name, normalise_keys, normalise_name

FORMAT = "jaxdag-tuned"
TUNED_FILE = FileKind("a tuned schedule", rb'\A\{\s*"format": "jaxdag-tuned",\s*"version": [123],')
_MAX_FILE_BYTES = 50 * 2**20
_SETTINGS = (*OVERRIDES, "start")
_LEARNER_KEYS = ("schedule", "method", "learner")
_RECORD_KEYS = (
    *("jaxdag_version", "problem", "starts", "seed", "loss", "gradient", "iterations"),
    *("improved", "loss_before", "loss_after", "gain"),
)


class TunedSetting(NamedTuple):
    """The contents of a tuned file. For a learner, `schedule` is that and `method` is None."""

    schedule: ArrayLike | Learner
    method: Method | None

    @property
    def learner(self) -> Learner:
        if isinstance(self.schedule, Learner):
            return self.schedule
        assert self.method is not None
        return Learner(self.schedule, self.method)


def serialize_learner(learner: Learner) -> Record:
    """Return the contents of a tuned file, without "record" and "history"."""
    return {"format": FORMAT, "version": FORMAT_VERSION} | _serialize_learner(learner)


def _serialize_learner(learner: Learner) -> Record:
    def serialize_setting(value: object) -> object:
        if isinstance(value, Learner):
            return _serialize_learner(value)
        if callable(value):
            return serialization.USER_FUNCTION
        return serialization.serialize_value(value)

    parts = {"schedule": learner.schedule, "method": learner.method}
    data = {key: serialization.serialize_value(part) for key, part in parts.items()}
    settings = {
        name: serialize_setting(value)
        for name in _SETTINGS
        if (value := getattr(learner, name)) is not None
    }
    if learner.defaults:
        settings["defaults"] = list(learner.defaults)
    return data | ({"learner": settings} if settings else {})


def save_tuned(data: Record, path: FileName, overwrite: bool) -> None:
    """Write the contents of a tuned file, if `load_tuned` could read them back."""
    try:
        _read_contents(data)
    except ValueError as error:
        raise ValueError(
            f"a file cannot describe this result ({error}). For an optax optimiser, use "
            "Optax.named. For your own code, save the numbers with .stages.to_netcdf(path)"
        ) from None
    write_output(path, json.dumps(data, indent=1) + "\n", TUNED_FILE, overwrite)


def _read_contents(data: Record, directory: Path = Path()) -> TunedSetting:
    known = "format", "version", *_LEARNER_KEYS, "record", "history"
    serialization.reject_unknown_keys(data, known, "key")
    if isinstance(record := data.get("record"), dict):
        serialization.reject_unknown_keys(record, _RECORD_KEYS, "key in record")
    return _build_setting(data, directory)


def _build_setting(data: Record, directory: Path) -> TunedSetting:
    if data.get("schedule") is None or not isinstance(data.get("method"), dict):
        raise ValueError("it needs a schedule, and a method with a name")
    schedule, settings = _build_schedule(data["schedule"]), data.get("learner")
    method = serialization.build_object(data["method"], serialization.METHODS, "method")
    if settings is None:
        return TunedSetting(schedule, method)
    if not isinstance(settings, dict):
        raise ValueError(f'learner must be a table, such as {{"l1": 0.03}}; got {settings!r:.80}')
    start = settings.get("start")
    if get_learner_path(start.get("name") if isinstance(start, dict) else start):
        raise ValueError(f"start must be a built-in learner or a table, not a file; got {start!r}")
    overrides = {key: item for key, item in settings.items() if key != "defaults"}
    learner = _apply_settings(Learner(schedule, method), overrides, directory)
    stored = np.ravel(settings.get("defaults", [])).tolist()
    names = [match_name(name, OVERRIDES, "name in defaults") for name in stored]
    defaults = {name: getattr(learner, name) for name in names}
    return TunedSetting(dataclasses.replace(learner, defaults=defaults), None)


def _build_schedule(data: object) -> Any:
    if isinstance(data, dict) and normalise_name(data.get("name")) in serialization.STEERINGS:
        return serialization.build_object(data, serialization.STEERINGS, "schedule")
    schedule = serialization.build_schedule(data)
    is_formula = isinstance(schedule, Schedule) and not schedule.is_known
    return schedule if is_formula else validation.to_floats(schedule, "schedule")


def _apply_settings(learner: Learner, table: Record, directory: Path) -> Learner:
    if serialization.USER_FUNCTION in table.values():
        raise ValueError("the learner's loss or acyclicity is Python code")
    named = {match_name(key, _SETTINGS, "setting of a learner"): x for key, x in table.items()}
    settings = {
        key: build_start(item, directory)
        if key == "start"
        else serialization.parse_value(item, key)
        for key, item in named.items()
    }
    return replace_settings(learner, settings)


def replace_settings(learner: Learner, settings: Record) -> Learner:
    """Return `learner` with these explicit `settings`, even where one equals its default."""
    if not settings:
        return learner
    defaults = {name: x for name, x in learner.defaults.items() if name not in settings}
    return dataclasses.replace(learner, defaults=defaults, **settings)


def get_learner_path(name: object) -> Path | None:
    """Return the path if `name`, from a flag or a study, is a tuned file, or else None."""
    return Path(name) if isinstance(name, str) and name.lower().endswith(".json") else None


def build_start(data: object, directory: Path = Path()) -> Any:
    """Build a learner's `start`: a point, a distribution, or another learner.

    A learner is a name, a table for `build_learner`, or a table with the keys of a tuned file.
    """
    table = normalise_keys(data, "start") if isinstance(data, dict) else {"name": data}
    if "name" not in table:
        serialization.reject_unknown_keys(table, ("name", *_LEARNER_KEYS), "key in start")
        return _build_setting(table, directory).learner
    name = table["name"]
    is_identifier = isinstance(name, str) and name.isidentifier()
    is_distribution = normalise_name(name) in serialization.DISTRIBUTIONS
    if get_learner_path(name) or (is_identifier and not is_distribution):
        return build_learner(table, directory)
    return serialization.parse_value(data, "start")


def build_learner(table: Record, directory: Path = Path()) -> Learner:
    """Build the learner whose `name` is in `jaxdag.learners`, or is a tuned file in `directory`.

    The other keys are its arguments, or settings that replace its own.
    """
    if (name := table.get("name")) is None:
        raise ValueError(f"learner needs a name. Choose from: {', '.join(serialization.LEARNERS)}")
    settings = {key: item for key, item in table.items() if key != "name"}
    if (path := get_learner_path(name)) is not None:
        return _apply_settings(load_tuned(directory / path).learner, settings, directory)
    is_built_in = normalise_name(name) in serialization.LEARNERS
    if not is_built_in and (directory / f"{name}.json").is_file():
        raise ValueError(f"unknown learner {name!r}. For the file, write {name}.json")
    factory = serialization.LEARNERS[match_name(name, serialization.LEARNERS, "learner")]
    non_arguments = set(_SETTINGS) - inspect.signature(factory).parameters.keys()
    settings = {key: item for key, item in settings.items() if key in non_arguments}
    arguments = {key: item for key, item in table.items() if key not in settings}
    learner = serialization.build_object(arguments, serialization.LEARNERS, "learner")
    return _apply_settings(learner, settings, directory)


def load_tuned(path: FileName) -> TunedSetting:
    """Read a file from `Tuned.save` or `jaxdag tune --out`.

    Args:
        path: The JSON file.

    Returns:
        A named tuple of the `schedule` and the `method`, for any API function. If the file holds
        a learner, they are that and None. `.learner` is a `Learner` in either case.

    Example:
        >>> import json, pathlib, tempfile
        >>> import jaxdag as jd
        >>> setting = {"schedule": [0.1, 0.01], "method": {"name": "gd", "steps": 100}}
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "tuned.json")
        ...     _ = path.write_text(json.dumps({"format": "jaxdag-tuned", "version": 1, **setting}))
        ...     schedule, method = jd.load_tuned(path)
        >>> method.steps
        100
    """
    hint = "Make one with: jaxdag tune --out tuned.json"
    if Path(path).stat().st_size > _MAX_FILE_BYTES:
        raise ValueError(f"{path} is over 50 MB, so it is not a tuned schedule. {hint}")
    try:
        data = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON ({error}). {hint}") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError(f"{path} is not a tuned schedule. {hint}")
    version = read_version({"version": None} | data, path, "version")
    try:
        return _read_contents(upgrade_specification(data, version))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
