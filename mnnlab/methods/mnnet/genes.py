"""Corrected expression: equalize each gene's mean across batches within each soft cluster unit.

Normalized counts are rescaled as if every batch had captured a gene with the same efficiency, so
zeros stay zero and no value is negative. Effects have the shape (n_batches, n_units, n_genes).
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from mnnlab.core.device import make_row_slices, to_float_tensor, to_index_tensor, to_numpy
from mnnlab.core.groups import split_rows_by_group, sum_by_group
from mnnlab.data.expression import Expression
from mnnlab.data.sparse import square_values, stack_by_group
from mnnlab.methods.mnnet.shifts import SoftClusterLayer

# An effect is shrunk by half if it rests on this many detections or, for scaled values, cells.
_PRIOR_COUNT = 3.0
_MAX_STORED_EFFECTS = 3_000_000
_EPSILON = 1e-20


class _GeneSums(NamedTuple):
    """Sums of expression on the linear scale."""

    by_unit: np.ndarray  # (n_batches, n_genes, n_units), weighted
    totals: np.ndarray  # (n_genes,)
    squares: np.ndarray  # (n_genes,)


def compute_max_unit_count(n_batches: int, expression: Expression) -> int:
    """Return the most units whose effects fit in `_MAX_STORED_EFFECTS`.

    Many batches get few units, which also suits the few paired cells that each of them has.
    """
    return max(1, _MAX_STORED_EFFECTS // (n_batches * len(expression.genes)))


def estimate_gene_effects(
    expression: Expression,
    rows: np.ndarray,
    batches: np.ndarray,
    conditions: np.ndarray,
    unit_weights: Tensor,
) -> Tensor:
    """Estimate each batch's effects relative to the batches of the same condition.

    Effects are log ratios, or differences for scaled values. `unit_weights` (n_rows, n_units) are
    pair weights, so a cell type without a counterpart does not influence any mean.
    """
    device = unit_weights.device
    n_batches = batches.max() + 1
    gene_sums = _sum_expression(expression, rows, batches, to_numpy(unit_weights))
    observed = to_float_tensor(gene_sums.by_unit.mT, device)
    counts = sum_by_group(unit_weights, to_index_tensor(batches, device), n_batches)[:, :, None]
    first_cells = np.unique(batches, return_index=True)[1]
    expected = torch.empty_like(observed)
    for batch_indices in split_rows_by_group(to_index_tensor(conditions[first_cells], device)):
        condition_counts = counts[batch_indices].sum(dim=0).clamp(min=_EPSILON)
        condition_means = observed[batch_indices].sum(dim=0) / condition_counts
        expected[batch_indices] = counts[batch_indices] * condition_means
    if expression.value_type == "scaled":
        return _shrink_differences(observed - expected, counts)
    value_per_detection = gene_sums.squares / np.maximum(gene_sums.totals, _EPSILON)
    pseudocounts = to_float_tensor(_PRIOR_COUNT * value_per_detection + _EPSILON, device)
    return _shrink_ratios_(observed, expected, pseudocounts).log_().half()


def remove_gene_effects_(values: Tensor, fitted: dict[str, Any], *, is_scaled: bool) -> Tensor:
    """Correct the log expression `values` in place. Scaled values have no zero, and are shifted."""
    layer = SoftClusterLayer(**fitted["units"])
    effects = fitted["effects"]
    rows_by_batch = split_rows_by_group(fitted["pool"], len(effects))
    for batch_rows, batch_effects in zip(rows_by_batch, effects, strict=True):
        for row_slice in make_row_slices(len(batch_rows), batch_effects.shape[1], values.device):
            rows = batch_rows[row_slice]
            chunk = values.index_select(0, rows)
            cell_effects = layer(fitted["embedding"][rows]) @ batch_effects
            if is_scaled:
                chunk.sub_(cell_effects)
            else:
                chunk.expm1_().div_(cell_effects.exp_()).log1p_()
            values.index_copy_(0, rows, chunk)
    return values


def _sum_expression(
    expression: Expression, rows: np.ndarray, batches: np.ndarray, unit_weights: np.ndarray
) -> _GeneSums:
    n_genes = len(expression.genes)
    n_units = unit_weights.shape[1]

    def sum_chunk(chunk: sp.csr_array, chunk_rows: np.ndarray) -> tuple[np.ndarray, _GeneSums]:
        """Return the batches that occur in `chunk`, and the sums of only those batches."""
        values, scale_factors = expression.to_linear_scale(chunk)
        indices = np.searchsorted(rows, chunk_rows)
        chunk_batches, stacked = stack_by_group(values, batches[indices])
        by_unit = stacked @ (unit_weights[indices] * scale_factors[:, None])
        return chunk_batches, _GeneSums(
            by_unit=by_unit.reshape(-1, n_genes, n_units),
            totals=values.T @ scale_factors,
            squares=square_values(values).T @ np.square(scale_factors),
        )

    by_unit = np.zeros((batches.max() + 1, n_genes, n_units), np.float32)
    totals = np.zeros(n_genes, np.float32)
    squares = np.zeros(n_genes, np.float32)
    for chunk_batches, sums in expression.map_chunks(sum_chunk, "Gene effects", rows, batches):
        by_unit[chunk_batches] += sums.by_unit
        totals += sums.totals
        squares += sums.squares
    return _GeneSums(by_unit, totals, squares)


def _shrink_ratios_(observed: Tensor, expected: Tensor, pseudocounts: Tensor) -> Tensor:
    """Shrink `observed / expected` toward the batch's overall ratio, and that ratio toward 1.

    Both tensors are overwritten.
    """
    batch_ratios = (_sum_units(observed) + pseudocounts) / (_sum_units(expected) + pseudocounts)
    expected.mul_(batch_ratios).add_(pseudocounts)
    return observed.add_(pseudocounts).mul_(batch_ratios).div_(expected)


def _shrink_differences(differences: Tensor, counts: Tensor) -> Tensor:
    """Shrink `differences / counts` toward the batch's overall mean, and that mean toward 0."""
    batch_means = _sum_units(differences) / (_sum_units(counts) + _PRIOR_COUNT)
    return batch_means + (differences - counts * batch_means) / (counts + _PRIOR_COUNT)


def _sum_units(values: Tensor) -> Tensor:
    return values.sum(dim=1, keepdim=True)
