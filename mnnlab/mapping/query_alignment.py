"""Align one query batch to a reference, by fitting mnnet with the reference held fixed."""

from collections.abc import Callable
from functools import cache

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from mnnlab.core.device import to_float_tensor, to_index_tensor, to_numpy
from mnnlab.core.label_propagation import average_over_neighbors, find_cosine_knn_indices
from mnnlab.core.sketch import sample_sketch
from mnnlab.mapping.reference import NEIGHBOR_COUNT, ReferenceSample
from mnnlab.mapping.shared_genes import SharedGenes
from mnnlab.methods.mnnet import MnnetOptions
from mnnlab.methods.mnnet.match_weights import compute_match_weights
from mnnlab.methods.mnnet.matching import match_clusters
from mnnlab.methods.mnnet.network import Network, fit_network
from mnnlab.methods.mnnet.pairing import PairSearch

# A more flexible fit would also move novel cell types onto their nearest reference type.
_QUERY_OPTIONS = MnnetOptions(k=15, n_units=8, rounds=2, denoise=0)


def align_query(
    reference: ReferenceSample,
    query: Tensor,
    query_rows: np.ndarray,
    genes: SharedGenes | None,
    sketch_size: int,
    rng: np.random.Generator,
) -> Tensor | None:
    """Return the corrected `query`, or None if there is no evidence of a shared cell type.

    `query` and the result are in the coordinates before the run's output map. `query_rows` are its
    rows in the matrix of `genes`.
    """
    device = query.device
    n_reference = len(reference.points)
    origin = reference.points.mean(dim=0)
    all_points = torch.cat([reference.points, query]).sub_(origin)
    all_codes = np.repeat([0, 1], [n_reference, len(query)])  # the reference is batch 0
    rows = sample_sketch(to_numpy(all_points), all_codes, sketch_size, rng, device)
    points = all_points[to_index_tensor(rows, device)]
    batches = to_index_tensor(all_codes[rows], device)
    query = all_points[n_reference:]

    @cache
    def read_expression() -> sp.csr_array:
        assert genes
        is_query = rows >= n_reference
        reference_values = reference.log_expression[rows[~is_query]]
        query_values = genes.query.read_sparse(
            genes.query_columns[genes.is_variable], query_rows[rows[is_query] - n_reference]
        )
        reference_columns = genes.reference_columns[genes.is_variable]
        return sp.vstack([reference_values[:, reference_columns], query_values], "csr")

    def apply_network(network: Network, inputs: Tensor) -> Tensor:
        return network.correct_points(inputs, batches.new_ones(len(inputs)))

    network = _fit_query_network(points, batches, read_expression if genes else None, rng)
    if network is not None:
        return apply_network(network, query) + origin
    if genes is None:
        return None

    # The axes of a small reference are largely its own noise, so a query of the same types can
    # share too little structure along them to be paired. Centering repairs that, but would scatter
    # a sorted population over all types. Expression decides which is the case.
    query_mean = query.mean(dim=0)
    is_query = batches == 1
    centered = points - is_query[:, None] * query_mean
    network = _fit_query_network(centered, batches, read_expression, rng)
    query = query - query_mean
    if network is not None:
        query = apply_network(network, query)
        centered[is_query] = apply_network(network, centered[is_query])
    values = to_float_tensor(read_expression().toarray(), device)
    if _compute_mismatch(centered, values, is_query) < _compute_mismatch(points, values, is_query):
        return query + origin
    return None


def _fit_query_network(
    points: Tensor,
    batches: Tensor,
    read_expression: Callable[[], sp.csr_array] | None,
    rng: np.random.Generator,
) -> Network | None:
    """Fit a network that moves batch 1 onto batch 0. Return None if no pair is confident."""
    matches = match_clusters(points, batches, conditions=torch.zeros_like(batches), rng=rng)
    match_weights = compute_match_weights(points, batches, matches, read_expression)
    search = PairSearch(matches, match_weights, _QUERY_OPTIONS.k)
    network_fit = fit_network(points, batches, search, _QUERY_OPTIONS, rng, fix_first_batch=True)
    return None if network_fit is None else network_fit.network


def _compute_mismatch(points: Tensor, values: Tensor, is_query: Tensor) -> Tensor:
    """Return the mean squared difference in `values` of query cells from their reference neighbors.

    A gene is weighted by its variance between the reference's neighborhoods, which favors markers.
    """
    reference_points = points[~is_query]
    reference_values = values[~is_query]
    reference_neighbors = find_cosine_knn_indices(
        reference_points, reference_points, NEIGHBOR_COUNT
    )
    smoothed_values = average_over_neighbors(reference_values, reference_neighbors, n_steps=2)
    neighbors = find_cosine_knn_indices(points[is_query], reference_points, NEIGHBOR_COUNT)
    residuals = values[is_query] - average_over_neighbors(reference_values, neighbors)
    return residuals.square().mean(dim=0) @ smoothed_values.var(dim=0)
