"""Random numbers that are a pure function of a seed, a name and the index of a run."""

import hashlib
import math

import jax.numpy as jnp
import numpy as np
from jax import Array

SCRAMBLINGS = 16
"""Run i takes Sobol point i // 16 under scrambling i % 16."""
MAX_SOBOL_DIMENSIONS = 21201

_GAMMA = np.uint64(0x9E3779B97F4A7C15)  # The increment of SplitMix64.
_BITS_OF_ONE = np.float64(1).view(np.uint64)
_INDEX_BYTES = 6


def derive_stream_key(seed: int, name: str) -> np.uint64:
    """Hash `seed` and `name`, so that adding a random parameter changes no other draw."""
    digest = hashlib.blake2b(f"{seed}/{name}".encode(), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest, "little"))


def _mix_bits(bits: Array) -> Array:
    """Apply the output function of SplitMix64 (Steele, Lea and Flood 2014)."""
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)


def draw_uniforms(key: Array, index: Array, shape: tuple[int, ...] = ()) -> Array:
    """Return numbers strictly inside (0, 1), of shape (len(index), *shape). Requires x64."""
    coordinate_keys = _mix_bits(key + _GAMMA * jnp.arange(math.prod(shape), dtype=jnp.uint64))
    bits = _mix_bits(_mix_bits(_GAMMA * index.astype(jnp.uint64))[None] + coordinate_keys[:, None])
    return _to_unit_interval(bits, shape)


def _to_unit_interval(bits: Array, shape: tuple[int, ...]) -> Array:
    """Convert `bits`, which has a row per coordinate, to floats strictly inside (0, 1)."""
    # Use them as the mantissa of a float in [1, 2), since AVX2 converts 64-bit integers slowly.
    shifted = ((bits >> 12) | _BITS_OF_ONE).view(jnp.float64)
    return (shifted - (1 - 2.0**-53)).T.reshape(bits.shape[1], *shape)


def build_sobol_tables(first: int, count: int) -> np.ndarray:
    """Return the bit-reversed XOR term of each index byte, for `count` dimensions from `first`.

    The shape is (bytes, count, 256).
    """
    if first + count > MAX_SOBOL_DIMENSIONS:
        raise ValueError(
            f"Sobol points have at most {MAX_SOBOL_DIMENSIONS:,} dimensions, and each run draws "
            f"{first + count:,} numbers or more; use random sampling"
        )
    directions = _reverse_bits(_compute_direction_numbers(first + count)[first:])
    by_byte = directions.reshape(count, _INDEX_BYTES, 8).swapaxes(0, 1)
    tables = np.zeros((_INDEX_BYTES, count, 1), np.uint64)
    for bit in range(8):
        tables = np.concatenate([tables, tables ^ by_byte[..., bit, None]], axis=-1)
    return tables


def _compute_direction_numbers(dimensions: int) -> np.ndarray:
    """Return Joe and Kuo's numbers, with a row per dimension and a column per index bit."""
    from scipy.stats import qmc

    # SciPy's point 2^k is the previously generated point XOR direction number k.
    engine = qmc.Sobol(dimensions, scramble=False, bits=64)
    points = [np.zeros(dimensions)]
    for bit in range(8 * _INDEX_BYTES):
        engine.num_generated = 2**bit
        points.append(engine.random()[0])
    words = np.ldexp(points, 64).astype(np.uint64)  # exact, as they have 48 bits at most
    return (words[1:] ^ words[:-1]).T


def draw_sobol_uniforms(
    key: Array, tables: Array, index: Array, shape: tuple[int, ...] = ()
) -> Array:
    """Draw as `draw_uniforms` does, from `SCRAMBLINGS` interleaved scrambled Sobol sequences."""
    point, scrambling = jnp.divmod(index.astype(jnp.uint64), np.uint64(SCRAMBLINGS))
    bits = jnp.zeros((math.prod(shape), len(index)), jnp.uint64)
    for byte in range(_INDEX_BYTES):
        bits ^= jnp.asarray(tables[byte])[:, ((point >> 8 * byte) & 255).astype(jnp.int32)]
    stream = jnp.arange(len(bits), dtype=jnp.uint64)[:, None] * SCRAMBLINGS + scrambling[None]
    # Owen's scrambling by a hash, after Laine and Karras: sums and products let a digit depend
    # only on those before it. Each round is a bijection, so the first sum makes a point uniform.
    seed = key + _GAMMA * stream
    for even in (0xBF58476D1CE4E5BA, 0x94D049BB133111EE, 0x9E3779B97F4A7C16):
        offset = _mix_bits(seed)
        seed = _mix_bits(offset)
        bits = (bits + offset) * (seed | 1)
        bits ^= bits * np.uint64(even)
    return _to_unit_interval(_reverse_bits(bits), shape)


def _reverse_bits[Bits: (np.ndarray, Array)](bits: Bits) -> Bits:
    for width in (1, 2, 4, 8, 16, 32):
        mask = np.uint64((2**64 - 1) // (2**width + 1))
        bits = ((bits >> width) & mask) | ((bits & mask) << width)
    return bits
