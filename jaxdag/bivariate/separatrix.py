"""The boundary between the flow's two basins, and the exact fraction of a box in the global one."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array
from jaxtyping import ArrayLike, Float
from scipy.interpolate import CubicHermiteSpline

from jaxdag.bivariate.stationary import require_bivariate, stationary_points
from jaxdag.bivariate.two_node_model import TwoNodeModel
from jaxdag.core import validation
from jaxdag.core.parameters import Uniform
from jaxdag.problems.base import Stage
from jaxdag.tracing import compilation

DEFAULT_BOX = Uniform(-2, 2)
_MAX_COORDINATE = 1e12
_OFFSET = 1e-6  # from the saddle along its stable eigenvector; the error is its square
_MAX_STEP_SIZE = 0.005  # keeps the cubic interpolation as accurate as the steps
_MAX_STEPS = 2**16


def get_box_corners(box: object) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and the upper corner of the two-dimensional `Uniform` `box`."""
    if not isinstance(box, Uniform) or {box.low.shape, box.high.shape} - {(), (2,)}:
        raise ValueError(
            "starts must be a box such as Uniform(-2, 2) or Uniform([0, 0], [1, 0.5]); "
            f"got {box!r:.80}"
        )
    low, high = np.broadcast_to(box.low, 2), np.broadcast_to(box.high, 2)
    if np.any(low == high) or np.abs([low, high]).max() > _MAX_COORDINATE:
        raise ValueError(
            f"the box needs a width and a height, and corners within {_MAX_COORDINATE:g}; "
            f"got {low.tolist()} to {high.tolist()}"
        )
    return low, high


def separatrix(
    problem: TwoNodeModel, mu: float, starts: Uniform = DEFAULT_BOX
) -> Float[np.ndarray, "points 2"]:
    """Return the boundary between the flow's two basins, which is the saddle's stable manifold.

    Args:
        problem: A two-node problem with one a.
        mu: The weight of the fit f in g.
        starts: The box, as the `Uniform` that a sweep would draw from.

    Returns:
        Points along it, with both ends outside the box. For mu >= tau there are none.

    Example:
        >>> import jaxdag as jd
        >>> jd.separatrix(jd.Bivariate(0.5), 0.1).shape
        (0, 2)
        >>> curve = jd.separatrix(jd.Bivariate(0.5), 0.005)
        >>> print(abs(curve[[0, -1]]).max(axis=1) > 2)
        [ True  True]
    """
    curve, _, _ = _build_spline(problem, mu, starts, "separatrix")
    if curve is None:
        return np.empty((0, 2))
    with jax.enable_x64(True):
        return np.stack(problem.from_standard(tuple(curve(curve.x).T)), axis=1)


def basin_share(problem: TwoNodeModel, mu: float, starts: Uniform = DEFAULT_BOX) -> float:
    """Return the fraction of a box from which the flow reaches the global minimum.

    Args:
        problem: A two-node problem with one a.
        mu: The weight of the fit f in g.
        starts: The box, as the `Uniform` that a sweep would draw from.

    Returns:
        The area on the global side of the separatrix, over the box's. Nothing is sampled.

    Example:
        >>> import jaxdag as jd
        >>> print(f"{jd.basin_share(jd.Bivariate(0.5), 0.005):.6f}")
        0.501490
    """
    curve, low, high = _build_spline(problem, mu, starts, "basin_share")
    if curve is None:
        return 1.0
    # By Green's theorem the spurious fraction is the integral of X dY, where (X, Y) is the curve
    # clipped to the box and scaled to the unit square. Between crossings that is a polynomial.
    crossings = [_find_crossings(curve, k, corner[k]) for corner in (low, high) for k in (0, 1)]
    knots = np.union1d(curve.x, np.concatenate(crossings))
    nodes, weights = np.polynomial.legendre.leggauss(3)
    half_widths = np.diff(knots)[:, None] / 2
    t = knots[:-1, None] + half_widths * (1 + nodes)
    x, y = np.moveaxis((curve(t) - low) / (high - low), -1, 0)
    dy = np.where((y > 0) & (y < 1), curve(t, 1)[..., 1] / (high - low)[1], 0)
    return float(np.clip(1 - np.sum(x.clip(0, 1) * dy * half_widths * weights), 0, 1))


