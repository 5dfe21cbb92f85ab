"""The arguments of `sweep` or `compare`, from a TOML study file or from an earlier result."""

import dataclasses
import json
import tomllib
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from jaxdag.core.schedule import as_schedule
from jaxdag.learners.learner import OVERRIDES, Learner, expand_learner
from jaxdag.methods.base import Method
from jaxdag.methods.default_method import choose_default_method
from jaxdag.methods.stateful_schedule import Steering
from jaxdag.methods.warm_start import NUMERIC_SETTINGS, STATIC_SETTINGS, WarmStart
from jaxdag.problems.base import Problem, ProblemDistribution
from jaxdag.problems.sem import arguments
from jaxdag.storage import defaults, migration, results, serialization
from jaxdag.storage.migration import FORMAT_VERSION, read_version, upgrade_specification
from jaxdag.storage.outputs import FileName
from jaxdag.storage.run_counts import choose_learner_run_count
from jaxdag.storage.serialization import (
    Record,
    build_object,
    match_name,
    normalise_keys,
    parse_value,
)
from jaxdag.storage.tuned import build_learner, build_start, replace_settings
from jaxdag.tracing.traced_function import replace_fields

_PARTS = ("problem", "schedule", "starts", "method", "learner")
_SETTINGS = ("runs", "seed", "precision", "confidence", "sampling", "bins", "dtype")
_KEYS = (*_PARTS, "contenders", *_SETTINGS)
_RESULT_KEYS = (
    *(*_SETTINGS, "format_version", "specification", "metrics", "plans", "complete"),
    *("jaxdag_version", "jax_version", "diffrax_version"),
    *("global_means", "cells", "minima", "label"),
)
_USER_CODE_ERROR = (
    "the {what} is Python code, which a file cannot hold. Pass it again, as in "
    "read_study(file, {key}=...) or replay(file, run, {key}=...)"
)


def read_study(source: FileName | xr.Dataset, **replacements: object) -> dict[str, Any]:
    """Read a study, or the study behind a result.

    Args:
        source: A .toml study, a .nc or .json result, or a result's Dataset.
        **replacements: Arguments of `sweep` that replace those in `source`. An
            `Objective`, a problem with your own loss or h, an optax optimiser or a solver with its
            own settings must be given this way, as a file holds only its name.

    Returns:
        The arguments for `sweep(**study)` or, if it has `contenders`, for `compare(**study)`.

    Example:
        >>> import jaxdag as jd
        >>> result = jd.sweep(jd.Bivariate(0.5), 0.005, runs=100, seed=3)
        >>> study = jd.read_study(result, runs=200)
        >>> study["problem"].a, study["seed"], study["runs"]
        (0.5, 3, 200)
    """
    if isinstance(source, xr.Dataset):
        return _build_study(_extract_study(source.attrs), replacements, "the result")
    path = Path(source)
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    if path.suffix.lower() == ".nc":
        return _build_study(_extract_study(results.read_attributes(path)), replacements, path)
    try:
        text = path.read_text(encoding="utf-8-sig")
        is_json = path.suffix.lower() == ".json"
        table = _read_json_result(text, path) if is_json else tomllib.loads(text)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(
            f"{path} is not TOML: {error}. Write key = value, with text in straight quotes and "
            "numbers like 0.005 or 1e6"
        ) from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    return _build_study(table, replacements, path)


def _read_json_result(text: str, path: Path) -> Record:
    data = json.loads(text)
    table = _extract_study(data)
    serialization.reject_unknown_keys(data, _RESULT_KEYS, f"key in {path}")
    return table


def _extract_study(attrs: object) -> Record:
    if not isinstance(attrs, dict) or "specification" not in attrs:
        raise ValueError("this is not the result of a sweep: it has no specification")
    version = read_version(attrs, "the result")
    table = {key: attrs[key] for key in (*_KEYS, "specification") if key in attrs}
    for key, value in table.items():
        if key in ("specification", "bins") and isinstance(value, str):
            table[key] = json.loads(value)
        elif isinstance(value, np.generic | np.ndarray):
            table[key] = value.item()
    parts = table.pop("specification")
    if not isinstance(parts, dict):
        raise ValueError(f"this is not the result of a sweep: its specification is {parts!r:.80}")
    return upgrade_specification(parts, version) | table


