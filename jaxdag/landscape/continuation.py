"""`continuation`: the minima at each mu, linked into branches."""

import math

import jax
import numpy as np
import xarray as xr
from jaxtyping import Float, Int

from jaxdag.bivariate.model import Bivariate
from jaxdag.core import validation
from jaxdag.core.outcome import OUTCOME_NAMES
from jaxdag.core.parameters import Distribution, Uniform
from jaxdag.core.progress import show_progress_bar
from jaxdag.core.schedule import ScheduleLike
from jaxdag.engine.devices import Device, choose_workers
from jaxdag.engine.job import make_job
from jaxdag.engine.solve import Points
from jaxdag.landscape.basin_plane import get_coordinate_axes, get_node_coordinates
from jaxdag.landscape.branch_tracking import FLAT, NO_MINIMUM, BranchTracker, trace_homotopy
from jaxdag.landscape.path_following import Minimum
from jaxdag.methods.flow import GradientFlow
from jaxdag.problems.base import Problem
from jaxdag.problems.objective import Objective
from jaxdag.problems.sem.model import align_points, get_node_names
from jaxdag.statistics.intervals import compute_wilson_interval

DEFAULT_RUNS = 100
MAX_MUS = 1000
_MAX_ELEMENTS = 10**8  # in all starts
_FLOAT64 = np.dtype("float64")


def continuation(
    problem: Problem,
    mus: ScheduleLike,
    starts: Points | Distribution | None = None,
    *,
    runs: int | None = None,
    seed: int = 0,
    start: Points | None = None,
    device: Device = None,
    threads: int | None = None,
    progress: bool | None = None,
) -> xr.Dataset:
    """Find the minima at each mu by gradient flow, and follow each of them up and down in mu.

    Branches are followed in steps of their own, so the grid sets only where they are sought and
    reported, and not how they are linked or where they end.

    Args:
        problem: Any one smooth problem.
        mus: The grid, in any order.
        starts: Points, or a distribution to draw them from. The same are used at every mu.
            Default: uniform on [-2, 2] times the `scale` of an `Objective` or a `Bivariate`.
        runs: How many starts to draw. Default 100.
        seed: For the draws.
        start: Where the homotopy begins. Default: at the lowest minimum of the largest mu.
        device: Such as "cpu" or "gpu". Default: JAX's first.
        threads: The maximum number of cores.
        progress: Whether to show a progress bar. Default: on a terminal.

    Returns:
        Over a decreasing `mu` and `branch`: `point`, `value` and `outcome`, the fraction `share` of
        starts that flow there with `share_low` and `share_high`, and whether the exact homotopy
        `followed` it there. For each branch, the mu at which it `appears` and `vanishes` as mu
        decreases, its `first_point` and `last_point` there, and the mu at which the homotopy
        `joins` it. All are NaN where they do not apply.

    Example:
        >>> import jaxdag as jd
        >>> result = jd.continuation(jd.Bivariate(0.5), [0.1, 0.01, 0.001])
        >>> result["appears"].values.round(6), result["followed"].values[-1]
        (array([     nan, 0.021415]), array([ True, False]))
    """
    if not isinstance(problem, Problem):
        raise ValueError(f"continuation takes one problem, not random ones; got {problem!r:.80}")
    if problem.l1_penalty is not None:
        raise ValueError("continuation needs a smooth function, so set l1 to 0")
    if starts is None:
        scale = problem.scale if isinstance(problem, Objective | Bivariate) else 1.0
        starts = Uniform(-2 * scale, 2 * scale)
    if isinstance(starts, Distribution):
        starts = draw_starts(problem, starts, DEFAULT_RUNS if runs is None else runs, seed)
    elif runs is not None:
        raise ValueError(
            f"runs={runs} applies to drawn starts, but the starts are given; remove it"
        )
    job = make_job(problem, mus, starts, GradientFlow(), None, _FLOAT64)
    points = job.starts.reshape(-1, *job.problem.shape)
    staged = (getattr(job.problem, name) for name in job.problem.STAGED)
    if job.has_problem_per_run or job.schedule.ndim > 1 or any(np.size(x) > 1 for x in staged):
        raise ValueError("continuation takes one list of mu, and no other number by run or stage")
    if job.method.steering is not None:
        raise ValueError("continuation takes values of mu, not a schedule with a state")
    grid = np.unique(job.schedule)[::-1]
    if len(grid) > MAX_MUS or not len(points):
        raise ValueError(
            f"continuation takes at least one start, and at most {MAX_MUS} mus; "
            f"got {len(points)} starts and {len(grid)} mus"
        )
    if (start := align_points(problem, start, "start")) is not None:
        start, shape = validation.to_floats(start, "start"), points.shape[1:]
        if np.shape(start) != shape:
            raise ValueError(f"start must be one point of shape {shape}; got {np.shape(start)}")

    tracker, reached = BranchTracker(job.problem, grid, choose_workers(device, threads)), []
    with show_progress_bar("Following", len(grid), progress) as advance:
        for mu in grid:
            reached.append(tracker.find_branches(points, mu))
            advance(1)
    if start is None:
        initial = tracker.find_lowest_branches()
    else:
        indices = tracker.find_branches(np.asarray(start)[None], grid[0])
        if not (initial := indices[indices >= 0].tolist()):
            raise ValueError("the flow from start leads to no minimum that can be followed")
    if not tracker.branches:
        raise ValueError(_explain_no_branches(np.array(reached)))
    result = _build_dataset(tracker, np.array(reached), trace_homotopy(initial, tracker))
    return result.assign_coords(get_node_coordinates(get_node_names(problem)))


