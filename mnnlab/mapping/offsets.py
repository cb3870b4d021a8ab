"""Measure how far the neighborhoods of an aligned query lie from its reference.

The offset of a single cell is mostly noise, which the mean over a neighborhood cancels.
"""

from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import normalize

from mnnlab.core.knn import find_knn
from mnnlab.core.label_propagation import average_over_neighbors
from mnnlab.mapping.reference import NEIGHBOR_COUNT, ReferenceSample, smooth_points

# In units of the distance between neighbors in the reference. Noise alone gives about 0.2.
_MAX_TYPICAL_OFFSET = 0.33
_MIN_LOG_OFFSET = -1.0
_EPSILON = 1e-9


class OffsetScores(NamedTuple):
    """Logarithms, for each query cell, of ratios to the typical value in its batch."""

    offset: Tensor  # the offset, over the spacing of the reference's cells
    signal_to_noise: Tensor  # the offset in the embedding, over its scatter in the neighborhood
    isolation: Tensor  # the distance to reference neighbors, over that to query neighbors


def compute_offset_scores(
    points: Tensor, embedding: Tensor, reference: ReferenceSample
) -> OffsetScores:
    """Score a query batch from its `points` before the output map, and its centered `embedding`."""
    directions = normalize(embedding)
    reference_directions = normalize(reference.embedding)
    within = find_knn(directions, directions, NEIGHBOR_COUNT)
    across = find_knn(directions, reference_directions, NEIGHBOR_COUNT)

    def compute_relative_logs(ratios: Tensor) -> Tensor:
        logs = ratios.clamp(min=_EPSILON).log()[within.indices].mean(dim=1)
        return logs - logs.median()

    residuals = directions - average_over_neighbors(reference_directions, across.indices)
    local_means = average_over_neighbors(residuals, within.indices)
    signal = average_over_neighbors(local_means, within.indices).norm(dim=1)
    noise = (residuals - local_means).norm(dim=1)[within.indices].mean(dim=1)
    within_distances = within.distances.mean(dim=1)
    return OffsetScores(
        offset=_compute_relative_offsets(points, reference).log().clamp(min=_MIN_LOG_OFFSET),
        signal_to_noise=compute_relative_logs(signal / noise.clamp(min=_EPSILON)),
        isolation=compute_relative_logs(
            across.distances.mean(dim=1) / within_distances.clamp(min=_EPSILON)
        ),
    )


def _compute_relative_offsets(query: Tensor, reference: ReferenceSample) -> Tensor:
    """Return each neighborhood's offset over the typical one, capped in case all are novel."""
    reference_points = reference.points
    reference_neighbors = find_knn(query, reference_points, NEIGHBOR_COUNT).indices
    query_neighbors = find_knn(query, query, NEIGHBOR_COUNT).indices
    spacing = reference.spacing[reference_neighbors].mean(dim=1).clamp(min=_EPSILON)

    # Smoothed residuals best detect a close relative of a reference type.
    residuals = query - average_over_neighbors(reference_points, reference_neighbors)
    residuals = average_over_neighbors(residuals, query_neighbors, n_steps=2)
    # A population between reference types is detected only after smoothing both sides.
    smoothed_query = smooth_points(query - reference_points.mean(dim=0))
    smoothed_reference = reference.smoothed_points
    smoothed_neighbors = find_knn(smoothed_query, smoothed_reference, NEIGHBOR_COUNT).indices
    separations = smoothed_query - average_over_neighbors(smoothed_reference, smoothed_neighbors)

    lengths = residuals.norm(dim=1) ** 0.6 * separations.norm(dim=1) ** 0.4
    log_offsets = (lengths / spacing).clamp(min=_EPSILON).log()
    offsets = log_offsets[query_neighbors].mean(dim=1).exp()
    # A query with fewer than `NEIGHBOR_COUNT` cells averages out less noise.
    max_typical = _MAX_TYPICAL_OFFSET * (NEIGHBOR_COUNT / query_neighbors.shape[1]) ** 0.5
    return offsets / offsets.median().clamp(1e-3, max_typical)
