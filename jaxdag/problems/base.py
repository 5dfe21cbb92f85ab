"""The `Problem` interface, and `Stage`: a problem at one value of mu."""

import abc
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import PyTree

from jaxdag.core import tree_linalg
from jaxdag.core.parameters import Distribution, Uniform
from jaxdag.core.tree_linalg import Point, fast_maximum, l1_norm
from jaxdag.core.validation import Validated
from jaxdag.problems.classifiers import KnownBasins, LowestMinimum, OutcomeClassifier
from jaxdag.problems.step_controller import StepController
from jaxdag.tracing import compilation
from jaxdag.tracing.traced_function import TracedFunction, has_user_code, replace_fields

if TYPE_CHECKING:
    import xarray as xr

# Each column of a Hessian holds a tangent of every intermediate array, so the columns are batched.
_HESSIAN_BATCH_BYTES = 2**22


class Problem(Validated):
    """A loss `f` and a penalty `h`. A subclass defines these and `shape`; the rest is optional.

    Each method receives one run. A point is an array of that shape, unless `pack` is overridden.
    Fields are numbers or arrays. In `solve`, one annotated `float` may have a value per run.
    """

    STAGED: ClassVar[tuple[str, ...]] = ()
    """The fields that may vary by stage. Like a method's, they are (), (K,), (N, 1) or (N, K)."""
    HAS_ZERO_IN_DOMAIN: ClassVar[bool] = False
    """Whether `project_into_domain` is known to leave the zero point unchanged."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of one unpacked point."""

    @abc.abstractmethod
    def f(self, point: Point) -> Array: ...

    @abc.abstractmethod
    def h(self, point: Point) -> Array: ...

    @property
    def l1_penalty(self) -> Array | None:
        """The weight l1 in g = mu (f + l1 |W|) + h, or None if the problem is smooth.

        An array of the packed point's shape weights each coordinate; 0 exempts a coordinate.
        """
        return None

    @property
    def judge(self) -> OutcomeClassifier:
        """The outcome classifier. A problem with known minima defines `outcome(mu, point)`."""
        return KnownBasins() if hasattr(self, "outcome") else LowestMinimum()

    @property
    def step_controller(self) -> StepController[Stage]:
        """The step size controller of a gradient flow."""
        return StepController()

    def distance(self, point: Point) -> Array:
        """Return the distance from `point` to the optimum, or NaN if that is unknown."""
        return jnp.full((), jnp.nan, tree_linalg.get_dtype(point))

    def to_adjacency(self, point: Array) -> Array | None:
        """Return the edge weights of an unpacked point, or None if the problem has no graph."""
        return None

    @property
    def metric_bounds(self) -> dict[str, tuple[float, float]]:
        """The minimum and maximum of each metric that `compute_metrics` returns, in table order."""
        return {}

    def compute_metrics(self, point: Array) -> dict[str, Array]:
        """Return the metrics of a run that ended at the unpacked `point`, by name."""
        return {}

    def with_point_shape(self, points: tuple[int, ...]) -> Problem:
        """Return the problem for starts of shape `points`, if its size is unspecified."""
        return self

    def with_traced_functions(self, dtype: DTypeLike) -> Problem:
        """Return a copy in which each user function is a `TracedFunction`, traced now."""
        return self

    def trace_setting(
        self, name: str, function: Callable[..., Array], dtype: DTypeLike
    ) -> TracedFunction | None:
        """Trace a user's `function` for the setting `name`; None if the problem calls it as is."""
        return None

    def override_settings(
        self, settings: dict[str, object], functions: dict[str, TracedFunction]
    ) -> Self:
        """Return a copy with validated `settings`, and the `functions` from `trace_setting`."""
        return replace_fields(self, **settings)

    def without_optimum_search(self) -> Self:
        """Return a copy whose runs are ranked only if its optimum is known already."""
        return self

    def map_staged(self, function: Callable[[Any], Any]) -> Self:
        """Return a copy with `function` applied to each field in `STAGED` that is not None."""
        numbers = {name: getattr(self, name) for name in self.STAGED}
        changed = {name: function(x) for name, x in numbers.items() if x is not None}
        return replace_fields(self, **changed) if changed else self

    def select_stage(self, stage: int | Array) -> Self:
        """Return the problem at index `stage`, which `f`, `h` and the methods require."""

        def select_values(values: Array) -> Array:
            if not np.ndim(values):
                return values
            return values[..., 0] if values.shape[-1] == 1 else jnp.asarray(values)[..., stage]

        return self.map_staged(select_values)

    def validate_hessian_size(self) -> None:
        """Raise if the Hessian is too large to form."""

    def pack(self, point: Array) -> Point:
        """Return the methods' representation. A tuple of scalars runs several times faster."""
        return point

    def unpack(self, point: Point) -> Array:
        return point

    def project_into_domain(self, point: Point) -> Point:
        """Return the initial point for the requested start, if g is not defined everywhere."""
        return point

    def get_unbatched_ndims(self) -> PyTree[int]:
        """Return each leaf's number of axes in one run. One more axis means a value per run.

        The fields of a user's class are inferred by `get_field_ndims` instead.
        """
        return jax.tree.map(lambda _: 0, self)

    def length(self, mu: Array, point: Point) -> Array:
        """Return an upper bound on the length scale of the features of g near `point`."""
        return 0.1 * (1 + l1_norm(point))

    def curvature(self, mu: Array, point: Point) -> Array:
        """Return a bound on the Hessian of g that holds over a gradient step of 1 / bound.

        By default it is the Hessian's norm, doubled until that step gives sufficient decrease.
        """
        stage = Stage(self, mu)
        value, gradient = jax.value_and_grad(stage.compute_smooth_value)(point)
        info, length = jnp.finfo(value.dtype), stage.length(point)
        bound = fast_maximum(stage.hessian(point).norm(), l1_norm(gradient) / length)
        min_bound = float(info.tiny) ** 0.5
        bound = jnp.where(jnp.isfinite(value), fast_maximum(bound, min_bound), jnp.nan)
        rounding = 64 * info.eps * (abs(value) + bound * length**2)

        def is_step_too_long(factor: Array) -> Array:
            step = tree_linalg.scale(-1 / (factor * bound), gradient)
            max_value = value + tree_linalg.dot(gradient, step) / 4 + rounding
            decreases = stage.compute_smooth_value(tree_linalg.add(point, 1, step)) <= max_value
            return ~decreases & (factor * bound < info.max / 4)

        # Only the factor is looped over, so reverse mode never has to enter the loop.
        return bound * jax.lax.while_loop(is_step_too_long, lambda k: 2 * k, jnp.ones_like(bound))

    def compute_gradient_scale(self, mu: Array, point: Point) -> Array:
        """Return the size of grad(mu f) far from a minimum, which scales default tolerances."""
        grad_f = jax.grad(self.f)
        distance = 10 * Stage(self, mu).compute_min_length(point)
        offset = tree_linalg.scale(distance, tree_linalg.make_generic_direction(point))
        gradient, hessian_product = jax.jvp(grad_f, (point,), (offset,))
        # The Hessian vanishes at a degenerate minimum, and either side may be steep or undefined.
        norms = (l1_norm(grad_f(tree_linalg.add(point, sign, offset))) for sign in (-1, 1))
        growth = jnp.fmax(l1_norm(hessian_product), jnp.fmin(*norms))
        return mu * (l1_norm(gradient) + growth) / np.prod(self.shape).item()

    def trap(self, mu: Array, point: Point) -> tuple[Array | bool, Point]:
        """Return whether the flow's limit is proven, and a Newton start that converges to it."""
        return False, point

    def get_stationary_points(self, mu: float) -> np.ndarray | None:
        """Return the stationary points of g, one per row, or None if they are not known."""
        return None

    def build_basin_annotations(self, schedule: np.ndarray, box: Uniform) -> "xr.Dataset | None":
        """Return the analytically known features of g in `box`, for a basin map."""
        return None


