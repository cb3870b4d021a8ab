"""Exact k-nearest-neighbor search, in blocks of bounded memory."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mnnlab.core.device import make_row_slices
from mnnlab.core.parallel import get_worker_count, map_parallel
from mnnlab.core.top_k import select_k_smallest

_EXTRA_GROUPS = 1
_RELATIVE_GATHER_COST = 2
_PADDING_DISTANCE = 1e37
_QUERIES_PER_TILE = 64
_DISTANCES_PER_THREAD = 2**20

type KnnSearch = Callable[[Tensor, Tensor, int], Neighbors]


class Neighbors(NamedTuple):
    """Euclidean distances and reference row indices, of shape `(n_queries, k)`, nearest first."""

    distances: Tensor
    indices: Tensor

    @classmethod
    def from_blocks(cls, blocks: Iterable[tuple[Tensor, Tensor]]) -> Neighbors:
        """Concatenate the `(distances, indices)` of consecutive `blocks` of queries."""
        distances, indices = zip(*blocks, strict=True)
        return cls(torch.cat(distances), torch.cat(indices))

    def keep_nearest(self, k: int) -> Neighbors:
        """Return a view of the `k` nearest neighbors of each query."""
        return Neighbors(self.distances[:, :k], self.indices[:, :k])


def find_knn(query: Tensor, reference: Tensor, k: int) -> Neighbors:
    """Find the `k` nearest rows of `reference` for each row of `query`.

    `k` is capped at `len(reference)`.
    """
    n_distances = len(query) * len(reference)
    n_blocks = min(get_worker_count(query.device), 1 + n_distances // _DISTANCES_PER_THREAD)
    blocks = query.tensor_split(n_blocks)
    return Neighbors.from_blocks(
        map_parallel(lambda block: _search_tiles(block, reference, k), blocks)
    )


def find_knn_excluding_self(
    points: Tensor, k: int, rows: Tensor | None = None, search: KnnSearch = find_knn
) -> Neighbors:
    """Find the `k` nearest other points for each of `points[rows]`. `None` selects all rows."""
    distances, indices = search(points if rows is None else points[rows], points, k + 1)
    if rows is None:
        rows = torch.arange(len(points), device=points.device)
    # Among duplicates, a point can have any rank or be absent. If absent, drop the farthest.
    is_retained = indices != rows[:, None]
    is_retained[:, -1] &= ~is_retained.all(dim=1)
    shape = (len(rows), indices.shape[1] - 1)
    return Neighbors(distances[is_retained].view(shape), indices[is_retained].view(shape))


def select_nearest_candidates(
    query: Tensor, reference: Tensor, candidates: Tensor, k: int
) -> Neighbors:
    """Select the `k` nearest of each query's `candidates`, which are indices into `reference`."""

    def process_block(rows: slice) -> tuple[Tensor, Tensor]:
        indices = candidates[rows]
        points = reference.index_select(0, indices.flatten()).view(*indices.shape, -1)
        distances, columns = select_k_smallest(points.sub_(query[rows, None]).norm(dim=2), k)
        return distances, indices.gather(1, columns)

    blocks = make_row_slices(len(query), 4 * candidates.shape[1] * query.shape[1], query.device)
    return Neighbors.from_blocks(map_parallel(process_block, blocks, query.device))


def compute_recall(indices: Tensor, exact_indices: Tensor) -> float:
    """Compute the fraction of `exact_indices` that occur in the same row of `indices`."""
    return float((indices[:, :, None] == exact_indices[:, None, :]).any(dim=1).float().mean())


def _search_tiles(query: Tensor, reference: Tensor, k: int) -> Neighbors:
    """Search `reference` one tile of rows at a time, and merge the results."""
    first_tile, *other_tiles = make_row_slices(len(reference), _QUERIES_PER_TILE, query.device)
    nearest = _search_tile(query, reference[first_tile], k)
    for tile in other_tiles:
        tile_nearest = _search_tile(query, reference[tile], k)
        distances = torch.cat([nearest.distances, tile_nearest.distances], dim=1)
        indices = torch.cat([nearest.indices, tile_nearest.indices + tile.start], dim=1)
        distances, columns = distances.topk(min(k, tile.stop), dim=1, largest=False)
        nearest = Neighbors(distances, indices.gather(1, columns))
    return nearest


def _search_tile(query: Tensor, reference: Tensor, k: int) -> Neighbors:
    k = min(k, len(reference))
    group_size = _choose_group_size(len(reference), k)
    n_padding_rows = -len(reference) % group_size
    # Centering avoids cancellation in |q|² − 2 q·r + |r|² for data far from the origin.
    center = reference.mean(dim=0)
    # An extra column lets one matrix product compute |r|² − 2 q·r.
    augmented = pad(reference - center, (0, 1, 0, n_padding_rows))
    augmented[:, -1] = augmented.square().sum(dim=1) / -2
    augmented[len(reference) :, -1] = -_PADDING_DISTANCE

    squared_distances = query.new_empty(len(query), k)
    indices = torch.empty_like(squared_distances, dtype=torch.long)
    row_slices = make_row_slices(len(query), len(augmented), query.device)
    buffer = query.new_empty(row_slices[0].stop if row_slices else 0, len(augmented))
    for rows in row_slices:
        block = query[rows] - center
        products = torch.mm(pad(block, (0, 1), value=1) * -2, augmented.T, out=buffer[: len(block)])
        squared_norms = block.square().sum(dim=1, keepdim=True)
        squared_distances[rows], indices[rows] = _select_smallest_by_group(
            products, squared_norms, k, group_size
        )
    return Neighbors(squared_distances.sqrt_(), indices)


def _choose_group_size(n_values: int, k: int) -> int:
    """Balance the cost of selecting groups with that of selecting among their members."""
    return max(1, int((n_values / (k + _EXTRA_GROUPS) / _RELATIVE_GATHER_COST) ** 0.5))


def _select_smallest_by_group(
    values: Tensor, offsets: Tensor, k: int, group_size: int
) -> tuple[Tensor, Tensor]:
    """Return the `k` smallest of each row of `values + offsets`, and their columns.

    They lie in the `k` groups of columns with the smallest minima, so only those are sorted.
    `values` may be overwritten.
    """
    if group_size == 1:
        return select_k_smallest(values.add_(offsets).clamp_(min=0), k)
    grouped = values.view(len(values), group_size, -1)
    group_minima = grouped.amin(dim=1).add_(offsets).clamp_(min=0)
    _, groups = select_k_smallest(group_minima, k + _EXTRA_GROUPS)
    candidates = grouped.gather(2, groups[:, None].expand(-1, group_size, -1)).flatten(1)
    smallest, candidate_indices = select_k_smallest(candidates.add_(offsets).clamp_(min=0), k)
    members = candidate_indices.div(groups.shape[1], rounding_mode="trunc")
    selected_groups = groups.gather(1, candidate_indices.sub_(members, alpha=groups.shape[1]))
    return smallest, selected_groups.add_(members, alpha=grouped.shape[2])
