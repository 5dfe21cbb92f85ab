"""Classifiers that assign an `Outcome` to the last point of a run. `Problem.judge` selects one."""

from typing import Any, Protocol

import jax.numpy as jnp
from jax import Array

from jaxdag.core.outcome import Outcome
from jaxdag.core.tree_linalg import Point, get_dtype


class HasDistance(Protocol):
    def distance(self, point: Point) -> Array: ...


class _HasOutcome(HasDistance, Protocol):
    def outcome(self, mu: Array, point: Point) -> Array: ...


class OutcomeClassifier[P: HasDistance = Any]:
    """Classifies the limit of the flow from a run's last point, for problems of type `P`."""

    follows_flow = True
    """If False, the last point itself is classified, and no Hessian is formed for it."""
    compares_runs = False
    """Whether the minima of all runs are grouped, and only the lowest is GLOBAL."""

    def outcome(self, stage: tuple[P, Array], point: Point, at_minimum: bool) -> Array:
        """Return the `Outcome` of a valid run. `at_minimum` is whether a flow ended at `point`."""
        raise NotImplementedError

    def distance(self, problem: P, point: Point) -> Array:
        """Return the distance from `point` to the optimum."""
        return problem.distance(point)


class Unranked(OutcomeClassifier):
    """For a problem whose optimum is unknown, and whose runs are measured by their metrics."""

    follows_flow = False

    def outcome(self, stage: object, point: Point, at_minimum: bool) -> Array:
        return jnp.asarray(Outcome.UNRANKED.value)

    def distance(self, problem: object, point: Point) -> Array:
        return jnp.full((), jnp.nan, get_dtype(point))


class KnownBasins(OutcomeClassifier[_HasOutcome]):
    """For a problem with a method `outcome(mu, point)` that distinguishes its minima."""

    def outcome(self, stage: tuple[_HasOutcome, Array], point: Point, at_minimum: bool) -> Array:
        problem, mu = stage
        return problem.outcome(mu, point)


class LowestMinimum(OutcomeClassifier):
    """For a problem whose optimum is unknown."""

    compares_runs = True

    def outcome(self, stage: object, point: Point, at_minimum: bool) -> Array:
        return jnp.asarray(Outcome.GLOBAL.value)  # the only minimum that this run found
