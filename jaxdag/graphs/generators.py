"""Random weighted DAGs, and data drawn from their linear models. W[i, j] is the edge i -> j."""

from typing import Any

import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxdag.core import validation
from jaxdag.core.labels import align_matrix, align_vector, get_default_names
from jaxdag.graphs.matrices import identity_like, matmul

Seed = int | np.random.Generator | None


def erdos_renyi(
    nodes: int, edges_per_node: float = 2, seed: Seed = None, *, low: float = 0.5, high: float = 2
) -> np.ndarray:
    """Join `edges_per_node * nodes` pairs chosen uniformly, or all pairs if there are fewer.

    Args:
        nodes: The node count.
        edges_per_node: The ratio of edges to nodes.
        seed: An integer or a NumPy Generator.
        low, high: Weights are uniform on ±[low, high].

    Returns:
        The (nodes, nodes) weights, in a random causal order.

    Example:
        >>> import jaxdag as jd
        >>> int((jd.graphs.erdos_renyi(nodes=5, edges_per_node=2, seed=0) != 0).sum())
        10
    """
    _validate_arguments(nodes, edges_per_node, low, high)
    rng = np.random.default_rng(seed)
    return draw_weights_and_permute(draw_uniform_edges(nodes, edges_per_node, rng), rng, low, high)


def scale_free(
    nodes: int,
    edges_per_node: int = 2,
    seed: Seed = None,
    *,
    low: float = 0.5,
    high: float = 2,
    hubs: str = "children",
) -> np.ndarray:
    """Grow a Barabasi-Albert graph: each new node links to `edges_per_node` earlier nodes.

    Args:
        nodes: The node count.
        edges_per_node: The number of edges that each new node adds.
        seed: An integer or a NumPy Generator.
        low, high: Weights are uniform on ±[low, high].
        hubs: With "children", a new node draws its children in proportion to 1 + in-degree, as in
            the simulators of NOTEARS, DAGMA and GOLEM. With "parents", it draws its parents in
            proportion to 1 + total degree.

    Returns:
        The (nodes, nodes) weights, in a random causal order.

    Example:
        >>> import jaxdag as jd
        >>> int((jd.graphs.scale_free(nodes=5, edges_per_node=2, seed=0) != 0).sum())
        7
    """
    _validate_arguments(nodes, edges_per_node, low, high)
    rng = np.random.default_rng(seed)
    edges = _draw_preferential_edges(nodes, edges_per_node, parse_hubs(hubs), rng)
    return draw_weights_and_permute(edges, rng, low, high)


def parse_hubs(value: object) -> str:
    """Return the orientation of a scale-free graph: "children" or "parents"."""
    if (name := str(value).strip().lower()) not in ("children", "parents"):
        raise ValueError(f"hubs must be 'children' or 'parents'; got {value!r:.80}")
    return name


def simulate(
    weights: ArrayLike,
    rows: int,
    seed: Seed = None,
    *,
    noise: str = "gaussian",
    noise_scale: ArrayLike = 1.0,
) -> np.ndarray:
    """Draw rows of X = X W + E.

    Args:
        weights: The DAG W.
        rows: The row count.
        seed: An integer or a NumPy Generator.
        noise: E is "gaussian", "uniform", "exponential" or "gumbel", with mean 0.
        noise_scale: Its standard deviation: one number, or one per node. A Series is matched to
            the labels of `weights`.

    Returns:
        An array with a column per node, in the order of the columns of `weights`.

    Example:
        >>> import jaxdag as jd
        >>> jd.graphs.simulate([[0, 2], [0, 0]], rows=100, seed=0).shape
        (100, 2)
    """
    weights, names = align_matrix(weights, None, "weights")
    weights = np.asarray(weights, float)
    if weights.ndim != 2 or weights.shape[0] != weights.shape[1]:
        raise ValueError(f"weights must be a square matrix; got shape {weights.shape}")
    validation.validate_range("weights", weights, validation.Rule("finite", np.isfinite))
    validate_acyclic(weights, "weights")
    rows = validation.validate_count(rows, "rows", 0, 2**62)
    validation.validate_range("noise_scale", noise_scale, validation.NOT_NEGATIVE)
    if np.shape(noise_scale) not in ((), (1,), (len(weights),)):
        raise ValueError(
            f"noise_scale must be one number or {len(weights)}, one per node; "
            f"got shape {np.shape(noise_scale)}"
        )
    noise_scale = align_vector(noise_scale, names or get_default_names(len(weights)), "noise_scale")
    rng = np.random.default_rng(seed)
    shape = (rows, len(weights))
    unit_noise = {
        "gaussian": lambda: rng.standard_normal(shape),
        "uniform": lambda: rng.uniform(-1, 1, shape) * np.sqrt(3),
        "exponential": lambda: rng.standard_exponential(shape) - 1,
        "gumbel": lambda: (rng.gumbel(size=shape) - np.euler_gamma) * np.sqrt(6) / np.pi,
    }
    if noise not in unit_noise:
        raise ValueError(f"Unknown noise {noise!r}. Choose from {', '.join(unit_noise)}.")
    errors = unit_noise[noise]() * np.asarray(noise_scale)
    return errors @ np.linalg.inv(np.eye(len(weights)) - weights)


