"""Step 8: map corrected points to the embedding, by a linear filter and a radial compression."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mnnlab.core.device import to_float_tensor
from mnnlab.core.groups import average_by_group, build_contingency_table
from mnnlab.methods.mnnet.denoising import (
    compute_between_group_stretch,
    compute_reliability_filter,
    compute_second_moment,
    compute_whitening_matrix,
)
from mnnlab.methods.mnnet.hill import compute_hill_weight
from mnnlab.methods.mnnet.network import NetworkFit

_HALF_WEIGHT_CELL_COUNT = 10_000
_EXCESS_NOISE_MIDPOINT = 0.3
_LABEL_STRETCH = 0.6  # a larger value raises the scores, but blurs subtypes within a label
_COMPRESSION_SCALE = 0.2  # radius over the median distance from the center, for very many cells


class OutputMap(NamedTuple):
    """The invertible map `z / sqrt(1 + |z|² / radius²)`, where `z = points @ filter - center`.

    A cell's distance from the center mostly reflects its sequencing depth, and is its noisiest
    coordinate. The field names are keys of a stored run.
    """

    filter: Tensor
    center: Tensor
    radius: Tensor

    @classmethod
    def from_stored(cls, fitted: Mapping[str, Any], n_dims: int, device: torch.device) -> OutputMap:
        """Load the map from a run's `fitted` arrays, with the identity for any missing part.

        Format 3 stored only the filter, and a run that corrected nothing stores no part.
        """
        return cls(
            filter=to_float_tensor(fitted.get("filter", np.eye(n_dims)), device),
            center=to_float_tensor(fitted.get("center", np.zeros(n_dims)), device),
            radius=to_float_tensor(fitted.get("radius", [np.inf]), device),
        )

    def transform_points(self, points: Tensor) -> Tensor:
        filtered = torch.addmm(-self.center, points, self.filter)
        return filtered.mul_((1 + self._compute_squared_radii(filtered)).rsqrt_())

    def invert_embedding(self, embedding: Tensor) -> Tensor:
        filtered = embedding * (1 - self._compute_squared_radii(embedding)).clamp(min=1e-6).rsqrt()
        return (filtered + self.center) @ self.filter.double().inverse().to(filtered)

    def _compute_squared_radii(self, points: Tensor) -> Tensor:
        return (points.norm(dim=1, keepdim=True) / self.radius).square_()


def fit_filter(network_fit: NetworkFit, n_cells: int, denoise: float) -> Tensor:
    """Return the matrix that attenuates the directions in which paired cells disagree.

    If paired cells differ no more than same-batch neighbors, little batch effect remains. Large
    data then keeps its weak directions, which separate rare types. Small data keeps its scale,
    because whitening would shorten a trajectory until neighborhoods span distant states.
    """
    noise = network_fit.noise_covariance
    excess_noise = noise.trace() / network_fit.neighbor_covariance.trace().clamp(min=1e-30) - 1
    agreement = float(compute_hill_weight(excess_noise, _EXCESS_NOISE_MIDPOINT))
    min_gain = agreement * _compute_size_weight(n_cells)
    reliability = compute_reliability_filter(network_fit.total_covariance, noise, denoise, min_gain)
    scales, axes = torch.linalg.eigh(compute_whitening_matrix(noise))
    exponent = agreement / (1 + (n_cells / _HALF_WEIGHT_CELL_COUNT) ** 2)
    unwhitening = (axes * (scales / scales.mean()) ** -exponent) @ axes.T
    return reliability @ unwhitening.to(reliability) * noise.diag().mean().sqrt()


def fit_output_map(
    filter_matrix: Tensor | None,
    points: Tensor,
    batches: Tensor,
    types: Tensor | None,
    n_cells: int,
) -> OutputMap:
    """Fit the map on `points`, a sample of `n_cells` corrected cells.

    A `filter_matrix` of None turns denoising off: there is neither a filter nor a compression.
    The directions that separate `types`, which are -1 where unknown, are stretched either way.
    """
    is_denoised = filter_matrix is not None
    if filter_matrix is None:
        filter_matrix = torch.eye(points.shape[1], device=points.device)
    if types is not None and (is_shared := _is_shared_type(types, batches)).any():
        stretch = _fit_label_stretch(points[is_shared] @ filter_matrix, types[is_shared])
        filter_matrix = filter_matrix @ stretch
    filtered = points @ filter_matrix
    center = filtered.mean(dim=0)
    if not is_denoised:
        return OutputMap(filter_matrix, center, center.new_full((1,), torch.inf))
    radius = _COMPRESSION_SCALE * (filtered - center).norm(dim=1).median().clamp(min=1e-10)
    # Small data has wide neighborhoods, so a strong compression would merge distinct states.
    return OutputMap(filter_matrix, center, radius[None] / _compute_size_weight(n_cells))


def _compute_size_weight(n_cells: int) -> float:
    return n_cells / (n_cells + _HALF_WEIGHT_CELL_COUNT)


def _is_shared_type(types: Tensor, batches: Tensor) -> Tensor:
    """Mark the cells whose type occurs in several batches. Other types may be batch effects."""
    batch_counts = (build_contingency_table(types + 1, batches) > 0).sum(dim=1)
    return (types >= 0) & (batch_counts[types + 1] > 1)


def _fit_label_stretch(points: Tensor, types: Tensor) -> Tensor:
    residuals = points - average_by_group(points, types, int(types.max()) + 1)[types]
    total = compute_second_moment(points - points.mean(dim=0))
    return compute_between_group_stretch(total, compute_second_moment(residuals), _LABEL_STRETCH)
