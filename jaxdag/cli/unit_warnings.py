"""Warn before a command runs a learner on --data whose scale is unsuitable for it."""

import contextlib
import warnings

import pandas as pd

import jaxdag as jd
from jaxdag.learners.learner import expand_learner

_MAX_NOISE_SCALE = 10  # The published penalties are for a noise standard deviation of 1.


def warn_about_units(problem: object, learner: jd.Learner) -> None:
    if not isinstance(problem, jd.LinearSEM):
        return
    from jaxdag.fitting import units  # It imports SciPy, which two-node sweeps do not need.
    from jaxdag.fitting.data import from_covariance

    loss, message = expand_learner(problem, learner).problem.loss, None
    covariance = pd.DataFrame(problem.covariance, columns=problem.names)
    with contextlib.suppress(ValueError):  # A singular covariance has no noise estimate.
        data = from_covariance(covariance, problem.samples)
        message = units.describe_column_units(data, loss != "likelihood-nv")
        noise_scale = units.estimate_noise_scale(data)
        is_scale_free = loss != "least-squares" or getattr(learner.method, "relative", False)
        if not (message or is_scale_free or 1 / _MAX_NOISE_SCALE < noise_scale < _MAX_NOISE_SCALE):
            message = units.describe_noise_scale(noise_scale)
    if message is not None:
        warnings.warn(message, stacklevel=2)
