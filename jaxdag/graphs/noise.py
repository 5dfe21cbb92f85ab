"""The sample covariance of n rows of independent noise, drawn without storing all rows.

Each is centred and divided by n. It depends only on its key and n, and needs x64.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri
from jaxtyping import Float

from jaxdag.statistics.sampling import derive_stream_key, draw_uniforms

# From uniform numbers to noise with mean 0 and variance 1.
_QUANTILES: dict[str, Callable[[Array], Array]] = {
    "exponential": lambda u: -jnp.log(u) - 1,
    "gumbel": lambda u: (-jnp.log(-jnp.log(u)) - np.euler_gamma) * np.sqrt(6) / np.pi,
    "uniform": lambda u: (2 * u - 1) * np.sqrt(3),
}
FAMILIES = ("gaussian", *_QUANTILES)

_ROWS_PER_BLOCK = 256
_PROPOSAL_COUNT = 12  # Each is rejected with probability under 3%, so all are with under 1e-18.


def draw_stream(key: Array, name: str, rows: Array, columns: int) -> Array:
    """Return `rows` of the infinite table of uniform numbers that `key` and `name` determine."""
    return draw_uniforms(key ^ derive_stream_key(0, name), rows, (columns,))


def draw_gaussian_covariance(key: Array, samples: Array, nodes: int) -> Float[Array, "d d"]:
    """Draw by the Bartlett decomposition, whose cost is independent of `samples`."""
    node, dof = jnp.arange(nodes), samples - 1  # Centring takes one degree of freedom.
    below = jnp.tril(ndtri(draw_stream(key, "factor", node, nodes)), -1)
    diagonal = jnp.sqrt(_draw_chi_square(key, jnp.maximum(dof - node, 1)))
    # With few samples the factor has only as many columns as degrees of freedom.
    factor = jnp.where(node[None] < dof, below + jnp.diag(diagonal), 0)
    return factor @ factor.T / samples


def _draw_chi_square(key: Array, dof: Array) -> Array:
    """Draw by Marsaglia and Tsang's method (2000), with all proposals vectorised.

    `jax.random.chisquare` loops over the numbers one by one, and is slow to compile.
    """
    u = draw_stream(key, "diagonal", jnp.arange(2 * _PROPOSAL_COUNT + 1), len(dof))
    normal, test, shrink = ndtri(u[:_PROPOSAL_COUNT]), u[_PROPOSAL_COUNT:-1], u[-1]
    # The method needs a shape of 1 or more, so it draws for the shape + 1 and then shrinks that.
    shape = dof / 2
    centre = shape[None] + 2 / 3
    cube = (1 + normal / jnp.sqrt(9 * centre)) ** 3
    # A cube that is not positive has no logarithm, and so is rejected too.
    accepted = jnp.log(test) < normal**2 / 2 + centre * (1 - cube + jnp.log(cube))
    first = jnp.take_along_axis(cube, accepted.argmax(axis=0)[None], axis=0)
    return 2 * (centre * first)[0] * shrink ** (1 / shape)


def simulate_covariance(
    key: Array, samples: Array, nodes: int, family: str, is_active: Callable[[Array], Array | bool]
) -> Float[Array, "d d"]:
    """Accumulate the covariance over blocks of rows, while `is_active(block)` is true."""
    State = tuple[Array, Array, Array]

    def has_rows_left(state: State) -> Array:
        block = state[0]
        return (block * _ROWS_PER_BLOCK < samples) & is_active(block)

    def add_block(state: State) -> State:
        block, total, products = state
        row = block * _ROWS_PER_BLOCK + jnp.arange(_ROWS_PER_BLOCK)
        noise = _QUANTILES[family](draw_stream(key, "rows", row, nodes))
        noise = jnp.where(row[:, None] < samples, noise, 0)
        return block + 1, total + noise.sum(axis=0), products + noise.T @ noise

    empty = jnp.zeros((), int), jnp.zeros(nodes), jnp.zeros((nodes, nodes))
    _, total, products = jax.lax.while_loop(has_rows_left, add_block, empty)
    return (products - jnp.outer(total, total) / samples) / samples
