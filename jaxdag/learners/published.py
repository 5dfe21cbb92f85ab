"""Three published algorithms, with their published settings."""

import dataclasses
from typing import Any

from jaxdag.core.parameters import Number
from jaxdag.learners.learner import Learner
from jaxdag.methods.guarded_adam import GuardedAdam
from jaxdag.methods.optax_adapter import Optax
from jaxdag.methods.orthant_lbfgs import OrthantLBFGS
from jaxdag.schedules.augmented_lagrangian import AugmentedLagrangian
from jaxdag.schedules.retrying import Retrying

_THRESHOLD = 0.3
_DAGMA_STEPS: Any = (30_000, 30_000, 30_000, 30_000, 60_000)


def dagma(l1: Number | None = None, threshold: Number | None = None) -> Learner:
    """Return DAGMA (Bello, Aragam and Ravikumar 2022), with the steps of `dagma` 1.1.1.

    Least squares and log-det, in five stages of Adam. As in that package, the diagonal is free.

    Args:
        l1: The weight of the L1 penalty. Default: the problem's if it was given one, else 0.03.
        threshold: Smaller weights are no edges. Default: likewise, else 0.3.

    Returns:
        The learner.

    Example:
        >>> import jaxdag as jd
        >>> jd.learners.dagma(l1=0.02).schedule.mu
        [1, 0.1, 0.01, 0.001, 0.0001]
    """
    schedule, method = Retrying([1, 0.1, 0.01, 0.001, 0.0001]), GuardedAdam(steps=_DAGMA_STEPS)
    learner = Learner(schedule, method, l1=l1, threshold=threshold).with_defaults(
        loss="least-squares",
        acyclicity="logdet",
        l1=0.03,
        s=[1, 0.9, 0.8, 0.7, 0.6],
        threshold=_THRESHOLD,
        diagonal=True,
    )
    return learner.with_label("dagma", l1=learner.l1, threshold=learner.threshold)


def notears(l1: Number | None = None, threshold: Number | None = None) -> Learner:
    """Return NOTEARS (Zheng, Aragam, Ravikumar and Xing 2018): least squares, tr exp(W * W) - d.

    The reference runs L-BFGS-B on the positive and negative parts of W. This runs `OrthantLBFGS`
    on W itself, with the same memory and stopping rules.

    Args:
        l1: The weight of the L1 penalty. Default: the problem's if it was given one, else 0.1.
        threshold: Smaller weights are no edges. Default: likewise, else 0.3.

    Returns:
        The learner.

    Example:
        >>> import jaxdag as jd
        >>> jd.learners.notears().acyclicity
        'expm'
    """
    learner = Learner(AugmentedLagrangian(), OrthantLBFGS(), l1=l1, threshold=threshold)
    learner = learner.with_defaults(
        loss="least-squares", acyclicity="expm", l1=0.1, threshold=_THRESHOLD, diagonal=False
    )
    return learner.with_label("notears", l1=learner.l1, threshold=learner.threshold)


def golem(
    equal_variances: bool = True, l1: Number | None = None, threshold: Number | None = None
) -> Learner:
    """Return GOLEM (Ng, Ghassami and Zhang 2020): 100,000 Adam steps on a likelihood + L1 + 5 h.

    With free variances (GOLEM-NV) it starts, as published, from the result of GOLEM with equal
    ones (GOLEM-EV). That run always has its published settings.

    Args:
        equal_variances: Whether the likelihood gives all noises one variance.
        l1: The weight of the L1 penalty. Default: the problem's if it was given one, else 0.02,
            or 0.002 for free variances.
        threshold: Smaller weights are no edges. Default: likewise, else 0.3.

    Returns:
        The learner.

    Example:
        >>> import jaxdag as jd
        >>> jd.learners.golem(equal_variances=False).loss
        'likelihood-nv'
    """
    if not isinstance(equal_variances, bool):
        raise ValueError(f"equal_variances must be True or False; got {equal_variances!r:.80}")
    method = Optax.named("adam", 1e-3, steps=100_000, subgradient=True)
    start = None if equal_variances else dataclasses.replace(golem(), defaults={})
    learner = Learner(0.2, method, l1=l1, threshold=threshold, start=start).with_defaults(
        loss="likelihood-ev" if equal_variances else "likelihood-nv",
        acyclicity="expm",
        l1=0.02 if equal_variances else 0.002,
        threshold=_THRESHOLD,
        diagonal=False,
    )
    return learner.with_label(
        "golem", equal_variances=equal_variances, l1=learner.l1, threshold=learner.threshold
    )
