"""Complete structure learning algorithms. Each function returns a `Learner`."""

from jaxdag.learners.published import dagma, golem, notears
from jaxdag.learners.tuned import fast

__all__ = ["dagma", "fast", "golem", "notears"]
