"""A model of one sample that tells its cells from simulated doublets.

Two heterotypic cells in one droplet express each other's markers, lie near simulated doublets and
have a large library. The three features are standardized and summed. A shallow barcode that mixes
two profiles has only the first, so strong co-expression alone also gives a high score.

A rare cell type without a cluster can mimic all of this. Unlike a doublet, it also expresses genes
far above every cluster's level, and such novel genes shrink the score.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
from torch import Tensor

from mnnlab.core.device import to_float_tensor, to_index_tensor, to_numpy
from mnnlab.core.groups import sum_by_group
from mnnlab.core.ivf_search import find_coarse_knn_indices
from mnnlab.core.kmeans import find_nearest_centroids, fit_kmeans
from mnnlab.core.sparse_rows import SparseRows
from mnnlab.data.expression import compute_row_totals
from mnnlab.data.sparse import replace_values, select_columns, square_values

_N_GENES = 1000
_N_COMPONENTS = 15
_N_POWER_ITERATIONS = 3
_MIN_COUNT_YIELD = 0.5  # two cells in one droplet yield less than the sum of their counts
# Coarse clusterings merge cell types, and fine ones give doublets a cluster, so they are averaged.
_CLUSTER_COUNTS = (3, 4, 5, 6, 8, 12)
_MIN_CELLS_PER_CLUSTER = 30
_MAX_KMEANS_ITERATIONS = 15
_MIN_MARKER_LOG_RATIO = 1.0
_MIXTURE_PENALTY = 0.2  # in standard deviations, for co-expression without the other features
_NOVEL_FOLD_CHANGE = 3
_NOVEL_GENE_QUANTILE = 0.9


class _Cells(NamedTuple):
    counts: sp.csr_array  # of the model's genes
    size_factors: np.ndarray  # total counts of all genes, over the sample's median

    def normalize_counts(self) -> sp.csr_array:
        size_factors = np.repeat(self.size_factors, np.diff(self.counts.indptr))
        return replace_values(self.counts, self.counts.data / size_factors)


class _Clustering(NamedTuple):
    """A k-means clustering, which weights for each cluster the markers of the other clusters."""

    centroids: Tensor  # (n_clusters, n_components)
    sqrt_weights: Tensor  # (n_genes, n_clusters), for square roots of normalized counts
    linear_weights: Tensor  # the same for normalized counts, whose mean is independent of depth
    peaks: Tensor  # (n_genes,), the highest mean normalized count of any cluster


class DoubletModel:
    """Scores the cells of the sample that `counts` was drawn from, against `n_doublets` sums."""

    def __init__(
        self, counts: sp.csr_array, n_doublets: int, rng: np.random.Generator, device: torch.device
    ):
        self._device = device
        self._median_total = float(np.median(compute_row_totals(counts).clip(min=1)))
        self._genes = _select_variable_genes(_Cells(counts, self._compute_size_factors(counts)))
        observed = self._select_genes(counts)
        simulated = _simulate_doublets(observed, n_doublets, rng)
        self._n_observed = len(observed.size_factors)

        # The embedding and the clusters depend on no seed, which keeps the calls reproducible.
        fixed_rng = np.random.default_rng(0)
        dense_counts = to_float_tensor(observed.counts.toarray(), device)
        size_factors = to_float_tensor(observed.size_factors, device)
        log_values = (dense_counts / size_factors[:, None]).log1p_()
        self._loadings = _fit_loadings(log_values, fixed_rng)
        pcs = log_values @ self._loadings
        max_clusters = max(self._n_observed // _MIN_CELLS_PER_CLUSTER, _CLUSTER_COUNTS[1])
        self._clusterings = [
            _fit_clustering(dense_counts, size_factors, pcs, n_clusters, fixed_rng)
            for n_clusters in _CLUSTER_COUNTS
            if n_clusters <= max_clusters
        ]

        cells = _Cells(
            sp.vstack([observed.counts, simulated.counts], "csr"),
            np.concatenate([observed.size_factors, simulated.size_factors]),
        )
        log_size_deviation = max(float(np.log(cells.size_factors).std()), 0.1)
        self._size_weight = pcs.var(dim=0).mean().sqrt() / log_size_deviation
        self._reference_points, labels, cluster_features = self._embed_cells(cells)
        self._cluster_medians = _compute_cluster_medians(
            cluster_features[: self._n_observed], labels[: self._n_observed]
        )
        features = self._compute_features(self._reference_points, labels, cluster_features)
        self._feature_means = features[: self._n_observed].mean(dim=0)
        self._feature_deviations = features[: self._n_observed].std(dim=0).clamp(min=1e-3)
        evidence = self._standardize_features(features[: self._n_observed])[:, 1:].sum(dim=1)
        self._evidence_deviation = evidence.std().clamp(min=1)
        peaks = torch.stack([clustering.peaks for clustering in self._clusterings])
        self._peaks = np.median(to_numpy(peaks), axis=0)
        n_novel_genes = self._count_novel_genes(cells)
        self._max_novel_genes = np.quantile(n_novel_genes, _NOVEL_GENE_QUANTILE) + 2
        scores = self._combine_features(features, n_novel_genes)
        self.observed_scores = scores[: self._n_observed]
        self.simulated_scores = scores[self._n_observed :]

    def score_cells(self, counts: sp.csr_array) -> np.ndarray:
        """Score further cells of the sample, in standard deviations of the observed cells."""
        cells = self._select_genes(counts)
        features = self._compute_features(*self._embed_cells(cells))
        return self._combine_features(features, self._count_novel_genes(cells))

    def _count_novel_genes(self, cells: _Cells) -> np.ndarray:
        """Count each cell's genes that exceed a multiple of every cluster's expected count."""
        counts = cells.counts
        size_factors = np.repeat(cells.size_factors, np.diff(counts.indptr))
        max_counts = _NOVEL_FOLD_CHANGE * self._peaks[counts.indices] * size_factors
        # On the square-root scale, 1 is two standard deviations of a Poisson count.
        is_novel = np.sqrt(counts.data) > np.sqrt(max_counts) + 1
        return compute_row_totals(replace_values(counts, is_novel.astype(np.float32)))

    def _compute_size_factors(self, counts: sp.csr_array) -> np.ndarray:
        return compute_row_totals(counts).clip(min=1) / self._median_total

    def _select_genes(self, counts: sp.csr_array) -> _Cells:
        return _Cells(select_columns(counts, self._genes), self._compute_size_factors(counts))

    def _embed_cells(self, cells: _Cells) -> tuple[Tensor, Tensor, Tensor]:
        """Return the points for the neighbor search, the clusters, and features relative to them.

        Clusters have the shape `(n_cells, n_clusterings)`, and codes that are unique to a
        clustering. The features add a last axis: linear and square-root co-expression, and size.
        """
        centroids, sqrt_weights, linear_weights, _ = zip(*self._clusterings, strict=True)
        values = SparseRows.from_csr(cells.normalize_counts(), self._device)
        pcs = values._replace(values=values.values.log1p()) @ self._loadings
        offsets = np.cumsum([0, *map(len, centroids[:-1])])
        labels = torch.column_stack([find_nearest_centroids(pcs, means) for means in centroids])
        labels += to_index_tensor(offsets, self._device)
        linear_sums = (values @ torch.hstack(linear_weights)).gather(1, labels)
        roots = values._replace(values=values.values.sqrt())
        sqrt_sums = (roots @ torch.hstack(sqrt_weights)).gather(1, labels)
        log_sizes = to_float_tensor(cells.size_factors, self._device).log()[:, None]
        features = [linear_sums.log1p_(), sqrt_sums.log1p_(), log_sizes.expand_as(labels)]
        return torch.hstack([pcs, self._size_weight * log_sizes]), labels, torch.stack(features, 2)

    def _compute_features(self, points: Tensor, labels: Tensor, cluster_features: Tensor) -> Tensor:
        """Average `cluster_features` over clusterings, and append the simulated neighbors' odds."""
        excesses = (cluster_features - self._cluster_medians[labels]).mean(dim=1)
        oversampling = len(self._reference_points) / self._n_observed
        k = int(0.4 * self._n_observed**0.5 * oversampling)
        # The nearest neighbor may be the cell itself.
        neighbors = find_coarse_knn_indices(points, self._reference_points, k + 1)[:, 1:]
        n_simulated = (neighbors >= self._n_observed).sum(dim=1)
        odds = (n_simulated / (oversampling - 1) + 0.5) / (k - n_simulated + 0.5)
        return torch.column_stack([excesses, odds.log()])

    def _standardize_features(self, features: Tensor) -> Tensor:
        return (features - self._feature_means) / self._feature_deviations

    def _combine_features(self, features: Tensor, n_novel_genes: np.ndarray) -> np.ndarray:
        z_scores = self._standardize_features(features)
        evidence = z_scores[:, 1:].sum(dim=1) / self._evidence_deviation
        scores = to_numpy(torch.maximum(evidence, z_scores[:, 0] - _MIXTURE_PENALTY))
        return np.minimum(scores, scores / (1 + (n_novel_genes / self._max_novel_genes) ** 4))


