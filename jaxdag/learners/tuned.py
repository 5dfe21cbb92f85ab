"""The `fast` learner. `python -m benchmarks.make_fast` regenerates its tuned parameters."""

import json
from pathlib import Path

import numpy as np

from jaxdag.core import validation
from jaxdag.core.parameters import Number
from jaxdag.learners.learner import Learner
from jaxdag.methods.admm import ADMM

PARAMETERS_PATH = Path(__file__).with_name("fast.json")
"""mu, l1 and the arguments of `ADMM`, with a value for each stage."""

_EFFORT = validation.Rule("from 0.1 to 1000", lambda v: (v >= 0.1) & (v <= 1000))


def fast(effort: float = 1.0, threshold: Number | None = None) -> Learner:
    """Return a tuned homotopy of least squares, L1 and log-det, in 80 steps of `ADMM`.

    A run that has not converged restarts with twice the steps, up to two times.

    Like DAGMA and NOTEARS, it assumes that the noises have about the same variance. Multiplying
    all the data by a constant changes no weight. With few rows it raises L1, for which a
    `LinearSEM` made from a covariance alone needs its `samples`.

    Args:
        effort: Multiplies the number of steps, and so the time. From 0.1 to 1000.
        threshold: An edge has a larger absolute weight. Default: that of the problem, else 0.3.

    Returns:
        The learner.

    Example:
        >>> import jaxdag as jd
        >>> jd.solve(jd.LinearSEM([[1, 2], [2, 5]]), jd.learners.fast()).point[0].round(1)
        array([[0., 2.],
               [0., 0.]])
    """
    effort = validation.validate_scalar("effort", effort, _EFFORT)
    settings = json.loads(PARAMETERS_PATH.read_text())
    mu, l1, base_steps = settings.pop("mu"), settings.pop("l1"), settings.pop("steps")
    steps = np.round(effort * np.array(base_steps))
    # The bias of `balance` keeps its decay per stage at any step count, or it would overshoot.
    rate = 1 - (1 - np.array(settings.pop("balance_rate"))) ** (base_steps / steps)
    method = ADMM(steps=steps, balance_rate=rate, relative=True, l1_follows_rows=True, **settings)
    learner = Learner(mu, method, threshold=threshold).with_defaults(
        loss="least-squares", acyclicity="logdet", l1=l1, s=1, threshold=0.3, diagonal=False
    )
    return learner.with_label("fast", effort=effort, threshold=learner.threshold)
