"""The Hill function, which mnnet uses in place of hard thresholds."""

from torch import Tensor

_EPSILON = 1e-12


def compute_hill_weight(values: Tensor, midpoint: Tensor | float, exponent: int = 4) -> Tensor:
    """Compute `1 / (1 + (values / midpoint) ** exponent)`, with negative `values` clamped to 0."""
    ratios = values.clamp(min=0) / (midpoint + _EPSILON)
    return 1 / (1 + ratios**exponent)
