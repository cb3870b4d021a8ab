"""Step 2, first part: cluster each batch group independently of the other groups."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from mnnlab.core.groups import average_by_group, split_rows_by_group
from mnnlab.core.kmeans import fit_kmeans
from mnnlab.core.label_propagation import average_over_neighbors, find_within_batch_neighbors
from mnnlab.methods.mnnet.denoising import compute_search_metric, compute_second_moment

MAX_CLUSTERS = 32  # per batch group
_NOISE_CELL_COUNT = 2000  # enough neighborhoods to estimate a covariance
_RANDOM_WALK_STEPS = 6
_MIN_WALK_SIMILARITY = 0.2  # cosine between the random walk distributions of connected clusters
_HALF_WEIGHT_CLUSTER_SIZE = 5
_BALANCE_EXPONENT = 0.75  # 0 weights all cells equally, and 1 all cell types


@dataclass(frozen=True)
class BatchClusters:
    """The clusters of every batch group.

    Per-cluster tensors have the shape (n_groups, MAX_CLUSTERS, ...). Unused clusters have size 0.
    Centroids and variances are in the coordinates `points @ metric`.
    """

    group_codes: Tensor  # each cell's batch group
    cluster_codes: Tensor  # each cell's cluster within its batch group
    neighbors: Tensor  # each cell's nearest neighbors in its batch group, itself included
    noise_covariance: Tensor  # half the covariance of the differences between neighbors
    metric: Tensor  # the search metric, which attenuates that noise
    within_cluster_variance: Tensor  # mean squared distance of a cell from its centroid
    sizes: Tensor
    weights: Tensor  # low for a cluster that is very small, or close to several others
    centroids: Tensor
    smoothed_centroids: Tensor  # averaged over a random walk between clusters
    is_connected: Tensor  # (n_groups, MAX_CLUSTERS, MAX_CLUSTERS): no density gap between the two

    @property
    def flat_codes(self) -> Tensor:
        """Each cell's index in a flattened per-cluster tensor."""
        return self.group_codes * MAX_CLUSTERS + self.cluster_codes

    def compute_cell_weights(self) -> Tensor:
        """Compute weights of mean 1 that partly equalize rare and abundant cell types."""
        weight_per_cell = self.weights / self.sizes.clamp(min=1)
        cell_weights = weight_per_cell[self.group_codes, self.cluster_codes] ** _BALANCE_EXPONENT
        return cell_weights / cell_weights.mean()

    def average_by_cluster(self, values: Tensor) -> Tensor:
        """Average the rows of `values` into the shape (n_groups, MAX_CLUSTERS, n_columns)."""
        means = average_by_group(values, self.flat_codes, self.sizes.numel())
        return means.view(*self.sizes.shape, -1)

    def compute_group_centroids(self) -> Tensor:
        """Compute the centroid of each batch group's cell types, regardless of their abundance."""
        return (normalize(self.weights, p=1)[:, None] @ self.smoothed_centroids)[:, 0]


def compute_neighbor_noise(points: Tensor, neighbors: Tensor) -> Tensor:
    """Compute half the covariance of the differences from `neighbors`; column 0 is the cell."""
    neighborhoods = points[neighbors[:: _choose_noise_stride(len(neighbors))]]
    differences = neighborhoods[:, 1:] - neighborhoods[:, :1]
    return compute_second_moment(differences.flatten(0, 1)) / 2


def _choose_noise_stride(n_cells: int) -> int:
    return max(1, n_cells // _NOISE_CELL_COUNT)


def cluster_batch_groups(
    points: Tensor, batches: Tensor, group_codes: Tensor, rng: np.random.Generator
) -> BatchClusters:
    """Run k-means on the denoised `points` of each batch group in `group_codes`."""
    rows_by_group = split_rows_by_group(group_codes)
    n_groups = len(rows_by_group)
    residuals = points - average_by_group(points, batches, int(batches.max()) + 1)[batches]
    initial_neighbors = find_within_batch_neighbors(
        points, rows_by_group, _choose_noise_stride(len(points))
    )
    noise_covariance = compute_neighbor_noise(points, initial_neighbors)
    metric = compute_search_metric(compute_second_moment(residuals), noise_covariance)
    positions = points @ metric
    neighbors = find_within_batch_neighbors(positions, rows_by_group)

    smoothed_positions = average_over_neighbors(positions, neighbors)
    cluster_codes = torch.empty_like(group_codes)
    for rows in rows_by_group:
        n_clusters = int(np.clip(len(rows) ** 0.5, 2, MAX_CLUSTERS))
        clustering = fit_kmeans(smoothed_positions[rows], n_clusters, rng, max_iter=8)
        cluster_codes[rows] = clustering.labels[0]
    flat_codes = group_codes * MAX_CLUSTERS + cluster_codes
    n_codes = n_groups * MAX_CLUSTERS
    sizes = torch.bincount(flat_codes, minlength=n_codes).view(-1, MAX_CLUSTERS).to(points)
    centroids = average_by_group(positions, flat_codes, n_codes)
    variance = (positions - centroids[flat_codes]).square().sum(dim=1).mean().clamp(min=1e-3)
    centroids = centroids.view(n_groups, MAX_CLUSTERS, -1)

    # k-means also splits homogeneous populations. A random walk on the neighbor graph contracts
    # such clusters toward each other, and does not cross density gaps.
    edge_codes = (flat_codes[:, None] * MAX_CLUSTERS + cluster_codes[neighbors[:, 1:]]).flatten()
    edge_counts = torch.bincount(edge_codes, minlength=n_codes * MAX_CLUSTERS)
    transitions = _compute_transitions(edge_counts.view(-1, MAX_CLUSTERS, MAX_CLUSTERS).to(points))
    smoothed_centroids = transitions @ centroids
    return BatchClusters(
        group_codes=group_codes,
        cluster_codes=cluster_codes,
        neighbors=neighbors,
        noise_covariance=noise_covariance,
        metric=metric,
        within_cluster_variance=variance,
        sizes=sizes,
        weights=_compute_cluster_weights(smoothed_centroids, sizes, variance),
        centroids=centroids,
        smoothed_centroids=smoothed_centroids,
        is_connected=_find_connected_clusters(transitions, sizes),
    )


def _compute_transitions(edge_counts: Tensor) -> Tensor:
    """Compute the probabilities of walking between clusters in `_RANDOM_WALK_STEPS` steps."""
    single_step = normalize(edge_counts + edge_counts.mT, p=1, dim=2)
    return torch.linalg.matrix_power(single_step, _RANDOM_WALK_STEPS)


def _compute_cluster_weights(centroids: Tensor, sizes: Tensor, variance: Tensor) -> Tensor:
    """Weight each cluster by its saturated size, divided by the soft count of nearby clusters."""
    kernel = torch.exp(-torch.cdist(centroids, centroids).square() / (2 * variance))
    nearby_counts = (kernel * (sizes > 0)[:, None]).sum(dim=2).clamp(min=1)
    return sizes / (sizes + _HALF_WEIGHT_CLUSTER_SIZE) / nearby_counts


def _find_connected_clusters(transitions: Tensor, sizes: Tensor) -> Tensor:
    """Return a mask of the cluster pairs whose random walks end in similar distributions."""
    distributions = normalize(transitions @ transitions / sizes.clamp(min=1).sqrt()[:, None], dim=2)
    return distributions @ distributions.mT > _MIN_WALK_SIMILARITY
