"""Weighted neighbor graphs."""

import math
from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from mnnlab.core.csr import repeat_by_entry, select_entries, view_rows
from mnnlab.core.device import to_numpy
from mnnlab.core.knn import Neighbors
from mnnlab.core.parallel import map_parallel

_BISECTION_STEPS = 14
_BLOCK_ROWS = 4096
_MAX_IN_DEGREE = 500
_MIN_JACCARD = 1 / 15


def compute_calibrated_kernel(
    distances: Tensor, measure_width: Callable[[Tensor], Tensor], target: float
) -> Tensor:
    """Compute `exp(-rate * (distances - nearest distance))`, for `distances` sorted by row.

    Each row's rate is found by bisection, so that `measure_width(kernel)` equals `target`.
    """
    excess = distances - distances[:, :1]
    excess = excess / excess.mean(dim=1, keepdim=True).clamp(min=1e-12)

    def evaluate_kernel(log_rates: Tensor) -> Tensor:
        return torch.exp((-log_rates.exp() * excess).clamp_(min=-60))

    log_rates = excess.new_zeros(len(excess), 1)
    for iteration in range(_BISECTION_STEPS):
        step = 4 * 0.5**iteration
        is_too_wide = measure_width(evaluate_kernel(log_rates)) > target
        log_rates += torch.where(is_too_wide, step, -step)[:, None]
    return evaluate_kernel(log_rates)


def build_neighbor_matrix(indices: Tensor, weights: Tensor) -> sp.csr_array:
    """Build a directed adjacency matrix from `indices` and `weights` of shape `(n_cells, k)`."""
    n_cells, k = indices.shape
    values = to_numpy(weights).flatten()
    columns = to_numpy(indices).flatten()
    row_starts = np.arange(n_cells + 1) * k
    return sp.csr_array((values, columns, row_starts), shape=(n_cells, n_cells))


def build_fuzzy_graph(neighbors: Neighbors) -> sp.csr_array:
    """Build UMAP's symmetric connectivities from `neighbors` that exclude the cell itself."""
    target = math.log2(neighbors.indices.shape[1] + 1)
    weights = compute_calibrated_kernel(
        neighbors.distances, lambda kernel: kernel.sum(dim=1), target
    )
    transposed = build_neighbor_matrix(neighbors.indices, weights).T.tocsr()
    directed = transposed.T.tocsr()  # transposing sorts the indices, which speeds up the union
    return directed + transposed - directed.multiply(transposed)


def map_row_blocks[Output](
    function: Callable[[sp.csr_array, slice], Output], matrix: sp.csr_array
) -> list[Output]:
    """Call `function(matrix[rows], rows)` in parallel, on blocks that bound temporary memory.

    The blocks share memory with `matrix`, so `function` must not modify them.
    """

    def process_block(start: int) -> Output:
        rows = slice(start, start + _BLOCK_ROWS)
        return function(view_rows(matrix, rows), rows)

    return list(map_parallel(process_block, range(0, matrix.shape[0], _BLOCK_ROWS)))


def build_shared_neighbor_graph(neighbors: np.ndarray) -> sp.csr_array:
    """Weight two distinct cells by the Jaccard index of their rows of `neighbors`, as in Seurat."""
    n_cells, k = neighbors.shape
    # A cell that is a neighbor of d others adds d² edges. To keep the graph linear in cells when
    # many points coincide, such a hub is split into several columns.
    column_counts = np.bincount(neighbors.ravel()) // _MAX_IN_DEGREE + 1
    columns = (np.cumsum(column_counts) - column_counts)[neighbors]
    cells = np.arange(n_cells, dtype=np.int32)
    columns += cells[:, None] % column_counts[neighbors]
    row_starts = np.arange(n_cells + 1, dtype=sp.get_index_dtype(maxval=columns.size)) * k
    ones = np.ones(columns.size, np.min_scalar_type(k))
    incidence = sp.csr_array((ones, columns.ravel().astype(row_starts.dtype), row_starts))
    transposed = incidence.T.tocsr()

    jaccard_by_overlap = np.arange(k + 1) / (2 * k - np.arange(k + 1))
    min_overlap = int(np.searchsorted(jaccard_by_overlap, _MIN_JACCARD))

    def compute_jaccard(block: sp.csr_array, rows: slice) -> sp.csr_array:
        overlaps = block @ transposed
        is_other_cell = overlaps.indices != repeat_by_entry(overlaps, cells[rows])
        overlaps = select_entries(overlaps, (overlaps.data >= min_overlap) & is_other_cell)
        overlaps.data = jaccard_by_overlap.astype(np.float32).take(overlaps.data)
        return overlaps

    return sp.vstack(map_row_blocks(compute_jaccard, incidence), format="csr")
