"""Leiden clustering of points on their shared-neighbor graph."""

import numpy as np
import torch
from scipy.sparse.csgraph import reverse_cuthill_mckee
from torch import Tensor

from mnnlab.core.device import to_index_tensor, to_numpy
from mnnlab.core.graph import build_neighbor_matrix, build_shared_neighbor_graph
from mnnlab.core.groups import split_rows_by_group
from mnnlab.core.leiden import cluster_graph, renumber_by_size
from mnnlab.core.pca import compute_pca_scores
from mnnlab.core.progress import track_progress
from mnnlab.core.self_neighbors import find_self_neighbors

_MAX_UNORDERED_POINTS = 30_000
_MAX_FRAGMENT_CELLS = 3
_MIN_BATCH_CELLS = 15
_NOISE_QUANTILE = 0.25


def cluster_points(
    points: Tensor,
    resolution: float,
    seed: int,
    k: int = 20,
    max_cut_fraction: float | None = None,
) -> np.ndarray:
    """Return the Leiden cluster of each point, on the shared-neighbor graph of all points.

    Two clusters are merged if `max_cut_fraction` of the smaller one's neighbors lie in the other.
    """
    indices = find_self_neighbors(points, k).indices
    neighbors = to_numpy(indices)
    order = np.arange(len(points))
    if len(points) > _MAX_UNORDERED_POINTS:
        # Sparse products are bound by cache misses unless neighbors have nearby row numbers.
        adjacency = build_neighbor_matrix(indices, torch.ones_like(indices, dtype=torch.int8))
        order = reverse_cuthill_mckee(adjacency)
    positions = np.argsort(order)
    graph = build_shared_neighbor_graph(positions[neighbors[order]])
    clusters = _merge_fragments(cluster_graph(graph, resolution, seed)[positions], neighbors)
    if max_cut_fraction is None:
        return clusters
    return _merge_arbitrary_cuts(clusters, neighbors, max_cut_fraction)


def cluster_each_batch(
    points: Tensor,
    batches: np.ndarray,
    resolution: float,
    seed: int,
    max_cut_fraction: float | None = None,
) -> np.ndarray:
    """Cluster each batch separately on its leading PCs. Cluster codes are unique to a batch."""
    clusters = np.zeros(len(batches), int)
    rows_by_batch = split_rows_by_group(to_index_tensor(batches, points.device))
    for rows in track_progress(rows_by_batch, "Clustering batches"):
        batch_indices = to_numpy(rows)
        clusters[batch_indices] = clusters.max() + 1
        if len(rows) >= _MIN_BATCH_CELLS:
            pcs = compute_pca_scores(points[rows], 20)
            k = int(np.clip(len(rows) // 15, 4, 20))
            clusters[batch_indices] += cluster_points(pcs, resolution, seed, k, max_cut_fraction)
    return np.unique(clusters, return_inverse=True)[1]


def subtract_noise_variance(points: Tensor) -> Tensor:
    """Rescale each principal axis so that it keeps only its variance above the noise floor.

    The floor is the lower quartile of the axes' variances. Subtypes differ along few axes, and
    the noise of the others would otherwise decide which cells are neighbors.
    """
    centered = points - points.mean(dim=0)
    variances, axes = torch.linalg.eigh((centered.T @ centered).double())
    signal_fractions = 1 - variances.quantile(_NOISE_QUANTILE) / variances.clamp(min=1e-30)
    # The lower bound leaves an isotropic embedding as it is, up to scale.
    return centered @ (axes * signal_fractions.clamp(1e-4, 1).sqrt()).float()


def _merge_fragments(clusters: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
    """Move each point of a tiny cluster to the cluster of its nearest neighbor in a larger one.

    Large data has thousands of points that share too few neighbors with others to get any edge.
    """
    is_fragment = np.bincount(clusters)[clusters] <= _MAX_FRAGMENT_CELLS
    rows = np.flatnonzero(is_fragment)
    nearest = neighbors[rows, is_fragment[neighbors[rows]].argmin(axis=1)]
    merged = clusters.copy()
    merged[rows] = clusters[nearest]
    return renumber_by_size(merged)


def _merge_arbitrary_cuts(
    clusters: np.ndarray, neighbors: np.ndarray, max_cut_fraction: float
) -> np.ndarray:
    """Undo Leiden's cuts through homogeneous populations, which many kNN edges cross."""
    n_clusters = clusters.max() + 1
    pair_codes = clusters[:, None] * n_clusters + clusters[neighbors]
    edge_counts = np.bincount(pair_codes.ravel(), minlength=n_clusters**2).reshape(n_clusters, -1)
    merged_codes = np.arange(n_clusters)
    while True:
        totals = edge_counts.sum(axis=1).clip(min=1)
        fractions = np.triu(edge_counts + edge_counts.T, 1) / (2 * np.minimum.outer(totals, totals))
        if fractions.max() < max_cut_fraction:
            return merged_codes[clusters]
        target, source = divmod(fractions.argmax(), n_clusters)
        merged_codes[merged_codes == source] = target
        for counts in (edge_counts, edge_counts.T):
            counts[target] += counts[source]
            counts[source] = 0
