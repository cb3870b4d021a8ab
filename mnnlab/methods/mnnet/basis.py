"""Step 4: the second-pass basis, whose genes and axes separate the clusters of a first correction.

Highly variable genes miss the markers of rare types, and principal components follow abundant ones.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from mnnlab.core.device import to_float_tensor, to_index_tensor, to_numpy
from mnnlab.core.eigen import refine_top_eigenvectors
from mnnlab.core.groups import average_by_group, compact_codes
from mnnlab.core.kmeans import find_nearest_centroids, fit_kmeans
from mnnlab.core.sampling import sample_stratified
from mnnlab.core.scaling import Scaling
from mnnlab.core.sparse_rows import SparseRows, TransposedRows
from mnnlab.data.expression import Expression
from mnnlab.data.sparse import square_values, stack_by_group
from mnnlab.methods.mnnet.network import choose_cluster_count
from mnnlab.preprocess.preprocessor import Preprocessor
from mnnlab.preprocess.projection import Projection

_GENE_COUNT_FACTOR = 1.5  # relative to `n_genes`
_VARIANCE_FLOOR = 0.02  # keeps genes that are detected in a few cells from dominating
_HALF_WEIGHT_RATIO = 0.1  # between-cluster over within-cluster variance
_MIN_GENE_WEIGHT = 0.03
_WITHIN_CLUSTER_WEIGHT = 0.4
_CELLS_PER_CLUSTER = 90  # with fewer, the last axes fit the sampling noise of the cluster means
_FIT_CELLS = 10_000  # small clusters contribute up to `_CELLS_PER_CLUSTER` beyond their quota


class _GeneMoments(NamedTuple):
    mean: np.ndarray
    between_cluster_variance: np.ndarray  # without its sampling noise, so it can be negative
    within_cluster_variance: np.ndarray


def fit_basis(
    preprocessor: Preprocessor,
    rows: np.ndarray,
    embedding: Tensor,
    sketch_indices: Tensor,
    rng: np.random.Generator,
) -> tuple[Projection, np.ndarray]:
    """Fit a projection on the ascending `rows`, given their provisional `embedding`.

    Returns the projection, and the scores of all cells.
    """
    expression = preprocessor.expression
    device = preprocessor.device
    n_clusters = choose_cluster_count(len(rows), _CELLS_PER_CLUSTER)
    centroids = fit_kmeans(embedding[sketch_indices], n_clusters, rng, max_iter=6).centroids[0]
    codes = compact_codes(find_nearest_centroids(embedding, centroids))
    sample_indices = sample_stratified(to_numpy(codes), _FIT_CELLS, _CELLS_PER_CLUSTER, rng)
    rows = rows[sample_indices]
    clusters = to_numpy(codes)[sample_indices]
    sizes = np.bincount(clusters)
    cluster_weights = np.sqrt(sizes) / to_numpy(_count_overlapping_clusters(embedding, codes))
    cluster_weights /= cluster_weights.sum()

    mean, between, within = _decompose_variance(expression, rows, clusters, cluster_weights)
    ratios = between.clip(min=0) / (within + _VARIANCE_FLOOR)
    genes = _select_top_genes(preprocessor, ratios)
    deviation = np.sqrt(within[genes] + _VARIANCE_FLOOR)
    scaling = Scaling(mean[genes].astype(np.float32), deviation.astype(np.float32))
    signal_fractions = np.maximum(ratios / (ratios + _HALF_WEIGHT_RATIO), _MIN_GENE_WEIGHT)[genes]
    scaled = scaling.scale_sparse_(expression.read_sparse(genes, rows))
    center, loadings = _fit_axes(
        scaled,
        clusters=to_index_tensor(clusters, device),
        cell_weights=to_float_tensor((cluster_weights / sizes)[clusters], device),
        gene_weights=to_float_tensor(np.sqrt(signal_fractions), device),
        provisional=embedding[to_index_tensor(sample_indices, device)],
    )
    center = to_numpy(center) + scaling.scaled_zero
    projection = Projection(genes, *scaling, center, to_numpy(loadings))
    if len(rows) == len(expression.cells):
        return projection, projection.project_scaled(scaled, device)
    return projection, projection.project_cells(expression, device)


def _select_top_genes(preprocessor: Preprocessor, scores: np.ndarray) -> np.ndarray:
    """Return the ascending columns of the usable genes with the highest `scores`."""
    usable_genes = preprocessor.pca_model.usable_genes
    assert usable_genes is not None
    ranking = np.argsort(-scores[usable_genes], kind="stable")
    n_genes = int(_GENE_COUNT_FACTOR * preprocessor.n_genes)
    return np.sort(usable_genes[ranking[:n_genes]])


def _count_overlapping_clusters(points: Tensor, codes: Tensor) -> Tensor:
    """Return a soft count per cluster, itself included. k-means splits a large type into many."""
    n_clusters = int(codes.max()) + 1
    centroids = average_by_group(points, codes, n_clusters)
    squared_distances = (points - centroids[codes]).square().sum(dim=1, keepdim=True)
    variances = average_by_group(squared_distances, codes, n_clusters)
    bandwidths = variances + variances.T + 1e-9
    overlap = torch.exp(-torch.cdist(centroids, centroids).square() / bandwidths)
    return overlap.sum(dim=1).clamp(min=1)


def _decompose_variance(
    expression: Expression, rows: np.ndarray, clusters: np.ndarray, cluster_weights: np.ndarray
) -> _GeneMoments:
    """Compute the weighted moments of every gene's log expression, in one pass over `rows`."""
    sizes = np.bincount(clusters)
    n_clusters = len(sizes)
    n_genes = len(expression.genes)
    weight_per_cell = (cluster_weights / sizes).astype(np.float32)

    def sum_chunk(chunk: sp.csr_array, chunk_rows: np.ndarray) -> tuple[np.ndarray, ...]:
        codes = clusters[np.searchsorted(rows, chunk_rows)]
        values = expression.log_normalize(chunk)
        chunk_clusters, stacked = stack_by_group(values, codes)
        partial_means = stacked @ (1 / sizes[codes]).astype(np.float32)
        return chunk_clusters, partial_means, square_values(values).T @ weight_per_cell[codes]

    cluster_means = np.zeros((n_clusters, n_genes), np.float32)
    mean_square = np.zeros(n_genes)
    chunk_sums = expression.map_chunks(sum_chunk, "Ranking genes", rows, clusters)
    for chunk_clusters, partial_means, squares in chunk_sums:
        cluster_means[chunk_clusters] += partial_means.reshape(-1, n_genes)
        mean_square += squares
    mean = cluster_weights.astype(np.float32) @ cluster_means
    between = cluster_weights.astype(np.float32) @ np.square(cluster_means - mean)
    within = (mean_square - mean**2 - between).clip(min=0)
    # Sampling noise moves this fraction of the within-cluster variance into the cluster means.
    noise_fraction = weight_per_cell.sum()
    within /= max(1 - noise_fraction, 1e-3)
    return _GeneMoments(mean, between - noise_fraction * within, within)


