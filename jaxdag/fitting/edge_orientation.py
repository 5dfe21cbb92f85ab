"""Find the edges of a DAG whose direction the data do not determine."""

import numpy as np

from jaxdag.fitting.data import Graph
from jaxdag.fitting.families import Families, iterate_bits, to_bitset
from jaxdag.fitting.scores import Score

# A reversal is rejected if it increases the BIC by this much: odds of about 50 to 1.
_MAX_BIC_INCREASE = 8.0


def find_equivalence_class(dag: Graph, known: Graph) -> Graph:
    """Return `dag` with each edge set both ways unless all Markov-equivalent DAGs agree on it.

    Only DAGs that preserve the direction of the `known` edges are considered. Colliders orient the
    first edges, and Meek's four rules the rest.
    """
    adjacent = dag | dag.T
    nonadjacent = ~adjacent & ~np.eye(len(dag), dtype=bool)
    oriented = dag & (known | (nonadjacent.astype(np.float32) @ dag > 0))

    def is_implied(i: int, j: int) -> bool:
        if (oriented[:, i] & nonadjacent[j]).any() or (oriented[i] & oriented[:, j]).any():
            return True
        undirected = adjacent[i] & ~oriented[i] & ~oriented[:, i]
        into = adjacent[i] & oriented[:, j]
        return bool(
            nonadjacent[np.ix_(undirected & into, undirected & into)].any()
            or oriented[np.ix_(undirected & nonadjacent[j], into)].any()
        )

    while implied := [(i, j) for i, j in np.argwhere(dag & ~oriented) if is_implied(i, j)]:
        oriented[*np.transpose(implied)] = True
    return dag | (dag & ~oriented).T


def mark_reversible_edges(dag: Graph, families: Families, score: Score) -> Graph:
    """Return `dag` with each edge set both ways if an equivalent DAG of similar BIC reverses it.

    Equal noise variances identify every direction asymptotically, but a weak edge needs many rows.
    """
    adjacency, get_cost = dag.copy(), score.get_cost
    initial = [families.regress_node(j, to_bitset(parents)) for j, parents in enumerate(dag.T)]
    pending = [(0.0, initial)]
    while pending:
        increase, current = pending.pop()
        for j, child in enumerate(current):
            for i in iterate_bits(child.parents & ~families.required[j]):
                common_parents = current[i].parents
                is_covered = child.parents == common_parents | 1 << i
                is_marked = adjacency[i, j] and adjacency[j, i]
                if not is_covered or not families.allowed[i] >> j & 1 or is_marked:
                    continue
                flipped = list(current)
                flipped[i] = families.regress_node(i, common_parents | 1 << j)
                flipped[j] = families.regress_node(j, common_parents)
                change = sum(get_cost(k, flipped[k]) - get_cost(k, current[k]) for k in (i, j))
                if (total := increase + change) < _MAX_BIC_INCREASE:
                    adjacency[j, i] = True
                    pending.append((total, flipped))
    return adjacency
