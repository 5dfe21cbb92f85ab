"""Algorithm 6 of Deng et al. 2023: its schedule and its gradient descent."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxdag.bivariate.arguments import Reals, validate_argument, wrap_formula
from jaxdag.bivariate.model import Bivariate
from jaxdag.bivariate.stationary import require_bivariate
from jaxdag.bivariate.theory import theorem4
from jaxdag.bivariate.theory.regions import lemma5_bound
from jaxdag.core import validation
from jaxdag.core.parameters import Number
from jaxdag.core.schedule import Mus, Schedule, validate_stage_count
from jaxdag.core.tree_linalg import Point
from jaxdag.core.validation import Rule
from jaxdag.methods.base import Method, State, count_field, number_field
from jaxdag.methods.descent import MAX_STEPS
from jaxdag.methods.gradient_descent import GradientDescent
from jaxdag.problems.base import Stage

# Times a^2. A stage takes about 3 a^2 / mu steps, and ends about sqrt(mu) from the best DAG.
FLOOR = 1e-5
_MAX_START_COORDINATE = 10  # times |a|; a start at distance R costs R^2 / mu steps
_MAX_STAGES = 128  # enough to reach any floor
_RTOL = 1e-12  # admits the bounds of the ranges despite the user's rounding
_A_RULE = Rule(
    "from 1e-3 to 500 in magnitude, or Algorithm 6 needs too many steps (use algorithm2)",
    lambda a: (abs(a) >= 1e-3) & (abs(a) <= 500),
)


def algorithm6(
    a: Number | None = None,
    beta: Number | None = None,
    delta: Number | None = None,
    mu0: Number | None = None,
    *,
    stages: int | None = None,
    floor: Number | None = None,
    printed: bool = False,
    run_anyway: bool = False,
    max_steps: Number = MAX_STEPS,
) -> tuple[Schedule, Method]:
    """Return the schedule and the method of Algorithm 6, which is gradient descent in each stage.

    Args:
        a: Of either sign. Without it, the schedule follows the problem, in the problem's units.
        beta: Sets each stage's tolerance. Default 0.01, or less if |a| < 0.42 demands it.
        delta: Each mu is at most 1 - delta times the last. Default: half the largest admissible.
        mu0: Default: the upper bound of its admissible interval, as in the paper's figures.
        stages: Default: until mu reaches the floor.
        floor: The smallest mu. The default, 1e-5 a^2, ends within 0.4% of the best DAG. The last
            stage takes about 3 a^2 / floor steps.
        printed: Use the paper's step, 1 / L, always. It diverges if |start| is large. The default
            takes it on region A and a shorter one outside, and first clips a start to +-10 |a|.
        run_anyway: Accept a beta, delta or mu0 that Theorem 4 does not cover. Otherwise they raise
            an error or, from a grid or distribution, make the run INVALID.
        max_steps: Safety limit per stage. A run that hits it is UNFINISHED.

    Returns:
        The schedule and the method, for `solve`, `sweep` and the other entry points.

    Example:
        >>> import jaxdag as jd
        >>> schedule, method = jd.algorithm6(a=0.5, beta=0.01, delta=0.1)
        >>> print(f"{schedule[0]:.4f} to {schedule[-1]:g}")
        0.0429 to 2.5e-06
    """
    schedule = build_algorithm6_schedule(a, beta, delta, mu0, stages, floor, run_anyway)
    return schedule, Algorithm6Descent(beta, printed, max_steps)


def build_algorithm6_schedule(
    a: Number | None = None,
    beta: Number | None = None,
    delta: Number | None = None,
    mu0: Number | None = None,
    stages: int | None = None,
    floor: Number | None = None,
    run_anyway: bool = False,
) -> Schedule:
    """Return the schedule of `algorithm6`."""
    if isinstance(a, Bivariate):
        raise ValueError("a must be a number; leave it out to have the schedule follow the problem")
    settings = {"a": a, "beta": beta, "delta": delta, "mu0": mu0, "floor": floor}
    arguments = {name: validate_argument(name, value) for name, value in settings.items()}
    validation.validate_range("a", arguments["a"], _A_RULE)
    arguments["run_anyway"] = bool(run_anyway)
    static = (("stages", validate_stage_count(stages)),)
    schedule = Schedule(arguments, _compute_mus, "algorithm6", static)
    return schedule if a is None else schedule.evaluate()


def _compute_mus(problem: object, stages: int | None, **settings: Any) -> Mus:
    unit = 1.0
    if settings["a"] is None:
        problem = require_bivariate(problem, "algorithm6")
        settings["a"], unit = problem.a, problem.mu_unit
        settings |= {
            key: settings[key] / unit for key in ("mu0", "floor") if settings[key] is not None
        }
    validation.validate_range("a", settings["a"], _A_RULE)
    values, resolved, violations = _compute_recurrence(**settings, stages=stages or _MAX_STAGES)
    if validation.is_traced(settings):
        return unit * values
    _validate_admissible(resolved, violations, unit)
    stage_count = np.argmin(values, axis=-1).max() + 1
    return unit * values[..., : stages or stage_count]


def _resolve_beta(beta: Reals | None, a: Reals) -> Reals:
    return jnp.minimum(0.01, theorem4.largest_beta(a) / 4) if beta is None else beta


@wrap_formula
def _compute_recurrence(
    a: Any, beta: Any, delta: Any, mu0: Any, floor: Any, run_anyway: Any, *, stages: int
) -> tuple[Array, list[Array], Array]:
    """Return the values of mu, the settings with their defaults, and which are inadmissible."""
    beta = _resolve_beta(beta, a)
    max_delta = theorem4.largest_delta(a, beta)
    delta = jnp.maximum(max_delta, 0) / 2 if delta is None else delta
    low, high = theorem4.mu0_interval(a, beta, delta)
    mu0 = high if mu0 is None else mu0
    floor = FLOOR * a * a if floor is None else floor
    a, beta, delta, mu0, floor = jnp.broadcast_arrays(a, beta, delta, mu0, floor)
    outside = (mu0 < low * (1 - _RTOL)) | (mu0 > high * (1 + _RTOL))
    violations = jnp.broadcast_arrays(max_delta <= 0, delta > max_delta * (1 + _RTOL), outside)
    rejected = jnp.stack(violations) & (run_anyway == 0)
    min_mu = jnp.maximum(jnp.minimum(floor, mu0), 1e-100)

    def decrease_mu(mu: Array, _: None) -> tuple[Array, Array]:
        return jnp.clip(theorem4.next_mu(a, beta, mu), min_mu, 1e30), mu

    initial_mu = jnp.where(rejected.any(axis=0), jnp.nan, mu0)
    _, by_stage = jax.lax.scan(decrease_mu, initial_mu, length=stages)
    resolved = list(jnp.broadcast_arrays(a, beta, delta, mu0, low, high))
    return jnp.moveaxis(by_stage, 0, -1), resolved, rejected


def _validate_admissible(resolved: list[np.ndarray], violations: np.ndarray, unit: float) -> None:
    if violations.any():
        index, *run = np.argwhere(violations)[0]
        a, beta, delta, mu0, low, high = (value[tuple(run)] for value in resolved)
        messages = (
            f"beta must be in (0, {theorem4.largest_beta(a):.6g}) for a = {a:g}; got {beta:g}",
            f"delta must be in (0, {theorem4.largest_delta(a, beta):.6g}] for a = {a:g} and "
            f"beta = {beta:g}; got {delta:g}",
            f"mu0 must be in [{unit * low:.6g}, {unit * high:.6g}] for a = {a:g}, beta = {beta:g} "
            f"and delta = {delta:g}; got {unit * mu0:g}",
        )
        raise ValueError(
            f"{messages[index]}. To run without Theorem 4's guarantee, pass run_anyway=True "
            "(--run-anyway on the command line)"
        )


class Algorithm6Descent(Method):
    """The method of `algorithm6`: `GradientDescent` with each stage's tolerance and step size."""

    beta: Any = number_field("beta")
    printed: bool = eqx.field(default=False, static=True)
    max_steps: Any = count_field("max_steps", MAX_STEPS)

    RULES: ClassVar[dict[str, Rule]] = {
        "beta": validation.FRACTION,
        "max_steps": validation.STEP_COUNT,
    }

    def validate_precision(self, dtype: DTypeLike) -> None:
        if dtype == np.float32:
            raise ValueError(
                "Algorithm 6 needs float64; got dtype float32, in which its late steps vanish"
            )

    def _build_descent(self, stage: Stage) -> GradientDescent:
        problem = require_bivariate(stage.problem, "algorithm6")
        a, mu, scale = problem.a, stage.mu / problem.mu_unit, problem.scale
        step_size = 1 / (lemma5_bound(a, mu) * scale**2) if self.printed else None
        tol = theorem4.tolerance(a, _resolve_beta(self.beta, a), mu) * scale**3
        return GradientDescent(step_size, tol=tol, max_steps=self.max_steps)

    def init(self, stage: Stage, point: Point, previous: Point) -> State:
        problem = require_bivariate(stage.problem, "algorithm6")
        if not self.printed:
            bound = _MAX_START_COORDINATE * abs(problem.a) * problem.scale
            point = tuple(jnp.clip(p, -bound, bound) for p in point)
        return self._build_descent(stage).init(stage, point, previous)

    def step(self, stage: Stage, state: State) -> State:
        return self._build_descent(stage).step(stage, state)

    def done(self, stage: Stage, state: State) -> Array:
        return self._build_descent(stage).done(stage, state)
