"""Random linear models, which replace the problem in `sweep` and `tune`: a graph per run."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jaxdag.core import validation
from jaxdag.core.parameters import Distribution, Grid, Number, Parameter, is_parameter
from jaxdag.core.validation import Rule
from jaxdag.graphs import generators, noise
from jaxdag.problems.base import ProblemDistribution
from jaxdag.problems.sem import arguments
from jaxdag.problems.sem.losses import Loss, Square
from jaxdag.problems.sem.model import DEFAULT_SETTINGS, Acyclicity, LinearSEM, order_settings
from jaxdag.tracing.traced_function import replace_fields

ShouldContinue = Callable[[Array, Array], Array | bool]
"""Whether to continue simulating, given the index of a run and of its current block of rows."""

_GAUSSIAN_SAMPLES = Rule("from 2 to 1e9", lambda v: (v >= 2) & (v <= 1e9))
_SIMULATED_SAMPLES = Rule(
    "from 2 to 1e6 unless the noise is gaussian, as every row is simulated",
    lambda v: (v >= 2) & (v <= 1e6),
)
_FORWARDED_SETTINGS = (*DEFAULT_SETTINGS, "search")
_RULES = {
    "edges_per_node": validation.NOT_NEGATIVE,
    "low": validation.NOT_NEGATIVE,
    "high": validation.NOT_NEGATIVE,
    "noise_ratio": Rule("finite and at least 1", lambda v: (v >= 1) & (v < np.inf)),
}


class _DeviceRng:
    """The methods of a NumPy Generator that `generators` calls, consuming fixed `uniforms`."""

    def __init__(self, uniforms: Array) -> None:
        self.remaining = uniforms

    def uniform(self, low: float, high: float, size: tuple[int, ...]) -> Array:
        consumed, self.remaining = jnp.split(self.remaining, [math.prod(size)])
        return low + (high - low) * consumed.reshape(size)

    def integers(self, low: int, high: int, size: tuple[int, ...]) -> Array:
        return jnp.floor(self.uniform(low, high, size))

    def permutation(self, count: int) -> Array:
        return self.uniform(0, 1, (count,)).argsort()


def _parse_nodes(value: object) -> int:
    if isinstance(value, list | tuple | np.ndarray) and np.ndim(value):
        raise ValueError(f"nodes must be one whole number, or like grid:10,20; got {value}")
    arguments.validate_node_count(nodes := validation.validate_count(value, "nodes", 2, 2**62))
    return nodes


def _parse_noise(value: object) -> str:
    if (name := str(value).strip().lower()) not in noise.FAMILIES:
        raise ValueError(f"unknown noise {value!r:.80}. Choose from: {', '.join(noise.FAMILIES)}")
    return name


def _parse_standardize(value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"standardize must be true or false; got {value!r:.80}")
    return bool(value)


def _make_grid_field(convert: Callable[[Any], Any], **options: Any) -> Any:
    """Return a field for a static setting or a `Grid` of it. `convert` validates each value."""

    def convert_grid(value: object) -> object:
        if isinstance(value, Distribution):
            raise ValueError("nodes, names and switches may be a Grid, but not a distribution")
        if not isinstance(value, Grid):
            return convert(value)
        for item in value.values.tolist():
            convert(item)
        return value

    return eqx.field(converter=convert_grid, metadata={"fixed": convert}, **options)


def _make_number_field(name: str, default: float | None, **options: Any) -> Any:
    """Return a field for one number, a grid or a distribution."""

    def convert(value: object) -> object:
        number = validation.to_floats(value, name)
        if not (isinstance(number, float | Parameter) or number is default):
            raise ValueError(f"{name} must be one number, a Grid or a distribution; got {value}")
        return number

    return eqx.field(default=default, converter=convert, **options)


def _make_staged_field(name: str) -> Any:
    """Return a field for a number that may also have a value for each stage."""

    def convert(value: object) -> object:
        if np.ndim(number := arguments.validate_setting(value, name)) > 1:
            raise ValueError(f"{name} has a value per run; use a Grid or a distribution")
        return number

    return eqx.field(default=None, converter=convert, kw_only=True)


def _is_default(name: str, value: object) -> bool:
    return isinstance(value, str | float | int) and value == DEFAULT_SETTINGS[name]


def _get_extremes(value: Number) -> np.ndarray:
    return value.get_extreme_values() if isinstance(value, Parameter) else np.ravel(value)


def _require_integer(name: str, value: Number | None) -> None:
    """Raise unless a number or a grid holds integers. A distribution's draws are rounded."""
    validation.to_integers(value.values if isinstance(value, Grid) else value, name)


