"""iSMNN's mixing statistic: Pillai's F for batch in the MANOVA `points ~ type + batch`."""

import math

import torch
from torch import Tensor

from mnnlab.core.groups import (
    average_by_group,
    build_contingency_table,
    compact_codes,
    sum_by_group,
)

F_STATISTIC_N_PCS = 10
_RANK_TOLERANCE = 1e-10


def compute_batch_f_statistic(points: Tensor, batches: Tensor, label_codes: Tensor) -> float:
    """Compute the F statistic of `batches`. Lower values mean better mixing.

    Only cells of types that occur in two or more batches are used; negative `label_codes` mark
    unlabeled cells. Returns NaN if no type is shared.
    """
    rows = _find_shared_type_rows(batches, label_codes)
    if len(rows) == 0:
        return math.nan
    points = points[rows].double()
    batches = compact_codes(batches[rows])
    label_codes = compact_codes(label_codes[rows])

    # Regressing out the type leaves an (n_batches, n_batches) system, for any number of cells.
    counts = build_contingency_table(label_codes, batches)
    n_types, n_batches = counts.shape
    residuals = points - average_by_group(points, label_codes, n_types)[label_codes]
    batch_gram = counts.sum(dim=0).diag() - counts.T @ (counts / counts.sum(dim=1, keepdim=True))
    batch_sums = sum_by_group(residuals, batches, n_batches)
    hypothesis_scatter = batch_sums.T @ _compute_pseudoinverse(batch_gram) @ batch_sums
    total_scatter = residuals.T @ residuals
    pillai_trace = float((hypothesis_scatter @ _compute_pseudoinverse(total_scatter)).trace())

    n_responses = _compute_rank(total_scatter)
    batch_df = _compute_rank(batch_gram)
    n_roots = min(n_responses, batch_df)
    residual_df = len(points) - n_types - batch_df
    error_df = residual_df - n_responses + n_roots
    if n_roots == 0 or error_df <= 0:
        return math.nan
    return error_df / max(n_responses, batch_df) * pillai_trace / max(n_roots - pillai_trace, 1e-12)


def _find_shared_type_rows(batches: Tensor, label_codes: Tensor) -> Tensor:
    """Find the labeled cells whose type occurs in two or more batches."""
    rows = (label_codes >= 0).nonzero()[:, 0]
    if len(rows) == 0:
        return rows
    batches_per_type = (build_contingency_table(label_codes[rows], batches[rows]) > 0).sum(dim=1)
    return rows[batches_per_type[label_codes[rows]] > 1]


def _compute_pseudoinverse(matrix: Tensor) -> Tensor:
    return torch.linalg.pinv(matrix, rtol=_RANK_TOLERANCE, hermitian=True)


def _compute_rank(matrix: Tensor) -> int:
    return int(torch.linalg.matrix_rank(matrix, rtol=_RANK_TOLERANCE, hermitian=True))
