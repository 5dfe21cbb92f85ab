"""The bounds, regions and conditions of both papers, for unit noise variances.

Arrays broadcast, and c = a^2 + 1. The names are listed in `__init__.pyi`.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
