"""The comparison of two sweeps' identities, which must be equal for one to resume the other."""

import hashlib
import itertools
import json
import math
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxdag.engine.job import Job
from jaxdag.methods.descent import MAX_STEPS
from jaxdag.storage.serialization import serialize_value
from jaxdag.tracing.traced_function import compute_fingerprint

_RTOL = 1e-12  # a computed schedule or covariance may differ by this between machines
# A function's code is compared instead of its name, and a setting's value instead of its origin.
# Node names affect no run, and files before format 3 lack them.
_IGNORED_PATHS = {"problem.fit", "problem.penalty", "problem.explicit_settings", "problem.names"}
_MAX_VALUE_LENGTH = 100  # characters of one value in a message


def compute_fingerprints(template: Job) -> dict[str, str]:
    """Return a hash of the user's code in each part, including the constants that it reads."""
    parts = {"problem": template.problem, "starts": template.starts, "method": template.method}
    digests = {f"the {name}": compute_fingerprint(part) for name, part in parts.items()}
    digests["the schedule"] = compute_fingerprint(template.schedule)
    # A specification stores only a solver's name, not its settings.
    solver = getattr(template.method, "solver", None)
    if solver is not None and serialize_value(solver).startswith("custom"):
        settings = [leaf for leaf in jax.tree.leaves(solver) if eqx.is_array_like(leaf)]
        text = repr([np.asarray(leaf).tolist() for leaf in settings])
        digests["the solver"] = hashlib.sha256(text.encode()).hexdigest()
    return {name: digest for name, digest in digests.items() if digest is not None}


def find_differences(saved: Any, requested: Any, path: str = "") -> Iterator[str]:
    """Yield a message for each path at which the JSON data `saved` and `requested` differ."""
    if path in _IGNORED_PATHS:
        return
    if path.startswith("code."):
        if saved != requested:
            yield f"the code of {path[5:]} or a number in it has changed, or JAX's version has"
    elif _are_both(saved, requested, dict) and saved.get("name") == requested.get("name"):
        saved, requested = _with_step_limit(saved), _with_step_limit(requested)
        for key in saved | requested:
            key_path = f"{path}.{key}".lstrip(".")
            yield from find_differences(saved.get(key), requested.get(key), key_path)
    elif _are_both(saved, requested, list) and len(saved) == len(requested):
        for index, pair in enumerate(zip(saved, requested, strict=True)):
            yield from find_differences(*pair, f"{path}[{index}]")
    elif not _are_equal(saved, requested):
        saved_text, requested_text = _format_difference(saved, requested)
        yield f"{path} is {saved_text} in the file and {requested_text} now"


def _with_step_limit(table: dict[str, Any]) -> dict[str, Any]:
    """Make `max_steps` explicit. With `steps` or `tol`, omitting it is the same as `MAX_STEPS`."""
    return {"max_steps": MAX_STEPS} | table if table.keys() & {"steps", "tol"} else table


def _are_equal(saved: Any, requested: Any) -> bool:
    is_close = _are_both(saved, requested, float) and math.isclose(saved, requested, rel_tol=_RTOL)
    return is_close or saved == requested or json.dumps(saved) == json.dumps(requested)


def _are_both(saved: Any, requested: Any, cls: type) -> bool:
    return isinstance(saved, cls) and isinstance(requested, cls)


def _format_difference(saved: Any, requested: Any) -> list[str]:
    """Return two different texts of bounded length for two different values."""
    texts = [_format_value(saved), _format_value(requested)]
    if texts[0] == texts[1]:  # Only the full values differ.
        texts = [json.dumps(saved), json.dumps(requested)]
    matches = [first == second for first, second in itertools.zip_longest(*texts)]
    start = max(0, matches.index(False) - _MAX_VALUE_LENGTH // 2)
    stop = start + _MAX_VALUE_LENGTH
    return ["..." * (start > 0) + text[start:stop] + "..." * (len(text) > stop) for text in texts]


def _has_name(value: Any) -> bool:
    return isinstance(value, dict) and "name" in value


def _format_value(value: Any) -> str:
    if _has_name(value):
        return str(value["name"])
    if isinstance(value, list) and value and all(map(_has_name, value)):
        return f"[{', '.join(map(_format_value, value))}]"
    if isinstance(value, list) and len(value) > 4:
        return f"a list of {len(value)}"
    return "not set" if value is None else json.dumps(value)
