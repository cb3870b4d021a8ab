"""Silhouette widths, for many subsets of the cells in one pass over the distances."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from mnnlab.core.device import make_row_slices
from mnnlab.core.groups import compact_codes, split_rows_by_group, sum_by_group


def compute_silhouette_widths(points: Tensor, codes: Tensor, subset_masks: Tensor) -> Tensor:
    """Compute each cell's silhouette width against the cells of each column of `subset_masks`.

    The result has the shape of `subset_masks`, `(n_cells, n_subsets)`.
    """
    points = points - points.mean(dim=0)
    squared_norms = points.square().sum(dim=1, keepdim=True)
    ones = points.new_ones(len(points), 1)
    # `left @ right.T` gives squared distances in a single product.
    left = torch.cat([-2 * points, squared_norms, ones], 1)
    right = torch.cat([points, ones, squared_norms], 1)
    membership = subset_masks.to(points.dtype)
    intra_distances = torch.full_like(membership, torch.nan)
    inter_distances = torch.full_like(membership, torch.inf)
    for rows in split_rows_by_group(compact_codes(codes)):
        group_columns = right[rows].T
        group_membership = membership[rows]
        distance_sums = torch.cat(
            [
                (left[block] @ group_columns).clamp_(min=0).sqrt_() @ group_membership
                for block in make_row_slices(len(points), len(rows), points.device)
            ]
        )
        sizes = group_membership.sum(dim=0)
        intra_distances[rows] = torch.where(sizes > 1, distance_sums[rows] / (sizes - 1), torch.nan)
        distance_sums[rows] = torch.inf
        mean_distances = torch.where(sizes > 0, distance_sums / sizes, torch.inf)
        inter_distances = torch.minimum(inter_distances, mean_distances)
    return _compute_width(intra_distances, inter_distances)


def compute_bras(points: Tensor, batch_codes: Tensor, type_codes: Tensor) -> float:
    """Compute the batch removal adapted silhouette, `1 - abs(width)` by batch within each type.

    Widths compare the mean cosine distance to a cell's batch with that to all other batches.
    """
    type_scores = []
    for rows in split_rows_by_group(type_codes):
        codes = compact_codes(batch_codes[rows])
        batch_sizes = torch.bincount(codes)
        if len(batch_sizes) < 2 or len(batch_sizes) == len(rows):
            continue
        # A sum of cosine distances needs only the sum of the unit vectors.
        unit_vectors = normalize(points[rows].double())
        batch_sums = sum_by_group(unit_vectors, codes, len(batch_sizes))
        n_same_batch = batch_sizes[codes]
        intra_sums = n_same_batch - (unit_vectors * batch_sums[codes]).sum(dim=1)
        inter_sums = len(rows) - unit_vectors @ batch_sums.sum(dim=0) - intra_sums
        intra_distances = torch.where(n_same_batch > 1, intra_sums / (n_same_batch - 1), torch.nan)
        widths = _compute_width(intra_distances, inter_sums / (len(rows) - n_same_batch))
        type_scores.append(float((1 - widths.abs()).mean()))
    return sum(type_scores) / len(type_scores) if type_scores else float("nan")


def _compute_width(intra_distances: Tensor, inter_distances: Tensor) -> Tensor:
    """Compute silhouette widths, which are 0 in a singleton group or if there is one group."""
    widths = (inter_distances - intra_distances) / torch.maximum(intra_distances, inter_distances)
    return widths.nan_to_num(0)
