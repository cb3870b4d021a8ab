"""The metrics of one sample of cells, given its nearest neighbors."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mnnlab.core.device import to_numpy
from mnnlab.core.graph import build_fuzzy_graph, build_neighbor_matrix
from mnnlab.core.groups import average_by_group
from mnnlab.core.kmeans import fit_kmeans
from mnnlab.core.knn import Neighbors
from mnnlab.metrics.agreement import compute_ari, compute_f1_score, compute_nmi
from mnnlab.metrics.connectivity import compute_graph_connectivity, compute_kbet
from mnnlab.metrics.entropy import (
    compute_lisi_weights,
    compute_neighbor_proportions,
    compute_normalized_entropy,
    compute_scaled_lisi,
)
from mnnlab.metrics.silhouette import compute_bras, compute_silhouette_widths

# Neighbor counts. The entropy's is deepMNN's; the others are scib-metrics' less the cell itself.
ENTROPY_NEIGHBORS = 20
CONNECTIVITY_NEIGHBORS = 14
KBET_NEIGHBORS = 49
LISI_NEIGHBORS = 89

N_SUBSAMPLES = 20
_SUBSAMPLE_FRACTION = 0.8
_KMEANS_STARTS_PER_ROUND = 20
_KMEANS_TARGET_STANDARD_ERROR = 0.007
_KMEANS_BUDGET = 250_000  # starts × cells

# By metric: a scalar, or an array with a value for each cell or subsample.
type MetricValues = dict[str, float | np.ndarray]


class CellSample(NamedTuple):
    """The cells on which group-level metrics are computed."""

    points: Tensor
    neighbors: Neighbors
    """Nearest neighbors within the sample."""
    batch_codes: Tensor
    type_codes: Tensor
    is_uniform: Tensor
    """False for the cells that were added to represent rare types."""


class _PartitionScores(NamedTuple):
    """How well the embedding separates the groups of one partition."""

    cell_widths: Tensor
    """The silhouette width of each cell, against all cells."""
    mean_widths: Tensor
    """The mean silhouette width of all cells, followed by that of each subsample."""
    aris: Tensor
    """The ARI of one k-means clustering on each subsample."""


def compute_neighborhood_metrics(
    neighbors: Neighbors, batch_codes: Tensor, type_codes: Tensor
) -> MetricValues:
    """Compute per-cell entropies and LISI from `neighbors`, which index the two code arrays."""
    entropy_neighbors = neighbors.keep_nearest(ENTROPY_NEIGHBORS)
    uniform_weights = torch.ones_like(entropy_neighbors.distances)
    perplexity = max((neighbors.indices.shape[1] + 1) // 3, 1)
    lisi_weights = compute_lisi_weights(neighbors.distances, perplexity)

    def compute_entropies(codes: Tensor) -> np.ndarray:
        proportions = compute_neighbor_proportions(
            codes[entropy_neighbors.indices], uniform_weights, int(codes.max()) + 1
        )
        return to_numpy(compute_normalized_entropy(proportions))

    def compute_lisi(codes: Tensor) -> float:
        proportions = compute_neighbor_proportions(
            codes[neighbors.indices], lisi_weights, int(codes.max()) + 1
        )
        return compute_scaled_lisi(proportions)

    metrics: MetricValues = {
        "batch_entropy": compute_entropies(batch_codes),
        "ilisi": compute_lisi(batch_codes),
    }
    if type_codes.max() > 0:
        metrics["type_entropy"] = compute_entropies(type_codes)
        metrics["clisi"] = 1 - compute_lisi(type_codes)
    return metrics


def compute_group_metrics(
    sample: CellSample, is_isolated_type: Tensor, n_subsamples: int, rng: np.random.Generator
) -> MetricValues:
    """Compute the metrics that compare whole batches or types in `sample`.

    `is_isolated_type` marks the types that occur in the fewest batches. The F1 scores have a value
    for each of `n_subsamples` random subsamples.
    """
    points, neighbors, batch_codes, type_codes, is_uniform = sample
    has_labels = bool(type_codes.max() > 0)
    subset_masks = _draw_subset_masks(len(points), n_subsamples, rng).to(points.device)
    n_clusters = len((type_codes[is_uniform] if has_labels else batch_codes).unique())
    clusterings = fit_kmeans(points[is_uniform], n_clusters, rng, n_init=n_subsamples)[1]

    by_batch = _score_partition(sample, batch_codes, subset_masks, clusterings)
    kbet_graph = build_fuzzy_graph(neighbors.keep_nearest(KBET_NEIGHBORS))
    metrics: MetricValues = {
        "asw_batch": float(by_batch.mean_widths[0]),
        "ari_batch": float(by_batch.aris.mean()),
        "bras": compute_bras(points, batch_codes, type_codes),
        "kbet": compute_kbet(kbet_graph, to_numpy(batch_codes), to_numpy(type_codes)),
    }
    if not has_labels:
        return metrics

    by_type = _score_partition(sample, type_codes, subset_masks, clusterings)
    type_widths = average_by_group(by_type.cell_widths[:, None], type_codes, len(is_isolated_type))
    knn_indices = neighbors.keep_nearest(CONNECTIVITY_NEIGHBORS).indices
    knn_graph = build_neighbor_matrix(knn_indices, torch.ones_like(knn_indices))
    metrics |= {
        "asw_f1": to_numpy(compute_f1_score(by_batch.mean_widths[1:], by_type.mean_widths[1:])),
        "ari_f1": to_numpy(compute_f1_score(by_batch.aris, by_type.aris)),
        "silhouette_label": (float(by_type.mean_widths[0]) + 1) / 2,
        "isolated_labels": (float(type_widths[is_isolated_type].mean()) + 1) / 2,
        "graph_connectivity": compute_graph_connectivity(knn_graph, to_numpy(type_codes)),
    }
    return metrics | _score_kmeans(points[is_uniform], type_codes[is_uniform], clusterings, rng)


def _draw_subset_masks(n_cells: int, n_subsamples: int, rng: np.random.Generator) -> Tensor:
    """Draw masks of shape `(n_cells, 1 + n_subsamples)`. The first column selects all cells."""
    permutations = rng.permuted(np.tile(np.arange(n_cells), (n_subsamples, 1)), axis=1)
    subsample_masks = permutations < _SUBSAMPLE_FRACTION * n_cells
    return torch.from_numpy(np.vstack([np.ones(n_cells, bool), subsample_masks]).T)


def _score_partition(
    sample: CellSample, codes: Tensor, subset_masks: Tensor, clusterings: Tensor
) -> _PartitionScores:
    """Score the partition `codes`. Means and `clusterings` cover the uniformly drawn cells only."""
    widths = compute_silhouette_widths(sample.points, codes, subset_masks)
    is_counted = subset_masks & sample.is_uniform[:, None]
    mean_widths = (widths * is_counted).sum(0) / is_counted.sum(0)
    uniform_codes = codes[sample.is_uniform]
    subsample_masks = subset_masks[sample.is_uniform].T[1:]
    aris = [
        compute_ari(cluster_codes[mask], uniform_codes[mask])
        for cluster_codes, mask in zip(clusterings, subsample_masks, strict=True)
    ]
    return _PartitionScores(widths[:, 0], mean_widths.cpu(), torch.tensor(aris))


def _score_kmeans(
    points: Tensor, type_codes: Tensor, clusterings: Tensor, rng: np.random.Generator
) -> MetricValues:
    """Average NMI and ARI over `clusterings`, adding k-means starts until the ARI is stable."""
    nmis = []
    aris = []
    while True:
        for cluster_codes in clusterings:
            nmis.append(compute_nmi(cluster_codes, type_codes))
            aris.append(compute_ari(cluster_codes, type_codes))
        standard_error = np.std(aris) / np.sqrt(len(aris))
        cost = len(aris) * max(len(points), 500)
        if standard_error < _KMEANS_TARGET_STANDARD_ERROR or cost >= _KMEANS_BUDGET:
            return {"nmi": float(np.mean(nmis)), "ari": float(np.mean(aris))}
        n_clusters = len(type_codes.unique())
        clusterings = fit_kmeans(points, n_clusters, rng, n_init=_KMEANS_STARTS_PER_ROUND)[1]
