"""The Benjamini-Hochberg adjustment. Importing `scipy.stats` for it would take half a second."""

import numpy as np
from numpy.typing import ArrayLike


def adjust_p_values(p_values: ArrayLike) -> np.ndarray:
    """Adjust `p_values` for the false discovery rate, separately along the last axis."""
    values = np.asarray(p_values, float)
    order = values.argsort(axis=-1)
    n_tests = values.shape[-1]
    scaled = np.take_along_axis(values, order, -1) * (n_tests / np.arange(1, n_tests + 1))
    adjusted = np.empty_like(values)
    np.put_along_axis(adjusted, order[..., ::-1], np.minimum.accumulate(scaled[..., ::-1], -1), -1)
    return adjusted
