"""Detect units that make a learner unreliable. Each message gives a cause and a remedy."""

import numpy as np

from jaxdag.fitting.data import Data, Graph

_MAX_NOISE_RATIO = 4  # Of two noise standard deviations. Learners assume a ratio of 1.
_UNIT_FREE_HINT = "or use fit without a learner, which does not depend on units."


def describe_column_units(data: Data, assumes_equal_variances: bool) -> str | None:
    """Return a warning if the columns' relative scales exclude a common noise variance."""
    # In any DAG, a column's noise deviation lies between its conditional and marginal deviations.
    conditional = data.scale / np.sqrt(np.diag(np.linalg.inv(data.correlation)))
    names, largest, smallest = data.names.tolist(), conditional.argmax(), data.scale.argmin()
    if (ratio := conditional[largest] / data.scale[smallest]) > _MAX_NOISE_RATIO:
        return (
            f"The columns' units make this learner unreliable: the noise of {names[largest]!r} is "
            f"at least {ratio:.3g} times that of {names[smallest]!r}. Rescale the columns to a "
            f"common noise level, {_UNIT_FREE_HINT}"
        )
    if assumes_equal_variances and is_normalised(data):
        return (
            "The columns' units make this learner unreliable: they are scaled to one variance or "
            f"range, which hides the causal order. Use the original units, {_UNIT_FREE_HINT}"
        )
    return None


def is_normalised(data: Data) -> bool:
    """Return whether the columns' variances or ranges are closer than sampling error allows."""
    log_variances = 2 * np.log(data.scale)
    spread = np.ptp(log_variances)
    if data.standardised is not None:
        spread = min(spread, np.ptp(log_variances / 2 + np.log(np.ptp(data.standardised, axis=0))))
    return bool(spread < 0.01 / np.sqrt(data.samples))


def estimate_noise_scale(data: Data) -> float:
    """Return the geometric mean of the noise standard deviations, which no node order changes."""
    log_determinant = np.linalg.slogdet(data.correlation)[1]
    return float(np.exp(np.log(data.scale).mean() + log_determinant / (2 * len(data.names))))


def describe_noise_scale(noise_scale: float) -> str:
    return (
        "The data's scale makes this learner unreliable: the noise has a standard deviation of "
        f"about {noise_scale:.3g}, and the learner is suited to 1. Rescale the data by dividing "
        f"every column by {noise_scale:.3g}, {_UNIT_FREE_HINT}"
    )


def compute_bic(data: Data, dag: Graph, penalty: float) -> float:
    """Return the free-variance BIC of `dag`, which does not depend on units. Lower is better."""
    explained = (data.correlation * data.compute_coefficients(dag)).sum(0)
    return float(penalty * dag.sum() + data.samples * np.log1p(-explained).sum())
