"""Step 3: weight each match by how likely its displacement is technical rather than biological.

Variation among the cells of one batch is assumed to be biological. The more a displacement between
batches lies along the directions of that variation, the lower the weight of the match.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor
from torch.nn.functional import normalize

from mnnlab.core.device import to_float_tensor, to_numpy
from mnnlab.core.groups import average_by_group, compute_weighted_row_sums
from mnnlab.methods.mnnet.batch_clusters import MAX_CLUSTERS, BatchClusters
from mnnlab.methods.mnnet.denoising import compute_second_moment, compute_whitening_matrix
from mnnlab.methods.mnnet.hill import compute_hill_weight
from mnnlab.methods.mnnet.matching import ClusterMatches

# The ratio of biological to technical squared distance at which two clusters have half weight.
_BIOLOGICAL_RATIO = 0.33
_BEST_MATCH_EXTRA_RATIO = 0.2
_SWITCHED_FRACTION = 0.018  # two cell types differ by more, and most pairs of batches by less
_UNMATCHED_WEIGHT = 0.01
_CHANCE_STRUCTURE = 0.33  # two different cell types share up to about this much structure
_DISTINCT_TYPES_STRUCTURE = 10.0  # reached only if both groups have the same distinct cell types
_DISPLACEMENT_PER_STRUCTURE = 60.0
_HILL_EXPONENT = 6
_MAX_VARIANCE_RATIO = 2.0  # above it, no shared structure could show a displacement to be technical

type ExpressionReader = Callable[[], sp.csr_array]
"""Reads the cells' log expression. It is called only if some displacement is ambiguous."""


class _WithinBatchVariation(NamedTuple):
    axes: Tensor  # whiten the neighbor noise, and diagonalize the within-batch covariance
    variances: Tensor  # within-batch variance along each axis, divided by the median


def compute_match_weights(
    points: Tensor,
    batches: Tensor,
    matches: ClusterMatches,
    read_expression: ExpressionReader | None = None,
) -> Tensor:
    """Compute the confidence, in [0, 1], that two clusters are the same cell type.

    The result has the shape (n_group_pairs, MAX_CLUSTERS, MAX_CLUSTERS).
    """
    clusters = matches.clusters
    shared_structure = _compute_shared_structure(matches)
    axes, variances = _fit_within_batch_variation(points, batches, clusters)
    displacements = matches.displacements @ clusters.metric.inverse() @ axes
    group_pair_weights = _compute_group_pair_weights(
        matches, displacements, shared_structure, variances, read_expression
    )

    cluster_means = clusters.average_by_cluster(points @ axes)
    first_means, second_means = cluster_means[matches.group_pairs].unbind(dim=1)
    # A displacement that distinct cell types all share is technical, whatever its direction.
    consistency = 1 - compute_hill_weight(shared_structure, _DISTINCT_TYPES_STRUCTURE)
    shifted_means = second_means - (displacements * consistency[:, None])[:, None]
    technical_fractions = 1 / variances.clamp(min=1)
    technical = _compute_squared_distances(first_means, second_means, technical_fractions)
    biological = _compute_squared_distances(first_means, shifted_means, 1 - technical_fractions)
    # A type that responds strongly to its batch turns its own displacement into an axis of
    # variation, so best matches are allowed a larger ratio.
    allowed_ratios = _BIOLOGICAL_RATIO + _BEST_MATCH_EXTRA_RATIO * matches.best_matches
    cluster_pair_weights = compute_hill_weight(biological, allowed_ratios * technical, exponent=2)
    prior_weights = matches.matches.clamp(min=_UNMATCHED_WEIGHT)
    return prior_weights * cluster_pair_weights * group_pair_weights[:, None, None]


def _fit_within_batch_variation(
    points: Tensor, batches: Tensor, clusters: BatchClusters
) -> _WithinBatchVariation:
    whitening = compute_whitening_matrix(clusters.noise_covariance).to(points)
    batch_means = average_by_group(points, batches, int(batches.max()) + 1)
    residuals = (points - batch_means[batches]) @ whitening
    covariance = compute_second_moment(residuals, clusters.compute_cell_weights())
    variances, axes = torch.linalg.eigh(covariance)
    variances = variances.clamp(min=1e-6)
    return _WithinBatchVariation(whitening @ axes, variances / variances.median())


