"""Seurat's correction: batches are merged along a tree, by weighted means of anchor vectors."""

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mnnlab.core.device import make_row_slices, to_index_tensor, to_numpy
from mnnlab.core.groups import compute_weighted_row_sums
from mnnlab.core.knn import find_knn
from mnnlab.core.pca import compute_pca_scores
from mnnlab.core.progress import track_progress
from mnnlab.core.scaling import Scaling
from mnnlab.methods.seurat.anchors import Anchors
from mnnlab.methods.seurat.options import SeuratOptions

_MAX_DIFFERENCE_VALUES = 2**24


class Merge(NamedTuple):
    """The correction of a query towards a reference, at one node of the merge tree.

    It is linear in expression, so it applies to any genes. The field names are keys of a stored
    run.
    """

    moved: Tensor  # the rows of the query cells
    pairs: Tensor  # anchors × (reference row, query row)
    used: Tensor  # query cells × k indices into `pairs`
    weights: Tensor  # query cells × k

    def apply_correction_(self, expression: Tensor) -> None:
        """Correct the query's rows of `expression` in place."""
        # With many batches there are far more anchors than cells, so genes are taken in chunks.
        genes_per_chunk = max(1, _MAX_DIFFERENCE_VALUES // len(self.pairs))
        for chunk in expression.split(genes_per_chunk, dim=1):
            differences = chunk[self.pairs[:, 0]].sub_(chunk[self.pairs[:, 1]])
            for block in make_row_slices(len(self.moved), chunk.shape[1], chunk.device):
                chunk[self.moved[block]] += compute_weighted_row_sums(
                    differences, self.used[block], self.weights[block]
                )


def merge_batches_(
    expression: Tensor, batch_codes: Tensor, anchors: Anchors, options: SeuratOptions
) -> list[Merge]:
    """Correct `expression` in place, and return the merges that were applied."""
    batch_sizes = to_numpy(torch.bincount(batch_codes))
    anchor_counts = np.zeros((len(batch_sizes), len(batch_sizes)))
    np.add.at(anchor_counts, tuple(to_numpy(batch_codes[anchors.pairs]).T), 1)
    merge_order = list(iter_merge_order(anchor_counts + anchor_counts.T, batch_sizes))
    merges = []
    for reference_codes, query_codes in track_progress(merge_order, "Merging batches"):
        in_reference = torch.isin(batch_codes, to_index_tensor(reference_codes, batch_codes.device))
        in_query = torch.isin(batch_codes, to_index_tensor(query_codes, batch_codes.device))
        merge = _fit_merge(expression, in_reference, in_query, anchors, options)
        merge.apply_correction_(expression)
        merges.append(merge)
    return merges


def _fit_merge(
    expression: Tensor,
    in_reference: Tensor,
    in_query: Tensor,
    anchors: Anchors,
    options: SeuratOptions,
) -> Merge:
    """Weight the anchors between the masks `in_reference` and `in_query`, in a PCA of both."""
    is_query_first = in_query[anchors.pairs[:, :1]]
    oriented_pairs = torch.where(is_query_first, anchors.pairs.flip(1), anchors.pairs)
    is_connecting = in_reference[oriented_pairs[:, 0]] & in_query[oriented_pairs[:, 1]]
    pairs = oriented_pairs[is_connecting]
    merged_rows = (in_reference | in_query).nonzero()[:, 0]
    query_rows = in_query.nonzero()[:, 0]
    scaling = Scaling.from_dense(expression, merged_rows)
    query_pcs = compute_pca_scores(
        expression, options.n_components, scaling, merged_rows, query_rows
    )
    anchor_rows = torch.searchsorted(query_rows, pairs[:, 1].contiguous())
    anchor_indices, weights = compute_anchor_weights(
        query_pcs, anchor_rows, anchors.scores[is_connecting], options.k_weight, options.sd_weight
    )
    return Merge(query_rows, pairs, anchor_indices, weights)


def iter_merge_order(
    anchor_counts: np.ndarray, batch_sizes: np.ndarray
) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the (reference, query) batch codes of each merge, by complete linkage.

    `anchor_counts` is symmetric, batches × batches. Groups without a common anchor are not merged.
    """
    similarity = anchor_counts / np.minimum.outer(batch_sizes, batch_sizes)
    groups = [[batch_code] for batch_code in range(len(batch_sizes))]

    def get_similarity_range(group_pair: tuple[list[int], list[int]]) -> tuple[float, float]:
        cross_similarity = similarity[np.ix_(*group_pair)]
        return cross_similarity.min(), cross_similarity.max()

    while len(groups) > 1:
        closest_pair = max(combinations(groups, 2), key=get_similarity_range)
        _, max_similarity = get_similarity_range(closest_pair)
        if max_similarity == 0:
            return
        reference, query = sorted(closest_pair, key=lambda group: -batch_sizes[group].sum())
        yield reference, query
        groups = [group for group in groups if group not in closest_pair] + [reference + query]


def compute_anchor_weights(
    points: Tensor, anchor_rows: Tensor, scores: Tensor, k: int, sd: float
) -> tuple[Tensor, Tensor]:
    """Select `k` anchors for each query cell and weight them, as Seurat 4 and 5 do.

    `anchor_rows` has each anchor's row in `points`, and `sd` is the kernel's bandwidth. A cell
    visits the anchored cells from the nearest outwards, and takes all anchors of each until it
    has `k`. Return the anchor indices and their weights, both of shape cells × k.
    """
    anchored_cells, anchors_per_cell = anchor_rows.unique(return_counts=True)
    anchors_by_cell = anchor_rows.argsort(stable=True)
    cell_offsets = anchors_per_cell.cumsum(0) - anchors_per_cell  # into `anchors_by_cell`
    distances, neighbors = find_knn(points, points[anchored_cells], k)

    # Each of the k slots is filled by the first neighbor whose cumulative count exceeds it.
    cumulative_counts = anchors_per_cell[neighbors].cumsum(dim=1)
    slots = torch.arange(neighbors.shape[1], device=points.device).expand_as(neighbors).contiguous()
    neighbor_ranks = torch.searchsorted(cumulative_counts, slots, right=True)
    slot_cells = neighbors.gather(1, neighbor_ranks)
    first_slots = cumulative_counts.gather(1, neighbor_ranks) - anchors_per_cell[slot_cells]
    anchor_indices = anchors_by_cell[cell_offsets[slot_cells] + slots - first_slots]

    proximity = 1 - distances.gather(1, neighbor_ranks) / distances[:, -1:].clamp(min=1e-12)
    weights = -torch.expm1(-proximity * scores[anchor_indices] * sd**2 / 4)
    weights[weights.sum(dim=1) <= 0] = 1
    return anchor_indices, weights / weights.sum(dim=1, keepdim=True)
