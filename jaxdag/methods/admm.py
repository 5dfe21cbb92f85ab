"""The alternating direction method of multipliers, for least squares on d nodes.

The weights are split into two copies, coupled by a multiplier. The least-squares copy is updated
by an exact solve, so the covariance's conditioning matters little. The penalised copy is updated
entrywise for L1 and h, with h replaced by a ridge penalty that has the same gradient.
"""

import math
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdag.core import validation
from jaxdag.core.tree_linalg import Point
from jaxdag.core.validation import Rule
from jaxdag.graphs import orders
from jaxdag.graphs.matrices import identity_like, matmul
from jaxdag.methods.base import count_field, no_steps, number_field
from jaxdag.methods.descent import Descent
from jaxdag.problems.base import Problem, Stage
from jaxdag.problems.sem.arguments import MAX_NODES
from jaxdag.problems.sem.losses import Square
from jaxdag.problems.sem.model import LinearSEM
from jaxdag.tracing.traced_function import replace_fields

_FRACTION = Rule("above 0 and at most 1", lambda v: (v > 0) & (v <= 1))
_MAX_ORDER_BIAS = 20  # The exponential of twice this is finite in float32.
_REFERENCE_ROW_COUNT = 1000  # From this count on, `l1_follows_rows` leaves L1 unchanged.

# The thresholds of `needs_restart`.
_AMBIGUOUS_WEIGHTS, _MIN_AMBIGUOUS_COUNT = (0.1, 0.4), 4
_MAX_VARIANCE_RATIO = 1.02
_MAX_LOG_VARIANCE_MAD = 0.1


class _AdmmCarry(NamedTuple):
    """The state that persists across stages."""

    weights: Square
    """The penalised copy. Unlike `point`, it may leave the domain of h."""
    multiplier: Square
    ridge: Square
    """An exponential moving average of `_compute_ridge`."""
    shrinkage: Array
    """h is evaluated at `shrinkage * weights`. It is below 1 only to stay in the domain of h."""
    bias: Array
    """Each node's bias towards a later position in the causal order, set by `balance`."""
    variances: Array
    """The residual variances of the least-squares copy after the last step."""


class _AdmmState(NamedTuple):
    point: Point
    gradient: None
    steps: Array
    carry: _AdmmCarry
    inverse: Square
    """Inverse of `covariance / unit + diag(penalties)`. Constant within a stage."""
    penalties: Array
    """A column, with the penalty on the edges that leave each node."""
    tie_bias: Array | None
    """Breaks ties between nodes in the short stages of a method with `restarts`."""


