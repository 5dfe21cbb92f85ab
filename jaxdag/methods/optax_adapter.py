"""Any optax optimiser as a method."""

import functools
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Int

from jaxdag.core import tree_linalg, validation
from jaxdag.core.parameters import Number
from jaxdag.core.tree_linalg import Point
from jaxdag.core.validation import Rule
from jaxdag.methods import sparsity
from jaxdag.methods.base import count_field, no_steps, number_field
from jaxdag.methods.descent import Curvature, Descent
from jaxdag.methods.optax_tracing import NoiseStream, TracedOptimizer, trace_optimizer
from jaxdag.problems.base import Problem, Stage
from jaxdag.tracing.jaxpr_analysis import call_with_fast_arithmetic
from jaxdag.tracing.traced_function import replace_fields

if TYPE_CHECKING:
    import optax


class _OptaxState(NamedTuple):
    point: Point
    gradient: Point | None
    steps: Array
    leaves: list[Array | None]
    clock: list[Array | None]


def _create_optimizer(name: str, rate: float | None) -> "optax.GradientTransformation":
    import optax  # slow to import, and the other methods do not need it

    return getattr(optax, name)(rate)


@functools.lru_cache(maxsize=16)
def _trace_named_optimizer(
    name: str, rate: float | None, array: jax.ShapeDtypeStruct, point: Point
) -> TracedOptimizer:
    return trace_optimizer(_create_optimizer(name, rate), array, point)


