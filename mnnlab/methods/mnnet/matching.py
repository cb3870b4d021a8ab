"""Step 2, second part: match the clusters of different batch groups.

Mutual nearest neighbors also pair two cell types that each lack a counterpart. Cluster centroids
are far less noisy than cells, and match only if they have the same position relative to the other
clusters of their batch groups.

Match tensors have the shape (n_group_pairs, MAX_CLUSTERS, MAX_CLUSTERS) and values in [0, 1].
"""

from dataclasses import dataclass
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from mnnlab.core.device import to_index_tensor
from mnnlab.core.groups import compact_codes, label_connected_components, split_rows_by_group
from mnnlab.core.knn import find_knn
from mnnlab.methods.mnnet.batch_clusters import MAX_CLUSTERS, BatchClusters, cluster_batch_groups
from mnnlab.methods.mnnet.grouping import assign_batch_groups
from mnnlab.methods.mnnet.hill import compute_hill_weight

_MAX_GROUPS_FOR_ALL_PAIRS = 10
# A cluster this close to the origin has no direction. Relative to the within-cluster variance.
_ORIGIN_VARIANCE_FRACTION = 0.1
# These set the deficit in cosine similarity at which a match has half its weight.
_LOOSE_DEFICIT_SCALE = 10.0
_MIN_LOOSE_DEFICIT = 0.01
_STRICT_DEFICIT_SCALE = 0.11
_DEFICIT_FROM_TYPICAL = 0.35


@dataclass(frozen=True)
class ClusterMatches:
    """The matches of every compared pair of batch groups. Vectors are in the search metric."""

    clusters: BatchClusters
    group_pairs: Tensor  # (n_group_pairs, 2)
    origins: Tensor  # (n_group_pairs, n_dims): the common centroid, located in the first group
    displacements: Tensor  # (n_group_pairs, n_dims): from the first group to the second
    best_matches: Tensor  # neither cluster has a better partner
    matches: Tensor  # the best matches, extended over connected clusters

    def label_components(self) -> Tensor:
        """Return a code for each cell, shared by all clusters that a chain of matches connects."""
        pair_indices, first_clusters, second_clusters = (self.matches > 0.5).nonzero(as_tuple=True)
        cluster_pairs = torch.stack([first_clusters, second_clusters], dim=1)
        edges = self.group_pairs[pair_indices] * MAX_CLUSTERS + cluster_pairs
        components = label_connected_components(edges, self.clusters.sizes.numel())
        return components[self.clusters.flat_codes]


class _Comparison(NamedTuple):
    origins: Tensor
    best_matches: Tensor
    loose_matches: Tensor  # used only among connected clusters
    scores: Tensor  # per group pair: grows with the number and similarity of matched cell types


class _PairedClusters(NamedTuple):
    """The smoothed centroids and weights of the two batch groups of every group pair."""

    first_centroids: Tensor
    second_centroids: Tensor
    first_weights: Tensor
    second_weights: Tensor
    within_cluster_variance: Tensor

    def compare_clusters(self, displacements: Tensor) -> _Comparison:
        """Match by cosine similarity about the common centroid, after removing `displacements`."""
        shifted_centroids = self.second_centroids - displacements[:, None]
        centroids = torch.cat([self.first_centroids, shifted_centroids], dim=1)
        weights = torch.cat([self.first_weights, self.second_weights], dim=1)
        origins = normalize(weights, p=1)[:, None] @ centroids
        # A constant extra coordinate makes clusters near the origin similar to each other.
        constant = float(_ORIGIN_VARIANCE_FRACTION * self.within_cluster_variance) ** 0.5
        directions = normalize(pad(centroids - origins, (0, 1), value=constant), dim=2)
        directions = directions * (weights > 0)[:, :, None]
        similarity = (directions[:, :MAX_CLUSTERS] @ directions[:, MAX_CLUSTERS:].mT).clamp_(min=0)

        def sum_cluster_maxima(values: Tensor) -> Tensor:
            maxima = torch.cat([values.amax(dim=2), values.amax(dim=1)], dim=1)
            return (weights * maxima).sum(dim=1)

        best_similarity = torch.maximum(
            similarity.amax(dim=2, keepdim=True), similarity.amax(dim=1, keepdim=True)
        )
        deficits = best_similarity - similarity
        # A near-perfect best match excludes a second one. So does a poor best match, because the
        # difference between related types is then a small part of the similarity.
        loose_midpoints = (
            _LOOSE_DEFICIT_SCALE * best_similarity * (1 - best_similarity).square()
            + _MIN_LOOSE_DEFICIT
        )
        loose_matches = compute_hill_weight(deficits, loose_midpoints) * (similarity > 0)
        strict_midpoints = _STRICT_DEFICIT_SCALE * best_similarity.square()
        best_matches = loose_matches * compute_hill_weight(deficits, strict_midpoints)

        # Two unshared types can be each other's best match, but are less similar than usual.
        match_totals = sum_cluster_maxima(best_matches).clamp(min=1e-9)
        typical_similarity = sum_cluster_maxima(best_matches * similarity) / match_totals
        typicality = compute_hill_weight(
            typical_similarity[:, None, None] - similarity, _DEFICIT_FROM_TYPICAL, exponent=8
        )
        best_matches = best_matches * typicality
        scores = sum_cluster_maxima(best_matches * similarity**2)
        return _Comparison(origins[:, 0], best_matches, loose_matches * typicality, scores)

    def estimate_displacements(self, matches: Tensor) -> Tensor:
        """Return the vectors from the first group's matched clusters to the second group's."""
        partner_counts = matches.sum(dim=1, keepdim=True) * matches.sum(dim=2, keepdim=True)
        weights = self.first_weights[:, :, None] * self.second_weights[:, None]
        weights = (weights / partner_counts.clamp(min=1)).sqrt() * matches
        weights = normalize(weights.flatten(1), p=1).view_as(weights)
        first_means = weights.sum(dim=2)[:, None] @ self.first_centroids
        second_means = weights.sum(dim=1)[:, None] @ self.second_centroids
        return (second_means - first_means)[:, 0]