class ADMM(Descent):
    """Splits least squares from L1 and h, and solves the two subproblems alternately and exactly.

    It takes hundreds of steps where Adam takes tens of thousands. It works on a `LinearSEM` with
    least squares, for any h that grows with the size of each weight, and never leaves h's domain.

    Args:
        penalty: The weight of the quadratic penalty that couples the two copies of the weights,
            in units of the noise variance, which is estimated from the covariance.
        damping: The fraction by which the ridge moves towards h's gradient in a step.
        steps, tol, max_steps: As in `GradientDescent`.
        sweeps: The updates of both copies per evaluation of h, which costs more.
        relaxation: From 0 to 2. Above 1 each sweep is over-relaxed, which is often faster.
        scaling: The penalty on the edges from a node grows with its variance to this power.
        concavity: With c, the weight of L1 on an edge w is l1 / (1 + c |w|), which reduces the
            bias of L1 on strong edges. Like the next four, it changes the objective, and so needs
            `steps`.
        balance: The strength of a bias that moves nodes with large residual variances later in
            the causal order. If the noise variances are equal, it corrects wrong orders.
        balance_rate: The fraction by which that bias moves towards its target in a step.
        relative: Take mu and L1 in units of the noise variance, so that multiplying the data by
            a constant changes no weight.
        l1_follows_rows: Raise L1 where the problem's `samples` are few for its nodes, as false
            edges then fit better. From 1,000 rows on, L1 is unchanged.
        restarts: How often a run that has not converged repeats the whole schedule, each time
            with twice the steps. From 0 to 10. It needs `steps`.

    Example:
        >>> import jaxdag as jd
        >>> problem = jd.LinearSEM([[1, 2], [2, 5]])
        >>> jd.solve(problem, [0.1, 0.001], [[0, 0], [0, 0]], jd.ADMM(steps=100)).point[0].round(2)
        array([[0., 2.],
               [0., 0.]])
    """

    penalty: Array = number_field("penalty", 2.0)
    damping: Array = number_field("damping", 0.3)
    steps: Array | None = count_field("steps")
    tol: Array | None = number_field("tol")
    max_steps: Array = count_field("max_steps", 100_000)
    sweeps: int = eqx.field(
        default=1,
        static=True,
        converter=lambda value: validation.validate_count(value, "sweeps", 1, 1000),
    )
    relaxation: Array = number_field("relaxation", 1.5)
    scaling: Array = number_field("scaling", 0.3)
    concavity: Array | None = number_field("concavity")
    balance: Array | None = number_field("balance")
    balance_rate: Array = number_field("balance_rate", 0.01)
    relative: bool = eqx.field(default=False, static=True)
    l1_follows_rows: bool = eqx.field(default=False, static=True)
    restarts: int | None = eqx.field(
        default=None,
        static=True,
        converter=lambda value: (
            None if value is None else validation.validate_count(value, "restarts", 0, 10)
        ),
    )

    TAKES_L1: ClassVar[bool] = True
    UNROLLS: ClassVar[bool] = False
    CARRIES: ClassVar[bool] = True
    RULES: ClassVar[dict[str, Rule]] = Descent.RULES | {
        "penalty": validation.POSITIVE,
        "damping": _FRACTION,
        "relaxation": Rule("between 0 and 2, ends excluded", lambda v: (v > 0) & (v < 2)),
        "scaling": Rule("from 0 to 2", lambda v: (v >= 0) & (v <= 2)),
        "concavity": validation.NOT_NEGATIVE,
        "balance": validation.NOT_NEGATIVE,
        "balance_rate": _FRACTION,
    }

    def __check_init__(self) -> None:
        changes_g = self.concavity is not None or self.balance is not None
        if (changes_g or self.relative or self.l1_follows_rows) and not self.has_fixed_budget:
            raise ValueError(
                "with concavity, balance, relative or l1_follows_rows, ADMM ends away from the "
                "minima of g. Give it steps, and no tol"
            )
        if self.restarts and not self.has_fixed_budget:
            raise ValueError(
                f"restarts={self.restarts} doubles a fixed budget; give ADMM steps, and no tol"
            )

    def check_problem(self, problem: Problem) -> None:
        if not isinstance(problem, LinearSEM) or problem.loss != "least-squares":
            raise ValueError(
                "ADMM needs a LinearSEM or random graphs, with the least-squares loss. "
                "ADMM cannot follow a schedule that changes the function either, as "
                "AugmentedLagrangian and notears do. In such cases use OrthantLBFGS()"
            )

    @property
    def work(self) -> int | None:
        if not isinstance(self.steps, int | np.ndarray):
            return None
        return round(float(np.mean(self.steps)) * self.sweeps)

    @property
    def max_iterations(self) -> Array | None:
        if self.steps is None or not self.restarts:
            return self.steps
        return jax.tree.map(lambda steps: steps * 2**self.max_restarts, self.steps)

    @property
    def max_restarts(self) -> int:
        return self.restarts or 0

    def scale_budget(self, attempt: Array | int) -> Self:
        """Double `steps` per attempt, and lower `balance_rate` to keep its decay per stage."""
        assert self.steps is not None
        factor = jnp.int32(2) ** jnp.int32(attempt)
        rate = 1 - (1 - self.balance_rate) ** (1 / factor.astype(self.balance_rate.dtype))
        return replace_fields(self, steps=self.steps * factor, balance_rate=rate)

    def needs_restart(self, stage: Stage, point: Point, carry: _AdmmCarry, attempt: Array) -> Array:
        """Return whether the two copies disagree, and several weights are ambiguously small.

        Unequal noise variances and few rows have the same symptoms, which more steps do not
        remove. Both spread the residual variances of most nodes, so such runs are excluded.
        """
        problem, weights = stage.problem, stage.problem.unpack(point)
        assert isinstance(problem, LinearSEM)
        covariance = problem.covariance
        unit = _estimate_noise_variance(covariance) if self.relative else 1
        variances = orders.compute_variances(covariance / unit, identity_like(weights) - weights)
        copies_disagree = (variances > _MAX_VARIANCE_RATIO * carry.variances).any()
        low, high = _AMBIGUOUS_WEIGHTS
        ambiguous_count = ((abs(weights) > low) & (abs(weights) < high)).sum()
        # A few such weights that persist after a restart are sampling error.
        min_count = _MIN_AMBIGUOUS_COUNT * (attempt + 1) * _compute_l1_factor(problem)
        is_ambiguous = ambiguous_count >= min_count
        logs = jnp.log(carry.variances)
        has_equal_variances = jnp.median(abs(logs - jnp.median(logs))) < _MAX_LOG_VARIANCE_MAD
        return copies_disagree & is_ambiguous & has_equal_variances

    def first_carry(self, stage: Stage, point: Point) -> _AdmmCarry:
        weights = stage.problem.unpack(point)
        # At large weights expm's unclipped ridge would dominate the average for many steps.
        max_ridge = np.finfo(weights.dtype).eps ** -0.5
        ridge = jnp.minimum(jnp.nan_to_num(_compute_ridge(stage.problem, weights)), max_ridge)
        zeros = jnp.zeros_like(weights)
        bias = zeros[0] if self.balance is None else _compute_tie_bias(stage.problem)
        return _AdmmCarry(weights, zeros, ridge, jnp.ones((), weights.dtype), bias, zeros[0])

    def init(self, stage: Stage, point: Point, previous: Point) -> _AdmmState:
        self.check_problem(stage.problem)  # A schedule may have replaced the problem.
        covariance = stage.problem.covariance  # type: ignore[attr-defined]
        noise = _estimate_noise_variance(covariance)
        variance_ratios = jnp.maximum(jnp.diagonal(covariance) / noise, 1)[:, None]
        # The variance in units of which mu and L1 are expressed.
        unit = noise if self.relative else jnp.ones_like(noise)
        penalties = self.penalty * variance_ratios**self.scaling * (noise / unit)
        # Scaling the diagonal to 1 keeps the inverse accurate for any variances.
        matrix = covariance / unit + penalties * identity_like(covariance)
        scale = jax.lax.rsqrt(jnp.diagonal(matrix))
        scales = jnp.outer(scale, scale)
        inverse = jnp.linalg.inv(matrix * scales) * scales
        tie_bias = None
        if self.restarts:
            bias = _compute_tie_bias(stage.problem)
            tie_bias = bias / jnp.maximum(bias.max(), 1 / len(bias))
        # The engine sets `carry`.
        return _AdmmState(point, None, no_steps(), (), inverse, penalties, tie_bias)  # type: ignore[arg-type]

    def step(self, stage: Stage, state: _AdmmState) -> _AdmmState:
        carry = self._run_sweeps(stage, state)
        if self.balance is not None:
            target_bias = self.balance * _compute_relative_deviations(carry.variances)
            if state.tie_bias is not None:
                target_bias += state.tie_bias
            bias = carry.bias + self.balance_rate * (target_bias - carry.bias)
            carry = carry._replace(bias=jnp.clip(bias, -_MAX_ORDER_BIAS, _MAX_ORDER_BIAS))

        scaled_weights = carry.shrinkage * carry.weights
        ridge = _compute_ridge(stage.problem, scaled_weights)
        is_in_domain = jnp.isfinite(ridge).all()
        ridge = jnp.where(is_in_domain, ridge, 0)
        # The total weight of the cycles diverges at the boundary of log-det's domain. Dividing by
        # it bounds the change of the ridge, and keeps the next evaluation inside the domain.
        step_scale = is_in_domain / (1 + (ridge * scaled_weights**2).sum() / 2)
        # With `shrinkage` below 1 the ridge may not decrease, whatever h is at the scaled weights.
        ridge = jnp.where(carry.shrinkage < 1, jnp.maximum(ridge, carry.ridge), ridge)
        shrinkage = carry.shrinkage * jnp.where(is_in_domain, 1 + step_scale / 4, 0.7)
        carry = carry._replace(
            ridge=carry.ridge + self.damping * step_scale * (ridge - carry.ridge),
            shrinkage=jnp.minimum(shrinkage, 1),
        )
        point = jnp.where(is_in_domain, stage.problem.pack(scaled_weights), state.point)
        return state._replace(point=point, steps=state.steps + 1, carry=carry)

    def _run_sweeps(self, stage: Stage, state: _AdmmState) -> _AdmmCarry:
        """Return the carry after `sweeps` updates of both copies."""
        carry, penalties = state.carry, state.penalties
        identity = identity_like(carry.weights)
        ridge = carry.ridge / stage.mu
        if self.balance is not None:
            # These factors multiply to 1 around a cycle, so they only select the edge to remove.
            ridge *= jnp.outer(jnp.exp(carry.bias), jnp.exp(-carry.bias))
        free_mask = stage.problem.unpack(jnp.ones_like(state.point))
        gain = free_mask / (penalties + ridge)
        l1: Array | float = 0 if stage.problem.l1_penalty is None else stage.problem.l1_penalty
        if self.l1_follows_rows:
            l1 = l1 * _compute_l1_factor(stage.problem)
        if self.concavity is not None:
            l1 = l1 / (1 + self.concavity * abs(carry.weights))

        weights, multiplier = carry.weights, carry.multiplier
        for _ in range(self.sweeps):
            right_hand_side = penalties * (identity - weights) + multiplier
            residuals = matmul(state.inverse, right_hand_side)  # I minus the least-squares copy
            relaxed = weights + self.relaxation * (identity - residuals - weights)
            prox_argument = penalties * relaxed + multiplier
            weights = gain * (prox_argument - jnp.clip(prox_argument, -l1, l1))
            multiplier = prox_argument - penalties * weights
        # The linear system gives `covariance @ residuals`, which saves a matrix product.
        variances = (residuals * (right_hand_side - penalties * residuals)).sum(axis=0)
        return carry._replace(weights=weights, multiplier=multiplier, variances=variances)


