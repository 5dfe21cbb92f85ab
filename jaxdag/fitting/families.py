"""Select a node's parents by BIC. Sets of nodes are integer bitsets, which hash cheaply."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool
from scipy.linalg import lapack

from jaxdag.fitting.data import Graph, Matrix

_CACHE_BYTES = 400_000_000
_MIN_DOF_FRACTION = 0.85  # The penalty per edge grows once dof / rows falls below this.


class Family(NamedTuple):
    """One node regressed on a set of parents."""

    parents: int
    residual: float  # The unexplained fraction of the node's variance.
    penalty: float
    cost: float  # The node's term of the free-variance BIC.
    weakest: int  # Bitset of the parent whose removal lowers the cost most; 0 if none does.
    additions: int  # Bitset of the nodes whose addition would lower the cost.
    ranking: list[int]  # The nodes of `additions`, by decreasing gain.


def iterate_bits(nodes: int) -> Iterator[int]:
    """Yield the nodes of a bitset in ascending order."""
    while nodes:
        lowest = nodes & -nodes
        yield lowest.bit_length() - 1
        nodes ^= lowest


def to_bitset(mask: Bool[np.ndarray, " d"]) -> int:
    """Return the bitset of the true entries of `mask`."""
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


class Families:
    """Memoised regressions on a correlation matrix."""

    def __init__(
        self, correlation: Matrix, rows: int, penalty: float, forbidden: Graph, required: Graph
    ) -> None:
        self.correlation, self.rows, self.penalty = correlation, rows, penalty
        self.required = [to_bitset(column) for column in required.T]
        self.allowed = [to_bitset(~column) for column in forbidden.T]
        self.regression_count = 0
        self._caches: list[dict[int, Family]] = [{} for _ in correlation]
        self._capacity = _CACHE_BYTES // (len(correlation) * (400 + 8 * len(correlation)))
        # The penalty per parent grows as the degrees of freedom decrease. With few rows, a
        # constant penalty would select every candidate.
        dof = np.maximum(rows - 2 - np.arange(len(correlation)), 1)
        increments = penalty * np.maximum(_MIN_DOF_FRACTION * rows / dof, 1)
        self.penalties: list[float] = [0.0, *np.cumsum(increments).tolist()]  # By parent count.
        self._thresholds = (-np.expm1(-increments / rows)).tolist()

    def screen_parents(self, order: list[int]) -> list[Family]:
        """Regress each node on the nodes that are significant given all its predecessors.

        This initialisation finds parents whose effects cancel, which forward selection misses.
        """
        factor, _ = lapack.dpotrf(self.correlation[np.ix_(order, order)], lower=1)
        squares = lapack.dtrtri(factor, lower=1)[0] ** 2
        dof = self.rows - 1 - np.arange(len(order))[:, None]
        significant = np.tril(dof * squares > 6 * (squares.cumsum(0) - squares), -1)
        ranks = np.argsort(order)
        return [
            self.regress_node(node, to_bitset(row) & self.allowed[node])
            for node, row in enumerate(significant[np.ix_(ranks, ranks)])
        ]

    def select_parents(self, node: int, parents: int, candidates: int) -> Family:
        """Starting from `parents`, drop and add `candidates` one at a time while the BIC falls."""
        candidates &= self.allowed[node]
        parents = parents & candidates | self.required[node]
        cache = self._caches[node]
        family = cache.get(parents) or self.regress_node(node, parents)
        while family.weakest or family.additions & candidates:
            change = family.weakest or next(1 << i for i in family.ranking if candidates >> i & 1)
            parents ^= change
            changed = cache.get(parents) or self.regress_node(node, parents)
            if not changed.cost < family.cost:  # Rounding errors must not cause a cycle.
                break
            family = changed
        return family

    def regress_node(self, node: int, parents: int) -> Family:
        """Regress `node` on `parents`, and record which single changes would lower its cost."""
        self.regression_count += 1
        index = [*iterate_bits(parents), node]
        count = len(index) - 1
        block = self.correlation.take(index, 0)
        factor, _ = lapack.dpotrf(block.take(index, 1), lower=1)
        inverse, _ = lapack.dtrtri(factor, lower=1)
        residual = factor.item(-1) ** 2

        # An edge lowers the cost if its squared partial correlation exceeds the threshold.
        # Test each non-parent, given the parents.
        squares = inverse.dot(block)
        squares *= squares
        gain = squares[-1] / np.maximum(1 - np.add.reduce(squares[:-1]), 1e-14)
        gain.put(index, 0)
        is_improving = gain > self._thresholds[count]
        ranking = (-gain).argsort()[: np.count_nonzero(is_improving)].tolist()

        # Test each parent, given the other parents.
        inverse *= inverse
        weakest, min_loss = 0, self._thresholds[count - 1]
        losses = (inverse[-1] / np.add.reduce(inverse)).tolist()
        for other, loss in zip(index[:-1], losses, strict=False):
            if loss < min_loss and not self.required[node] >> other & 1:
                weakest, min_loss = 1 << other, loss

        penalty = self.penalties[count]
        cost = self.rows * math.log(residual) + penalty
        family = Family(parents, residual, penalty, cost, weakest, to_bitset(is_improving), ranking)
        cache = self._caches[node]
        if len(cache) > self._capacity:
            cache.clear()
        cache[parents] = family
        return family
