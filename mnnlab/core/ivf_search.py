"""Approximate nearest neighbors from an inverted file (IVF) index.

The reference is partitioned by k-means, and each query is compared only with the partitions near
its own. The number of probed partitions is calibrated by exact search on a sample of the queries.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mnnlab.core.device import to_index_tensor
from mnnlab.core.groups import average_by_group, split_rows_by_group
from mnnlab.core.knn import Neighbors, compute_recall, find_knn, select_nearest_candidates
from mnnlab.core.parallel import map_with_progress

_MAX_EXACT_DISTANCES = 2**27
_N_CALIBRATION_QUERIES = 500
_N_EXACT_OUTLIERS = 200
_COARSE_RECALL = 0.8

_PARTITIONS_PER_SQRT_POINTS = 3
_MIN_QUERIES_PER_PARTITION = 250  # below this, the overhead of a search outweighs its distances
_TRAINING_POINTS_PER_CENTROID = 30
_KMEANS_ITERATIONS = 3
_VOTES_PER_POINT = 8

_PCA_SAMPLE_SIZE = 30_000
# Fractions of the median squared neighbor distance that dropped axes may hold, tried in order.
_DROPPED_DISTANCE_FRACTIONS = (0.15, 0.05)
_MIN_DROPPED_AXIS_FRACTION = 0.3  # fewer do not repay the reranking of candidates
_MIN_REDUCED_RECALL = 0.99


class _Calibration(NamedTuple):
    """A sample of the queries, with its exact neighbors."""

    rows: Tensor
    neighbors: Neighbors


class _Partitioning(NamedTuple):
    """The IVF index of a reference."""

    centroids: Tensor  # (n_partitions, n_dimensions)
    codes: Tensor  # (n_points,): each point's partition
    probe_order: Tensor  # (n_partitions, n_partitions): each row lists all, in search order
    n_adjacent: Tensor  # (n_partitions,): the partitions that its points voted for


def find_approximate_knn(
    query: Tensor,
    reference: Tensor,
    k: int,
    target_recall: float = 0.96,
    max_candidates: float = np.inf,
) -> Neighbors:
    """Find the `k` nearest rows of `reference`, at `target_recall`. Small inputs get exact search.

    `max_candidates` bounds the distances computed per query, at the cost of recall. Without it,
    data of high intrinsic dimension takes more than linear time.
    """
    if len(query) * len(reference) <= _MAX_EXACT_DISTANCES:
        return find_knn(query, reference, k)
    sample_rows = _sample_rows(query, _N_CALIBRATION_QUERIES)
    calibration = _Calibration(sample_rows, find_knn(query[sample_rows], reference, k))
    k = min(k, len(reference))
    if query is not reference:
        return _search_partitions(query, reference, k, calibration, target_recall, max_candidates)

    # The projection pays off only if each point is compared with many others.
    n_candidates = min(2 * k, len(query))
    reduced = _drop_low_variance_axes(query, calibration, n_candidates)
    if reduced is None:
        neighbors = _search_partitions(query, query, k, calibration, target_recall, max_candidates)
    else:
        candidates = _search_partitions(
            reduced, reduced, n_candidates, calibration, target_recall, max_candidates
        )
        neighbors = select_nearest_candidates(query, query, candidates.indices, k)

    # A rare population without a centroid is spread over partitions that rarely probe each other.
    outliers = neighbors.distances[:, -1].topk(min(_N_EXACT_OUTLIERS, len(query))).indices
    neighbors.distances[outliers], neighbors.indices[outliers] = find_knn(query[outliers], query, k)
    return neighbors


def find_coarse_knn_indices(query: Tensor, reference: Tensor, k: int) -> Tensor:
    """Find neighbor indices at a low recall, which suffices to transfer labels or coordinates."""
    return find_approximate_knn(query, reference, k, target_recall=_COARSE_RECALL).indices


def _sample_rows(points: Tensor, size: int) -> Tensor:
    rows = np.random.default_rng(0).choice(len(points), min(size, len(points)), replace=False)
    return to_index_tensor(rows, points.device)


def _search_partitions(
    query: Tensor,
    reference: Tensor,
    k: int,
    calibration: _Calibration,
    target_recall: float,
    max_candidates: float,
) -> Neighbors:
    """Index `reference`, and search the probed partitions exactly for each partition's queries."""
    index = _partition_reference(reference, len(query))
    n_partitions = len(index.centroids)
    if query is reference:
        query_codes = index.codes
    else:
        query_codes = find_knn(query, index.centroids, 1).indices[:, 0]
    n_probes = _choose_probe_counts(
        index, query_codes, k, calibration, target_recall, max_candidates
    )

    reference_rows = split_rows_by_group(index.codes, n_partitions)
    query_rows = split_rows_by_group(query_codes, n_partitions)
    reference_points = [reference[rows] for rows in reference_rows]
    distances = query.new_empty(len(query), k)
    indices = index.codes.new_empty(len(query), k)

    def search_partition(partition: int) -> None:
        probed = index.probe_order[partition, : n_probes[partition]].tolist()
        candidates = torch.cat([reference_points[code] for code in probed])
        candidate_rows = torch.cat([reference_rows[code] for code in probed])
        rows = query_rows[partition]
        neighbors = find_knn(query.index_select(0, rows), candidates, k)
        distances[rows] = neighbors.distances
        indices[rows] = candidate_rows[neighbors.indices]

    partitions = query_codes.unique().tolist()
    list(map_with_progress(search_partition, partitions, "Finding neighbours", query.device))
    return Neighbors(distances, indices)


