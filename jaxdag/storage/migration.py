"""Upgrades what files of earlier format versions store, so that it describes the same runs."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxdag.core.outcome import Outcome
from jaxdag.methods.default_method import MAX_FLOW_NODES
from jaxdag.problems.sem.model import order_settings
from jaxdag.statistics.accumulator import SUM_NAMES, SweepAccumulator
from jaxdag.statistics.example_runs import ExampleRuns
from jaxdag.statistics.moments import EMPTY_MOMENTS, Moments
from jaxdag.storage import schema
from jaxdag.storage.identity import find_differences
from jaxdag.storage.serialization import METHODS, Record, normalise_name

FORMAT_VERSION = 3
"""The version of study files, sweep results, basin maps and tuned files."""


def read_version(
    table: Mapping[str, object],
    source: object,
    key: str = "format_version",
    newest: int = FORMAT_VERSION,
) -> int:
    """Return the version at `key`, or `newest` if there is none. `source` names the file."""
    version = table.get(key, newest)
    if isinstance(version, np.ndarray | np.generic) and version.size == 1:
        version = version.item()
    if isinstance(version, bool) or not isinstance(version, int | float) or version % 1:
        raise ValueError(
            f"{source}: {key} must be an integer, such as {newest}; got {version!r:.80}"
        )
    if not 1 <= version <= newest:
        raise ValueError(
            f"{source} has format version {version}, and this jaxdag reads versions 1 to {newest}; "
            "upgrade jaxdag"
        )
    return int(version)


def upgrade_checkpoint(arrays: Record) -> Record:
    """Add to a checkpoint's arrays, by key, what earlier formats did not store."""
    cell_count, _, outcome_count, sum_count = arrays["sums"].shape
    # Format 1 had no outcome UNRANKED, and formats 1 and 2 did not count rescaled starts.
    sums = np.pad(arrays["sums"], [(0, 0), (0, 0), (0, len(Outcome) - outcome_count), (0, 0)])
    sums = np.pad(sums, [*[(0, 0)] * 3, (0, len(SUM_NAMES) - sum_count)], constant_values=np.nan)
    if minima := arrays.get("minima"):
        arrays = arrays | {"minima": {"rival": np.full(len(minima["runs"]), np.inf)} | minima}
    return {"kept": schema.to_table(ExampleRuns.empty(cell_count, 0))} | arrays | {"sums": sums}


def upgrade_specification(saved: Record, version: int) -> Record:
    """Apply each migration step from `version` to `FORMAT_VERSION`.

    Args:
        saved: A result's specification, a checkpoint's identity, a study or a tuned file. Any of
            the keys "problem", "schedule", "method", "learner" and "contenders" may be absent,
            and the values are not validated yet.
        version: The format version of its file.
    """
    for upgrade in (_upgrade_1_to_2, _upgrade_2_to_3)[version - 1 :]:
        saved = upgrade(saved)
    return saved


def _upgrade_1_to_2(saved: Record) -> Record:
    """Algorithm 4 of format 1 ignored the problem's units."""
    schedule = saved.get("schedule")
    is_algorithm4 = isinstance(schedule, dict) and schedule.get("name") == "algorithm4"
    if is_algorithm4 and isinstance(saved.get("problem"), dict) and "units" in saved["problem"]:
        return saved | {"schedule": saved["schedule"] | {"absolute": True}}
    return saved


def _upgrade_2_to_3(saved: Record) -> Record:
    """Make explicit each default of format 2 that has changed."""
    saved = _start_golem_from_zero(_unmark_overridden_settings(saved))
    if isinstance(contenders := saved.get("contenders"), list):
        saved = saved | {"contenders": list(map(_start_golem_from_zero, contenders))}
    return _add_default(saved, "problem", "scale_free", hubs="parents")


