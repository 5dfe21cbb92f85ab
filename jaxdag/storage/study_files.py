"""The files that a TOML study refers to."""

import tomllib
from collections.abc import Iterator
from pathlib import Path

from jaxdag.storage.tuned import get_learner_path


def list_learner_files(study: Path) -> list[Path]:
    """Return the tuned files that `study` may read. `read_study` reports invalid TOML."""
    if study.suffix.lower() in (".nc", ".json"):  # A result holds the learners themselves.
        return []
    try:
        table = tomllib.loads(study.read_text(encoding="utf-8-sig"))
    except OSError, ValueError:
        return []
    return [study.parent / path for path in map(get_learner_path, _iterate_leaves(table)) if path]


def _iterate_leaves(value: object) -> Iterator[object]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_leaves(item)
    else:
        yield value