def _select_variable_genes(cells: _Cells) -> np.ndarray:
    """Return the ascending columns whose log-normalized values have the highest variance."""
    values = cells.normalize_counts()
    np.log1p(values.data, out=values.data)
    weights = np.full(values.shape[0], 1 / values.shape[0], np.float32)
    variances = weights @ square_values(values) - (weights @ values) ** 2
    return np.sort(np.argsort(-variances, kind="stable")[:_N_GENES])


def _simulate_doublets(cells: _Cells, n_doublets: int, rng: np.random.Generator) -> _Cells:
    """Sum random pairs of `cells`, and downsample each sum by stochastic rounding."""
    # Every cell is a parent equally often, which reduces the variance between seeds.
    parents = np.resize(np.arange(len(cells.size_factors)), n_doublets)
    partners = rng.permutation(parents)
    first, second = np.stack([parents, partners])[:, parents != partners]
    yields = rng.uniform(_MIN_COUNT_YIELD, 1, len(first)).astype(np.float32)
    sums = cells.counts[first] + cells.counts[second]
    scaled_counts = sums.data * np.repeat(yields, np.diff(sums.indptr))
    sums.data = np.floor(scaled_counts + rng.random(sums.nnz, np.float32))
    return _Cells(sums, yields * (cells.size_factors[first] + cells.size_factors[second]))