def _compute_relative_deviations(variances: Array) -> Array:
    """Return each variance's relative difference from their mean, from -1 to 1."""
    # Rounding may leave an exact fit with a variance of 0 or less.
    variances = jnp.maximum(variances, np.finfo(variances.dtype).tiny ** 0.5)
    return (variances - variances.mean()) / (variances + variances.mean())


def _compute_tie_bias(problem: Problem) -> Array:
    """Return a bias from 0 to 1, in column order, for nodes that the data cannot distinguish.

    Without it the two edges between such nodes stay equal, and h shrinks both to zero.
    """

    def are_pairwise_close(values: Array) -> Array:
        return jnp.isclose(values[:, None], values[None], rtol=1e-5, atol=0)

    assert isinstance(problem, LinearSEM)
    covariance = problem.covariance
    are_tied = are_pairwise_close(jnp.diagonal(covariance)) & are_pairwise_close(
        abs(covariance).sum(axis=0)
    )
    return jnp.tril(are_tied, -1).sum(axis=1, dtype=covariance.dtype) / len(covariance)


def _compute_l1_factor(problem: Problem) -> Array | float:
    """Return the factor on L1 that suppresses false edges. It is 1 if there are enough rows.

    With `concavity`, L1 is nearly a cost per edge. Of d columns that are independent of a node,
    the best explains about 2 log(d) / n of its noise, so the cost is proportional to log(d) / n.
    """
    assert isinstance(problem, LinearSEM)
    if problem.samples is None:
        return 1.0
    edge_cost = _REFERENCE_ROW_COUNT * math.log(problem.nodes, MAX_NODES) / problem.samples
    # With d > n the columns span only n dimensions. Their joint correlation with the noise is then
    # higher, as their singular values grow like sqrt(d / n).
    rank_factor = jnp.sqrt(jnp.maximum(problem.nodes / problem.samples, 1))
    return jnp.maximum(edge_cost, 1) * rank_factor


