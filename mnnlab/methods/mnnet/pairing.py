"""Step 5, first part: find neighboring cells of different batch groups, and weight each pair."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from mnnlab.core.bidirectional_knn import find_bidirectional_knn
from mnnlab.core.groups import split_rows_by_group, sum_by_group
from mnnlab.core.knn import Neighbors
from mnnlab.core.pairs import reindex_pairs
from mnnlab.core.parallel import map_parallel
from mnnlab.methods.mnnet.denoising import compute_second_moment
from mnnlab.methods.mnnet.hill import compute_hill_weight
from mnnlab.methods.mnnet.matching import ClusterMatches

# A cell is guaranteed up to one pair for this many neighbors searched.
_NEIGHBORS_PER_GUARANTEED_PAIR = 4
# The squared displacement, over the within-cluster variance, at which that guarantee is halved.
_HALF_GUARANTEE_DISPLACEMENT = 0.12
_MIN_CELLS_PER_NEIGHBOR = 10
_MIN_NEIGHBORS = 3
_MIN_CONFIDENT_WEIGHT = 0.1  # weaker pairs still enter the fit, but are not reported
# Many batches give far more pairs than the fit needs. They are subsampled evenly to these limits.
_PAIR_LIMIT = 100_000
_PAIR_LIMIT_PER_CELL = 8
_MOMENT_PAIR_COUNT = 6000

type _CoordinateGetter = Callable[[Tensor, int, int], Tensor]
"""Maps (cell rows, group pair index, side 0 or 1) to the coordinates in which to search."""


class WeightedPairs(NamedTuple):
    rows: Tensor  # (n_pairs, 2)
    weights: Tensor  # sum to about 1 per cell, or less if its matches have low weights
    confident_rows: Tensor  # the subset of `rows` with a match weight that is high enough to report

    def subsample_pairs(self) -> WeightedPairs:
        """Return enough evenly spaced pairs to estimate a mean or a covariance."""
        stride = max(1, len(self.rows) // _MOMENT_PAIR_COUNT)
        return self._replace(rows=self.rows[::stride], weights=self.weights[::stride])

    def compute_differences(self, values: Tensor) -> Tensor:
        """Subtract the `values` of each pair's first cell from those of its second."""
        return values.index_select(0, self.rows[:, 1]).sub_(values.index_select(0, self.rows[:, 0]))

    def compute_noise_covariance(self, points: Tensor) -> Tensor:
        """Compute half the weighted covariance of the differences between paired `points`."""
        sample = self.subsample_pairs()
        return compute_second_moment(sample.compute_differences(points), sample.weights) / 2