def _choose_probe_counts(
    index: _Partitioning,
    query_codes: Tensor,
    k: int,
    calibration: _Calibration,
    target_recall: float,
    max_candidates: float,
) -> list[int]:
    """Return, for each partition, the number of partitions that its queries probe.

    This is a multiple of `index.n_adjacent`, chosen to reach `target_recall` on `calibration`. It
    is limited by `max_candidates`, but always covers `k` points.
    """
    sample_codes = query_codes[calibration.rows]
    neighbor_codes = index.codes[calibration.neighbors.indices]
    probe_ranks = index.probe_order[sample_codes].argsort(dim=1).gather(1, neighbor_codes)
    multiple = ((probe_ranks + 1) / index.n_adjacent[sample_codes, None]).quantile(target_recall)
    n_probes = (multiple * index.n_adjacent).ceil().long()

    sizes = torch.bincount(index.codes, minlength=len(index.centroids))
    cumulative_sizes = sizes[index.probe_order].cumsum(dim=1)
    max_probes = (cumulative_sizes <= max_candidates).sum(dim=1)
    min_probes = (cumulative_sizes < k).sum(dim=1) + 1
    return n_probes.minimum(max_probes).maximum(min_probes).tolist()


def _drop_low_variance_axes(
    points: Tensor, calibration: _Calibration, n_candidates: int
) -> Tensor | None:
    """Project `points` on their leading principal axes, or return `None` if that loses recall.

    The exact neighbors of `calibration` must remain among the `n_candidates` nearest.
    """
    sample = points[_sample_rows(points, _PCA_SAMPLE_SIZE)].double()
    variances, axes = torch.linalg.eigh(torch.atleast_2d(sample.T.cov()))
    median_squared_distance = float(calibration.neighbors.distances.square().median())
    dropped_fractions = 2 * variances[:-1].cpu().cumsum(dim=0) / median_squared_distance
    for max_fraction in _DROPPED_DISTANCE_FRACTIONS:
        n_dropped = int((dropped_fractions < max_fraction).sum())
        if n_dropped < _MIN_DROPPED_AXIS_FRACTION * len(variances):
            return None
        reduced = (points - sample.mean(dim=0).float()) @ axes[:, n_dropped:].float()
        candidates = find_knn(reduced[calibration.rows], reduced, n_candidates)
        if compute_recall(candidates.indices, calibration.neighbors.indices) >= _MIN_REDUCED_RECALL:
            return reduced
    return None


def _fit_centroids(points: Tensor, n_partitions: int) -> Tensor:
    """Run a few k-means iterations on a sample of `points`."""
    sample = points[_sample_rows(points, _TRAINING_POINTS_PER_CENTROID * n_partitions)]
    centroids = sample[:n_partitions]
    for _ in range(_KMEANS_ITERATIONS):
        codes = find_knn(sample, centroids, 1).indices[:, 0]
        centroids = average_by_group(sample, codes, n_partitions)
    return centroids


def _partition_reference(points: Tensor, n_queries: int) -> _Partitioning:
    n_partitions = min(
        int(_PARTITIONS_PER_SQRT_POINTS * len(points) ** 0.5),
        1 + n_queries // _MIN_QUERIES_PER_PARTITION,
        len(points),
    )
    centroids = _fit_centroids(points, n_partitions)
    nearest_centroids = find_knn(points, centroids, _VOTES_PER_POINT).indices
    # A partition's points vote for their nearest centroids. Centroid distance breaks ties.
    pair_codes = nearest_centroids[:, :1] * n_partitions + nearest_centroids
    votes = torch.bincount(pair_codes.flatten(), minlength=n_partitions**2)
    distances = torch.cdist(centroids, centroids)
    costs = distances / distances.max().clamp(min=1e-30) - votes.view(n_partitions, n_partitions)
    return _Partitioning(
        centroids=centroids,
        codes=nearest_centroids[:, 0],
        probe_order=costs.argsort(dim=1, stable=True),
        n_adjacent=(costs < 0).sum(dim=1).clamp(min=1),
    )
