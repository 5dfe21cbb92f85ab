"""The history of the execution plans (block and chunk sizes) of a sweep.

Blocks of another width may round differently, which changes the result of a chaotic method. So
`replay` needs the plan that a run had, and an extended sweep may have had several.
"""

from typing import Any

import numpy as np

from jaxdag.engine.plan import Plan
from jaxdag.storage import schema

PlanHistory = list[dict[str, Any]]
"""JSON data. An entry has the `plans` of the sweep's parts and, unless it is the last, the `runs`
completed at its end, for each range of cells that begins at an index in `cells`."""


def extend_history(history: PlanHistory, plans: list[Plan], run_counts: np.ndarray) -> PlanHistory:
    """Return `history` for a sweep that resumes with `plans` from `run_counts` in each cell."""
    fields = [_serialize_plan(plan) for plan in plans]
    if not history or not run_counts.any():
        return [{"plans": fields}]
    if history[-1]["plans"] == fields:
        return history
    cells = np.flatnonzero(np.diff(run_counts, prepend=-1))
    closed_entry = history[-1] | {"cells": cells.tolist(), "runs": run_counts[cells].tolist()}
    return [*history[:-1], closed_entry, {"plans": fields}]


def find_run_plan(history: PlanHistory, part: int, cell: int, run: int, default: Plan) -> Plan:
    """Return the plan that a run had, or `default` if the result stores no applicable plan."""
    for entry in history:
        if "runs" in entry:
            index = np.searchsorted(entry["cells"], cell, side="right") - 1
            if run >= entry["runs"][index]:
                continue
        saved = entry["plans"][part]
        if saved["on_cpu"] != _serialize_plan(default)["on_cpu"]:
            return default
        return default._replace(**schema.to_fields(Plan, saved | {"on_cpu": default.backend}))
    return default


def _serialize_plan(plan: Plan) -> dict[str, object]:
    """Return `plan` as JSON data. The back end is stored as the boolean `on_cpu`."""
    table = schema.to_table(plan) | {"on_cpu": plan.backend.PLATFORM == "cpu"}
    return {key: np.asarray(value).item() for key, value in table.items()}