def compute_total_effects[Matrix: (Array, np.ndarray)](weights: Matrix) -> Matrix:
    """Return (I - W)^-1 for DAGs, as the sum over paths. Each iteration doubles their length."""
    identity = np.array(identity_like(weights), ndmin=weights.ndim)
    effects, paths = identity + weights, weights
    for _ in range((weights.shape[-1] - 1).bit_length() - 1):
        paths = matmul(paths, paths)
        effects = effects + matmul(effects, paths)
    return effects


def _validate_arguments(nodes: int, edges_per_node: float, low: float, high: float) -> None:
    if not (nodes >= 1 and edges_per_node >= 0 and 0 <= low <= high < np.inf):
        raise ValueError(
            "A random graph needs nodes >= 1, edges_per_node >= 0 and 0 <= low <= high; got "
            f"nodes={nodes}, edges_per_node={edges_per_node}, low={low}, high={high}."
        )


def _draw_preferential_edges(
    nodes: int, edges_per_node: int, hubs: str, rng: np.random.Generator
) -> np.ndarray:
    if edges_per_node % 1:
        raise ValueError(f"A scale-free graph needs a whole edges_per_node; got {edges_per_node}.")
    edges, degree = np.zeros((nodes, nodes), bool), np.zeros(nodes, int)
    for node in range(1, nodes):
        rates, count = 1 + degree[:node], min(node, int(edges_per_node))
        neighbors = rng.choice(node, count, replace=False, p=rates / rates.sum())
        edges[node, neighbors] = True
        degree[neighbors] += 1
        degree[node] = count if hubs == "parents" else 0
    return edges.T if hubs == "parents" else edges


# `rng` is a NumPy Generator, or the substitute with which a sweep draws graphs on the device.


def draw_uniform_edges(nodes: int, edges_per_node: float | Array, rng: Any) -> Any:
    pair_index = np.zeros((nodes, nodes), int)
    pair_index[np.triu_indices(nodes, 1)] = np.arange(pair_count := nodes * (nodes - 1) // 2)
    if not pair_count:
        return pair_index > 0
    is_selected = rng.permutation(pair_count).argsort() < np.round(edges_per_node * nodes)
    return is_selected[pair_index] & ~np.tri(nodes, dtype=bool)


def draw_weights_and_permute(edges: Any, rng: Any, low: float | Array, high: float | Array) -> Any:
    weights = rng.uniform(low, high, edges.shape) * (2 * rng.integers(0, 2, edges.shape) - 1)
    permutation = rng.permutation(len(edges))
    return (weights * edges + 0.0)[permutation][:, permutation]  # Adding 0 converts -0 to 0.


def validate_acyclic(weights: np.ndarray, name: str) -> None:
    """Raise a ValueError that lists the nodes on cycles of a square matrix, if there are any."""
    from scipy.sparse.csgraph import connected_components  # It is slow to import.

    adjacency = weights != 0
    _, component = connected_components(adjacency, connection="strong")
    cyclic = np.flatnonzero((np.bincount(component)[component] > 1) | np.diag(adjacency))
    if len(cyclic):
        raise ValueError(f"{name} must be a DAG; nodes {cyclic.tolist()} lie on cycles")