class RandomSEM(ProblemDistribution):
    """The settings and the data that all families of random graphs have in common."""

    nodes: int | Grid = _make_grid_field(_parse_nodes)
    edges_per_node: Number = _make_number_field("edges_per_node", 1)
    acyclicity: str | Acyclicity | Grid = _make_grid_field(
        arguments.validate_acyclicity, default=None
    )
    low: Number = _make_number_field("low", 0.5)
    high: Number = _make_number_field("high", 2)
    samples: Number | None = _make_number_field("samples", None, kw_only=True)
    noise: str | Grid = _make_grid_field(_parse_noise, default="gaussian", kw_only=True)
    noise_ratio: Number = _make_number_field("noise_ratio", 1, kw_only=True)
    standardize: bool | Grid = _make_grid_field(_parse_standardize, default=False, kw_only=True)
    loss: str | Loss | Grid = _make_grid_field(arguments.validate_loss, default=None, kw_only=True)
    l1: Number | None = _make_staged_field("l1")
    s: Number = _make_staged_field("s")
    threshold: Number = _make_number_field("threshold", None, kw_only=True)
    diagonal: bool | None = eqx.field(default=None, static=True, kw_only=True)
    search: bool | None = eqx.field(default=None, static=True, kw_only=True)
    explicit_settings: tuple[str, ...] = eqx.field(
        default=None, static=True, kw_only=True, repr=False
    )

    HAS_PARAMETERS: ClassVar[bool] = True
    STAGED: ClassVar[tuple[str, ...]] = LinearSEM.STAGED

    def __post_init__(self) -> None:
        explicit = {name for name in DEFAULT_SETTINGS if getattr(self, name) is not None}
        for name in DEFAULT_SETTINGS.keys() - explicit:
            setattr(self, name, DEFAULT_SETTINGS[name])
        if self.explicit_settings is not None:  # `dataclasses.replace` passes the defaults too.
            explicit = {name for name in explicit if not _is_default(name, getattr(self, name))}
        self.explicit_settings = order_settings({*explicit, *(self.explicit_settings or ())})

    def __check_init__(self) -> None:
        for name, rule in (_RULES | arguments.RULES | {"samples": self._samples_rule}).items():
            validation.validate_range(name, getattr(self, name), rule)
        _require_integer("samples", self.samples)
        low, high = _get_extremes(self.low), _get_extremes(self.high)
        if self.low is not self.high and low.max(initial=0) > high.min(initial=np.inf):
            raise ValueError(f"weights need low <= high; got {low.max():g} and {high.min():g}")

    @property
    def _samples_rule(self) -> Rule:
        families = self.noise.values if isinstance(self.noise, Grid) else [self.noise]
        is_gaussian = set(map(_parse_noise, families)) == {"gaussian"}
        return _GAUSSIAN_SAMPLES if is_gaussian else _SIMULATED_SAMPLES

    @abc.abstractmethod
    def draw_edges(self, nodes: int, edges_per_node: Array, rng: _DeviceRng) -> Bool[Array, "d d"]:
        """Return the adjacency matrix of one DAG, before its nodes are permuted."""

    def replace(self, **settings: Any) -> Self:
        """Return the same graphs and data with other settings, as in `LinearSEM.replace`."""
        settings = {name: value for name, value in settings.items() if value is not None}
        explicit = order_settings({*self.explicit_settings, *settings})
        return replace_fields(dataclasses.replace(self, **settings), explicit_settings=explicit)

    def get_static_settings(self) -> dict[str, Any]:
        names = [field.name for field in dataclasses.fields(self) if "fixed" in field.metadata]
        if self._has_unit_noise:  # The population's optimum is then known without a search.
            names.append("noise_ratio")
        return {name: getattr(self, name) for name in names}

    @property
    def _has_unit_noise(self) -> bool:
        return isinstance(self.noise_ratio, float) and self.noise_ratio == 1

    def get_static_grids(self) -> dict[str, np.ndarray]:
        return {
            field.name: np.array([field.metadata["fixed"](item) for item in grid.values.tolist()])
            for field in dataclasses.fields(self)
            if "fixed" in field.metadata and isinstance(grid := getattr(self, field.name), Grid)
        }

    def with_example_values(self) -> Self:
        def is_varied(value: object) -> bool:
            return value is not self and is_parameter(value)

        return jax.tree.map(lambda x: 2.0 if is_varied(x) else x, self, is_leaf=is_varied)

    @property
    def uniform_shape(self) -> tuple[int, ...]:
        # The edges, magnitudes, signs and permutation never use the last one, which seeds the data.
        return (3 * self._node_count**2,)

    def quantile(self, u: Array, should_continue: ShouldContinue = lambda run, block: True) -> Any:
        """Return a problem per row of `u`. Fields may have a value per run. Sampling needs x64."""
        fields = {name: getattr(self, name) for name in (*_RULES, "samples")}
        numbers = {name: jnp.broadcast_to(x, len(u)) for name, x in fields.items() if x is not None}
        weights = jax.vmap(self._draw_weights)(u, numbers)
        settings = {name: getattr(self, name) for name in _FORWARDED_SETTINGS}

        if self.samples is None and self._has_unit_noise and not self.standardize:
            problem = LinearSEM.from_weights(weights, **settings)
            return replace_fields(problem, explicit_settings=self.explicit_settings)
        keys = jax.lax.bitcast_convert_type(u[:, -1], jnp.uint64)
        samples = None if self.samples is None else jnp.round(numbers["samples"])
        noise_cov = self._draw_noise_covariances(keys, samples, should_continue)
        covariance, truth = jax.vmap(self._compute_covariance)(keys, weights, noise_cov, numbers)
        problem = LinearSEM(covariance, samples=samples, truth=truth, **settings)
        return replace_fields(problem, explicit_settings=self.explicit_settings)

    def _draw_weights(self, uniforms: Array, numbers: dict[str, Array]) -> Square:
        """Return one graph, or NaN (an INVALID run) if a value in `numbers` is out of range."""
        rng, low, high = _DeviceRng(uniforms), numbers["low"], numbers["high"]
        edges = self.draw_edges(self._node_count, numbers["edges_per_node"], rng)
        rules = _RULES | {"samples": self._samples_rule}
        in_range = jnp.array([low <= high, *(rules[n].predicate(x) for n, x in numbers.items())])
        is_valid = in_range.all()
        weights = generators.draw_weights_and_permute(edges, rng, low, high)
        return jnp.where(is_valid, weights, jnp.nan)

    @property
    def _node_count(self) -> int:
        assert isinstance(self.nodes, int)
        return self.nodes

    def _draw_noise_covariances(
        self, keys: Array, samples: Array | None, should_continue: ShouldContinue
    ) -> Float[Array, "runs d d"]:
        """Return each run's sample covariance of noise with unit variances."""
        nodes, family = self._node_count, str(self.noise)
        if samples is None:
            return jnp.broadcast_to(jnp.eye(nodes), (len(keys), nodes, nodes))
        samples = jnp.where(self._samples_rule.predicate(samples), samples, 2)
        if family == "gaussian":
            return jax.vmap(noise.draw_gaussian_covariance, (0, 0, None))(keys, samples, nodes)

        def simulate_run(run: Array) -> Array:
            is_active = functools.partial(should_continue, run)
            return noise.simulate_covariance(keys[run], samples[run], nodes, family, is_active)

        # Sequential, so that one block of rows is in memory and each run costs its own row count.
        return jax.lax.map(simulate_run, jnp.arange(len(keys)))

    def _compute_covariance(
        self, key: Array, weights: Square, noise_cov: Square, numbers: dict[str, Array]
    ) -> tuple[Square, Square]:
        """Return the covariance of one run's data, and the true weights in that data's units."""
        u = noise.draw_stream(key, "variances", jnp.arange(1), self._node_count)[0]
        noise_scale = jnp.sqrt(1 + (numbers["noise_ratio"] - 1) * u)
        effects = noise_scale[:, None] * generators.compute_total_effects(weights)
        covariance = effects.T @ noise_cov @ effects
        if not self.standardize:
            return covariance, weights
        variances = jnp.diagonal(covariance)
        std = jnp.sqrt(variances)
        # Variances of exactly 1 keep rounding errors from ordering the nodes.
        correlation = covariance / jnp.outer(std, std)
        correlation = jnp.where(np.eye(self._node_count, dtype=bool), 1, correlation)
        return correlation, weights * std[:, None] / std[None]


