"""Seurat's anchors: found in CCA space, filtered on expression, scored by shared neighbors."""

from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from mnnlab.core.device import make_row_slices
from mnnlab.core.knn import find_knn
from mnnlab.core.pairs import find_mutual_pairs, iter_shared_groups, make_empty_pairs, reindex_pairs
from mnnlab.core.progress import track_progress
from mnnlab.core.scaling import Scaling
from mnnlab.methods.seurat.cca import compute_canonical_vectors, select_top_loading_genes
from mnnlab.methods.seurat.options import SeuratOptions

# In a smaller batch, scaling the genes removes the signal of the cells' types.
_MIN_BATCH_CELLS = 10


class Anchors(NamedTuple):
    """Pairs of cells from different batches that are taken to be in the same state."""

    pairs: Tensor  # anchors × 2 rows
    scores: Tensor  # from 0 to 1


class AnchorBatch(NamedTuple):
    """The cells of one batch among which anchors are searched."""

    rows: Tensor  # in the expression matrix of all batches
    type_codes: Tensor
    scaling: Scaling


class _SearchSpace(NamedTuple):
    """The coordinates of one batch's cells for comparison with one other batch."""

    canonical_vectors: Tensor  # cells × components, with rows of unit length
    filter_expression: Tensor  # cells × top-loading genes, with rows of unit length

    def select_cells(self, indices: Tensor) -> _SearchSpace:
        return _SearchSpace(self.canonical_vectors[indices], self.filter_expression[indices])


def find_anchors(expression: Tensor, batches: list[AnchorBatch], options: SeuratOptions) -> Anchors:
    """Find anchors between every two `batches`, pairing only cells with the same type code."""
    device = batches[0].rows.device
    usable_batches = [batch for batch in batches if len(batch.rows) >= _MIN_BATCH_CELLS]
    anchor_sets = [Anchors(make_empty_pairs(device), torch.empty(0, device=device))]
    for first, second in track_progress(list(combinations(usable_batches, 2)), "Finding anchors"):
        anchor_sets += _find_batch_pair_anchors(expression, first, second, options)
    return Anchors(
        torch.cat([anchors.pairs for anchors in anchor_sets]),
        torch.cat([anchors.scores for anchors in anchor_sets]),
    )


def _find_batch_pair_anchors(
    expression: Tensor, first: AnchorBatch, second: AnchorBatch, options: SeuratOptions
) -> list[Anchors]:
    """Find the anchors of each type that `first` and `second` share."""
    shared_types = list(iter_shared_groups(first.type_codes, second.type_codes))
    if not shared_types:
        return []
    search_spaces = _compute_search_spaces(expression, first, second, options.n_components)
    if search_spaces is None:
        return []
    first_space, second_space = search_spaces
    # As in Seurat, there is no filter if a batch has fewer than `k_filter` cells.
    should_filter = 0 < options.k_filter <= min(len(first.rows), len(second.rows))
    anchor_sets = []
    for first_indices, second_indices in shared_types:
        anchors = _find_type_anchors(
            first_space.select_cells(first_indices),
            second_space.select_cells(second_indices),
            options,
            should_filter,
        )
        if anchors is not None:
            pairs = reindex_pairs(
                anchors.pairs, first.rows[first_indices], second.rows[second_indices]
            )
            anchor_sets.append(Anchors(pairs, anchors.scores))
    return anchor_sets


