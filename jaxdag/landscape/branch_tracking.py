"""The discovery of branches of minima over a grid of mu, and the homotopy's path along them."""

import dataclasses

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxdag.core.outcome import FAILURES, Outcome
from jaxdag.engine.cancellation import raise_if_cancelled
from jaxdag.engine.devices import Workers
from jaxdag.engine.solve import solve
from jaxdag.landscape import path_following
from jaxdag.landscape.path_following import Minimum
from jaxdag.methods.flow import GradientFlow
from jaxdag.problems import ranking
from jaxdag.problems.base import Problem
from jaxdag.problems.solution import Solution
from jaxdag.tracing import compilation

MAX_BRANCHES = 2000
NO_MINIMUM, FLAT = -1, -2
"""Sentinel branch indices: the run failed or is on a saddle, or its Hessian is singular."""

_DEFAULT_STEPS, _MAX_STEPS = 2000, 100_000  # step limits of a flow
_MAX_SLOW_FRACTION = 0.1  # with more slow starts than this, test whether g is smooth
_ERROR_FACTOR = 30  # two points within this multiple of their errors are one minimum
_MIN_HALF_WIDTH = 1e-8  # relative to mu: a branch must extend this far to either side
_RESTART_OFFSET = 1e-4  # relative to mu: the next flow runs this far below a branch's end
_PERTURBATION_SIZE = 1e-7  # relative to the problem's length
_DIRECTION_COUNT = 8  # of perturbations, each applied with both signs

_track_branch = compilation.jit(path_following.track_branch)
_inspect_minimum = compilation.jit(path_following.inspect_minimum)

Point = Float[np.ndarray | jax.Array, "..."]
Points = Float[np.ndarray, "runs ..."]


@dataclasses.dataclass(eq=False)
class Branch:
    minima: dict[int, Minimum] = dataclasses.field(default_factory=dict)
    """By the index of mu."""
    appears: float = np.nan
    """The largest mu of the branch, or NaN if it reaches the first of the grid."""
    vanishes: float = np.nan
    first: Minimum | None = None
    """The minimum at mu = `appears`."""
    last: Minimum | None = None