class Optax(Descent):
    """Steps of an optax optimiser, whose state is reset at each stage.

    Optimisers that need the value or the function, such as `optax.lbfgs()`, get them. A noisy one
    draws its own noise in each run and stage, from its key and the sweep's seed.

    Under L1 the optimiser gets the minimum-norm subgradient, and a coordinate that would change
    sign is set to zero, so runs end on exact zeros.

    Args:
        optimizer: Anything with optax's `init` and `update`, such as `optax.adam(0.01)`.
        steps: Take exactly this many steps per stage.
        tol: Stop once |grad g| <= tol.
        max_steps: As in `GradientDescent`.
        label: The name and step size that `named` was given.
        subgradient: Under L1, follow the plain subgradient sign(W). Zeros are then never exact.
        step_size: Multiplies the optimiser's updates. It may vary by run and by stage.

    Example:
        >>> import jaxdag as jd, optax
        >>> method = jd.Optax(optax.adam(0.02), steps=300)
        >>> jd.solve(jd.Bivariate(0.5), 1.0, [0.0, 0.0], method).point.round(2)
        array([[0.45, 0.34]])
    """

    optimizer: "optax.GradientTransformation | None" = eqx.field(default=None, static=True)
    steps: Number | None = count_field("steps")
    tol: Number | None = number_field("tol")
    max_steps: Number | None = count_field("max_steps")
    label: tuple[str, float | None] | None = eqx.field(default=None, static=True)
    subgradient: bool = eqx.field(default=False, static=True)
    step_size: Array | None = number_field("step_size")
    rules: TracedOptimizer = eqx.field(default=None, init=False, repr=False)
    """Replaces `optimizer` after `with_traced_functions`."""
    noise: NoiseStream | None = eqx.field(default=None, init=False, repr=False)

    TAKES_L1: ClassVar[bool] = True
    RULES: ClassVar[dict[str, Rule]] = Descent.RULES | {"step_size": validation.POSITIVE}
    NAMES: ClassVar[tuple[str, ...]] = ("adam", "sgd", "rmsprop", "adagrad", "lbfgs")

    @classmethod
    def named(
        cls,
        name: str,
        step_size: Number | None = None,
        steps: Number | None = None,
        tol: Number | None = None,
        max_steps: Number | None = None,
        subgradient: bool = False,
    ) -> Optax:
        """Return one of `NAMES` with its defaults. Only such an optimiser can be serialised.

        Args:
            name: The optimiser's name in optax.
            step_size: Its learning rate: 0.01 by default, or a line search for "lbfgs". For the
                others it may be an array, a grid or a distribution.
            steps, tol, max_steps, subgradient: As for `Optax`.

        Returns:
            The method.
        """
        if step_size is None and name != "lbfgs":
            step_size = 0.01
        rate = validation.to_floats(step_size, "step_size")
        factor: Any = None
        if isinstance(rate, Curvature):
            raise ValueError(f"step_size cannot follow the curvature for {name}; give a number")
        validation.validate_range("step_size", rate, validation.POSITIVE)
        if not isinstance(rate, float | None):
            if name == "lbfgs":
                raise ValueError(f"step_size must be one number for lbfgs; got {step_size!r:.80}")
            rate, factor = 1.0, rate  # The other optimisers' steps are proportional to their rate.
        optimizer = _create_optimizer(name, rate)
        return cls(optimizer, steps, tol, max_steps, (name, rate), subgradient, step_size=factor)

    def __check_init__(self) -> None:
        if not all(callable(getattr(self.optimizer, name, None)) for name in ("init", "update")):
            raise ValueError(f"optimizer must be like optax.adam(0.01); got {self.optimizer!r:.80}")

    @property
    def rate(self) -> Any:
        """The learning rate of a `named` optimiser. Of any other, the factor on its steps."""
        return self._base_rate * (1.0 if self.step_size is None else self.step_size)

    @property
    def _base_rate(self) -> float:
        return (self.label and self.label[1]) or 1.0

    def with_rate(self, rate: Any) -> Optax:
        """Return a copy with this `rate`, which may vary by run and by stage.

        Args:
            rate: An array.

        Returns:
            The method. Unless it has been traced already, its `step_size` is that rate.
        """
        if self.label is None or self.optimizer is None:
            return replace_fields(self, step_size=rate / self._base_rate)
        name = self.label[0]
        optimizer = _create_optimizer(name, 1.0)
        return replace_fields(self, optimizer=optimizer, label=(name, 1.0), step_size=rate)

    def with_traced_functions(self, problem: Problem, dtype: DTypeLike) -> Optax:
        if self.optimizer is None:
            return self
        array = jax.ShapeDtypeStruct(problem.shape, dtype)
        with jax.enable_x64(True):
            point = jax.eval_shape(type(problem).pack, problem, array)
        if self.label is None:
            rules = trace_optimizer(self.optimizer, array, point)
        else:
            rules = _trace_named_optimizer(*self.label, array, point)
        noise = NoiseStream.with_seed(0) if rules.is_noisy else None
        return replace_fields(self, optimizer=None, rules=rules, noise=noise)

    @property
    def is_noisy(self) -> bool:
        return self.noise is not None

    def with_seed(self, seed: int) -> Optax:
        if self.noise is None:
            return self
        return replace_fields(self, noise=NoiseStream.with_seed(seed))

    def with_run_indices(self, index: Int[np.ndarray | Array, "*runs"], stages: int) -> Optax:
        if self.noise is None:
            return self
        return replace_fields(self, noise=self.noise.with_indices(index, stages))

    @property
    def is_synchronous(self) -> bool:
        return self.has_fixed_budget and self.rules is not None and any(self.rules.is_clock)

    def init(self, stage: Stage, point: Point, previous: Point) -> _OptaxState:
        params = point if self.rules.is_elementwise else stage.problem.unpack(point)
        leaves = self.rules.init(params)
        if self.noise is not None:
            leaves = self.noise.fold_into(leaves)
        return self._create_state(stage, point, no_steps(), leaves)

    def step(self, stage: Stage, state: _OptaxState) -> _OptaxState:
        leaves, gradient = eqx.combine(state.leaves, state.clock), self.gradient(stage, state)
        point, leaves = call_with_fast_arithmetic(
            self._update, leaves, stage, state.point, gradient
        )
        return self._create_state(stage, point, state.steps + 1, leaves)

    def _update(self, leaves: list[Array], stage: Stage, point: Point, gradient: Point) -> Any:
        # Separate scalars are faster, but would change an optimiser that takes norms leaf by leaf.
        pack, unpack = stage.problem.pack, stage.problem.unpack
        if self.rules.is_elementwise:
            pack = unpack = lambda point: point
        if self.subgradient:
            gradient = stage.compute_subgradient(point, gradient)
        else:
            gradient = sparsity.compute_min_norm_subgradient(stage, point, gradient)

        def project(x: Point) -> Point:
            if self.subgradient:
                return x
            return sparsity.project_onto_orthant(stage, point, gradient, x)

        update, leaves = self.rules.step(
            unpack(gradient), leaves, unpack(point), lambda x: stage.value(project(pack(x)))
        )
        factor = 1 if self.step_size is None else self.step_size
        return project(tree_linalg.add(point, factor, pack(update))), leaves

    def _create_state(
        self, stage: Stage, point: Point, steps: Array, leaves: list[Array]
    ) -> _OptaxState:
        is_clock = list(self.rules.is_clock) if self.is_synchronous else False
        clock, per_run = eqx.partition(leaves, is_clock)
        return _OptaxState(point, self.compute_cached_gradient(stage, point), steps, per_run, clock)
