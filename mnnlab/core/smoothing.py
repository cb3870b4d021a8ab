"""MNNcorrect's numerics: Gaussian smoothing of pair vectors, then variance adjustment.

Both process cells in blocks, so memory grows linearly with the number of cells.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from mnnlab.core.device import make_row_slices
from mnnlab.core.groups import compute_weighted_row_sums, find_weighted_quantile_indices
from mnnlab.core.progress import track_progress

# Variance adjustment matches quantiles, which this many cells per batch estimate well.
_MAX_QUANTILE_CELLS = 4000
_BLOCK_ROWS = 1024


class Smoother(NamedTuple):
    """Interpolates the pair vectors over a target batch, for any set of genes."""

    target: Tensor  # the target cells in the search space
    paired_rows: Tensor  # (n_paired,): the distinct paired target cells
    partner_rows: Tensor  # (n_paired, k): their partners in the reference
    partner_weights: Tensor  # (n_paired, k): zero where a cell has fewer than k partners
    sigma: float

    @classmethod
    def from_pairs(cls, target: Tensor, pairs: Tensor, sigma: float) -> Smoother:
        """Build a smoother from `pairs` of `(reference row, target row)`."""
        pairs = pairs[pairs[:, 1].argsort(stable=True)]
        paired_rows, counts = pairs[:, 1].unique(return_counts=True)
        ranks = torch.arange(int(counts.max()), device=pairs.device)
        starts = counts.cumsum(0) - counts
        pair_indices = (starts[:, None] + ranks).clamp(max=len(pairs) - 1)
        partner_weights = (ranks < counts[:, None]) / counts[:, None]
        return cls(target, paired_rows, pairs[:, 0][pair_indices], partner_weights, sigma)

    def compute_corrections(self, reference_values: Tensor, target_values: Tensor) -> Tensor:
        """Average the pair vectors for each target cell, weighted by kernel over pair density."""
        pair_vectors = compute_weighted_row_sums(
            reference_values, self.partner_rows, self.partner_weights
        )
        pair_vectors -= target_values[self.paired_rows]
        paired_cells = self.target[self.paired_rows]

        def compute_log_kernel(cells: Tensor) -> Tensor:
            return _compute_squared_distances(cells, paired_cells).div_(-self.sigma)

        log_density = torch.cat(
            [
                compute_log_kernel(cells).logsumexp(dim=1)
                for cells in paired_cells.split(_BLOCK_ROWS)
            ]
        )
        corrections = torch.empty_like(target_values)
        for start in range(0, len(self.target), _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            weights = (compute_log_kernel(self.target[rows]) - log_density).softmax(dim=1)
            corrections[rows] = weights @ pair_vectors
        return corrections


def compute_variance_scaling(
    reference: Tensor, target: Tensor, vectors: Tensor, sigma: float
) -> Tensor:
    """Compute a factor of at least 1 for each of the correction `vectors`.

    The scaled vector moves a cell from its quantile in `target` to the same quantile in
    `reference`, both measured along the vector.
    """
    target_stride = -(-len(target) // _MAX_QUANTILE_CELLS)
    reference_stride = -(-len(reference) // _MAX_QUANTILE_CELLS)
    target_sample = target[::target_stride]
    reference_sample = reference[::reference_stride]
    sample_rows = target_stride * torch.arange(len(target_sample), device=target.device)
    factors = target.new_empty(len(target))
    row_slices = make_row_slices(len(target), len(target_sample), target.device)
    for rows in track_progress(row_slices, "Adjusting variance"):
        cells = target[rows]
        directions = normalize(vectors[rows])

        offsets, log_weights = _project_on_lines(cells, directions, target_sample, sigma)
        # The cell itself counts exactly once, with weight 1, whether or not it is in the sample.
        is_self = torch.arange(rows.start, rows.stop, device=target.device)[:, None] == sample_rows
        weights = target_stride * log_weights.exp_().masked_fill_(is_self, 0)
        quantiles = (1 + (weights * (offsets <= 0)).sum(dim=1)) / (1 + weights.sum(dim=1))

        offsets, log_weights = _project_on_lines(cells, directions, reference_sample, sigma)
        offsets, order = offsets.sort(dim=1)
        weights = log_weights.softmax(dim=1).gather(1, order)
        quantile_indices = find_weighted_quantile_indices(weights, quantiles[:, None])
        required_lengths = offsets.gather(1, quantile_indices)[:, 0]
        lengths = vectors[rows].norm(dim=1)
        factors[rows] = torch.where(lengths > 1e-8, required_lengths / lengths, 1).clamp(min=1)
    return factors


def _project_on_lines(
    origins: Tensor, directions: Tensor, points: Tensor, sigma: float
) -> tuple[Tensor, Tensor]:
    """Project `points` on the lines through `origins` with unit `directions`.

    Returns the offsets along each line, and Gaussian log weights of the distances from it. Both
    have shape `(n_lines, n_points)`.
    """
    offsets = directions @ points.T - (directions * origins).sum(dim=1, keepdim=True)
    squared_residuals = _compute_squared_distances(origins, points) - offsets.square()
    return offsets, squared_residuals.clamp_(min=0).div_(-sigma)


def _compute_squared_distances(first: Tensor, second: Tensor) -> Tensor:
    return torch.cdist(first, second, compute_mode="use_mm_for_euclid_dist").square_()
