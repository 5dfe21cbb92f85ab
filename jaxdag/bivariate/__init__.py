"""The two-node problem: its model, its landscape and the papers' theory."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["theory"])  # for `jaxdag.theory`