def _compute_search_spaces(
    expression: Tensor, first: AnchorBatch, second: AnchorBatch, n_components: int
) -> tuple[_SearchSpace, _SearchSpace] | None:
    """Run the CCA of two batches. Return `None` if fewer than two genes vary in both."""
    first_scaled = first.scaling.scale_dense_(expression.index_select(0, first.rows))
    second_scaled = second.scaling.scale_dense_(expression.index_select(0, second.rows))
    genes = (_is_varying(first_scaled) & _is_varying(second_scaled)).nonzero()[:, 0]
    if len(genes) < 2:
        return None
    first_scaled = first_scaled.index_select(1, genes)
    second_scaled = second_scaled.index_select(1, genes)
    first_vectors, second_vectors = compute_canonical_vectors(
        first_scaled, second_scaled, n_components
    )
    loadings = first_scaled.T @ first_vectors + second_scaled.T @ second_vectors
    filter_genes = genes[select_top_loading_genes(loadings)]

    def build_search_space(batch: AnchorBatch, vectors: Tensor) -> _SearchSpace:
        filter_expression = expression[batch.rows[:, None], filter_genes]
        return _SearchSpace(normalize(vectors), normalize(filter_expression))

    return build_search_space(first, first_vectors), build_search_space(second, second_vectors)


def _find_type_anchors(
    first: _SearchSpace, second: _SearchSpace, options: SeuratOptions, should_filter: bool
) -> Anchors | None:
    """Find and score the anchors of one type, as row indices of `first` and `second`."""
    first_vectors = first.canonical_vectors
    second_vectors = second.canonical_vectors
    k_score = options.k_score
    k = max(options.k_anchor, k_score)
    first_to_second = find_knn(first_vectors, second_vectors, k)
    second_to_first = find_knn(second_vectors, first_vectors, k)
    pairs = find_mutual_pairs(
        first_to_second.keep_nearest(options.k_anchor).indices,
        second_to_first.keep_nearest(options.k_anchor).indices,
    )
    if should_filter:
        pairs = _filter_pairs(
            pairs, first.filter_expression, second.filter_expression, options.k_filter
        )
    if len(pairs) == 0:
        return None
    within_first = find_knn(first_vectors, first_vectors, k_score)
    within_second = find_knn(second_vectors, second_vectors, k_score)
    n_shared_in_first = _count_shared_neighbors(
        pairs, within_first.indices, second_to_first.keep_nearest(k_score).indices
    )
    n_shared_in_second = _count_shared_neighbors(
        pairs, first_to_second.keep_nearest(k_score).indices, within_second.indices
    )
    return Anchors(pairs, _rescale_scores(n_shared_in_first + n_shared_in_second))


def _is_varying(values: Tensor) -> Tensor:
    return values.amax(dim=0) > values.amin(dim=0)


def _filter_pairs(
    pairs: Tensor, first_expression: Tensor, second_expression: Tensor, k: int
) -> Tensor:
    """Keep the `pairs` whose second cell is among the first's `k` nearest in gene space."""
    first_cells, cell_indices = pairs[:, 0].unique(return_inverse=True)
    neighbors = find_knn(first_expression[first_cells], second_expression, k).indices
    return pairs[(neighbors[cell_indices] == pairs[:, 1:]).any(dim=1)]


def _count_shared_neighbors(
    pairs: Tensor, first_neighbors: Tensor, second_neighbors: Tensor
) -> Tensor:
    """Count the entries common to `first_neighbors[i]` and `second_neighbors[j]` for each pair."""
    comparisons_per_pair = first_neighbors.shape[1] * second_neighbors.shape[1]
    counts = []
    for block in make_row_slices(len(pairs), comparisons_per_pair, pairs.device):
        first_lists = first_neighbors[pairs[block, 0], :, None]
        second_lists = second_neighbors[pairs[block, 1], None, :]
        counts.append((first_lists == second_lists).sum(dim=(1, 2)))
    return torch.cat(counts).float()


def _rescale_scores(n_shared_neighbors: Tensor) -> Tensor:
    """Map the 1st and the 90th percentile to 0 and 1, and clamp the rest."""
    lower = n_shared_neighbors.quantile(0.01)
    upper = n_shared_neighbors.quantile(0.9)
    if upper > lower:
        return ((n_shared_neighbors - lower) / (upper - lower)).clamp(0, 1)
    return torch.ones_like(n_shared_neighbors)
