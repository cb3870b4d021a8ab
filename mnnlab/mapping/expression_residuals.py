"""Test whether query cells express the genes of a reference type, and no others.

Alignment changes a query's coordinates but not its expression, so it cannot inflate these scores.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from mnnlab.core.device import to_float_tensor, to_index_tensor
from mnnlab.core.groups import average_by_group, compact_codes
from mnnlab.core.label_propagation import average_over_neighbors, find_cosine_knn_indices
from mnnlab.mapping.reference import NEIGHBOR_COUNT, ReferenceSample
from mnnlab.mapping.shared_genes import SharedGenes

_QUERY_GENE_COUNT = 500
_MEAN_PSEUDOCOUNT = 0.02  # keeps a gene that few cells have from being the most dispersed
_EXCESS_GENE_COUNT = 3
_RESIDUAL_GENE_COUNT = 5
_TYPICAL_CELL_COUNT = 200
_MARKER_EXPONENT = 3  # favors a few strong markers over many weak ones, which batch effects mimic


class ExpressionScores(NamedTuple):
    """One value for each query cell, averaged over its neighborhood."""

    marker: Tensor  # 1 if it has the markers of some label in full, and 0 if of none
    excess: Tensor  # how far its genes exceed their maximum in the reference; typically 0


def compute_expression_scores(
    query_embedding: Tensor,
    query_rows: np.ndarray,
    reference: ReferenceSample,
    label_codes: np.ndarray,
    genes: SharedGenes,
) -> ExpressionScores:
    """Compare the `query_rows` of `genes` with `reference`, whose cells have `label_codes`."""
    device = query_embedding.device
    query_matrix = genes.query.read_sparse(genes.query_columns, query_rows)
    selected = _select_genes(query_matrix, genes.is_variable)
    reference_columns = genes.reference_columns[selected]
    reference_matrix = reference.log_expression[:, reference_columns]
    query_values = to_float_tensor(query_matrix[:, selected].toarray(), device)
    reference_values = to_float_tensor(reference_matrix.toarray(), device)
    query_neighbors = _find_neighbors(query_embedding, query_embedding)
    smoothed_query = average_over_neighbors(query_values, query_neighbors, n_steps=2)

    codes = compact_codes(to_index_tensor(label_codes, device))
    label_sizes = torch.bincount(codes)
    label_means = average_by_group(reference_values, codes, len(label_sizes))
    marker_scores = _compute_marker_scores(smoothed_query, label_means, label_sizes)

    # A residual that the whole query shares is its batch effect.
    matched_neighbors = _find_neighbors(query_embedding, reference.embedding)
    matched_values = average_over_neighbors(reference_values, matched_neighbors)
    typical_rows = slice(None, None, max(1, len(query_values) // _TYPICAL_CELL_COUNT))
    two_step_neighbors = query_neighbors[query_neighbors[typical_rows]].flatten(1)
    expected_values = average_over_neighbors(matched_values, two_step_neighbors)
    residuals = smoothed_query[typical_rows] - expected_values
    batch_effect = residuals.median(dim=0).values
    scale = _average_largest((residuals - batch_effect).abs(), _RESIDUAL_GENE_COUNT).median()

    # A donor's state of a known type mostly raises genes that other types express too.
    maxima = reference.get_smoothed_maxima(reference_columns, reference_values)
    # Smoothing dilutes the markers of a type that has fewer cells than a neighborhood.
    maxima = torch.maximum(maxima, label_means.amax(dim=0))
    excess = smoothed_query.sub_(maxima + batch_effect.clamp(min=0))
    excess_scores = _average_largest(excess, _EXCESS_GENE_COUNT) / scale.clamp(min=1e-6)
    return ExpressionScores(
        marker=marker_scores.amax(dim=1).clamp(-0.5, 1),
        excess=(excess_scores - excess_scores.median()).clamp(-0.5, 2),
    )


def _select_genes(query: sp.csr_array, is_variable: np.ndarray) -> np.ndarray:
    """Add the query's most dispersed genes, since a novel type's markers may not be variable."""
    n_cells, n_genes = query.shape
    means = np.bincount(query.indices, query.data, n_genes) / n_cells
    variances = np.bincount(query.indices, query.data**2, n_genes) / n_cells - means**2
    dispersions = np.where(is_variable, -np.inf, variances / (means + _MEAN_PSEUDOCOUNT))
    is_selected = is_variable.copy()
    is_selected[np.argsort(-dispersions, kind="stable")[:_QUERY_GENE_COUNT]] = True
    return np.flatnonzero(is_selected)


def _compute_marker_scores(query: Tensor, means: Tensor, label_sizes: Tensor) -> Tensor:
    """Return (n_query_cells, n_labels) scores, from `query` expression and the labels' `means`.

    A score is 1 if a label's markers are at that label's mean, and 0 if at the other labels' mean.
    """
    label_weights = label_sizes.sqrt()[:, None]
    weighted_means = label_weights * means
    rest_weights = (label_weights.sum() - label_weights).clamp(min=1)
    rest_means = (weighted_means.sum(dim=0) - weighted_means) / rest_weights
    upregulation = (means - rest_means).clamp(min=0)
    gene_weights = upregulation**_MARKER_EXPONENT
    scores = query @ gene_weights.T - (rest_means * gene_weights).sum(dim=1)
    return scores / (upregulation * gene_weights).sum(dim=1).clamp(min=1e-9)


def _find_neighbors(query: Tensor, reference: Tensor) -> Tensor:
    return find_cosine_knn_indices(query, reference, NEIGHBOR_COUNT)


def _average_largest(values: Tensor, count: int) -> Tensor:
    return values.topk(min(count, values.shape[1])).values.mean(dim=1)
