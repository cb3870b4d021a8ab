"""Compare the mean expression profiles of clusters from different batches, and match them."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform

_MIN_CLUSTER_CELLS = 5
_N_COMPARED_GENES = 300
_VARIANCE_OFFSET = 0.2  # keeps genes of low variance from being scaled up
_HOMOGENEOUS_VARIANCE_FRACTION = 0.4  # of the largest between-cluster variance of any batch
_MIN_NORM_FRACTION = 0.5  # of the largest median profile norm of any batch
_NEAR_IDENTICAL_SIMILARITY = 0.8
# A match needs this cosine similarity, and these fractions of its competitors' similarities.
_MIN_SIMILARITY = 0.35
_MIN_FRACTION_OF_BEST_MATCH = 0.8
_MIN_FRACTION_OF_TYPICAL_MATCH = 0.72
_MAX_LINKAGE_DISTANCE = 0.6

type FeatureMatrix = sp.csr_array | np.ndarray


class ClusterProfiles(NamedTuple):
    """Statistics of clusters that each lie within one batch."""

    batch_codes: np.ndarray
    sizes: np.ndarray
    means: np.ndarray
    """Mean features, of shape `(n_clusters, n_features)`."""
    centered_means: np.ndarray
    """`means` minus the center of each cluster's batch."""
    within_variance: np.ndarray
    """The pooled within-cluster variance of each feature."""


def compute_cluster_profiles(
    features: FeatureMatrix, cluster_codes: np.ndarray, cluster_batches: np.ndarray
) -> ClusterProfiles:
    """Summarize `features` by cluster. `cluster_batches` has the batch code of each cluster."""
    n_cells = len(cluster_codes)
    sizes = np.bincount(cluster_codes)
    averaging_matrix = sp.csr_array((1 / sizes[cluster_codes], (cluster_codes, np.arange(n_cells))))
    means = averaging_matrix @ features
    if sp.issparse(means):
        means = means.toarray()
    within_squares = (features * features).sum(axis=0) - sizes @ means**2
    within_variance = np.maximum(within_squares, 0) / n_cells
    centered_means = means - _estimate_batch_centers(means, cluster_batches, sizes)
    return ClusterProfiles(cluster_batches, sizes, means, centered_means, within_variance)


def compute_cluster_similarity(profiles: ClusterProfiles) -> np.ndarray:
    """Compute the cosine similarity of all pairs of clusters, shape `(n_clusters, n_clusters)`.

    Profiles centered by batch are robust to batch effects, but not to differences in composition.
    The reverse holds for globally centered profiles, so these count only if nearly identical.
    """
    batch_centered = _compute_cosine_similarity(profiles.centered_means, profiles)
    globally_centered = _compute_cosine_similarity(
        profiles.means - profiles.means.mean(axis=0), profiles
    )
    is_near_identical = globally_centered > _NEAR_IDENTICAL_SIMILARITY
    return np.maximum(batch_centered, np.where(is_near_identical, globally_centered, -1))


def group_matching_clusters(similarity: np.ndarray, profiles: ClusterProfiles) -> np.ndarray:
    """Return a population code for each cluster, by average linkage of their matches."""
    batch_codes = profiles.batch_codes
    if len(batch_codes) < 2:
        return batch_codes
    matches = _match_clusters(similarity, profiles) * 1.0
    n_matches = matches.sum(axis=0)
    # Two clusters of one batch are close if they match the same clusters of other batches.
    match_overlap = matches @ matches / np.sqrt(np.outer(n_matches, n_matches)).clip(min=1)
    distances = 1 - np.where(batch_codes[:, None] == batch_codes, match_overlap, matches)
    tree = linkage(squareform(distances, checks=False), "average")
    return fcluster(tree, _MAX_LINKAGE_DISTANCE, "distance")


