"""The partition of a cell's runs into groups: by bins of random parameters, then by scrambling."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdag.core import validation
from jaxdag.storage.serialization import match_name
from jaxdag.sweeps.placeholders import DrawPlaceholder
from jaxdag.sweeps.specification import MAX_CELLS, Specification

MAX_GROUPS = 2**18


class Groups(eqx.Module):
    """The bins of a parameter are equally likely. Groups are indexed in row-major order."""

    draws: tuple[DrawPlaceholder, ...]
    names: tuple[str, ...] = eqx.field(static=True)
    bins: tuple[int, ...] = eqx.field(static=True)
    scramblings: int = eqx.field(static=True)

    @classmethod
    def create(cls, specification: Specification, bins: object, scramblings: int) -> Groups:
        numbers = specification.numbers.items()
        drawn = {name: value for name, value in numbers if isinstance(value, DrawPlaceholder)}
        if not isinstance(bins, dict):
            raise ValueError(f"bins must give a count for each name, as in a = 20; got {bins!r}")
        if bins and not drawn:
            raise ValueError(
                f"bins={bins} needs a number drawn from a distribution, such as uniform:0.2,3"
            )
        counts = {}
        for key, count in bins.items():
            name = match_name(key, drawn, "drawn number")
            counts[name] = validation.validate_count(count, "bins", 1, MAX_GROUPS)
        names = tuple(name for name in drawn if name in counts)
        draws, sizes = tuple(drawn[name] for name in names), tuple(counts[name] for name in names)
        groups = cls(draws, names, sizes, scramblings)
        cells = math.prod(specification.shape)
        if groups.size > MAX_GROUPS or cells * groups.size > MAX_CELLS:
            raise ValueError(
                f"{cells:,} cells with {groups.size:,} bins and scramblings each are too many; "
                f"the limits are {MAX_GROUPS:,} per cell and {MAX_CELLS:,} in total. Reduce bins"
            )
        return groups

    @property
    def size(self) -> int:
        return math.prod(self.bins) * self.scramblings

    def assign_runs(self, index: Array) -> Array:
        """Return the group of each run, from its `index` in its cell."""
        group = jnp.zeros(len(index), jnp.int32)
        for draw, count in zip(self.draws, self.bins, strict=True):
            group = group * count + (draw.draw_uniforms(index) * count).astype(jnp.int32)
        return group * self.scramblings + (index % self.scramblings).astype(jnp.int32)

    def build_coordinates(self) -> dict[str, Any]:
        """Return the median and the edges of each bin."""
        coordinates: dict[str, Any] = {}
        for name, draw, count in zip(self.names, self.draws, self.bins, strict=True):
            with jax.enable_x64(True):
                levels = jnp.linspace(0, 1, 2 * count + 1)
                quantiles = np.asarray(draw.distribution.quantile(levels))
            coordinates[name] = quantiles[1::2]
            coordinates[f"{name}_low"] = name, quantiles[:-1:2]
            coordinates[f"{name}_high"] = name, quantiles[2::2]
        return coordinates
