"""A residual block: a layer of soft cluster units, with separate output weights for each batch.

A cell at y in batch b moves by Σₖ hₖ(y) Wᵦₖ. The output is linear in the shifts W, so one least
squares solve per unit finds them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mnnlab.core.groups import split_rows_by_group, sum_by_group
from mnnlab.core.sparse_rows import SparseRows
from mnnlab.core.top_k import argsort_codes

_MAX_ELEMENTS_PER_SOLVE = 500_000  # in the matrices of the linear systems that are solved together


class SoftClusterLayer(NamedTuple):
    """h(y) = softmax(−|y − centroid|² / temperature), expressed as a linear layer.

    The field names are keys of a stored run.
    """

    weight: Tensor  # (n_dims, n_units)
    bias: Tensor  # (n_units,)

    @classmethod
    def from_centroids(cls, centroids: Tensor, temperature: Tensor) -> SoftClusterLayer:
        return cls(2 * centroids.T / temperature, -centroids.square().sum(dim=1) / temperature)

    def __call__(self, points: Tensor) -> Tensor:
        """Return the soft assignments, of shape (n_points, n_units)."""
        # With one row per unit, the reductions over the few units vectorize.
        logits = torch.addmm(self.bias[:, None], self.weight.T, points.T)
        # Without the clamp, distant units give denormal numbers, which are slow.
        assignments = logits.sub_(logits.amax(dim=0)).clamp_(min=-30).exp_()
        return assignments.div_(assignments.sum(dim=0)).T


class PairGraph:
    """Weighted pairs, aggregated into one edge per cell and partner batch.

    Edges are sorted by partner batch. The aggregation avoids any array of shape (n_pairs, n_units).
    """

    def __init__(self, pairs: Tensor, weights: Tensor, batches: Tensor) -> None:
        n_cells = len(batches)
        cells = pairs.T.flatten()
        partners = pairs.flip(1).T.flatten()
        edge_keys = batches.take(partners).mul_(n_cells).add_(cells)
        order = argsort_codes(edge_keys)
        edge_keys, pair_counts = edge_keys.take(order).unique_consecutive(return_counts=True)
        half_weights = weights.repeat(2).take(order) / 2
        row_starts = pair_counts.cumsum(dim=0) - pair_counts
        self._partner_weights = SparseRows(half_weights, partners.take(order), row_starts)
        self._cell_weights = self._partner_weights @ weights.new_ones(n_cells, 1)
        self.cell_batches = batches
        self.edge_cells = edge_keys % n_cells
        self.edge_partner_batches = edge_keys // n_cells

    def compute_edge_weights(self, assignments: Tensor) -> Tensor:
        """Divide each pair's weight among the units, by the mean `assignments` of its two cells.

        The result has the shape (n_edges, n_units).
        """
        cell_assignments = assignments.index_select(0, self.edge_cells)
        return (self._partner_weights @ assignments).addcmul_(cell_assignments, self._cell_weights)

    def sum_by_cell(self, edge_weights: Tensor) -> Tensor:
        return sum_by_group(edge_weights, self.edge_cells, len(self.cell_batches))


def solve_batch_shifts(
    graph: PairGraph, assignments: Tensor, ridge: Tensor, values: Tensor
) -> Tensor:
    """Return the shifts that minimize the pairs' squared differences in `values` within each unit.

    `assignments` is (n_cells, n_units), the penalty `ridge` is (n_batches, n_units), and the result
    is (n_batches, n_units, n_dims). Only differences between shifts reduce the loss, so a unit's
    shifts have a ridge-weighted mean of zero, and its cells can neither drift nor collapse.
    """
    n_batches, n_units = ridge.shape
    edge_weights = graph.compute_edge_weights(assignments)
    edge_batches = graph.cell_batches.take(graph.edge_cells)
    batch_pair_codes = edge_batches * n_batches + graph.edge_partner_batches
    adjacency = sum_by_group(edge_weights, batch_pair_codes, n_batches**2)
    adjacency = adjacency.T.view(n_units, n_batches, n_batches)
    # The systems are nearly singular, and would amplify the rounding error of a large common mean.
    values = values - values.mean(dim=0)
    differences = _sum_pair_differences(graph, edge_weights, values, n_batches).double()
    chunk_size = _MAX_ELEMENTS_PER_SOLVE // n_batches**2 + 1
    shifts = [
        _solve_laplacian_systems(adjacency[units], ridge.T[units], differences[units])
        for units in torch.arange(n_units, device=values.device).split(chunk_size)
    ]
    return torch.cat(shifts).transpose(0, 1).to(values).contiguous()


def compute_corrections(assignments: Tensor, rows_by_batch: list[Tensor], shifts: Tensor) -> Tensor:
    """Compute each cell's correction vector from its `assignments` and its batch's `shifts`."""
    corrections = shifts.new_empty(len(assignments), shifts.shape[2])
    for rows, batch_shifts in zip(rows_by_batch, shifts, strict=True):
        corrections[rows] = assignments[rows] @ batch_shifts
    return corrections


def _sum_pair_differences(
    graph: PairGraph, edge_weights: Tensor, values: Tensor, n_batches: int
) -> Tensor:
    """Sum the weighted differences from a batch's cells to their partners, per unit and batch."""
    cell_weights = graph.sum_by_cell(edge_weights)
    edge_counts = torch.bincount(graph.edge_partner_batches, minlength=n_batches).tolist()
    differences = []
    for partner_weights, partner_rows, rows in zip(
        edge_weights.split(edge_counts),
        graph.edge_cells.split(edge_counts),
        split_rows_by_group(graph.cell_batches, n_batches),
        strict=True,
    ):
        partner_sums = partner_weights.T @ values.index_select(0, partner_rows)
        batch_sums = cell_weights.index_select(0, rows).T @ values.index_select(0, rows)
        differences.append(partner_sums - batch_sums)
    return torch.stack(differences, dim=1)


def _solve_laplacian_systems(adjacency: Tensor, ridge: Tensor, right_hand_side: Tensor) -> Tensor:
    """Solve `(laplacian(adjacency) + diag(ridge)) @ shifts = right_hand_side` for each unit."""
    system = adjacency.double()
    system = (system + system.mT).div_(-2)  # `adjacency` is symmetric only up to rounding
    system.diagonal(dim1=1, dim2=2).add_(ridge - system.sum(dim=2))
    return torch.cholesky_solve(right_hand_side, torch.linalg.cholesky(system))