def _estimate_noise_variance(covariance: Square) -> Array:
    """Return the larger of two estimates, both exact if all nodes have the same noise variance.

    The minimum variance is too small if one column is in other units. The d-th root of the
    determinant is too small if there are few rows.
    """
    min_variance = jnp.diagonal(covariance).min()
    regularised = covariance / min_variance + identity_like(covariance) / 1000
    root = jnp.exp(jnp.linalg.slogdet(regularised)[1] / len(covariance))
    return min_variance * jnp.maximum(root, 1)


@jax.custom_jvp
def _compute_ridge(problem: Problem, weights: Square) -> Square:
    """Return the R for which R * W is h's gradient. It is NaN outside h's domain."""
    return _compute_gradient_ratio(problem, weights)


@_compute_ridge.defjvp
def _compute_ridge_jvp(
    arguments: tuple[Problem, Square], tangents: tuple[Problem, Square]
) -> tuple[Square, Square]:
    """Keep tangents finite outside h's domain, where `step` ignores the ridge."""
    problem, weights = arguments
    ridge = _compute_ridge(problem, weights)
    safe_weights = jnp.where(jnp.isfinite(ridge).all(), weights, 0)
    return ridge, jax.jvp(_compute_gradient_ratio, (problem, safe_weights), tangents)[1]


def _compute_gradient_ratio(problem: Problem, weights: Square) -> Square:
    # The ridge of a zero weight is the limit of this quotient.
    tiny = np.finfo(weights.dtype).eps
    entries = jnp.where(abs(weights) < tiny, tiny, weights).ravel()
    gradient = jax.grad(replace_fields(problem, diagonal=True).h)(entries)
    return jnp.maximum(gradient / entries, 0).reshape(weights.shape)