def annotate_basins(problem: TwoNodeModel, schedule: np.ndarray, box: Uniform) -> xr.Dataset:
    """Return the last stage's stationary points, and the separatrix of the first stage."""
    points = stationary_points(problem, schedule[-1])
    variables = {
        "stationary_point": (("kind", "coordinate"), points.point),
        "separatrix": (("along", "coordinate"), separatrix(problem, schedule[0], box)),
    }
    coords = {"kind": list(points.label), "coordinate": ["x", "y"]}
    attrs = {"exact_flow_share": basin_share(problem, schedule[0], box)}
    return xr.Dataset(variables, coords, attrs)


def _find_crossings(curve: CubicHermiteSpline, coordinate: int, level: float) -> np.ndarray:
    component = curve.construct_fast(np.ascontiguousarray(curve.c[..., coordinate]), curve.x)
    return component.solve(level, discontinuity=False, extrapolate=False)


def _build_spline(
    problem: TwoNodeModel, mu: float, box: Uniform, caller: str
) -> tuple[CubicHermiteSpline | None, np.ndarray, np.ndarray]:
    """Return the separatrix as a spline with increasing y, or None, and the box's corners.

    All are in the coordinates of the standard model with a > 0.
    """
    require_bivariate(problem, caller)
    mu = validation.to_floats(mu, "mu")
    if not (isinstance(problem.a, float) and isinstance(mu, float)):
        raise ValueError(
            f"{caller} takes one number for a and one for mu; got a={problem.a}, mu={mu}"
        )
    saddle = stationary_points(problem, mu).point[1]
    with jax.enable_x64(True):
        x, y = np.transpose([saddle, *get_box_corners(box)])
        points = np.transpose(problem.to_standard((x, y)))
        saddle, (low, high) = points[0], np.sort(points[1:], axis=0)
        if np.isnan(saddle).any():
            return None, low, high
        # Outside the circle of radius 1.5 a the curve only moves outwards, so it cannot return.
        radius = 1.5 * np.abs(points).max(initial=abs(problem.a))
        stage = Stage(TwoNodeModel(abs(problem.a)), jnp.asarray(mu / problem.mu_unit, float))
        traces = [
            jax.device_get(_trace_branch(stage, saddle, side, radius)) for side in (-1.0, 1.0)
        ]
    segments = []
    for side, (arc, point, tangent, escaped) in zip((-1, 1), traces, strict=True):
        if not escaped:
            raise ValueError(
                f"the separatrix for a = {problem.a:g}, mu = {mu:g} did not leave the box within "
                f"{_MAX_STEPS:,} steps; use a larger mu or a smaller box"
            )
        indices = np.flatnonzero(np.isfinite(arc))[::side]
        segments.append((side * arc[indices], point[indices], side * tangent[indices]))
    return CubicHermiteSpline(*map(np.concatenate, zip(*segments, strict=True))), low, high


@compilation.jit
def _trace_branch(stage: Stage, saddle: Array, side: Array, radius: Array) -> tuple[Array, ...]:
    """Integrate the flow backwards from one `side` of the saddle until it passes `radius`."""
    norm = jnp.hypot(*saddle)

    def compute_tangent(arc: ArrayLike, point: Array, args: None) -> Array:
        # With a speed proportional to the local scale, the equation is not stiff for any mu.
        gradient = jnp.stack(stage.gradient(tuple(point)))
        return gradient / jnp.hypot(*gradient) * jnp.hypot(norm, jnp.hypot(*point))

    (xx, xy), (_, yy) = jax.hessian(stage.value)(tuple(saddle))
    angle = jnp.arctan2(2 * xy, xx - yy) / 2
    offset = side * _OFFSET * jnp.sqrt(2) * norm * jnp.stack([jnp.cos(angle), jnp.sin(angle)])
    path = diffrax.diffeqsolve(
        diffrax.ODETerm(compute_tangent),
        diffrax.Tsit5(),
        t0=_OFFSET,
        t1=jnp.inf,
        dt0=_OFFSET,
        y0=saddle + offset,
        saveat=diffrax.SaveAt(t0=True, steps=True),
        stepsize_controller=diffrax.PIDController(1e-12, 1e-12 * norm, dtmax=_MAX_STEP_SIZE),
        event=diffrax.Event(lambda t, y, args, **_: jnp.hypot(*y) > radius),
        adjoint=diffrax.ForwardMode(),  # a plain loop, which compiles fastest
        max_steps=_MAX_STEPS,
        throw=False,
    )
    tangents = jax.vmap(compute_tangent, (0, 0, None))(path.ts, path.ys, None)
    return path.ts, path.ys, tangents, path.event_mask
