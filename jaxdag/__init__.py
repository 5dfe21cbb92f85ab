"""Homotopies for gradient-based DAG learning, by the million."""

import lazy_loader

# Names load on first use, from the list in __init__.pyi, so that `jaxdag --help` needs no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = "0.2.0"
