"""Validation of the arguments of `LinearSEM`. Traced arrays are validated for shape only."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxdag.core import validation
from jaxdag.core.parameters import is_parameter
from jaxdag.graphs.generators import validate_acyclic
from jaxdag.problems.sem.acyclicity import ACYCLICITY_FUNCTIONS
from jaxdag.problems.sem.losses import LOSSES

MAX_NODES = 200
RULES = {
    "l1": validation.NOT_NEGATIVE,
    "s": validation.POSITIVE,
    "threshold": validation.NOT_NEGATIVE,
}
SAMPLES = validation.Rule("finite and at least 2", lambda v: (v >= 2) & (v < np.inf))

# The error in each entry of a correlation matrix that was rounded to six digits.
_CORRELATION_ATOL = 1e-6


def validate_node_count(nodes: int) -> None:
    if nodes > MAX_NODES:
        raise ValueError(
            f"a linear model may have at most {MAX_NODES} nodes; got {nodes}. To learn a larger "
            "graph from data, use fit"
        )


def validate_acyclicity[F: Callable[..., object]](value: str | F) -> str | F:
    """Return the matching key of `ACYCLICITY_FUNCTIONS`, or the user's function."""
    return _resolve_function(value, ACYCLICITY_FUNCTIONS, "acyclicity", "W")


def validate_loss[F: Callable[..., object]](value: str | F) -> str | F:
    """Return the matching key of `LOSSES`, or the user's function."""
    return _resolve_function(value, LOSSES, "loss", "(W, covariance)")


def _resolve_function[F](value: F, names: Iterable[str], parameter: str, arguments: str) -> str | F:
    if callable(value):
        return value
    for name in names:
        if _normalize_name(name) == _normalize_name(str(value)):
            return name
    raise ValueError(
        f"unknown {parameter} {value!r:.80}. Choose from: {', '.join(names)}, "
        f"or a function of {arguments}"
    )


def _normalize_name(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def validate_setting(value: Any, name: str) -> Any:
    """Validate `l1`, `s` or `threshold`. An `l1` that is the Python number 0 becomes None."""
    value = validation.to_floats(value, name)
    if name == "l1" and (value is None or (isinstance(value, float) and value == 0)):
        return None
    if not (is_parameter(value) or isinstance(value, float | np.ndarray | jax.Array)):
        raise ValueError(f"{name} must be a number or an array; got {value!r:.80}")
    validation.validate_range(name, value, RULES[name])
    return value


def validate_samples(value: Any) -> Any:
    """Validate a row count, or one per run. It may be fractional, like an effective sample size."""
    value = validation.to_floats(value, "samples")
    if is_parameter(value) or np.ndim(value) > 1:
        raise ValueError(
            f"samples must be the number of rows behind the covariance; got {value!r:.80}. To vary "
            "the rows of simulated data, use ErdosRenyi or ScaleFree"
        )
    return value


def _validate_square(value: Any, name: str) -> Any:
    matrix = validation.to_floats(value, name)
    shape: Any = getattr(matrix, "shape", ())
    if len(shape) not in (2, 3) or shape[-1] != shape[-2] or shape[-1] < 2:
        raise ValueError(f"{name} must be a square matrix, 2 x 2 or larger; got shape {shape}")
    validate_node_count(shape[-1])
    if validation.is_traced(matrix):
        return matrix.astype(matrix.dtype if matrix.dtype.kind == "f" else float)
    if not np.isfinite(matrix).all():
        raise ValueError(f"{name} has missing or infinite entries")
    return matrix.copy()


def validate_covariance(value: Any) -> Any:
    """Validate and symmetrise a covariance. It may be singular, as with fewer rows than nodes."""
    matrix = _validate_square(value, "covariance")
    if not validation.is_traced(matrix):
        variances = np.diagonal(matrix, axis1=-2, axis2=-1)[..., None]
        if (variances <= 0).any():
            node = np.argwhere(variances <= 0)[0, -2]
            raise ValueError(f"covariance must have a positive diagonal; node {node} does not vary")
        correlation = matrix / np.sqrt(variances) / np.sqrt(variances).mT
        if not np.allclose(correlation, correlation.mT, rtol=0, atol=_CORRELATION_ATOL):
            raise ValueError("covariance must be symmetric. For edge weights, use from_weights")
        if (np.linalg.eigvalsh(correlation) < -_CORRELATION_ATOL * matrix.shape[-1] ** 0.5).any():
            raise ValueError(
                "covariance must be positive semidefinite, but it gives a combination of the "
                "variables a negative variance"
            )
    return (matrix + matrix.mT) / 2


def validate_dag(value: Any, name: str = "weights") -> Any:
    weights = _validate_square(value, name)
    if not validation.is_traced(weights):
        for matrix in weights.reshape(-1, *weights.shape[-2:]):
            validate_acyclic(matrix, name)
    return weights


def validate_truth(value: Any, nodes: int) -> Any:
    if value is None:
        return None
    weights = validate_dag(value, "truth")
    if weights.shape[-1] != nodes:
        raise ValueError(
            f"truth must have shape ({nodes}, {nodes}), like the covariance; got {weights.shape}"
        )
    return weights