def _unmark_overridden_settings(saved: Record) -> Record:
    """In format 2, a learner or a contender replaced the problem's settings.

    With a study's [learner], `s` was the only one that [problem] could set.
    """
    if not isinstance(problem := saved.get("problem"), dict):
        return saved
    keys = set(map(normalise_name, problem))
    if not keys & {"nodes", "covariance"}:
        return saved
    explicit = keys - {"s"} if "learner" in saved else set()
    return saved | {"problem": problem | {"explicit_settings": list(order_settings(explicit))}}


def _start_golem_from_zero(saved: Record) -> Record:
    """In format 2, GOLEM-NV started from the empty graph. `saved` is a study or a contender."""
    if not isinstance(saved, dict):
        return saved
    keys = {normalise_name(key): key for key in saved}
    if "starts" in keys:
        return saved
    return _add_default(saved, keys.get("learner", "learner"), "golem", start=0)


def _add_default(saved: Record, key: str, name: str, **defaults: object) -> Record:
    """Add the absent `defaults` to the table at `key`, if its "name" is `name`."""
    if not isinstance(table := saved.get(key), dict):
        return saved
    explicit = {normalise_name(setting): value for setting, value in table.items()}
    if normalise_name(explicit.get("name")) != name:
        return saved
    return saved | {key: table | {k: value for k, value in defaults.items() if k not in explicit}}


def get_max_flow_nodes(version: int) -> int:
    """Return the maximum node count at which a study of format `version` defaults to the flow."""
    return 32 if version < 3 else MAX_FLOW_NODES


def upgrade_identity(saved: Record, version: int, requested: Record, path: Path) -> Record:
    """Upgrade a checkpoint's identity, or raise a ValueError if it cannot be extended.

    Args:
        saved: The identity in the file.
        version: The format version of the file.
        requested: The identity of the sweep that would extend it.
        path: The file, for messages.
    """
    saved = upgrade_specification(saved, version)
    if version > 1:
        return saved
    if reason := _get_incompatibility(saved, requested):
        raise ValueError(f"{path} has format 1 and still opens, but cannot be extended: {reason}")
    # The problem and the method are built in, so their specifications identify them completely.
    return saved | {"code": requested["code"]}


def upgrade_accumulator(accumulator: SweepAccumulator, version: int, identity: Record) -> None:
    """Remove the TPR of 0 and the varsortability of 1/2 that format 2 gave a truth with no edge.

    Only moments are stored, so this applies to the groups of runs in which no truth had an edge.
    In those, the TPR is always 0, the varsortability always 1/2, and every edge counts in the SHD.
    """
    names = (identity.get("metrics") or "").split(", ")
    if version > 2 or "varsortability" not in names:
        return
    indices = [names.index(name) for name in ("tpr", "varsortability", "shd", "edges")]
    moments = accumulator.moments
    tpr, varsortability, shd, edges = (Moments.from_array(moments[:, :, i]) for i in indices)
    is_tied = (varsortability.minimum == 0.5) & (varsortability.maximum == 0.5)
    has_no_edge = (tpr.runs == 0) | (is_tied & (tpr.maximum == 0) & (shd.total == edges.total))
    for index in indices[:2]:
        moments[has_no_edge, index] = EMPTY_MOMENTS
        accumulator.example_runs.worst_runs[has_no_edge.all(axis=1), index] = np.inf
        if accumulator.pairs is not None:
            accumulator.pairs.moments[has_no_edge, index] = EMPTY_MOMENTS


def _get_incompatibility(saved: Record, requested: Record) -> str | None:
    """Return why a checkpoint of format 1 cannot be extended, or None."""
    if saved["problem"]["name"] != "bivariate":
        return "its runs were classified by another rule, so new counts cannot be added to them"
    if saved["code"] or saved["method"]["name"] not in METHODS:
        return (
            "its method is your own code, which that format cannot show to be unchanged, and "
            "optimisers with noise now draw it anew for each run"
        )
    differences = find_differences(saved["schedule"], requested["schedule"])
    if "units" in saved["problem"] and any(differences):
        return (
            "its schedule is not this one (Algorithms 3 and 4 now follow the problem's units). "
            "To extend it with its stored schedule, pass the file as the study"
        )
    return None
