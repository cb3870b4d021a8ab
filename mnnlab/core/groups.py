"""Deterministic reductions by integer group code."""

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from mnnlab.core.device import make_row_slices, to_index_tensor, to_numpy
from mnnlab.core.top_k import argsort_codes

_MAX_ONE_HOT_GROUPS = 64


def sum_by_group(values: Tensor, codes: Tensor, n_groups: int) -> Tensor:
    """Sum the rows of `values` that have the same code."""
    sums = values.new_zeros(n_groups, *values.shape[1:])
    if values.device.type == "cpu":
        return sums.index_add_(0, codes, values)
    # On a GPU, index_add_ is not deterministic, and index_put_ uses only one thread per group.
    if n_groups <= _MAX_ONE_HOT_GROUPS and values.is_floating_point():
        groups = torch.arange(n_groups, device=codes.device)[:, None]
        for rows in make_row_slices(len(codes), n_groups, codes.device):
            sums += (codes[rows] == groups).to(values.dtype) @ values[rows]
        return sums
    return sums.index_put_((codes,), values, accumulate=True)


def average_by_group(values: Tensor, codes: Tensor, n_groups: int) -> Tensor:
    """Average the rows of `values` that have the same code. An empty group gets zeros."""
    sizes = torch.bincount(codes, minlength=n_groups).clamp(min=1)
    return sum_by_group(values, codes, n_groups) / sizes[:, None]


def split_rows_by_group(codes: Tensor, n_groups: int | None = None) -> list[Tensor]:
    """Return the ascending row indices of each group."""
    sizes = torch.bincount(codes, minlength=n_groups or 0)
    return list(argsort_codes(codes).split(sizes.tolist()))


def build_contingency_table(row_codes: Tensor, column_codes: Tensor) -> Tensor:
    """Count each combination of `row_codes` and `column_codes`, as float64."""
    n_rows = int(row_codes.max()) + 1
    n_columns = int(column_codes.max()) + 1
    counts = torch.bincount(row_codes * n_columns + column_codes, minlength=n_rows * n_columns)
    return counts.view(n_rows, n_columns).double()


def compact_codes(codes: Tensor) -> Tensor:
    """Renumber `codes` consecutively from zero."""
    return codes.unique(return_inverse=True)[1]


def label_connected_components(edges: Tensor, n_nodes: int) -> Tensor:
    """Return each node's component code, for undirected `edges` of shape `(n_edges, 2)`."""
    from scipy.sparse.csgraph import connected_components

    graph = sp.coo_array((np.ones(len(edges)), tuple(to_numpy(edges).T)), shape=(n_nodes, n_nodes))
    _, labels = connected_components(graph, directed=False)
    return to_index_tensor(labels, edges.device)


def compute_weighted_row_sums(values: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """Compute `(weights[..., None] * values[indices]).sum(1)` without gathering all the rows."""
    return torch.nn.functional.embedding_bag(
        indices, values.contiguous(), per_sample_weights=weights.contiguous(), mode="sum"
    )


def sum_weights_by_code(codes: Tensor, weights: Tensor, n_groups: int) -> Tensor:
    """Sum each row of `weights` by its `codes`, into shape `(n_rows, n_groups)`."""
    # scatter_add_ is not deterministic on a GPU.
    n_rows = len(codes)
    flat_codes = codes + n_groups * torch.arange(n_rows, device=codes.device)[:, None]
    sums = sum_by_group(weights.flatten(), flat_codes.flatten(), n_rows * n_groups)
    return sums.view(-1, n_groups)


def find_weighted_quantile_indices(weights: Tensor, quantiles: Tensor) -> Tensor:
    """Find the columns where each row's cumulative `weights` reach `quantiles` of its total."""
    # On a GPU, cumsum is deterministic for integers but not for floats.
    resolution = weights.amax(dim=1, keepdim=True).clamp_(min=1e-20) / 2**30
    cumulative = (weights / resolution).long().cumsum(dim=1)
    thresholds = (quantiles.double() * cumulative[:, -1:]).long()
    return torch.searchsorted(cumulative, thresholds).clamp_(max=weights.shape[1] - 1)