@dataclass(frozen=True)
class PairSearch:
    """What stays fixed while the pairs are searched again in each round."""

    matches: ClusterMatches
    match_weights: Tensor  # (n_group_pairs, MAX_CLUSTERS, MAX_CLUSTERS)
    k: int
    types: Tensor | None = None  # -1 if unknown; they replace the match weight of two typed cells

    def find_initial_pairs(self, points: Tensor) -> WeightedPairs:
        """Pair uncorrected `points` by cosine about origins that cancel each displacement."""
        positions = points @ self.matches.clusters.metric
        origins = (self.matches.origins, self.matches.origins + self.matches.displacements)

        def compute_directions(rows: Tensor, pair_index: int, side: int) -> Tensor:
            return normalize(positions[rows] - origins[side][pair_index])

        return self._search_pairs(compute_directions)

    def find_pairs(self, positions: Tensor) -> WeightedPairs:
        """Pair corrected cells by the Euclidean distance between their `positions`."""
        return self._search_pairs(lambda rows, pair_index, side: positions[rows])

    def _search_pairs(self, get_coordinates: _CoordinateGetter) -> WeightedPairs:
        group_codes = self.matches.clusters.group_codes
        rows_by_group = split_rows_by_group(group_codes)
        group_pairs = self.matches.group_pairs.tolist()
        # A cell's k neighbors are divided among the groups that its own group is compared with.
        k = round(self.k * len(rows_by_group) / 2 / len(group_pairs))
        k = min(max(k, _MIN_NEIGHBORS), self.k)
        guaranteed_fractions = self._compute_guaranteed_fractions()

        def search_group_pair(pair_index: int) -> Tensor:
            first_group, second_group = group_pairs[pair_index]
            return _find_neighbor_pairs(
                get_coordinates(rows_by_group[first_group], pair_index, 0),
                get_coordinates(rows_by_group[second_group], pair_index, 1),
                k=k,
                guaranteed_fraction=guaranteed_fractions[pair_index],
            )

        local_pairs = list(
            map_parallel(search_group_pair, range(len(group_pairs)), group_codes.device)
        )
        pair_limit = max(_PAIR_LIMIT, _PAIR_LIMIT_PER_CELL * len(group_codes))
        stride = max(1, sum(map(len, local_pairs)) // pair_limit)
        rows_by_group_pair = [
            reindex_pairs(pairs[::stride], rows_by_group[first_group], rows_by_group[second_group])
            for pairs, (first_group, second_group) in zip(local_pairs, group_pairs, strict=True)
        ]
        return self._weight_pairs(rows_by_group_pair)

    def _compute_guaranteed_fractions(self) -> list[float]:
        """Return, per group pair, the minimum number of pairs per cell as a fraction of k."""
        squared_displacements = self.matches.displacements.square().sum(dim=1)
        separations = squared_displacements / self.matches.clusters.within_cluster_variance
        overlaps = compute_hill_weight(separations, _HALF_GUARANTEE_DISPLACEMENT, exponent=2)
        return ((1 - overlaps) / _NEIGHBORS_PER_GUARANTEED_PAIR).tolist()

    def _weight_pairs(self, rows_by_group_pair: list[Tensor]) -> WeightedPairs:
        """Give each pair its clusters' match weight, normalized by the degrees of its cells."""
        cluster_codes = self.matches.clusters.cluster_codes
        rows = torch.cat(rows_by_group_pair)
        pair_counts = rows.new_tensor([len(pairs) for pairs in rows_by_group_pair])
        group_pair_indices = torch.repeat_interleave(pair_counts)
        first_clusters, second_clusters = cluster_codes[rows].T
        match_weights = self.match_weights[group_pair_indices, first_clusters, second_clusters]
        if self.types is not None:
            first_types, second_types = self.types[rows].T
            has_types = (first_types >= 0) & (second_types >= 0)
            match_weights = torch.where(has_types, first_types == second_types, match_weights)
        n_cells = len(cluster_codes)
        degrees = sum_by_group(match_weights.repeat_interleave(2), rows.flatten(), n_cells)
        weights = match_weights * degrees.clamp(min=1)[rows].prod(dim=1).rsqrt()
        return WeightedPairs(rows, weights, rows[match_weights >= _MIN_CONFIDENT_WEIGHT])


def _find_neighbor_pairs(
    first: Tensor, second: Tensor, *, k: int, guaranteed_fraction: float
) -> Tensor:
    """Return the mutual nearest neighbors, plus one-sided pairs for cells that have too few.

    Mutual pairs connect only the facing sides of two separated populations, and so underestimate
    their displacement. If the populations overlap, extra pairs would only merge close subtypes.
    """
    # In a small batch group, k neighbors would include other cell types.
    k = min(k, max(min(len(first), len(second)) // _MIN_CELLS_PER_NEIGHBOR, _MIN_NEIGHBORS))
    forward, backward = find_bidirectional_knn(first, second, k)
    min_pair_count = round(k * guaranteed_fraction)

    is_mutual = _is_mutual(forward, backward)
    is_forward_pair = is_mutual | _select_one_sided_pairs(is_mutual, min_pair_count)
    is_backward_pair = _select_one_sided_pairs(_is_mutual(backward, forward), min_pair_count)
    forward_rows, forward_ranks = is_forward_pair.nonzero(as_tuple=True)
    backward_rows, backward_ranks = is_backward_pair.nonzero(as_tuple=True)
    first_rows = torch.cat([forward_rows, backward.indices[backward_rows, backward_ranks]])
    second_rows = torch.cat([forward.indices[forward_rows, forward_ranks], backward_rows])
    return torch.stack([first_rows, second_rows], dim=1)


def _is_mutual(neighbors: Neighbors, reverse_neighbors: Neighbors) -> Tensor:
    """Return a mask of the `neighbors` whose own neighborhood radius includes the query cell."""
    radii = reverse_neighbors.distances.amax(dim=1)
    return neighbors.distances <= radii.take(neighbors.indices)


def _select_one_sided_pairs(is_mutual: Tensor, min_pair_count: int) -> Tensor:
    """Mark the nearest non-mutual neighbors of cells with under `min_pair_count` mutual ones."""
    ranks = torch.arange(is_mutual.shape[1], device=is_mutual.device)
    has_too_few = is_mutual.sum(dim=1, keepdim=True) < min_pair_count
    return ~is_mutual & (ranks < min_pair_count) & has_too_few
