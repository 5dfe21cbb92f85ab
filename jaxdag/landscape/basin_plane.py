"""The plane through a problem's points on which a basin map lies."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr
from jaxtyping import Float
from numpy.typing import ArrayLike

from jaxdag.core import validation
from jaxdag.core.labels import Names
from jaxdag.problems.base import Problem
from jaxdag.problems.sem.model import align_points, get_node_names

type Direction = int | tuple[int, ...] | tuple[str, str] | ArrayLike
"""The index of a coordinate, the names of an edge's nodes, or an array of a point's shape."""


class Plane(NamedTuple):
    origin: Float[np.ndarray, "..."]
    directions: Float[np.ndarray, "2 ..."]

    @classmethod
    def from_axes(
        cls, problem: Problem, axes: Sequence[Direction] | None, origin: ArrayLike | None
    ) -> Plane:
        """Build the plane from the arguments of `basins`. With `axes=None`, points must be 2-D."""
        if axes is None:
            shape = problem.with_point_shape((2,)).shape
            if shape != (2,) or origin is not None:
                raise ValueError(
                    "with an origin, or unless points have two coordinates, basins needs a plane, "
                    f"such as plane=[(0, 1), (1, 0)] for two edges; the points have shape {shape}"
                )
            return cls(np.zeros(2), np.eye(2))
        if not isinstance(axes, Sequence | np.ndarray) or len(axes) != 2:
            raise ValueError(f"plane must be two indices or two directions; got {axes!r:.80}")
        specs = [np.asarray(validation.to_floats(_resolve_axis(problem, x), "plane")) for x in axes]
        origin = align_points(problem, origin, "origin")
        origin = np.asarray(validation.to_floats(0 if origin is None else origin, "origin"))
        problem = problem.with_point_shape(origin.shape or specs[0].shape or specs[1].shape)
        shape = problem.shape
        if origin.shape not in ((), shape) or not np.isfinite(origin).all():
            raise ValueError(
                f"origin must be one finite point of shape {shape}; got {origin!r:.80}"
            )

        directions = np.stack([_to_direction(axis, shape) for axis in specs])
        # A coordinate that `problem.pack` omits, such as a diagonal entry, cannot be varied.
        masks = np.stack([problem.unpack(problem.pack(np.sign(abs(d)))) for d in directions])
        effective = (directions * masks).reshape(2, -1)
        sizes = abs(effective).max(axis=1, keepdims=True)
        if not sizes.all() or np.linalg.matrix_rank(effective / sizes) < 2:
            raise ValueError(
                "the axes of the plane must differ, and not be 0 or a node's own edge; "
                f"got plane={axes!r:.80}"
            )
        return cls(np.broadcast_to(origin, shape), directions)

    def to_points(self, coordinates: Float[np.ndarray, "runs 2"]) -> Float[np.ndarray, "runs ..."]:
        return self.origin + np.tensordot(coordinates, self.directions, 1)

    def annotate_dataset(self, result: xr.Dataset) -> xr.Dataset:
        axes = get_coordinate_axes(self.origin.ndim)
        result["origin"] = axes, self.origin.copy()
        result["plane"] = ("axis", *axes), self.directions
        names = result["coordinate"].values.tolist()
        for name, direction in zip("xy", self.directions, strict=True):
            if np.count_nonzero(direction) == 1 == direction.sum():
                index = np.argwhere(direction)[0]
                prefix = "change in " if self.origin[tuple(index)] else ""
                result[name].attrs["long_name"] = prefix + format_coordinate(index, names)
        return result


def _resolve_axis(problem: Problem, axis: Direction) -> Direction:
    """Replace node names by indices, and order a labelled direction like the problem's nodes."""
    names = get_node_names(problem)
    if names is None or not isinstance(axis, tuple | list) or not isinstance(axis[0], str):
        return align_points(problem, axis, "plane")
    if unknown := [name for name in axis if name not in names]:
        raise ValueError(f"plane names {unknown[0]!r}, which is not among the nodes {names!r:.200}")
    return tuple(map(names.index, axis))


def _to_direction(axis: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if axis.shape == shape and np.isfinite(axis).all():
        return axis
    index = np.atleast_1d(axis)
    if index.shape != (len(shape),) or not all(
        map(np.isin, index, map(np.arange, shape), strict=True)
    ):
        raise ValueError(
            f"an axis of the plane must be a finite direction of shape {shape}, or the index of a "
            f"coordinate from 0; got {axis.tolist()!r:.80}"
        )
    direction = np.zeros(shape)
    direction[tuple(index.astype(int))] = 1
    return direction


def project_onto_plane(result: xr.Dataset, points: np.ndarray) -> Float[np.ndarray, "points 2"]:
    """Return the orthogonal projections of `points` in the (x, y) coordinates of a map."""
    if "plane" not in result:
        return points
    offsets = (points - result["origin"].values).reshape(len(points), -1)
    return offsets @ np.linalg.pinv(result["plane"].values.reshape(2, -1))


def get_coordinate_axes(count: int) -> tuple[str, ...]:
    """Return the Dataset dimension names for a point with `count` axes."""
    return tuple("coordinate" if k == 0 else f"coordinate_{k + 1}" for k in range(count))


def get_node_coordinates(names: Names | None) -> dict[str, list[str]]:
    """Return the Dataset coordinates of a weight matrix's axes, if the nodes have names."""
    return {} if names is None else {axis: list(names) for axis in get_coordinate_axes(2)}


def format_coordinate(index: Sequence[int] | np.ndarray, names: Sequence[object]) -> str:
    if len(index) == 2 and max(index) < len(names):
        return f"weight {names[index[0]]}→{names[index[1]]}"
    return f"coordinate {', '.join(map(str, index))}"