def match_clusters(
    points: Tensor, batches: Tensor, conditions: Tensor, rng: np.random.Generator
) -> ClusterMatches:
    """Group the `batches`, cluster each batch group, and match the clusters.

    Batch groups are formed and compared only within `conditions`, so no pair of cells removes a
    difference between conditions.
    """
    group_codes, group_offsets = _assign_groups_by_condition(points, batches, conditions)
    clusters = cluster_batch_groups(points, batches, group_codes, rng)
    group_centroids = clusters.compute_group_centroids()
    group_pairs = torch.cat(
        [
            start + _select_group_pairs(group_centroids[start:stop], rng)
            for start, stop in pairwise(group_offsets)
        ]
    )
    first_groups, second_groups = group_pairs.T
    weights = clusters.weights[group_pairs]
    paired_clusters = _PairedClusters(
        first_centroids=clusters.smoothed_centroids[first_groups],
        second_centroids=clusters.smoothed_centroids[second_groups],
        first_weights=weights[:, 0],
        second_weights=weights[:, 1],
        within_cluster_variance=clusters.within_cluster_variance,
    )

    # Uncentered groups match better when their compositions differ. Centered groups match better
    # when the batch effect is as large as the differences between cell types.
    centering = group_centroids[group_pairs].diff(dim=1)[:, 0]
    centered_scores = paired_clusters.compare_clusters(centering).scores
    uncentered_scores = paired_clusters.compare_clusters(0 * centering).scores
    is_centered = centered_scores > uncentered_scores
    initial_comparison = paired_clusters.compare_clusters(centering * is_centered[:, None])
    displacements = paired_clusters.estimate_displacements(initial_comparison.best_matches)
    comparison = paired_clusters.compare_clusters(displacements)
    matches = _extend_matches(
        comparison,
        clusters.is_connected[first_groups].float(),
        clusters.is_connected[second_groups].float(),
    )
    return ClusterMatches(
        clusters, group_pairs, comparison.origins, displacements, comparison.best_matches, matches
    )


def _assign_groups_by_condition(
    points: Tensor, batches: Tensor, conditions: Tensor
) -> tuple[Tensor, list[int]]:
    """Return each cell's batch group, and the boundaries of each condition's range of groups."""
    group_codes = torch.empty_like(batches)
    offsets = [0]
    for rows in filter(len, split_rows_by_group(conditions)):
        local_codes = assign_batch_groups(points[rows], compact_codes(batches[rows]))
        group_codes[rows] = local_codes + offsets[-1]
        offsets.append(offsets[-1] + int(local_codes.max()) + 1)
    return group_codes, offsets


def _extend_matches(
    comparison: _Comparison, first_connected: Tensor, second_connected: Tensor
) -> Tensor:
    """Extend each best match to the clusters that are connected to it in either batch group.

    Those clusters must match loosely, or both be unmatched: an unmatched cluster never takes a
    partner that already has a much better match.
    """
    matches = comparison.best_matches
    reachable = (first_connected[..., None] * matches[:, None]).amax(dim=2)
    reachable = (reachable[..., None] * second_connected[:, None]).amax(dim=2)
    first_unmatched = 1 - matches.amax(dim=2, keepdim=True)
    second_unmatched = 1 - matches.amax(dim=1, keepdim=True)
    eligibility = torch.maximum(first_unmatched * second_unmatched, comparison.loose_matches)
    return torch.maximum(matches, reachable * eligibility)


def _select_group_pairs(centroids: Tensor, rng: np.random.Generator) -> Tensor:
    """Return the pairs of batch groups to compare, as (n_group_pairs, 2).

    A few groups are all compared. To keep the cost linear, each of many groups is compared only
    with the two largest, the two nearest and two random groups.
    """
    n_groups = len(centroids)
    device = centroids.device
    if n_groups <= _MAX_GROUPS_FOR_ALL_PAIRS:
        return to_index_tensor(list(combinations(range(n_groups), 2)), device).view(-1, 2)
    largest_groups = to_index_tensor(np.tile([0, 1], (n_groups, 1)), device)
    nearest_groups = find_knn(centroids, centroids, 3).indices  # includes the group itself
    random_groups = to_index_tensor(rng.integers(n_groups, size=(n_groups, 2)), device)
    partners = torch.cat([largest_groups, nearest_groups, random_groups], dim=1)
    groups = torch.arange(n_groups, device=device)[:, None].expand_as(partners)
    pairs = torch.stack([groups, partners], dim=2).flatten(0, 1).sort(dim=1).values.unique(dim=0)
    return pairs[pairs[:, 0] != pairs[:, 1]]