def _fit_axes(
    scaled: sp.csr_array,
    clusters: Tensor,
    cell_weights: Tensor,
    gene_weights: Tensor,
    provisional: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the center and loadings of a PCA that downweights the variance within clusters."""
    matrix = SparseRows.from_csr(scaled, clusters.device)
    transposed = TransposedRows.from_csr(scaled, clusters.device)
    center = (transposed @ cell_weights[:, None])[:, 0]
    n_clusters = int(clusters.max()) + 1

    def apply_covariance(vectors: Tensor) -> Tensor:
        vectors = vectors * gene_weights[:, None]
        scores = (matrix @ vectors).sub_(center @ vectors)
        cluster_scores = average_by_group(scores, clusters, n_clusters)[clusters]
        scores = torch.lerp(cluster_scores, scores, _WITHIN_CLUSTER_WEIGHT)
        return (transposed @ scores.mul_(cell_weights[:, None])).mul_(gene_weights[:, None])

    # The covariances of the genes with the provisional embedding nearly span the leading axes.
    scores = (provisional - cell_weights @ provisional).mul_(cell_weights[:, None])
    start = (transposed @ scores).mul_(gene_weights[:, None])
    axes = refine_top_eigenvectors(apply_covariance, start)
    return center, axes * gene_weights[:, None]
