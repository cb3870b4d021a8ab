"""Numerical routines on arrays and tensors, independent of AnnData.

Submodules such as `core.pca` load on first use, so that validating a method's options does not
import torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