def _cache_trace[Result](
    derivative: Callable[[Stage, Point], Result],
) -> Callable[[Stage, Point], Result]:
    """Cache the trace of `derivative`: a step evaluates it often, and inlining is faster."""
    jitted = compilation.jit(derivative, inline=True)

    @functools.wraps(derivative)
    def call_derivative(stage: Stage, point: Point) -> Result:
        # User code that an API function has not traced yet may have changed since the last call.
        may_change = stage.problem._program is None and has_user_code(stage.problem)
        return (derivative if may_change else jitted)(stage, point)

    return call_derivative


class Stage(NamedTuple):
    """The function g = mu (f + l1 |point|) + h of one stage. Its derivatives exclude L1."""

    problem: Problem
    mu: Array

    @property
    def l1_weight(self) -> Array | None:
        """The weight of |point| in g, or None if g is smooth."""
        l1 = self.problem.l1_penalty
        return None if l1 is None else self.mu * l1

    def compute_smooth_value(self, point: Point) -> Array:
        return self.mu * self.problem.f(point) + self.problem.h(point)

    def value(self, point: Point) -> Array:
        return self._add_l1_term(self.compute_smooth_value(point), point)

    def _add_l1_term(self, value: Array, point: Point) -> Array:
        weight = self.l1_weight
        if weight is None:
            return value
        if jnp.ndim(weight):
            return value + tree_linalg.l1_norm(tree_linalg.scale(weight, point))
        return value + weight * tree_linalg.l1_norm(point)

    @_cache_trace
    def gradient(self, point: Point) -> Point:
        return jax.grad(self.compute_smooth_value)(point)

    def compute_value_and_gradient(self, point: Point) -> tuple[Array, Point]:
        value, gradient = jax.value_and_grad(self.compute_smooth_value)(point)
        return self._add_l1_term(value, point), gradient

    def compute_subgradient(self, point: Point, gradient: Point) -> Point:
        """Return the smooth part's `gradient` plus `l1_weight` * sign(point)."""
        weight = self.l1_weight
        if weight is None:
            return gradient
        return tree_linalg.add(gradient, weight, jax.tree.map(jnp.sign, point))

    @_cache_trace
    def hessian(self, point: Point) -> tree_linalg.Matrix:
        self.problem.validate_hessian_size()
        max_columns = max(1, _HESSIAN_BATCH_BYTES // self.evaluation_bytes)
        return tree_linalg.compute_jacobian(self.gradient, point, max_columns)

    @property
    def evaluation_bytes(self) -> int:
        """The size of the arrays that the user's code computes in one evaluation, at least 1."""
        programs = compilation.list_programs(self.problem)
        return max(1, sum(program.total_bytes for program in programs))

    def length(self, point: Point) -> Array:
        return self.problem.length(self.mu, point)

    def compute_min_length(self, like: Point) -> Array:
        """Return the length scale at the origin: the scale of a coordinate that is near zero."""
        return self.length(tree_linalg.zeros_like(like))


class ProblemDistribution(Distribution):
    """Replaces the problem in `sweep` and `tune`, and draws one per run.

    Its `quantile` maps uniform numbers of shape (runs, *uniform_shape) to a problem whose leaves
    have the runs on their first axis.
    """

    @property
    @abc.abstractmethod
    def uniform_shape(self) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def get_static_settings(self) -> dict[str, object]:
        """Return the settings that determine the compiled program, by name."""

    @abc.abstractmethod
    def get_static_grids(self) -> dict[str, np.ndarray]:
        """Return the validated values of those static settings that are grids."""

    @abc.abstractmethod
    def with_example_values(self) -> Self:
        """Return a copy with a number for each grid and distribution, to infer shapes from."""