def find_shared_clusters(
    features: FeatureMatrix,
    cluster_codes: np.ndarray,
    profiles: ClusterProfiles,
    similarity: np.ndarray,
) -> np.ndarray:
    """Return a mask of the clusters that have a counterpart in another batch.

    A counterpart is a similar cluster, or a few cells that fit the cluster's profile better than
    any profile of their own batch.
    """
    cluster_batches = profiles.batch_codes
    deviations = np.sqrt(profiles.within_variance + _VARIANCE_OFFSET)
    directions = profiles.centered_means / deviations
    directions /= np.linalg.norm(directions, axis=1, keepdims=True).clip(min=1e-9) * deviations
    batch_centers = profiles.means - profiles.centered_means
    projections = features @ directions.T - (batch_centers @ directions.T)[cluster_codes]
    is_same_batch = cluster_batches[cluster_codes][:, None] == cluster_batches
    best_same_batch = np.where(is_same_batch, projections, -np.inf).max(axis=1, keepdims=True)
    has_similar_cells = (projections > best_same_batch).sum(axis=0) >= _MIN_CLUSTER_CELLS / 2
    cross_batch_similarity = similarity * (cluster_batches[:, None] != cluster_batches)
    has_similar_cluster = cross_batch_similarity.max(axis=1) > _MIN_SIMILARITY
    return has_similar_cluster | has_similar_cells


def _estimate_batch_centers(
    means: np.ndarray, batch_codes: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    """Return the center of each cluster's batch, given the clusters' `means` and `sizes`.

    The center of a batch with one cell type reflects that type rather than the batch effect, so
    it is shrunk toward the common center of the heterogeneous batches.
    """
    centers = pd.DataFrame(means).groupby(batch_codes).transform("mean").to_numpy()
    between_squares = np.bincount(batch_codes, sizes * np.square(means - centers).sum(axis=1))
    between_variance = (between_squares / np.bincount(batch_codes, sizes))[batch_codes]
    midpoint = _HOMOGENEOUS_VARIANCE_FRACTION * between_variance.max() + 1e-30
    heterogeneity = 1 - 1 / (1 + (between_variance / midpoint) ** 4)
    if not heterogeneity.any():
        return centers
    common_center = heterogeneity @ centers / max(heterogeneity.sum(), 1e-30)
    return common_center + heterogeneity[:, None] * (centers - common_center)


def _compute_cosine_similarity(centered_means: np.ndarray, profiles: ClusterProfiles) -> np.ndarray:
    """Compare the rows of `centered_means` on the genes that vary most between clusters."""
    between_variance = np.average(centered_means**2, axis=0, weights=np.minimum(profiles.sizes, 30))
    genes = np.argsort(-between_variance)[:_N_COMPARED_GENES]
    total_variance = profiles.within_variance + between_variance + _VARIANCE_OFFSET
    scaled_means = (centered_means / np.sqrt(total_variance))[:, genes]
    squared_norms = np.square(scaled_means).sum(axis=1)
    # Sampling noise inflates the norm of a small cluster's mean, which would lower its similarity.
    noise = (profiles.within_variance / total_variance)[genes].sum() / profiles.sizes
    norms = np.sqrt(np.maximum(squared_norms - noise, squared_norms / 2) + 1e-9)
    # The clusters of a homogeneous batch have short profiles, whose direction is uninformative.
    median_norms = pd.Series(norms).groupby(profiles.batch_codes).median()
    norms = norms.clip(min=_MIN_NORM_FRACTION * median_norms.max())
    return scaled_means @ scaled_means.T / np.outer(norms, norms)


def _match_clusters(similarity: np.ndarray, profiles: ClusterProfiles) -> np.ndarray:
    """Mark the cluster pairs in which neither has a clearly better partner in the other's batch."""
    batch_codes = profiles.batch_codes
    is_large_enough = np.minimum.outer(profiles.sizes, profiles.sizes) >= _MIN_CLUSTER_CELLS
    cross_similarity = similarity * ((batch_codes[:, None] != batch_codes) & is_large_enough)
    best_in_batch = pd.DataFrame(cross_similarity).groupby(batch_codes).transform("max").to_numpy()
    best_similarity = np.maximum(best_in_batch, best_in_batch.T)
    is_mutual_best = (cross_similarity >= best_similarity) & (cross_similarity > 0)

    # The typical match of two batches is the upper quartile of their mutual best matches.
    batch_pair_codes = (batch_codes[:, None] * (batch_codes.max() + 1) + batch_codes).ravel()
    mutual_similarity = pd.Series(np.where(is_mutual_best, cross_similarity, np.nan).ravel())
    quartiles = mutual_similarity.groupby(batch_pair_codes).transform("quantile", 0.75)
    typical_similarity = quartiles.fillna(0).to_numpy().reshape(similarity.shape)

    thresholds = np.maximum(
        _MIN_FRACTION_OF_BEST_MATCH * best_similarity,
        _MIN_FRACTION_OF_TYPICAL_MATCH * typical_similarity,
    )
    return cross_similarity >= thresholds.clip(min=_MIN_SIMILARITY)