class BranchTracker:
    """The branches of a traced problem over a decreasing grid of mu."""

    def __init__(self, problem: Problem, mus: Float[np.ndarray, " mu"], workers: Workers) -> None:
        self.problem, self.mus, self.workers = problem, mus, workers
        self.branches: list[Branch] = []
        self.value_upper_bounds = np.full(len(mus), np.inf)
        """For each of `mus`, a value that g fell below in a run that reached no minimum."""

    def solve_flow(
        self, starts: Points, mus: Float[np.ndarray, " runs"], max_steps: int = _MAX_STEPS
    ) -> Solution:
        """Run the gradient flow from each start to its limit at its own mu."""
        device, threads = self.workers.devices[0], self.workers.threads
        method = GradientFlow(max_steps=max_steps)  # type: ignore[arg-type]
        return solve(self.problem, mus[:, None], starts, method, device=device, threads=threads)

    def _solve_limits(self, starts: Points, mu: float) -> Solution:
        """Solve the flows at `mu`. At a kink all would reach the step limit, so test one first."""
        mus = np.full(len(starts), mu)
        solution = self.solve_flow(starts, mus, _DEFAULT_STEPS)
        is_slow = solution.steps >= _DEFAULT_STEPS
        needs_test = is_slow.mean() > _MAX_SLOW_FRACTION
        if needs_test and self.solve_flow(starts[is_slow][:1], mus[:1]).steps >= _MAX_STEPS:
            raise ValueError(
                f"at mu = {mu:g} a flow did not converge in {_MAX_STEPS:,} steps, as happens at a "
                "kink. continuation needs a smooth function, so write abs(x) as sqrt(x**2 + 1e-6)"
            )
        return self.solve_flow(starts, mus) if is_slow.any() else solution

    def find_branches(self, starts: Points, mu: float) -> Int[np.ndarray, " runs"]:
        """Return the index of the branch that each start flows to, and track new branches."""
        solution = self._solve_limits(starts, mu)
        if self.problem.judge.compares_runs:
            upper_bound = ranking.get_upper_bounds(solution).min()
            np.minimum.at(self.value_upper_bounds, self.mus == mu, upper_bound)
        is_minimum = ~np.isin(solution.outcome, [*FAILURES, Outcome.SADDLE])
        return self.workers.call(lambda: self._assign_branches(solution.limit, is_minimum, mu))

    def classify_minima(self, points: Points, mu_indices: Int[np.ndarray, " runs"]) -> Solution:
        """Rank minima against each other, and against the earlier runs that reached none."""
        solution = self.solve_flow(points, self.mus[mu_indices])
        if not self.problem.judge.compares_runs:
            return solution
        is_higher = solution.value - solution.value_error > self.value_upper_bounds[mu_indices]
        is_demoted = is_higher & (solution.outcome == Outcome.GLOBAL)
        outcome = np.where(is_demoted, Outcome.SPURIOUS, solution.outcome)
        return dataclasses.replace(solution, outcome=outcome)

    def _assign_branches(self, points: Points, is_minimum: np.ndarray, mu: float) -> np.ndarray:
        indices, remaining = np.full(len(points), NO_MINIMUM), np.flatnonzero(is_minimum)
        while len(remaining):
            minimum = self._inspect_point(points[remaining[0]], mu)
            is_close = _is_near(points[remaining], minimum.point, minimum.point_error)
            is_close[0] = True  # even if its error is NaN
            indices[remaining[is_close]] = self._register_branch(minimum, mu)
            remaining = remaining[~is_close]
        return indices

    def _inspect_point(self, point: Point, mu: float) -> Minimum:
        raise_if_cancelled()
        return jax.device_get(_inspect_minimum(self.problem, point, np.float64(mu)))

    def _track_point(self, point: Point, mu: float, target: float) -> tuple[np.ndarray, float]:
        end, reached = _track_branch(self.problem, point, np.float64(mu), np.float64(target))
        return np.asarray(end), float(reached)

    def _register_branch(self, minimum: Minimum, mu: float) -> int:
        """Return the index of the branch through `minimum`, adding it if it is new, or `FLAT`."""
        # Exactly at a bifurcation the Hessian is singular, and rounding scatters the end points.
        neighbours = mu * (1 - _MIN_HALF_WIDTH), mu * (1 + _MIN_HALF_WIDTH)
        reached = tuple(self._track_point(minimum.point, mu, target)[1] for target in neighbours)
        if not minimum.is_positive_definite or reached != neighbours:
            return FLAT
        branch, indices = Branch(), np.arange(len(self.mus))
        for target_indices in (indices[self.mus <= mu], indices[self.mus > mu][::-1]):
            point, end_mu = np.asarray(minimum.point), mu
            for index in target_indices.tolist():
                point, end_mu = self._track_point(point, end_mu, self.mus[index])
                end = self._inspect_point(point, end_mu)
                if end_mu > self.mus[index]:
                    branch.vanishes, branch.last = end_mu, end
                    break
                if end_mu < self.mus[index]:
                    branch.appears, branch.first = end_mu, end
                    break
                # Branches of minima never intersect, so the first point identifies the branch.
                if not branch.minima and (known := self._find_known_branch(end, index)) is not None:
                    return known
                branch.minima[index] = end
        if len(self.branches) == MAX_BRANCHES:
            raise ValueError(
                f"there are over {MAX_BRANCHES} branches; use fewer starts or a smaller problem"
            )
        self.branches.append(branch)
        return len(self.branches) - 1

    def _find_known_branch(self, minimum: Minimum, index: int) -> int | None:
        for branch_index, branch in enumerate(self.branches):
            if (other := branch.minima.get(index)) is not None:
                error = minimum.point_error + other.point_error
                if _is_near(other.point[None], minimum.point, error)[0]:
                    return branch_index
        return None

    def find_lowest_branches(self) -> list[int]:
        """Return the branches with the lowest value at the first mu: several in case of a tie."""
        minima = {n: b.minima[0] for n, b in enumerate(self.branches) if 0 in b.minima}
        bound = np.min([m.value + m.value_error for m in minima.values()], initial=np.inf)
        return [n for n, m in minima.items() if m.value - m.value_error <= bound]


def trace_homotopy(initial: list[int], tracker: BranchTracker) -> dict[int, float]:
    """Return the mu at which the homotopy joins each branch that it reaches from `initial`.

    Where its branch vanishes, it continues with a flow at a slightly smaller mu. That flow starts
    from perturbed copies of the point, as a symmetry may leave the point itself on a saddle. All
    the branches that the copies reach are included.
    """
    joined, pending = dict.fromkeys(initial, float(tracker.mus[0])), list(initial)
    while pending:
        branch = tracker.branches[pending.pop()]
        if (last := branch.last) is None:
            continue
        mu = max(branch.vanishes * (1 - _RESTART_OFFSET), tracker.mus[-1])
        directions = np.random.default_rng(0).normal(size=(_DIRECTION_COUNT, *last.point.shape))
        size = _PERTURBATION_SIZE * np.asarray(last.length)
        offsets = size * np.concatenate([directions, -directions])
        reached = tracker.find_branches(np.asarray(last.point) + offsets, mu)
        for branch_index in np.unique(reached[reached >= 0]).tolist():
            if branch_index not in joined:
                pending.append(branch_index)
            joined[branch_index] = max(joined.get(branch_index, 0), branch.vanishes)
    return joined


def _is_near(points: Point, centre: Point, error: Point) -> np.ndarray:
    is_within = np.abs(points - centre) <= _ERROR_FACTOR * np.asarray(error)
    return is_within.reshape(len(points), -1).all(axis=1)
