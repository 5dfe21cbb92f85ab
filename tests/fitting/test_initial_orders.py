import numpy as np

from jaxdag import graphs
from jaxdag.fitting import initial_orders

WEIGHTS = graphs.erdos_renyi(8, 1.5, 0)
MIXING = np.linalg.inv(np.eye(8) - WEIGHTS)
COVARIANCE = MIXING.T @ MIXING


def test_the_greedy_order_puts_causes_first():
    order = initial_orders.order_sources_first(COVARIANCE)
    assert sorted(order) == list(range(8))
    assert not np.tril(WEIGHTS[np.ix_(order, order)]).any()


def test_a_collider_goes_last():
    correlation = np.array([[1, 0.6, 0.6], [0.6, 1, 0], [0.6, 0, 1]])
    assert initial_orders.order_sinks_last(correlation, 1000, 10)[-1] == 0
