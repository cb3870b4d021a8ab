"""Graph metrics within each cell type: graph connectivity and kBET."""

import numpy as np
import scipy.sparse as sp
import torch
from scipy.sparse.csgraph import connected_components
from scipy.special import chdtri
from torch import Tensor

from mnnlab.core.device import to_numpy
from mnnlab.core.eigen import compute_top_eigenpairs
from mnnlab.core.knn import find_knn
from mnnlab.core.sparse_rows import SparseRows

_CPU = torch.device("cpu")
_N_DIFFUSION_COMPONENTS = 100
_SIGNIFICANCE_LEVEL = 0.05
_MIN_TYPE_CELLS = 10
_MIN_CONNECTED_FRACTION = 0.75


def compute_graph_connectivity(graph: sp.csr_array, type_codes: np.ndarray) -> float:
    """Average each type's fraction of cells in its largest component of the undirected `graph`."""
    fractions = []
    for code in np.unique(type_codes):
        rows = np.flatnonzero(type_codes == code)
        component_codes = connected_components(graph[rows][:, rows], directed=False)[1]
        fractions.append(np.bincount(component_codes).max() / len(rows))
    return float(np.mean(fractions))


def compute_kbet(graph: sp.csr_array, batch_codes: np.ndarray, type_codes: np.ndarray) -> float:
    """Average the kBET acceptance rate over types, on diffusion neighborhoods of `graph`.

    The result is NaN if no type has enough cells and two batches.
    """
    acceptance_rates = []
    for code in np.unique(type_codes):
        rows = np.flatnonzero(type_codes == code)
        batch_sizes = np.unique(batch_codes[rows], return_counts=True)[1]
        if len(rows) < _MIN_TYPE_CELLS or len(batch_sizes) < 2:
            continue
        n_neighbors = int(np.clip(batch_sizes.mean() // 4, 10, 70))
        connected_rows = _drop_small_components(graph, rows, min_size=3 * n_neighbors)
        if len(connected_rows) < _MIN_CONNECTED_FRACTION * len(rows):
            acceptance_rates.append(0.0)
            continue
        points = _compute_diffusion_map(graph[connected_rows][:, connected_rows])
        neighbors = to_numpy(find_knn(points, points, n_neighbors + 1).indices)
        acceptance_rates.append(_compute_acceptance_rate(neighbors, batch_codes[connected_rows]))
    return float(np.mean(acceptance_rates)) if acceptance_rates else float("nan")


def _drop_small_components(graph: sp.csr_array, rows: np.ndarray, min_size: int) -> np.ndarray:
    """Return the `rows` in components of at least `min_size`, or all if they are connected."""
    n_components, component_codes = connected_components(graph[rows][:, rows], directed=False)
    if n_components == 1:
        return rows
    return rows[np.bincount(component_codes)[component_codes] >= min_size]


def _compute_diffusion_map(graph: sp.csr_array) -> Tensor:
    for power in (-1, -0.5):  # normalize by density, then symmetrize the transition matrix
        scale = sp.diags_array(graph.sum(axis=0) ** power)
        graph = scale @ graph @ scale
    transitions = SparseRows.from_csr(sp.csr_array(graph), _CPU)
    n_cells = graph.shape[0]
    n_components = min(_N_DIFFUSION_COMPONENTS, n_cells - 1)
    # The squared operator ranks eigenvalues by magnitude, and its wider gaps converge sooner.
    _, eigenvectors = compute_top_eigenpairs(
        lambda vectors: transitions @ (transitions @ vectors),
        n_cells,
        n_components,
        torch.empty(0),
        tolerance=0.3,
    )
    eigenvalues = (eigenvectors * (transitions @ eigenvectors)).sum(dim=0)
    return eigenvectors * torch.where(eigenvalues > 1 - 1e-5, 1, eigenvalues / (1 - eigenvalues))


def _compute_acceptance_rate(neighbors: np.ndarray, batch_codes: np.ndarray) -> float:
    """Return the fraction of `neighbors` rows that pass a chi-squared test of batch frequencies."""
    codes = np.unique(batch_codes, return_inverse=True)[1]
    n_cells = len(codes)
    n_batches = codes.max() + 1
    if n_batches < 2:
        return 0.0
    flat_indices = np.arange(n_cells)[:, None] * n_batches + codes[neighbors]
    observed = np.bincount(flat_indices.ravel(), minlength=n_cells * n_batches).reshape(n_cells, -1)
    expected = np.bincount(codes) / n_cells * neighbors.shape[1]
    statistics = ((observed - expected) ** 2 / expected).sum(axis=1)
    return float(np.mean(statistics <= chdtri(n_batches - 1, _SIGNIFICANCE_LEVEL)))
