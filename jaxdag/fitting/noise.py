"""The equal-noise-variance assumption, under which least squares identifies edge directions."""

import numpy as np
from scipy.special import chdtrc

from jaxdag.fitting.data import Data, Matrix
from jaxdag.fitting.units import is_normalised

SIGNIFICANCE_LEVEL = 1e-3  # A smaller p-value is reported as evidence against equal variances.


def validate_units(data: Data) -> None:
    """Raise if the column scales are incompatible with equal noise variances.

    Either the variances or ranges were normalised, or they differ so much that the largest column
    cannot have the noise variance of the smallest.
    """
    if is_normalised(data) or 2 * np.ptp(np.log(data.scale)) > 35:
        raise ValueError(
            "The columns are normalised or in very different units, so equal noise "
            "variances cannot decide directions. Use the default model."
        )


def scale_to_noise_units(data: Data) -> Matrix:
    """Return the covariance divided by the estimated common noise variance."""
    rows, nodes, log_variances = data.samples, len(data.names), 2 * np.log(data.scale)
    # Under any order the residual variances multiply to the determinant, and the k-th of them
    # has lost k degrees of freedom.
    dof_correction = np.log1p(-np.arange(1, nodes + 1) / rows).sum()
    log_determinant = log_variances.sum() + np.linalg.slogdet(data.correlation)[1]
    log_noise = (log_determinant - dof_correction) / nodes
    scale = np.exp((log_variances - log_noise) / 2)
    return data.correlation * np.outer(scale, scale)


def compute_equal_variance_p(data: Data, coefficients: Matrix) -> float:
    """Return the p-value for equal noise variances, given the standardised `coefficients` of a fit.

    Bartlett's statistic detects many small deviations, and its largest term a single one. Each
    term is scaled by the kurtosis, so that heavy tails are not mistaken for unequal variances. A
    covariance has no kurtosis estimate, so its noise is assumed Gaussian.
    """
    nodes = len(coefficients)
    to_residuals = np.eye(nodes) - coefficients
    unexplained = (to_residuals * (data.correlation @ to_residuals)).sum(0)
    kurtosis_factor = np.ones(nodes)
    if data.standardised is not None:
        squares = np.square(data.standardised @ to_residuals)
        kurtosis_factor = (np.square(squares).mean(0) / unexplained**2 - 1) / 2
        kurtosis_factor = np.maximum(kurtosis_factor, max(np.median(kurtosis_factor), 1))
    dof = data.samples - 1 - np.count_nonzero(coefficients, axis=0)
    noise = (data.scale / data.scale.max()) ** 2 * unexplained / dof
    ratio = noise / np.average(noise, weights=dof / kurtosis_factor)
    terms = dof * np.abs(ratio - 1 - np.log(ratio)) / kurtosis_factor
    joint_p = chdtrc(nodes - 1, terms.sum())
    single_p = nodes * chdtrc(1, terms.max())
    return float(min(1, 2 * joint_p, 2 * single_p))
