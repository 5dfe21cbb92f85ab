"""Local search over causal orders. Each node takes its parents from the nodes before it."""

import random

import numpy as np

from jaxdag.fitting.data import Graph
from jaxdag.fitting.families import Families, Family, iterate_bits
from jaxdag.fitting.scores import Score

# A move of a node to a new index: the change in score, the index, the node's new family, and the
# other nodes whose families change. It is a plain tuple because the search creates millions.
Changes = tuple[tuple[int, Family], ...]
Move = tuple[float, int, Family, Changes]

_TOLERANCE = 1e-4  # Scores this close are equal up to rounding.
# Limits of `iterate_perturbations`: consecutive attempts without improvement, and regressions.
_FAILURES_PER_NODE, _MAX_FAILURES = 8, 800
_MAX_REGRESSIONS = 100_000  # Dense graphs improve almost indefinitely.
_MAX_INCREASE_EDGES = 5  # `_list_moves` stops once the BIC rises by this many edge penalties.


class LocalSearch:
    """An order, with every node's parents under it. Required edges always point forward."""

    def __init__(self, families: Families, score: Score, order: list[int], seed: int) -> None:
        self.families, self.get_cost, self.rng = families, score.get_cost, random.Random(seed)
        self.current = families.screen_parents(order)
        self.order = order
        self.set_order(order)

    @property
    def score(self) -> float:
        return sum(self.get_cost(node, family) for node, family in enumerate(self.current))

    @property
    def dag(self) -> Graph:
        dag = np.zeros((len(self.order), len(self.order)), bool)
        for node, family in enumerate(self.current):
            dag[list(iterate_bits(family.parents)), node] = True
        return dag

    def set_order(self, order: list[int]) -> int:
        """Adopt `order`, with required parents moved forward. Return the affected nodes."""
        pending, self.order = order[::-1], []
        earlier = affected = 0
        while pending:
            node = pending.pop()
            if missing := self.families.required[node] & ~earlier:
                pending += [node, next(iterate_bits(missing))]
            elif not earlier >> node & 1:
                old = self.current[node]
                new = self.current[node] = self.families.select_parents(node, old.parents, earlier)
                if new.parents != old.parents:
                    affected |= 1 << node | new.parents ^ old.parents
                self.order.append(node)
                earlier |= 1 << node
        return affected

    def reinsert_nodes(self, pending: int | None = None) -> None:
        """Reinsert the `pending` nodes (default: all) and those affected, until none improves."""
        if pending is None:
            pending = (1 << len(self.order)) - 1
        while pending:
            nodes = list(iterate_bits(pending))
            self.rng.shuffle(nodes)
            for node in nodes:
                pending = pending & ~(1 << node) | self._reinsert_node(node)

    def iterate_perturbations(self) -> None:
        """Perturb the order and reinsert nodes, until many consecutive attempts fail to improve."""
        max_failures = min(_FAILURES_PER_NODE * len(self.order), _MAX_FAILURES)
        regression_limit = self.families.regression_count + _MAX_REGRESSIONS
        self.reinsert_nodes(self._exchange_parents())
        best, failures = self.score, 0
        while failures < max_failures and self.families.regression_count < regression_limit:
            saved = list(self.order), list(self.current)
            affected = 0
            for _ in range(self.rng.randint(1, 2)):
                affected |= self.set_order(self._perturb_order())
            self.reinsert_nodes(affected)
            self.reinsert_nodes(self._exchange_parents(since=saved[1]))
            score = self.score
            failures = 0 if score < best - _TOLERANCE else failures + 1
            if score > best + _TOLERANCE:
                self.order, self.current = saved
            best = min(best, score)
        self.reinsert_nodes(self._exchange_parents())

    def _exchange_parents(self, since: list[Family] | None = None) -> int:
        """Reselect each node's parents, excluding one parent at a time. Return the affected nodes.

        A parent can mask a better, correlated one, which no single addition or removal corrects.
        With `since`, only nodes whose parents differ from it are reselected.
        """
        earlier = affected = 0
        for node in self.order:
            old = self.current[node]
            if since is None or since[node].parents != old.parents:
                for parent in iterate_bits(old.parents):
                    new = self.families.select_parents(node, old.parents, earlier & ~(1 << parent))
                    cost = self.get_cost(node, self.current[node])
                    if self.get_cost(node, new) < cost - _TOLERANCE:
                        self.current[node] = new
                        affected |= 1 << node | new.parents | old.parents
            earlier |= 1 << node
        return affected

    def _perturb_order(self) -> list[int]:
        edges = [(i, j) for j in self.order for i in iterate_bits(self.current[j].parents)]
        # Reversing an edge is cheaper to evaluate. Small graphs also use random swaps.
        if edges and self.rng.random() > min(0.5, 4 / len(self.order)):
            return self._reverse_edge(*self.rng.choice(edges))
        order = list(self.order)
        i, j = self.rng.sample(range(len(order)), 2)
        order[i], order[j] = order[j], order[i]
        return order

    def _reverse_edge(self, source: int, target: int) -> list[int]:
        """Return the order with `target` and its ancestors moved directly before `source`."""
        first, last = self.order.index(source), self.order.index(target)
        between = self.order[first + 1 : last + 1]
        ancestors = 1 << target
        for node in reversed(between):
            if ancestors >> node & 1:
                ancestors |= self.current[node].parents
        moved = sorted([source, *between], key=lambda i: i == source or not ancestors >> i & 1)
        return [*self.order[:first], *moved, *self.order[last + 1 :]]

    def _reinsert_node(self, node: int) -> int:
        """Move `node` to its best index. Return the affected nodes if the score decreased."""
        index = self.order.index(node)
        moves: list[Move] = [(0.0, index, self.current[node], ())]
        moves += self._list_moves(node, range(index - 1, -1, -1))
        moves += self._list_moves(node, range(index + 1, len(self.order)))
        # A random choice among tied indices enables new moves for the other nodes.
        min_change = min(move[0] for move in moves)
        ties = [move for move in moves if move[0] < min_change + _TOLERANCE]
        change, new_index, node_family, others = self.rng.choice(ties)
        self.order.insert(new_index, self.order.pop(index))
        affected = 0
        for other, family in (*others, (node, node_family)):
            affected |= 1 << other | family.parents | self.current[other].parents
            self.current[other] = family
        return affected if change < -10 * _TOLERANCE else 0

    def _list_moves(self, node: int, indices: range) -> list[Move]:
        """Return the moves of `node` to `indices`, which are consecutive and start next to it."""
        order, current, get_cost = self.order, self.current, self.get_cost
        select, required = self.families.select_parents, self.families.required
        max_increase = _MAX_INCREASE_EDGES * self.families.penalty
        bit, forward = 1 << node, indices.step > 0
        earlier = sum([1 << other for other in order[: indices.start - indices.step]])
        node_family, change, moves = current[node], 0.0, []
        others: Changes = ()
        for index in indices:
            other = order[index]
            other_bit, other_family = 1 << other, current[other]
            if required[other] & bit or required[node] & other_bit:
                break
            earlier ^= other_bit
            # Passing a node changes a family only if it loses a parent or gains a useful candidate.
            if (node_family.additions if forward else node_family.parents) & other_bit:
                new = select(node, node_family.parents, earlier)
                change += get_cost(node, new) - get_cost(node, node_family)
                node_family = new
            if (other_family.parents if forward else other_family.additions) & bit:
                new = select(other, other_family.parents, earlier ^ (other_bit if forward else bit))
                change += get_cost(other, new) - get_cost(other, other_family)
                others += ((other, new),)
            if change > max_increase:
                break
            moves.append((change, index, node_family, others))
        return moves
