"""`LinearSEM`: the problem of fitting a linear structural equation model on d nodes."""

from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, PyTree
from numpy.typing import ArrayLike

from jaxdag.core import tree_linalg, validation
from jaxdag.core.labels import Names, align_matrix, get_default_names, get_labels
from jaxdag.core.parameters import Number
from jaxdag.core.tree_linalg import Point
from jaxdag.graphs import exact_search, metrics
from jaxdag.graphs.generators import compute_total_effects
from jaxdag.graphs.matrices import matmul
from jaxdag.problems.classifiers import OutcomeClassifier, Unranked
from jaxdag.problems.graph import GraphProblem
from jaxdag.problems.objective import trace_scalar_function
from jaxdag.problems.sem import arguments
from jaxdag.problems.sem.acyclicity import ACYCLICITY_FUNCTIONS, logdet
from jaxdag.problems.sem.losses import LOSSES, Loss, Square
from jaxdag.problems.sem.order_classifier import OrderClassifier
from jaxdag.tracing.traced_function import TracedFunction, replace_fields

Matrices = Float[np.ndarray | Array, "*runs d d"]
Acyclicity = Callable[[Square], Float[Array, ""]]

MAX_HESSIAN_NODES = 32  # A Hessian has d^4 entries, and takes d^6 operations to factor.
DEFAULT_SETTINGS = {
    "loss": "least-squares",
    "acyclicity": "logdet",
    "l1": 0.0,
    "s": 1.0,
    "threshold": 0.3,
    "diagonal": False,
}
"""The settings that a learner may set too, with their values if neither sets them."""


def order_settings(names: Container[str]) -> tuple[str, ...]:
    """Return the keys of `DEFAULT_SETTINGS` that are in `names`, in a fixed order."""
    return tuple(name for name in DEFAULT_SETTINGS if name in names)


def _convert_settings(**settings: object) -> dict[str, object]:
    """Validate and convert the settings that are not None."""
    converters: dict[str, Callable[[Any], object]] = {
        "loss": arguments.validate_loss,
        "acyclicity": arguments.validate_acyclicity,
        "diagonal": bool,
    }
    return {
        name: converters[name](x) if name in converters else arguments.validate_setting(x, name)
        for name, x in settings.items()
        if x is not None
    }


