"""Plotting functions. Each takes an AnnData or a result table and returns a matplotlib figure."""

import lazy_loader

# The names in __init__.pyi load on first use, so that rendering a figure does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
