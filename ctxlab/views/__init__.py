"""What every lesson shares: controls, computed prose, tables and the look of the figures."""

import lazy_loader

# The names are in __init__.pyi. A command can so use `views.text` without loading matplotlib.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