def _compute_squared_distances(first: Tensor, second: Tensor, axis_weights: Tensor) -> Tensor:
    return torch.cdist(first * axis_weights.sqrt(), second * axis_weights.sqrt()).square()


def _compute_group_pair_weights(
    matches: ClusterMatches,
    displacements: Tensor,
    shared_structure: Tensor,
    variances: Tensor,
    read_expression: ExpressionReader | None,
) -> Tensor:
    """Compute the confidence that the displacement of each group pair is technical.

    A translation can superpose any two single cell types. So a displacement that exceeds the noise
    counts as technical only if both groups share structure, or if it switches no genes on or off.
    """
    squares = displacements.square()
    # The within-batch variance along the displacement, relative to the median axis.
    variance_ratios = squares.sum(dim=1) / (squares / variances).sum(dim=1).clamp(min=1e-20)
    above_chance = 1 - compute_hill_weight(shared_structure, _CHANCE_STRUCTURE, 2 * _HILL_EXPONENT)
    limits = 1 + _DISPLACEMENT_PER_STRUCTURE * shared_structure * above_chance
    limits /= variance_ratios.clamp(1, _MAX_VARIANCE_RATIO) ** _HILL_EXPONENT
    magnitudes = squares.mean(dim=1)
    if read_expression is not None and (2 * magnitudes > limits).any():
        switched_fractions = _compute_switched_fractions(matches, read_expression())
        discounts = compute_hill_weight(switched_fractions, _SWITCHED_FRACTION, _HILL_EXPONENT)
        magnitudes = magnitudes.lerp(magnitudes.clamp(max=1), discounts)
    return compute_hill_weight(magnitudes, limits, 2 * _HILL_EXPONENT)


def _compute_matched_proportions(matches: ClusterMatches) -> Tensor:
    """Compute each cluster's proportion of its group's matched cells, per group pair and side."""
    strengths = torch.stack([matches.matches.amax(dim=2), matches.matches.amax(dim=1)], dim=1)
    return normalize(strengths * matches.clusters.sizes[matches.group_pairs], p=1, dim=2)


def _compute_switched_fractions(matches: ClusterMatches, log_expression: sp.csr_array) -> Tensor:
    """Compute, per group pair, the fraction of expression in genes that only one side expresses."""
    sizes = matches.clusters.sizes.flatten()
    codes = to_numpy(matches.clusters.flat_codes)
    n_cells = len(codes)
    averaging_matrix = sp.csr_array(
        (1 / to_numpy(sizes)[codes], (codes, np.arange(n_cells))), shape=(len(sizes), n_cells)
    )
    cluster_means = to_float_tensor((averaging_matrix @ log_expression).toarray(), sizes.device)
    first_clusters = matches.group_pairs.reshape(-1, 1) * MAX_CLUSTERS
    cluster_indices = first_clusters + torch.arange(MAX_CLUSTERS, device=sizes.device)
    proportions = _compute_matched_proportions(matches).flatten(0, 1)
    side_means = compute_weighted_row_sums(cluster_means, cluster_indices, proportions)
    first_means = side_means[::2]
    second_means = side_means[1::2]
    contrasts = (first_means - second_means).abs() / (first_means + second_means).clamp(min=1e-9)
    gene_weights = normalize(torch.maximum(first_means, second_means).square(), p=1)
    return (gene_weights * contrasts**8).sum(dim=1)


def _compute_shared_structure(matches: ClusterMatches) -> Tensor:
    """Measure, per group pair, how much between-cluster structure both groups have in common.

    It is the between-cluster variance of the more homogeneous group, times the overlap of the
    covariances of both groups' matched centroids. Both are relative to the within-cluster variance.
    """
    clusters = matches.clusters
    centroids = clusters.centroids[matches.group_pairs]
    sizes = clusters.sizes[matches.group_pairs]

    def compute_covariances(proportions: Tensor) -> Tensor:
        weights = proportions[..., None]
        centered = centroids - (weights * centroids).sum(dim=2, keepdim=True)
        return (weights * centered).mT @ centered / clusters.within_cluster_variance

    covariances = compute_covariances(normalize(sizes, p=1, dim=2))
    min_variances = covariances.diagonal(dim1=2, dim2=3).sum(dim=2).amin(dim=1)
    matched_covariances = compute_covariances(_compute_matched_proportions(matches))
    overlaps = matched_covariances.prod(dim=1).sum(dim=(1, 2)).clamp(min=0).sqrt()
    return min_variances * overlaps