class ErdosRenyi(RandomSEM):
    """A `LinearSEM` with a graph from `graphs.erdos_renyi` and its data, drawn anew for each run.

    Every number, name and `standardize` may be a `Grid`, and every number but `nodes` a
    distribution. Run i has the same edges in all cells of one size and density. Each problem has
    its `truth`.

    Args:
        nodes: From 2 to 200.
        edges_per_node, low, high: As in `graphs.erdos_renyi`.
        samples: The rows of data, which may be fewer than the nodes. None is the population. At
            most 1e9 with Gaussian noise and 1e6 with any other. A drawn number is rounded.
        noise: "gaussian", "exponential", "gumbel" or "uniform". The population's covariance is
            the same for all.
        noise_ratio: Each node's noise variance is uniform on [1, `noise_ratio`].
        standardize: Scale every column to variance 1. The truth is then in those units.
        acyclicity, loss, l1, s, threshold, diagonal, search: As in `LinearSEM`.
        explicit_settings: The names of the settings that the caller passed, which a learner does
            not replace. It is inferred, and is an argument only for `dataclasses.replace`.

    Example:
        >>> import jaxdag as jd
        >>> jd.ErdosRenyi(20, edges_per_node=2, samples=jd.Grid([100, 1000])).noise
        'gaussian'
    """

    def draw_edges(self, nodes: int, edges_per_node: Array, rng: _DeviceRng) -> Bool[Array, "d d"]:
        return generators.draw_uniform_edges(nodes, edges_per_node, rng)


