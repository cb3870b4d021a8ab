"""Pseudo-labels: clusters of each batch, matched across batches by their expression profiles.

Batches are never compared in PC space or after correction, so the labels are independent of the
methods that they are used to evaluate. Reports call them populations.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from mnnlab.core.clusters import cluster_each_batch
from mnnlab.core.device import to_float_tensor, to_numpy
from mnnlab.core.ivf_search import find_coarse_knn_indices
from mnnlab.core.sampling import sample_groups
from mnnlab.data.groups import Design, Groups
from mnnlab.metrics.cluster_similarity import (
    ClusterProfiles,
    FeatureMatrix,
    compute_cluster_profiles,
    compute_cluster_similarity,
    find_shared_clusters,
    group_matching_clusters,
)
from mnnlab.preprocess.preprocessor import Preprocessor

_TARGET_CELLS = 5000
_MAX_CELLS = 10_000
_MIN_CELLS_PER_BATCH = 250
_MIN_CELLS_PER_BATCH_AND_TYPE = 30
_RESOLUTION = 0.6
_MAX_CUT_FRACTION = 0.15
_N_MARKER_GENES = 3


@dataclass(frozen=True)
class LabeledSubsample:
    """A stratified subsample of the cells, labeled with cell types or else pseudo-labels."""

    rows: np.ndarray
    """Indices of the sampled cells in the full data."""
    design: Design
    """The batches and labels of the sampled cells."""
    cluster_codes: np.ndarray
    """For each sampled cell, its cluster within its batch, or its pair of batch and cell type."""
    cluster_similarity: np.ndarray | None
    """The cosine similarity of all pairs of clusters. None if the labels are cell types."""
    marker_genes: list[str]
    """For each label, its top genes joined by commas. Empty without expression values."""
    has_counterpart: np.ndarray
    """For each pseudo-label, whether another batch has a cluster or cells that resemble it."""

    @property
    def labels(self) -> Groups:
        """The cell types or pseudo-labels of the sampled cells."""
        assert self.design.labels is not None
        return self.design.labels

    @property
    def has_pseudo_labels(self) -> bool:
        """Whether the labels were inferred, because no cell types were provided."""
        return self.cluster_similarity is not None

    def describe_label(self, code: int) -> str:
        """Return the quoted name of the label `code`, with its marker genes if it has any."""
        name = repr(self.labels.names[code])
        marker_genes = self.marker_genes[code]
        return f"{name} (high in {marker_genes})" if marker_genes else name


def build_labeled_subsample(
    uncorrected: np.ndarray, design: Design, preprocessor: Preprocessor | None, device: torch.device
) -> LabeledSubsample:
    """Subsample the cells, and infer pseudo-labels if `design` has no labels.

    Batches are clustered on `uncorrected`. Clusters are compared on the variable genes of
    `preprocessor`, or on `uncorrected` if it is None.
    """
    rows = _sample_cells(design, np.random.default_rng(0))
    design = design.subset_cells(rows)
    points = uncorrected[rows]
    features = _read_features(points, rows, preprocessor)
    cluster_codes = _cluster_within_batches(points, design, device)
    first_cells = np.unique(cluster_codes, return_index=True)[1]
    profiles = compute_cluster_profiles(features, cluster_codes, design.batches.codes[first_cells])

    if design.labels is None:
        similarity = compute_cluster_similarity(profiles)
        labels = Groups.from_series(group_matching_clusters(similarity, profiles)[cluster_codes])
        labels = labels.rename_groups([f"population {code + 1}" for code in range(len(labels))])
        is_shared = find_shared_clusters(features, cluster_codes, profiles, similarity)
        has_counterpart = np.bincount(labels.codes[first_cells], is_shared) > 0
    else:
        similarity = None
        labels = design.labels
        has_counterpart = np.zeros(len(labels), bool)
    return LabeledSubsample(
        rows=rows,
        design=replace(design, labels=labels),
        cluster_codes=cluster_codes,
        cluster_similarity=similarity,
        marker_genes=_list_marker_genes(profiles, labels.select_rows(first_cells), preprocessor),
        has_counterpart=has_counterpart,
    )


def extend_labels(
    subsample: LabeledSubsample, uncorrected: np.ndarray, batches: Groups, device: torch.device
) -> Groups:
    """Give every cell the label of the nearest cell of its batch in `subsample`.

    Cells of a batch that was not sampled get the code -1.
    """
    codes = np.full(len(batches.codes), -1)
    indices_by_batch = pd.Series(subsample.rows).groupby(batches.codes[subsample.rows]).indices
    for batch_code, indices in indices_by_batch.items():
        rows = np.flatnonzero(batches.codes == batch_code)
        queries = to_float_tensor(uncorrected[rows], device)
        references = to_float_tensor(uncorrected[subsample.rows[indices]], device)
        nearest_indices = to_numpy(find_coarse_knn_indices(queries, references, 1)[:, 0])
        codes[rows] = subsample.labels.codes[indices][nearest_indices]
    codes[subsample.rows] = subsample.labels.codes
    return Groups(codes, subsample.labels.names)


def _sample_cells(design: Design, rng: np.random.Generator) -> np.ndarray:
    """Sample enough cells of each batch to cluster it, and enough of each label within it."""
    batch_sizes = design.batches.sizes
    quotas = np.maximum(_TARGET_CELLS * batch_sizes / batch_sizes.sum(), _MIN_CELLS_PER_BATCH)
    quotas = np.minimum(quotas, batch_sizes)
    quotas *= np.cumsum(quotas) - quotas < _MAX_CELLS  # omits the smallest batches
    if design.labels is None:
        return sample_groups(design.batches.codes, quotas, rng)
    n_label_codes = len(design.labels) + 1  # one more for unlabeled cells
    stratum_codes, stratum_keys = pd.factorize(
        design.batches.codes * n_label_codes + design.labels.codes + 1
    )
    sampling_rates = (quotas / batch_sizes)[stratum_keys // n_label_codes]
    stratum_quotas = np.maximum(
        sampling_rates * np.bincount(stratum_codes),
        _MIN_CELLS_PER_BATCH_AND_TYPE * (sampling_rates > 0),
    )
    return sample_groups(stratum_codes, stratum_quotas, rng)


def _read_features(
    points: np.ndarray, rows: np.ndarray, preprocessor: Preprocessor | None
) -> FeatureMatrix:
    """Read the variable genes of `rows`, or fall back to their embedding `points`."""
    if preprocessor is None:
        # At this scale the variance offset dominates, so no dimension is down-weighted.
        return points / points.std() / 50
    return preprocessor.expression.read_sparse(preprocessor.genes, rows)


def _cluster_within_batches(points: np.ndarray, design: Design, device: torch.device) -> np.ndarray:
    """Return consecutive codes that split each batch by label, or by clustering without labels."""
    batch_codes = design.batches.codes
    if design.labels:
        codes = batch_codes * (len(design.labels) + 1) + design.labels.codes
    else:
        codes = cluster_each_batch(
            to_float_tensor(points, device), batch_codes, _RESOLUTION, 0, _MAX_CUT_FRACTION
        )
    return pd.factorize(codes)[0]


def _list_marker_genes(
    profiles: ClusterProfiles, cluster_labels: Groups, preprocessor: Preprocessor | None
) -> list[str]:
    """Join, for each label, the genes that its clusters express most above their batch centers."""
    if preprocessor is None:
        return [""] * len(cluster_labels)
    symbols = preprocessor.expression.symbols[preprocessor.genes]
    cluster_scores = pd.DataFrame(profiles.centered_means) / np.sqrt(profiles.within_variance + 1)
    label_scores = cluster_scores.groupby(cluster_labels.codes).mean()
    marker_genes = []
    for code in range(len(cluster_labels)):
        top_genes = np.argsort(-label_scores.loc[code].to_numpy())[:_N_MARKER_GENES]
        marker_genes.append(", ".join(symbols[top_genes]))
    return marker_genes