def _build_study(table: Record, replacements: dict[str, object], source: object) -> Record:
    table = normalise_keys(table, str(source))
    version = read_version(table, source)
    table = upgrade_specification(table, version)
    max_flow_nodes = migration.get_max_flow_nodes(version)
    directory = source.parent if isinstance(source, Path) else Path()
    try:
        table = {match_name(key, (*_KEYS, "format_version"), "key"): table[key] for key in table}
        if "contenders" in table.keys() | replacements.keys():
            return _build_comparison(table, replacements, directory, max_flow_nodes)
        if "learner" in table:
            _reject_learner_conflict(table)
        if isinstance(learner := replacements.get("schedule"), Learner):  # It has its own method.
            method = table.pop("method", None)
            has_warm_start = isinstance(method, dict) and "warm_start" in method
            if has_warm_start or (learner.start is not None and _has_default_start(table)):
                table = _remove_learner_values(table)
        if "schedule" in replacements:
            table.pop("learner", None)
        keys = [key for key in table if key not in (*replacements, "format_version")]
        key_by_name = {"schedule" if key == "learner" else key: key for key in keys}
        if missing := {"problem", "schedule"} - key_by_name.keys() - replacements.keys():
            hint = ", or a [learner]" if "problem" not in missing else ""
            raise ValueError(f"a study needs a [{min(missing)}] table{hint}")
        method_key = key_by_name.pop("method", None)
        study = {
            name: build_argument(key, table[key], directory) for name, key in key_by_name.items()
        }
        study |= replacements
        # Without a method, the API function supplies the default of the current version.
        needs_default = version < FORMAT_VERSION and not isinstance(study["schedule"], Learner)
        if method_key or (needs_default and "method" not in study):
            study["method"] = _build_method(
                table.get("method", {}), study["problem"], study["schedule"], max_flow_nodes
            )
        if "learner" in table and not study.keys() & {"runs", "precision"}:
            study["runs"] = choose_learner_run_count(study)
        return study
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def _has_default_start(table: Record) -> bool:
    """Return whether `table` is from a result whose runs began at the empty graph."""
    is_result = isinstance(problem := table.get("problem"), dict) and "explicit_settings" in problem
    return is_result and not np.any(table.get("starts"))


def _remove_learner_values(table: Record) -> Record:
    """Remove from a result's specification the start point and settings that its learner set.

    Otherwise the point would replace a start learner, and that would inherit the settings.
    """
    implicit = set(OVERRIDES) - set(table["problem"].get("explicit_settings", OVERRIDES))
    problem = {key: value for key, value in table["problem"].items() if key not in implicit}
    return {key: value for key, value in table.items() if key != "starts"} | {"problem": problem}


def _build_comparison(
    table: Record, replacements: dict[str, object], directory: Path, max_flow_nodes: int
) -> Record:
    if parts := (table.keys() | replacements.keys()) & {"schedule", "method", "learner"}:
        raise ValueError(f"in a comparison, each of the contenders has its own {min(parts)}")
    if "problem" not in table.keys() | replacements.keys():
        raise ValueError("a study needs a [problem] table")
    keys = [key for key in table if key not in (*replacements, "format_version", "contenders")]
    study: Record = {key: build_argument(key, table[key]) for key in keys}
    study |= replacements
    if "contenders" not in study:
        tables, problem = table["contenders"], study["problem"]
        study["contenders"] = _build_contenders(tables, problem, directory, max_flow_nodes)
    learners = [x for x in study["contenders"].values() if isinstance(x, Learner)]
    if learners and not study.keys() & {"runs", "precision"}:
        study["runs"] = min(choose_learner_run_count(study | {"schedule": x}) for x in learners)
    return study


def _build_contenders(tables: object, problem: Any, directory: Path, max_flow_nodes: int) -> Record:
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise ValueError("each contender is a table of its own, under the line [[contenders]]")
    contenders = {}
    for table in tables:
        table = normalise_keys(table, "a contender")
        name = table.pop("name", None)
        if not isinstance(name, str) or name in contenders:
            raise ValueError(f"each contender needs a name of its own; got {name!r}")
        try:
            contenders[name] = _build_contender(table, problem, directory, max_flow_nodes)
        except ValueError as error:
            raise ValueError(f"contender {name!r}: {error}") from None
    return contenders


