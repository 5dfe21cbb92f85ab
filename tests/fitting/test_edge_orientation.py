import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxdag import graphs
from jaxdag.fitting.edge_orientation import find_equivalence_class


def find_colliders(dag):
    return {
        (i, k, j)
        for i, j in itertools.combinations(range(len(dag)), 2)
        for k in np.flatnonzero(dag[i] & dag[j])
        if not dag[i, j] and not dag[j, i]
    }


@settings(max_examples=150)
@given(st.integers(0, 9999), st.sampled_from([0, 0.3]))
def test_the_class_is_the_union_of_all_equivalent_dags(seed, known_fraction):
    rng = np.random.default_rng(seed)
    dag = graphs.erdos_renyi(5, rng.uniform(0.6, 1.9), rng) != 0
    known = dag & (rng.random(dag.shape) < known_fraction)
    union, expected = np.zeros_like(dag), find_colliders(dag)
    for ranks in itertools.permutations(range(5)):
        other = (dag | dag.T) & np.less.outer(ranks, ranks)
        if other[known].all() and find_colliders(other) == expected:
            union |= other
    np.testing.assert_array_equal(find_equivalence_class(dag, known), union)
