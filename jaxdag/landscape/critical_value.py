"""`critical_value`: the value of one parameter at which success changes to failure."""

from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr

from jaxdag.core import validation
from jaxdag.core.parameters import Distribution, Grid, Number, is_parameter
from jaxdag.core.schedule import ScheduleLike
from jaxdag.methods.base import Method
from jaxdag.problems.base import Problem, ProblemDistribution
from jaxdag.sweeps.sweep import DEFAULT_STARTS, sweep

_FRACTION_RULE = validation.Rule("above 0 and at most 1", lambda v: (v > 0) & (v <= 1))
_MAX_BISECTIONS = 80  # rtol alone would never stop at a critical value of 0


class CriticalValue(NamedTuple):
    name: str
    value: float
    """The midpoint of `succeeds` and `fails`."""
    succeeds: float
    """The nearest value tried that succeeds."""
    fails: float
    """The nearest value tried that fails."""
    scan: xr.Dataset
    """The sweep over the grid, which shows any further changes."""


def critical_value(
    problem: Problem | ProblemDistribution,
    schedule: ScheduleLike,
    starts: Number = DEFAULT_STARTS,
    method: Method | None = None,
    *,
    share: float = 1.0,
    rtol: float = 1e-6,
    runs: int | float = 10**4,
    **options: Any,
) -> CriticalValue:
    """Scan the one `Grid` among the arguments, then bisect the first change of success along it.

    Every value uses the same draws, so the result is exact to `rtol` for those draws. If the
    success of a value depends on unranked runs, the search raises a ValueError.

    Args:
        problem: A problem whose optimum is known, or a distribution of them.
        schedule: The values of mu.
        starts: A distribution, or one point.
        method: Default: `GradientFlow()`.
        share: A value succeeds if at least this fraction of its runs end global.
        rtol: The relative width at which bisection stops.
        runs: The run count for each value tried.
        options: Passed to `sweep`, such as `seed`.

    Returns:
        The `name` and critical `value` of the number, the nearest value that `succeeds` and that
        `fails`, and the `scan` of the grid.

    Example:
        >>> import jaxdag as jd
        >>> point = jd.critical_value(jd.Bivariate(0.5), jd.Grid([0.001, 0.1]), rtol=1e-3, runs=100)
        >>> print(f"{point.name} = {point.value:.4f}")
        mu = 0.0214
    """
    validation.validate_range("share", share, _FRACTION_RULE)
    validation.validate_range("rtol", rtol, validation.FRACTION)
    parts = problem, schedule, starts, method
    leaves = jax.tree.leaves(parts, is_leaf=is_parameter)
    grids = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Grid)}
    if len(grids) != 1:
        raise ValueError(
            "exactly one number must be a grid to search along, such as Grid([0.001, 0.1]) "
            f"or grid:0.001,0.1; got {len(grids)}"
        )
    (grid,) = grids.values()
    if not any(isinstance(leaf, Distribution) for leaf in leaves):
        runs = 1  # all runs would be the same

    def sweep_values(values: np.ndarray | list[float]) -> xr.Dataset:
        new = Grid(values)
        job = jax.tree.map(lambda old: new if old is grid else old, parts, is_leaf=is_parameter)
        return sweep(*job, runs=runs, **options)

    scan = sweep_values(grid.values)
    if "minimum" in scan.dims:
        raise ValueError("critical_value needs a problem whose optimum is known, not an Objective")
    (name,) = map(str, scan["converged"].dims)
    successes = (_is_success(scan.isel({name: k}), name, share) for k in range(len(grid.values)))
    first_success = next(successes)
    change = next((k for k, success in enumerate(successes, 1) if success != first_success), None)
    if change is None:
        raise ValueError(
            f"{'every' if first_success else 'no'} {name} on the grid from {grid.values[0]:g} to "
            f"{grid.values[-1]:g} has a global fraction of at least share={share:g}; "
            "widen the grid or change share"
        )
    before, after = map(float, grid.values[change - 1 : change + 1])
    bracket = {first_success: before, not first_success: after}
    for _ in range(_MAX_BISECTIONS):
        middle = sum(bracket.values()) / 2
        trial = float(round(middle)) if name.endswith("steps") else middle
        if abs(bracket[True] - bracket[False]) <= rtol * abs(middle) or trial in bracket.values():
            break
        bracket[_is_success(sweep_values([trial]).isel({name: 0}), name, share)] = trial
    return CriticalValue(name, sum(bracket.values()) / 2, bracket[True], bracket[False], scan)


def _is_success(cell: xr.Dataset, name: str, share: float) -> bool:
    """Return whether the global fraction is at least `share`, whatever the unranked runs are."""
    global_count, unranked = cell["count"].sel(outcome=["global", "unranked"]).values
    runs = cell["count"].sum().item()
    if global_count / runs < share <= (global_count + unranked) / runs:
        raise ValueError(
            f"at {name} = {cell[name].item():g}, success depends on {unranked:,} of {runs:,} runs "
            "that are unranked, as their basin is unknown. Use a problem whose optimum is known, "
            f"give the method a larger budget, or lower share={share:g}"
        )
    return bool(global_count / runs >= share)