class ScaleFree(RandomSEM):
    """As `ErdosRenyi`, with a graph from `graphs.scale_free`.

    Args:
        edges_per_node: An integer. A drawn value is rounded.
        hubs: "children" or "parents", as in `graphs.scale_free`, or a `Grid` of them.
        nodes, acyclicity, low, high, samples, noise, noise_ratio: As in `ErdosRenyi`.
        standardize, loss, l1, s, threshold, diagonal, search, explicit_settings: Likewise.

    Example:
        >>> import jaxdag as jd
        >>> jd.ScaleFree(nodes=5, edges_per_node=2).acyclicity
        'logdet'
    """

    hubs: str | Grid = _make_grid_field(generators.parse_hubs, default="children", kw_only=True)

    def __check_init__(self) -> None:
        _require_integer("edges_per_node of a scale-free graph", self.edges_per_node)

    def draw_edges(self, nodes: int, edges_per_node: Array, rng: _DeviceRng) -> Bool[Array, "d d"]:
        labels, is_earlier = jnp.arange(nodes), np.tri(nodes, k=-1, dtype=bool)
        pair = np.maximum(is_earlier.cumsum().reshape(nodes, nodes) - 1, 0)
        exponentials = -jnp.log(rng.uniform(0, 1, (int(is_earlier.sum()),)))[pair]

        def add_node(degree: Array, node: Array) -> tuple[Array, Array]:
            # The smallest of exponential variates with rates 1 + degree are a weighted sample
            # without replacement.
            variates = jnp.where(labels < node, exponentials[node] / (1 + degree), jnp.inf)
            rank = variates.argsort().argsort()
            is_neighbor = rank < jnp.minimum(node, jnp.round(edges_per_node))
            if self.hubs == "parents":
                degree += is_neighbor.sum() * (labels == node)
            return degree + is_neighbor, is_neighbor

        edges = jax.lax.scan(add_node, jnp.zeros(nodes, int), labels)[1]
        return edges.T if self.hubs == "parents" else edges
