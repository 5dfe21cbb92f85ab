"""Distinct minima, for problems whose optimum is unknown. The lowest found counts as global."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from jaxdag.core.outcome import Outcome
from jaxdag.problems.base import Problem
from jaxdag.problems.graph import GraphProblem
from jaxdag.problems.solution import Solution
from jaxdag.statistics.minima import Minima, group_minima, propagate_upper_bounds

# These runs reach no minimum, but their final g is an upper bound on the global minimum.
_NON_MINIMUM_OUTCOMES = [Outcome.SADDLE, Outcome.DIVERGED, Outcome.UNFINISHED, Outcome.UNRANKED]


def collect_minima(
    solution: Solution, cell: ArrayLike, last_mu: ArrayLike, problem: ArrayLike = 0
) -> Minima:
    """Return a row per run that reached a minimum, with the lowest upper bound of the others."""
    run_count = len(solution.outcome)
    cell, mu, problem = (np.broadcast_to(column, run_count) for column in (cell, last_mu, problem))
    errors = np.asarray(solution.limit_error), np.asarray(solution.value_error)
    at_minimum = solution.outcome == Outcome.GLOBAL
    counts, upper_bound = at_minimum.astype(int), get_upper_bounds(solution)
    table = Minima(cell, mu, solution.limit, solution.value, counts, *errors, problem, upper_bound)
    return propagate_upper_bounds(table.take(at_minimum | (upper_bound < np.inf)))


def get_upper_bounds(solution: Solution) -> np.ndarray:
    """Return `value_upper_bound` for each valid run that reached no minimum, and else infinity."""
    upper_bound = np.asarray(solution.value_upper_bound, float)
    has_bound = np.isin(solution.outcome, _NON_MINIMUM_OUTCOMES) & ~np.isnan(upper_bound)
    return np.where(has_bound, upper_bound, np.inf)


def mark_unranked(solution: Solution) -> Solution:
    """Replace GLOBAL by UNRANKED, for runs of different problems, whose minima do not compare."""
    outcome = np.where(solution.outcome == Outcome.GLOBAL, Outcome.UNRANKED, solution.outcome)
    return dataclasses.replace(solution, outcome=outcome.astype(np.int8))


def attach_minima(
    solution: Solution, problem: Problem, is_shared: bool, last_mu: ArrayLike
) -> Solution:
    """Return `solution` with its minima. `is_shared` is whether all runs had the same problem."""
    if isinstance(problem, GraphProblem):
        return dataclasses.replace(solution, of_one_graph_problem=is_shared)
    if not problem.judge.compares_runs:
        return solution
    return _rank_minima(solution, last_mu) if is_shared else mark_unranked(solution)


def _rank_minima(solution: Solution, last_mu: ArrayLike) -> Solution:
    """Return `solution` with its minima listed, and only the lowest of them GLOBAL."""
    table, row = group_minima(collect_minima(solution, 0, last_mu).select_reached())
    at_minimum = solution.outcome == Outcome.GLOBAL
    outcome, minimum = solution.outcome.copy(), np.full(len(at_minimum), -1)
    outcome[at_minimum] = np.where(table.is_global[row], Outcome.GLOBAL, Outcome.SPURIOUS)
    minimum[at_minimum] = row
    return dataclasses.replace(solution, outcome=outcome, ranking=(table, minimum))
