"""Schedules: the values of mu, one per stage. Any array, or one number, is a schedule too.

Each function returns a `Schedule`. Any of its arguments may be traced, an array with a value per
run, or in `sweep` and `tune` a grid or a distribution.
"""

from jaxdag.core.schedule import Schedule
from jaxdag.methods.stateful_schedule import Review, Steering
from jaxdag.schedules.augmented_lagrangian import AugmentedLagrangian
from jaxdag.schedules.flow_schedules import algorithm2, algorithm3, algorithm4, lower_end
from jaxdag.schedules.geometric_schedule import geometric

__all__ = [
    "AugmentedLagrangian",
    "Review",
    "Schedule",
    "Steering",
    "algorithm2",
    "algorithm3",
    "algorithm4",
    "geometric",
    "lower_end",
]