def _build_contender(table: Record, problem: Any, directory: Path, max_flow_nodes: int) -> Any:
    """Build a learner, or a pair if `table` has only a schedule and a method."""
    known = "learner", "schedule", "method", "starts", "start", *OVERRIDES
    table = {match_name(key, known, "key"): value for key, value in table.items()}
    if len(table.keys() & {"learner", "schedule"}) != 1:
        raise ValueError("it needs either a learner or a schedule")
    if serialization.USER_FUNCTION in (table.get("loss"), table.get("acyclicity")):
        raise ValueError(_USER_CODE_ERROR.format(what="loss or acyclicity", key="contenders"))
    settings = {key: parse_value(table[key], key) for key in OVERRIDES if key in table}
    if table.keys() >= {"start", "starts"}:
        raise ValueError("start and starts both set where runs begin; remove one")
    if "start" in table:
        settings["start"] = build_start(table["start"], directory)
    if "starts" in table:
        settings["start"] = build_argument("starts", table["starts"])
    if "learner" in table:
        _reject_learner_conflict(table)
        learner = build_argument("learner", table["learner"], directory)
        arguments = table["learner"] if isinstance(table["learner"], dict) else {}
        if duplicates := normalise_keys(arguments, "learner").keys() & settings.keys():
            raise ValueError(f"{min(duplicates)} is also set inside learner; remove one")
        return replace_settings(learner, settings)
    method_table = table.get("method", {})
    _validate_table("method", method_table if isinstance(method_table, dict) else {}, "contenders")
    schedule = build_argument("schedule", table["schedule"])
    # A default method must suit the problem as this contender changes it.
    placeholder = Learner(schedule, choose_default_method(problem), **settings)
    changed = expand_learner(problem, placeholder, starts=0.0).problem
    method = _build_method(method_table, changed, schedule, max_flow_nodes)
    return Learner(schedule, method, **settings) if settings else (schedule, method)


def _build_method(value: object, problem: object, schedule: object, max_flow_nodes: int) -> Method:
    if isinstance(value, dict):
        table, is_stateful = normalise_keys(value, "method"), isinstance(schedule, Steering)
        value = match_default_method(table, problem, max_flow_nodes, is_stateful) or table
    return build_argument("method", value)


def match_default_method(
    settings: Record, problem: object, max_flow_nodes: int, is_stateful: bool = False
) -> Record | None:
    """Complete a method's table that has no name, with the arguments of `choose_default_method`.

    Returns:
        The table of the default method, or of the default for larger graphs if only that has
        all of `settings`. None if neither has, or if `settings` names a method.
    """
    for node_limit in (max_flow_nodes, 0):
        method = choose_default_method(problem, is_stateful, node_limit)
        if settings.keys() <= {field.name for field in dataclasses.fields(method)}:
            table = serialization.serialize_value(method)
            if "tol" in settings and "tol" not in table:  # It replaces a fixed budget.
                table.pop("steps", None)
            return table | settings
    return None


def _reject_learner_conflict(table: Record) -> None:
    """Reject a schedule or method next to a learner, which would silently override it."""
    if parts := table.keys() & {"schedule", "method"}:
        raise ValueError(f"a learner has its own {min(parts)}; remove [{min(parts)}] or [learner]")


