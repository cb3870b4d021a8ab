"""Step 5, second part: the residual network, which gains one block per round of pairing."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from mnnlab.core.device import make_row_slices
from mnnlab.core.groups import average_by_group, compact_codes, split_rows_by_group, sum_by_group
from mnnlab.core.kmeans import find_nearest_centroids, fit_kmeans
from mnnlab.core.parallel import map_parallel
from mnnlab.core.progress import track_progress
from mnnlab.methods.mnnet import MnnetOptions
from mnnlab.methods.mnnet.batch_clusters import compute_neighbor_noise
from mnnlab.methods.mnnet.denoising import compute_search_metric, compute_second_moment
from mnnlab.methods.mnnet.pairing import PairSearch, WeightedPairs
from mnnlab.methods.mnnet.shifts import (
    PairGraph,
    SoftClusterLayer,
    compute_corrections,
    solve_batch_shifts,
)

_TEMPERATURE = 0.15  # relative to the median squared distance of a cell from its centroid
_LLOYD_STEPS = 2
_RIDGE = 0.4  # per cell that a shift applies to, so that a few pairs cannot move many cells
_CORRECTION_NOISE_FRACTION = 0.2
_MIN_PAIRED_FRACTION = 0.5  # with fewer paired cells, same-group neighbors help estimate the noise
_REFERENCE_RIDGE_FACTOR = 1e12
_MAX_CLUSTER_COUNT = 160


class ResidualBlock(NamedTuple):
    layer: SoftClusterLayer
    shifts: Tensor  # (n_batches, n_units, n_dims)
    log_priors: Tensor | None = None  # (n_batches, n_units), added to the layer's logits


class Network(NamedTuple):
    """An offset for each batch, then residual blocks whose output weights depend on the batch."""

    offsets: Tensor  # (n_batches, n_dims)
    blocks: list[ResidualBlock]
    shrinkage: Tensor | None = None  # maps a cell's total correction to the part that is reverted

    def correct_points(self, points: Tensor, batches: Tensor) -> Tensor:
        """Apply the network to `points`, in parallel chunks that each lie within one batch."""
        output = torch.empty_like(points)

        def correct_chunk(chunk: tuple[int, Tensor]) -> None:
            batch, rows = chunk
            inputs = points.index_select(0, rows)
            corrected = inputs + self.offsets[batch]
            for layer, shifts, log_priors in self.blocks:
                if log_priors is not None:
                    layer = layer._replace(bias=layer.bias + log_priors[batch])
                corrected.addmm_(layer(corrected), shifts[batch])
            if self.shrinkage is not None:
                corrected.addmm_(inputs.sub_(corrected), self.shrinkage)
            output.index_copy_(0, rows, corrected)

        chunks = [
            (batch, rows[row_slice])
            for batch, rows in enumerate(split_rows_by_group(batches))
            for row_slice in make_row_slices(len(rows), 16 * points.shape[1], points.device)
        ]
        list(map_parallel(correct_chunk, chunks, points.device))
        return output


class NetworkFit(NamedTuple):
    """A network fitted to pairs, with the statistics that the later steps need."""

    network: Network
    pairs_by_round: list[WeightedPairs]
    pair_graph: PairGraph  # of the last round
    unit_codes: Tensor  # each cell's nearest unit in the last block
    mean_pair_distances: list[float]  # per round, after its block
    total_covariance: Tensor  # of the corrected cells
    noise_covariance: Tensor  # half the covariance of the differences between paired cells
    neighbor_covariance: Tensor  # the same for neighbors within a batch group


def fit_network(
    points: Tensor,
    batches: Tensor,
    search: PairSearch,
    options: MnnetOptions,
    rng: np.random.Generator,
    previous_fit: NetworkFit | None = None,
    *,
    fix_first_batch: bool = False,
) -> NetworkFit | None:
    """Fit the batch offsets and `options.rounds` blocks. Return None if no pair is confident.

    `previous_fit` is a fit of the same cells in another basis, whose last pairs determine the
    offsets. With `fix_first_batch`, batch 0 is a reference that does not move.
    """
    clusters = search.matches.clusters
    if previous_fit is None:
        pairs = search.find_initial_pairs(points)
        neighbor_covariance = clusters.noise_covariance
    else:
        pairs = previous_fit.pairs_by_round[-1]
        neighbor_covariance = compute_neighbor_noise(points, clusters.neighbors)
    if len(pairs.confident_rows) == 0:
        return None
    rows_by_batch = split_rows_by_group(batches)
    n_batches = len(rows_by_batch)
    cell_weights = clusters.compute_cell_weights()
    ridge_factors = points.new_ones(n_batches, 1)
    if fix_first_batch:
        ridge_factors[0] = _REFERENCE_RIDGE_FACTOR

    # The offsets are the shifts of a block that has a single unit.
    graph = PairGraph(pairs.rows, pairs.weights, batches)
    ridge = _RIDGE * torch.bincount(batches)[:, None] * ridge_factors
    offsets = solve_batch_shifts(graph, cell_weights[:, None], ridge, points)[:, 0]
    offset_points = points + offsets[batches]

    corrected = offset_points
    blocks = []
    pairs_by_round = []
    mean_pair_distances = []
    for round_index in track_progress(range(options.rounds), "Fitting mnnet"):
        metric = compute_search_metric(
            _compute_total_covariance(corrected, cell_weights),
            _estimate_noise_covariance(corrected, offset_points, pairs, neighbor_covariance),
        )
        positions = corrected @ metric
        if round_index > 0 or previous_fit is not None:
            pairs = search.find_pairs(positions)
            graph = PairGraph(pairs.rows, pairs.weights, batches)
        if round_index == 0:
            unit_codes = fit_kmeans(positions, options.n_units, rng, max_iter=1).labels[0]
        layer, unit_codes = fit_soft_clusters(positions, unit_codes)
        layer = layer._replace(weight=metric @ layer.weight)
        assignments = layer(corrected).contiguous()
        ridge = _RIDGE * sum_by_group(assignments, batches, n_batches) + 1e-2
        shifts = solve_batch_shifts(graph, assignments, ridge * ridge_factors, corrected)
        corrected = corrected + compute_corrections(assignments, rows_by_batch, shifts)
        blocks.append(ResidualBlock(layer, shifts))
        pairs_by_round.append(pairs)
        mean_pair_distances.append(_compute_mean_distance(pairs, corrected))

    return NetworkFit(
        network=Network(offsets, blocks),
        pairs_by_round=pairs_by_round,
        pair_graph=graph,
        unit_codes=unit_codes,
        mean_pair_distances=mean_pair_distances,
        total_covariance=_compute_total_covariance(corrected, cell_weights),
        noise_covariance=_estimate_noise_covariance(
            corrected, offset_points, pairs, neighbor_covariance
        ),
        neighbor_covariance=neighbor_covariance,
    )


def choose_cluster_count(n_cells: int, min_mean_size: int) -> int:
    """Return the number of clusters for the second-pass basis or the alignment of means."""
    return int(np.clip(n_cells // min_mean_size, 2, _MAX_CLUSTER_COUNT))


def fit_soft_clusters(points: Tensor, codes: Tensor) -> tuple[SoftClusterLayer, Tensor]:
    """Refine the clusters `codes`, and return a layer with one unit for each and the new codes.

    Unlike `fit_kmeans`, these Lloyd steps start from assignments and drop empty clusters.
    """
    for _ in range(_LLOYD_STEPS):
        codes = compact_codes(codes)
        centroids = average_by_group(points, codes, int(codes.max()) + 1)
        codes = find_nearest_centroids(points, centroids)
    median_squared_distance = (points - centroids[codes]).square().sum(dim=1).median()
    temperature = _TEMPERATURE * median_squared_distance + 1e-4 * points.var(dim=0).sum() + 1e-20
    return SoftClusterLayer.from_centroids(centroids, temperature), codes


def _compute_total_covariance(points: Tensor, cell_weights: Tensor) -> Tensor:
    """Compute the weighted covariance of `points`, for `cell_weights` of mean 1."""
    mean = cell_weights @ points / len(cell_weights)
    return compute_second_moment(points - mean, cell_weights)


def _estimate_noise_covariance(
    corrected: Tensor, offset_points: Tensor, pairs: WeightedPairs, neighbor_covariance: Tensor
) -> Tensor:
    """Estimate the noise from `pairs`, blended with `neighbor_covariance` if few cells have one."""
    # A block removes a difference only in part, so the directions that it corrected stay noisier.
    correction_covariance = pairs.compute_noise_covariance(corrected - offset_points)
    residual_covariance = pairs.compute_noise_covariance(corrected)
    pair_covariance = residual_covariance + _CORRECTION_NOISE_FRACTION * correction_covariance
    paired_fraction = 2 * pairs.weights.sum() / len(corrected)
    pair_weight = (paired_fraction / _MIN_PAIRED_FRACTION).clamp(max=1)
    return pair_weight * pair_covariance + (1 - pair_weight) * neighbor_covariance


def _compute_mean_distance(pairs: WeightedPairs, points: Tensor) -> float:
    sample = pairs.subsample_pairs()
    distances = sample.compute_differences(points).norm(dim=1)
    return float(distances @ normalize(sample.weights, p=1, dim=0))
