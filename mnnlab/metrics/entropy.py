"""Diversity of each cell's neighborhood: deepMNN's entropies and scIB's LISI."""

import math

import torch
from torch import Tensor

from mnnlab.core.graph import compute_calibrated_kernel
from mnnlab.core.groups import sum_weights_by_code


def compute_neighbor_proportions(neighbor_codes: Tensor, weights: Tensor, n_groups: int) -> Tensor:
    """Compute each group's weighted proportion of `neighbor_codes`, shape `(n_cells, n_groups)`."""
    totals = sum_weights_by_code(neighbor_codes, weights, n_groups)
    return totals / totals.sum(dim=1, keepdim=True).clamp(min=1e-30)


def compute_normalized_entropy(proportions: Tensor) -> Tensor:
    """Compute the entropy of each row of `proportions`, from 0 (one group) to 1 (uniform)."""
    return torch.special.entr(proportions).sum(dim=1) / math.log(max(proportions.shape[1], 2))


def compute_lisi_weights(distances: Tensor, perplexity: float) -> Tensor:
    """Compute exponential weights of `distances`, calibrated so that each row has `perplexity`."""
    return compute_calibrated_kernel(distances, _compute_kernel_entropy, math.log(perplexity))


def compute_scaled_lisi(proportions: Tensor) -> float:
    """Compute the median inverse Simpson index of `proportions`, scaled from 0 to 1."""
    inverse_simpson = 1 / proportions.square().sum(dim=1)
    return (float(inverse_simpson.quantile(0.5)) - 1) / max(proportions.shape[1] - 1, 1)


def _compute_kernel_entropy(kernel: Tensor) -> Tensor:
    probabilities = kernel / kernel.sum(dim=1, keepdim=True)
    return -(probabilities * probabilities.log()).sum(dim=1)