def build_argument(key: str, value: object, directory: Path = Path()) -> Any:
    """Build the argument of an API function that a study's key, or a flag, describes.

    Args:
        key: Such as "problem", "starts" or "runs".
        value: A table, a number, a list, or text such as "uniform:-2,2".
        directory: The directory that a tuned file's path is relative to.
    """
    if isinstance(value, bool):
        raise ValueError(f"{key} cannot be true or false")
    if key in _PARTS and isinstance(value, dict):
        value = normalise_keys(value, key)
        _validate_table(key, value, key)
    match key, value:
        case "problem", dict(table):
            return _build_problem(table)
        case "problem", _:
            raise ValueError(f"problem must be a table, such as [problem] a = 0.5; got {value!r}")
        case "method", _:
            return _build_stored_method(value if isinstance(value, dict) else {"name": value})
        case "learner", _:
            table = value if isinstance(value, dict) else {"name": value}
            return build_learner(table, directory)
        case "schedule", {"mu": mu, **others}:
            if others:
                other = next(iter(others))
                raise ValueError(
                    f"mu is the whole schedule, so it cannot go with {other}; remove one"
                )
            return parse_value(mu, "mu")
        case "schedule", _:
            return serialization.build_schedule(value)
        case "precision", dict(table):
            return table
        case "precision", str(text) if "=" in text:
            name, _, half_width = text.rpartition("=")
            return {name.strip(): parse_value(half_width, key)}
        case "bins", str(text):
            pairs = [part.partition("=") for part in text.split(",")]
            if not all(count.strip().isdecimal() for _, _, count in pairs):
                raise ValueError(f"bins must look like a=20,mu=10; got {text!r}")
            return {name: int(count) for name, _, count in pairs}
    return value if key in ("sampling", "bins", "dtype") else parse_value(value, key)


def _build_problem(table: Record) -> Problem | ProblemDistribution:
    name = defaults.GRAPH if "nodes" in table else defaults.PROBLEM
    optimum, explicit = table.pop("known_optimum", None), table.pop("explicit_settings", None)
    if serialization.normalise_name(table.get("samples")) == "population":
        del table["samples"]
    problem = build_object({"name": name} | table, serialization.PROBLEMS, "problem")
    if explicit is not None:
        if not hasattr(problem, "explicit_settings"):
            raise ValueError("explicit_settings is a key of linear models and random graphs only")
        stored = np.ravel(explicit).tolist()
        names = tuple(match_name(name, OVERRIDES, "name in explicit_settings") for name in stored)
        problem = replace_fields(problem, explicit_settings=names)
    if optimum is None:
        return problem
    optimum = arguments.validate_truth(optimum, problem.shape[0])
    return replace_fields(problem, known_optimum=optimum)


def _build_stored_method(table: Record) -> Method:
    """Build a method with its `steering` and `warm_start`, which a result stores inside it."""
    steering, warm_start = table.pop("steering", None), table.pop("warm_start", None)
    table = {"name": defaults.TWO_NODES.method} | table
    method = build_object(table, serialization.METHODS, "method")
    if warm_start is not None:
        method = replace_fields(method, warm_start=_build_warm_start(warm_start))
    if steering is None:
        return method
    steering_table = steering if isinstance(steering, dict) else {"name": steering}
    steering = build_object(steering_table | {"mu": 1}, serialization.STEERINGS, "steering")
    return replace_fields(method, steering=replace_fields(steering, mu=None))


def _build_warm_start(table: object) -> WarmStart:
    if not isinstance(table, dict) or not table.keys() >= {"schedule", "method"}:
        raise ValueError(f"warm_start must be a table with schedule and method; got {table!r:.80}")
    known = "schedule", "method", *NUMERIC_SETTINGS, *STATIC_SETTINGS
    table = {match_name(key, known, "key in warm_start"): value for key, value in table.items()}
    if serialization.USER_FUNCTION in table.values():
        raise ValueError(_USER_CODE_ERROR.format(what="start learner's loss or h", key="schedule"))
    schedule, method = (build_argument(key, table.pop(key)) for key in ("schedule", "method"))
    settings = {key: parse_value(value, key) for key, value in table.items()}
    validators = {"loss": arguments.validate_loss, "acyclicity": arguments.validate_acyclicity}
    for name, validate in validators.items():
        if name in settings:
            settings[name] = validate(settings[name])
    return WarmStart.create(as_schedule(schedule), method, settings)


def _validate_table(key: str, table: Record, argument: str) -> None:
    """Reject misplaced keys and user code. `argument` of `read_study` can supply the latter."""
    if misplaced := table.keys() & {*_KEYS, "format_version"}:
        raise ValueError(f"{min(misplaced)} is inside [{key}]; move it above the first table")
    has_function = serialization.USER_FUNCTION in (table.get("loss"), table.get("acyclicity"))
    has_solver = "custom" in str(table.get("solver"))
    if table.get("name") in ("objective", "optax") or has_function or has_solver:
        raise ValueError(_USER_CODE_ERROR.format(what=key, key=argument))
