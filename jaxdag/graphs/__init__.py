"""Random weighted DAGs and their data, graph metrics, and searches over causal orders."""

import lazy_loader

# Lazy, so that `fit` imports the order search without JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