def _fit_loadings(values: Tensor, rng: np.random.Generator) -> Tensor:
    """Fit a randomized PCA, which needs no scatter matrix and so is cheap for each sample."""
    centered = values - values.mean(dim=0)
    basis = to_float_tensor(rng.normal(size=(values.shape[1], 2 * _N_COMPONENTS)), values.device)
    for _ in range(_N_POWER_ITERATIONS):
        basis = torch.linalg.qr(centered.T @ (centered @ basis)).Q
    return basis @ torch.linalg.svd(centered @ basis, full_matrices=False).Vh[:_N_COMPONENTS].T


def _fit_clustering(
    counts: Tensor, size_factors: Tensor, pcs: Tensor, n_clusters: int, rng: np.random.Generator
) -> _Clustering:
    centroids = fit_kmeans(pcs, n_clusters, rng, max_iter=_MAX_KMEANS_ITERATIONS).centroids[0]
    used_codes, labels = find_nearest_centroids(pcs, centroids).unique(return_inverse=True)
    sums = sum_by_group(counts, labels, len(used_codes)).T
    profiles = (sums + 0.5) / sum_by_group(size_factors, labels, len(used_codes))
    peaks = profiles.amax(dim=1, keepdim=True)
    weights = ((peaks / profiles).log() - _MIN_MARKER_LOG_RATIO).clamp(min=0)
    return _Clustering(centroids[used_codes], weights, weights.square() / peaks.sqrt(), peaks[:, 0])


def _compute_cluster_medians(features: Tensor, labels: Tensor) -> Tensor:
    """Compute the median of each of the `features` for each cluster code in `labels`."""
    table = pd.DataFrame(to_numpy(features.flatten(0, 1)))
    return to_float_tensor(table.groupby(to_numpy(labels.flatten())).median(), features.device)
