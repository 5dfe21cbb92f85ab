"""Convert the `forbidden`, `required` and `tiers` arguments to boolean edge masks."""

import fnmatch
from collections.abc import Hashable, Iterable, Set, Sized
from graphlib import CycleError, TopologicalSorter

import numpy as np
import pandas as pd

from jaxdag.fitting.data import Graph

Edges = Iterable[tuple[Hashable, Hashable]]
Tiers = Iterable[Iterable[Hashable] | Hashable]


def build_edge_masks(
    names: pd.Index, forbidden: Edges, required: Edges, tiers: Tiers = ()
) -> tuple[Graph, Graph]:
    """Return the masks of forbidden and required edges. Raise if they are inconsistent."""
    columns = ColumnResolver(names)
    labels = columns.labels
    is_forbidden, is_required = np.zeros((2, len(labels), len(labels)), bool)
    for source, target in _validate_pairs(forbidden, "forbidden"):
        prefix = f"The forbidden edge {source!r} -> {target!r}"
        sources, targets = columns.find_all(source, prefix), columns.find_all(target, prefix)
        is_forbidden[np.ix_(sources, targets)] = True
    np.fill_diagonal(is_forbidden, False)
    for source, target in _validate_pairs(required, "required"):
        prefix = f"The required edge {source!r} -> {target!r}"
        is_required[columns.get_index(source, prefix), columns.get_index(target, prefix)] = True

    rank = _assign_tiers(columns, tiers)
    is_backward = rank[:, None] > rank
    exclusions = {"forbidden": is_forbidden, "against the order of the tiers": is_backward}
    for reason, is_excluded in exclusions.items():
        if (is_excluded & is_required).any():
            i, j = np.argwhere(is_excluded & is_required)[0]
            edge = f"{labels[i]!r} -> {labels[j]!r}"
            raise ValueError(f"The edge {edge} is both required and {reason}. Remove one.")
    try:
        TopologicalSorter({j: np.flatnonzero(c) for j, c in enumerate(is_required.T)}).prepare()
    except CycleError as error:
        cycle = " -> ".join(repr(labels[node]) for node in error.args[1])
        raise ValueError(f"The required edges form a cycle: {cycle}. Remove one.") from None
    return is_forbidden | is_backward, is_required


class ColumnResolver:
    """Resolves names and glob patterns to column indices. A name takes priority over a pattern."""

    def __init__(self, names: pd.Index) -> None:
        self.labels = names.tolist()
        self._indices = {name: i for i, name in enumerate(self.labels)}
        self._hint = f"The columns begin {self.labels[:10]}."

    def is_name(self, key: object) -> bool:
        return isinstance(key, Hashable) and key in self._indices

    def get_index(self, key: object, prefix: str) -> int:
        """Return the index of the column `key`. `prefix` prefixes the error message."""
        if not self.is_name(key):
            raise ValueError(f"{prefix} names {key!r}, which is not a column. {self._hint}")
        return self._indices[key]

    def find_all(self, key: object, prefix: str) -> list[int]:
        """Return the index of the column `key`, or else the indices that match it as a pattern."""
        if self.is_name(key) or not is_pattern(key):
            return [self.get_index(key, prefix)]
        texts = enumerate(map(str, self.labels))
        if indices := [i for i, text in texts if fnmatch.fnmatchcase(text, str(key))]:
            return indices
        raise ValueError(f"{prefix} has the pattern {key!r}, which matches no column. {self._hint}")


def is_pattern(key: object) -> bool:
    return isinstance(key, str) and any(wildcard in key for wildcard in "*?[")


def _validate_pairs(edges: Edges, parameter: str) -> Edges:
    for edge in edges:
        # A set is unordered, so the edge's direction would be arbitrary.
        if isinstance(edge, str | Set) or not isinstance(edge, Sized) or len(edge) != 2:
            raise ValueError(f"{parameter} must be a list of (source, target) pairs; got {edge!r}.")
        yield edge


def _assign_tiers(columns: ColumnResolver, tiers: Tiers) -> np.ndarray:
    """Return each column's tier, or NaN. A name overrides a pattern, which overrides "*"."""
    if isinstance(tiers, str | set | frozenset | dict) or not isinstance(tiers, Iterable):
        raise ValueError(
            f"Give tiers as a list from the earliest to the latest, such as [['age'], ['*']], not "
            f"{tiers!r:.80}."
        )
    matches: dict[int, dict[int, set[int]]] = {}  # Matching tiers, by column and priority.
    for tier, keys in enumerate(tiers):
        is_single = isinstance(keys, str) or columns.is_name(keys)
        group = keys if isinstance(keys, Iterable) and not is_single else [keys]
        for key in group:
            priority = 2 if columns.is_name(key) else int(key != "*")
            for column in columns.find_all(key, f"Tier {tier + 1}"):
                matches.setdefault(column, {}).setdefault(priority, set()).add(tier)

    rank = np.full(len(columns.labels), np.nan)
    for column, by_priority in matches.items():
        rank[column], *conflicts = sorted(by_priority[max(by_priority)])
        if conflicts:
            raise ValueError(
                f"Column {columns.labels[column]!r} is in tiers {rank[column] + 1:.0f} and "
                f"{conflicts[0] + 1}. Name it in just one."
            )
    return rank