class LinearSEM(GraphProblem):
    """g = mu (f + l1 |W|) + h on up to 200 nodes. A point is a (d, d) matrix W of edge weights.

    Each of `acyclicity`, `loss`, `l1`, `s`, `threshold` and `diagonal` that is None takes a
    learner's value, or else "logdet", "least-squares", 0, 1, 0.3 and False. One that is given
    replaces a built-in learner's default.

    Args:
        covariance: (d, d), or (N, d, d) for `solve`. It may be singular.
        acyclicity: h: "logdet", "polynomial", "expm" or a JAX function of W. Log-det needs the
            spectral radius of W * W below `s`: a start outside is scaled down, and a run that
            leaves is DIVERGED.
        loss: f: "least-squares", "likelihood-ev" (equal noise variances), "likelihood-nv" (free
            ones) or a JAX function of W and the covariance.
        l1: The weight of the sum of absolute weights. Like a method's numbers, it may be (K,) by
            stage, (N, 1) by run or (N, K).
        s: In log-det's h = d log s - log det(s I - W * W). It takes the shapes of `l1`.
        samples: The row count of the data, one number or (N,). `learners.fast` penalises edges
            more if it is small. None is the population.
        truth: The weights of a DAG, which the metrics compare each run with.
        threshold: For the metrics, a weight must be larger than this to count as an edge.
        diagonal: Optimise the diagonal of W too. By default it is ignored, and returned as 0.
        search: Whether to rank runs against the exact least-squares optimum, which takes 2^d
            steps to find. By default they are for least squares without L1, on up to 20 nodes
            or `from_weights`. Other runs are UNRANKED.
        names: Of the nodes. Default: the column labels of `covariance` or else of `truth`.
            Labelled matrices, including starts, are matched to them by label.

    Example:
        >>> import jaxdag as jd
        >>> jd.LinearSEM([[1, 2], [2, 5]]).optimum
        array([[0., 2.],
               [0., 0.]])
    """

    covariance: Float[Array, "*runs d d"]
    acyclicity: str | Acyclicity | None = eqx.field(static=True)
    loss: str | Loss | None = eqx.field(static=True)
    l1: Any
    s: Any
    samples: Any
    truth: Matrices | None = eqx.field(repr=False)
    threshold: Any
    diagonal: bool = eqx.field(static=True)
    search: bool | None = eqx.field(static=True)
    names: Names | None = eqx.field(static=True, repr=False)
    """None after `with_traced_functions`, so that compiled programs do not depend on them."""
    explicit_settings: tuple[str, ...] = eqx.field(static=True, repr=False)
    """The names in `DEFAULT_SETTINGS` that the user has set."""
    known_optimum: Matrices | None = eqx.field(repr=False)
    """Set by `from_weights`, or by `with_traced_functions` if runs are ranked."""
    functions: dict[str, TracedFunction] = eqx.field(repr=False)
    """The user's `loss` and `acyclicity` after tracing. Those fields are then None."""

    RULES: ClassVar[dict[str, validation.Rule]] = arguments.RULES | {"samples": arguments.SAMPLES}
    STAGED: ClassVar[tuple[str, ...]] = ("l1", "s")
    HAS_ZERO_IN_DOMAIN: ClassVar[bool] = True

    def __init__(
        self,
        covariance: ArrayLike,
        acyclicity: str | Acyclicity | None = None,
        *,
        loss: str | Loss | None = None,
        l1: Number | None = None,
        s: Number | None = None,
        samples: ArrayLike | None = None,
        truth: ArrayLike | None = None,
        threshold: Number | None = None,
        diagonal: bool | None = None,
        search: bool | None = None,
        names: Sequence[Hashable] | None = None,
    ) -> None:
        covariance, labels = align_matrix(covariance, names, "covariance")
        self.covariance = arguments.validate_covariance(covariance)
        if labels is not None and not len(labels) == len(set(labels)) == self.nodes:
            raise ValueError(f"names must be {self.nodes} distinct labels; got {labels!r:.200}")
        truth, labels = align_matrix(truth, labels or get_default_names(self.nodes), "truth")
        self.names = get_labels(labels or ())
        explicit = _convert_settings(
            loss=loss, acyclicity=acyclicity, l1=l1, s=s, threshold=threshold, diagonal=diagonal
        )
        for name, value in (_convert_settings(**DEFAULT_SETTINGS) | explicit).items():
            setattr(self, name, value)
        self.explicit_settings = order_settings(explicit)
        self.samples = arguments.validate_samples(samples)
        self.truth = arguments.validate_truth(truth, self.covariance.shape[-1])
        self.search = search
        self.known_optimum, self.functions = None, {}

    @classmethod
    def from_weights(
        cls, weights: ArrayLike, acyclicity: str | Acyclicity | None = None, **settings: Any
    ) -> Self:
        """Return the population problem of X = X W + noise, with unit noise variances.

        Args:
            weights: A DAG or N of them, which become the `truth`.
            acyclicity, settings: As for `LinearSEM`.

        Returns:
            The problem. Its optimum is these weights, so it needs no search at any size.
        """
        weights, names = align_matrix(weights, settings.get("names"), "weights")
        weights, settings = arguments.validate_dag(weights), settings | {"names": names}
        effects = compute_total_effects(weights)
        problem = cls(matmul(effects.mT, effects), acyclicity, **settings)
        truth = weights if problem.truth is None else problem.truth
        # In every order the residual variances multiply to 1, so none sums to less than W's d.
        return replace_fields(problem, truth=truth, known_optimum=weights)

    @classmethod
    def from_data(
        cls, data: ArrayLike, acyclicity: str | Acyclicity | None = None, **settings: Any
    ) -> Self:
        """Return the problem for a table of observations.

        Args:
            data: n rows of d columns, whose labels name the nodes. n may be less than d.
            acyclicity, settings: As for `LinearSEM`.

        Returns:
            The problem for their covariance, centred and divided by n, with n as its `samples`.
        """
        from jaxdag.data.table_validation import compute_covariance  # pandas is slow to import

        covariance = compute_covariance(data, may_be_singular=True)
        return cls(covariance, acyclicity, **{"samples": np.shape(data)[0], **settings})

    def replace(
        self,
        *,
        loss: str | Loss | None = None,
        acyclicity: str | Acyclicity | None = None,
        l1: Number | None = None,
        s: Number | None = None,
        threshold: Number | None = None,
        diagonal: bool | None = None,
    ) -> Self:
        """Return a problem with the same data and other settings.

        Args:
            loss, acyclicity, l1, s, threshold, diagonal: As for `LinearSEM`. None changes nothing.

        Returns:
            A copy, which shares this problem's arrays.
        """
        fields = _convert_settings(
            loss=loss, acyclicity=acyclicity, l1=l1, s=s, threshold=threshold, diagonal=diagonal
        )
        explicit = order_settings({*self.explicit_settings, *fields})
        return self.override_settings(fields | {"explicit_settings": explicit}, {})

    @property
    def nodes(self) -> int:
        return self.covariance.shape[-1]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.nodes, self.nodes

    @property
    def optimum(self) -> Matrices | None:
        """A best DAG under least squares: None past 20 nodes, NaN for a singular covariance."""
        if self.known_optimum is None and self.nodes <= exact_search.MAX_NODES:
            return exact_search.find_optimal_weights(self.covariance)
        return self.known_optimum

    @property
    def _is_ranked(self) -> bool:
        if self.search is not None:
            return self.search
        # A sweep over sampled data would need a host callback in every run, and has its metrics.
        is_sampled = self.truth is not None and validation.is_traced(self.covariance)
        max_nodes = exact_search.MAX_DEVICE_NODES if is_sampled else exact_search.MAX_NODES
        is_cheap = self.known_optimum is not None or self.nodes <= max_nodes
        return is_cheap and self.loss == "least-squares" and self.l1 is None

    def require_optimum(self) -> Matrices:
        if (optimum := self.optimum) is None:
            raise ValueError(
                f"the search for the exact optimum is limited to {exact_search.MAX_NODES} nodes; "
                f"got {self.nodes}. Omit search, and pass truth to measure the runs against"
            )
        return optimum

    def validate_hessian_size(self) -> None:
        if self.nodes > MAX_HESSIAN_NODES:
            raise ValueError(
                f"a Hessian fits only up to {MAX_HESSIAN_NODES} nodes; got {self.nodes}. "
                "GradientFlow and ProximalHeavyBall need one, as do derivatives of a stage without "
                "steps, and the default step size for a likelihood or your own loss or h. Use "
                "ADMM(steps=1000) for least squares, OrthantLBFGS(), or a step_size with steps"
            )

    def with_traced_functions(self, dtype: DTypeLike) -> Self:
        settings = {"loss": self.loss, "acyclicity": self.acyclicity}
        functions = {n: self.trace_setting(n, f, dtype) for n, f in settings.items() if callable(f)}
        return replace_fields(
            self,
            names=None,
            functions=self.functions | functions,
            explicit_settings=(),  # A static field, so other names would compile another program.
            known_optimum=self.require_optimum() if self._is_ranked else None,
            **dict.fromkeys(functions),
        )

    def trace_setting(
        self, name: str, function: Callable[..., Array], dtype: DTypeLike
    ) -> TracedFunction:
        matrices = [jax.ShapeDtypeStruct(self.shape, dtype)] * (2 if name == "loss" else 1)
        usage = "W and the covariance, each" if name == "loss" else "W,"
        usage += f" of shape {self.shape},"
        with jax.default_matmul_precision("highest"):
            return trace_scalar_function(name, function, *matrices, usage=usage)

    def override_settings(
        self, settings: dict[str, object], functions: dict[str, TracedFunction]
    ) -> Self:
        inherited = {name: f for name, f in self.functions.items() if name not in settings}
        return replace_fields(self, functions=inherited | functions, **settings)

    def without_optimum_search(self) -> Self:
        return replace_fields(self, search=False) if self.known_optimum is None else self

    def to_adjacency(self, point: Array) -> Array:
        return point

    def restrict_to_graph(self, point: Array, graph: Array) -> Array:
        return jnp.where(graph, point, 0)

    @property
    def metric_bounds(self) -> dict[str, metrics.Bounds]:
        bounds = {} if self.truth is None else {"varsortability": metrics.FRACTION_BOUNDS}
        return super().metric_bounds | bounds

    def compute_metrics(self, point: Array) -> dict[str, Array]:
        values = super().compute_metrics(point)
        if self.truth is not None:
            variances = jax.lax.stop_gradient(jnp.diagonal(self.covariance))
            truth = jnp.asarray(self.truth) != 0
            values["varsortability"] = metrics.compute_varsortability(truth, variances)
        return values

    def get_unbatched_ndims(self) -> PyTree[int]:
        ndims = jax.tree.map(lambda _: 2, self).map_staged(lambda _: 1)
        samples = None if self.samples is None else 0
        functions = jax.tree.map(np.ndim, self.functions)
        return replace_fields(ndims, samples=samples, threshold=0, functions=functions)

    def is_valid(self) -> Any:
        valid = super().is_valid() & jnp.isfinite(self.covariance).all()
        return valid if self.known_optimum is None else valid & ~jnp.isinf(self.known_optimum).any()

    def pack(self, point: Array) -> Point:
        """Return the free entries of `point` in row-major order."""
        if self.diagonal:
            return point.ravel()
        return point.ravel()[:-1].reshape(self.nodes - 1, -1)[:, 1:].ravel()

    def unpack(self, point: Point) -> Array:
        if self.diagonal:
            return point.reshape(self.shape)
        rows = jnp.pad(point.reshape(self.nodes - 1, -1), ((0, 0), (1, 0)))
        return jnp.pad(rows.ravel(), (0, 1)).reshape(self.shape)

    def project_into_domain(self, point: Point) -> Point:
        """Scale a start outside log-det's domain until no row of W * W sums to more than s / 2."""
        if self.acyclicity != "logdet":
            return point
        outside = ~jnp.isfinite(self.h(jax.lax.stop_gradient(point)))
        max_row_sum = (self.unpack(point) ** 2).sum(axis=1).max()
        return point / jnp.sqrt(jnp.where(outside, 2 * max_row_sum / self.s, 1))

    def f(self, point: Point) -> Array:
        loss: Any = self.functions.get("loss", self.loss)
        loss = LOSSES[loss] if isinstance(loss, str) else loss
        return jnp.asarray(loss(self.unpack(point), self.covariance), point.dtype)

    def h(self, point: Point) -> Array:
        if isinstance(self.acyclicity, str):
            return self._compute_acyclicity(self.unpack(point * point))
        penalty: Any = self.functions.get("acyclicity", self.acyclicity)
        return jnp.asarray(penalty(self.unpack(point)), point.dtype)

    def _compute_acyclicity(self, squares: Array) -> Array:
        """Return the built-in h as a function of `squares` = W * W."""
        if self.acyclicity == "logdet":
            return logdet(squares, self.s)
        return ACYCLICITY_FUNCTIONS[str(self.acyclicity)](squares)

    @property
    def l1_penalty(self) -> Array | None:
        return self.l1

    @property
    def judge(self) -> OutcomeClassifier:
        return OrderClassifier() if self._is_ranked else Unranked()

    def distance(self, point: Point) -> Array:
        return self.judge.distance(self, point)

    def curvature(self, mu: Array, point: Point) -> Array:
        """Return a bound on the Hessian, plus a term that limits the weight a step adds to cycles.

        With G the gradient of h in A = W * W, Schur's test bounds h's Hessian by the largest
        entry of 2 G + 4 dG(tA)/dt. A step against h only shrinks weights. A step against f adds
        some B to A, and stays in log-det's domain as no column of (I - A)^-1 B sums past 1/2.
        """
        if self.loss != "least-squares" or not isinstance(self.acyclicity, str):
            return super().curvature(mu, point)
        weights = self.unpack(point)
        squares = weights * weights
        grad_h, growth = jax.jvp(jax.grad(self._compute_acyclicity), (squares,), (squares,))
        hessian = mu * abs(self.covariance).sum(axis=1).max()
        hessian += self.pack(2 * grad_h + 4 * growth).max()
        sums = grad_h.sum(axis=1, keepdims=True)
        grad_f = mu * abs(self.unpack(jax.grad(self.f)(point)))
        return hessian + (grad_f * (8 * sums * abs(weights) + 2 * jnp.sqrt(sums))).sum(axis=0).max()

    def length(self, mu: Array, point: Point) -> Array:
        # Valleys cross where both weights of a pair are small, and are sqrt(mu) wide there.
        scale = self.compute_gradient_scale(mu, point) if self.loss == "least-squares" else mu
        s = self.s if self.acyclicity == "logdet" else 1
        width = jnp.sqrt(tree_linalg.fast_minimum(scale, s))
        size = tree_linalg.fast_maximum(abs(point).max(), width)
        if self.acyclicity != "logdet":
            return size
        # At large mu the minimum is near the domain's boundary, where the determinant vanishes.
        return size * tree_linalg.fast_minimum(10 * jnp.exp(-self.h(point) / (self.nodes // 2)), 1)

    def compute_gradient_scale(self, mu: Array, point: Point) -> Array:
        if self.loss != "least-squares":
            return super().compute_gradient_scale(mu, point)
        return mu * self.covariance.ravel()[:: self.nodes + 1].min()


def get_node_names(problem: object) -> Names | None:
    return problem.names if isinstance(problem, LinearSEM) else None


def align_points[Points](problem: object, points: Points, parameter: str) -> Points | np.ndarray:
    """Order labelled weight matrices like the nodes of a `LinearSEM`. Other input is unchanged."""
    if not isinstance(problem, LinearSEM):
        return points
    return align_matrix(points, problem.names or get_default_names(problem.nodes), parameter)[0]
