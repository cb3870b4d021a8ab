"""Principal component regression: the variance of an embedding that batch explains."""

import torch
from torch import Tensor

from mnnlab.core.groups import average_by_group


def compute_pcr_comparison(uncorrected: Tensor, corrected: Tensor, batch_codes: Tensor) -> float:
    """Compute the relative fall in batch-explained variance from `uncorrected` to `corrected`."""
    fraction_before = _compute_batch_variance_fraction(uncorrected, batch_codes)
    fraction_after = _compute_batch_variance_fraction(corrected, batch_codes)
    return max(0.0, 1 - fraction_after / fraction_before) if fraction_before > 0 else 0.0


def _compute_batch_variance_fraction(points: Tensor, batch_codes: Tensor) -> float:
    """Divide between-batch by total variance, which equals PC regression on all components."""
    centered = points - points.mean(dim=0)
    batch_sizes = torch.bincount(batch_codes)
    batch_means = average_by_group(centered, batch_codes, len(batch_sizes))
    between_batches = (batch_means.square().sum(dim=1) * batch_sizes).sum()
    return float(between_batches / centered.square_().sum().clamp(min=1e-30))
