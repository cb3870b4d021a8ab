"""Remove batch effects from single-cell RNA-seq data, and see whether to trust the result."""

import lazy_loader

# The names in __init__.pyi load on first use: torch and anndata take seconds to import.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