def draw_starts(
    problem: Problem, starts: Distribution, runs: int, seed: int
) -> Float[np.ndarray, "runs ..."]:
    start_shape = np.broadcast_shapes(*(np.shape(leaf) for leaf in jax.tree.leaves(starts)))
    shape = problem.with_point_shape(start_shape).shape
    if start_shape != shape[len(shape) - len(start_shape) :]:
        raise ValueError(f"starts must be for points of shape {shape}; got shape {start_shape}")
    runs = validation.validate_count(runs, "runs", 1, _MAX_ELEMENTS // math.prod(shape))
    rng = np.random.default_rng(validation.validate_count(seed, "seed", 0, 2**63))
    uniforms = rng.random((runs, *shape))
    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"):
        return np.asarray(starts.quantile(uniforms))  # type: ignore[arg-type]


def _explain_no_branches(reached: np.ndarray) -> str:
    if (reached == FLAT).any():
        return (
            "every minimum has a singular Hessian, so none can be followed. "
            "Remove the coordinates that g ignores, or add a small ridge"
        )
    return "no start flowed to a minimum; give other starts, or look at the outcomes of solve"


def _build_dataset(
    tracker: BranchTracker, reached: Int[np.ndarray, "mu runs"], joined: dict[int, float]
) -> xr.Dataset:
    mus, branches, shape = tracker.mus, tracker.branches, tracker.problem.shape
    point = np.full((len(mus), len(branches), *shape), np.nan)
    value = np.full(point.shape[:2], np.nan)
    for column, branch in enumerate(branches):
        for index, minimum in branch.minima.items():
            point[index, column], value[index, column] = minimum.point, minimum.value
    exists, runs = ~np.isnan(value), reached.shape[1]

    def scatter_values(values: np.ndarray, fill: float = np.nan) -> np.ndarray:
        table = np.full(exists.shape, fill)
        table[exists] = values
        return table

    def stack_points(minima: list[Minimum | None]) -> np.ndarray:
        return np.array([np.full(shape, np.nan) if m is None else m.point for m in minima])

    classified = tracker.classify_minima(point[exists], np.nonzero(exists)[0])
    count = np.array([np.bincount(row[row >= 0], minlength=len(branches)) for row in reached])
    low, high = compute_wilson_interval(count[exists], runs, 0.95)
    fractions = {"share": count[exists] / runs, "share_low": low, "share_high": high}
    joins = np.array([joined.get(column, np.nan) for column in range(len(branches))])
    tables = {
        "value": value,
        "outcome": scatter_values(classified.outcome, -1),
        **{
            name: scatter_values(values)
            for name, values in (fractions | classified.metrics).items()
        },
        "followed": exists & (mus[:, None] <= joins),
    }
    axes = get_coordinate_axes(len(shape))
    result = xr.Dataset(
        {
            "point": (("mu", "branch", *axes), point),
            **{name: (("mu", "branch"), table) for name, table in tables.items()},
            "appears": ("branch", [branch.appears for branch in branches]),
            "vanishes": ("branch", [branch.vanishes for branch in branches]),
            "first_point": (("branch", *axes), stack_points([branch.first for branch in branches])),
            "last_point": (("branch", *axes), stack_points([branch.last for branch in branches])),
            "joins": ("branch", joins),
            "failed_share": ("mu", (reached == NO_MINIMUM).mean(axis=1)),
            "flat_share": ("mu", (reached == FLAT).mean(axis=1)),
        },
        coords={"mu": mus, "label": OUTCOME_NAMES},
        attrs={"runs": runs},
    )
    # Sort by the mu at which a branch vanishes, then by its last value.
    last_value = [b.minima[max(b.minima)].value if b.minima else np.nan for b in branches]
    order = np.lexsort(np.array([last_value, result["vanishes"].fillna(0).values]))
    return result.isel(branch=order).assign_coords(branch=np.arange(len(branches)))
