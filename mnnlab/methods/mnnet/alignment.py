"""Step 6: residual blocks that align the means of the batches within soft clusters.

Pairs come from a sketch, which is too small for many batches of many cell types. Means cost time
linear in the number of cells, but confound a batch effect with a difference in composition. So a
mean is shifted only as far as pairs support it, and less along the cells' own axes of variation.

Per-stratum tensors have the shape (n_strata, n_units, n_dims), or a last axis of 1 for weights.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from mnnlab.core.groups import split_rows_by_group, sum_by_group
from mnnlab.core.kmeans import fit_kmeans
from mnnlab.core.parallel import map_parallel
from mnnlab.methods.mnnet.denoising import compute_whitening_matrix
from mnnlab.methods.mnnet.design import Strata
from mnnlab.methods.mnnet.network import (
    Network,
    NetworkFit,
    ResidualBlock,
    choose_cluster_count,
    fit_soft_clusters,
)
from mnnlab.methods.mnnet.shifts import SoftClusterLayer
from mnnlab.methods.mnnet.stages import fit_stage_shrinkage

_BLOCK_COUNT = 2
_STEP_SIZE = 1.3  # above 1, since a cell gets the mean of several units' shifts, which is shorter
_CELLS_PER_UNIT = 30
_TEMPERATURE_FACTOR = 2.5  # relative to the blocks that are fitted to pairs
_DIVERSITY_EXPONENT = 3
_PRIOR_CELL_COUNT = 3.0  # a mean of this many cells is shifted halfway
_FULL_SUPPORT = 0.2  # pair weight per cell
_TANGENT_WEIGHT = 0.04
_MIN_OVERLAP = 0.05  # fraction of a unit's cells; a more isolated unit has a shorter tangent
_COMPOSITION_EXPONENT = 4
_EPSILON = 1e-9


class _StratumCells(NamedTuple):
    """The training cells of one stratum that contribute to the means."""

    batch: int
    points: Tensor  # corrected in place by each block
    inputs: Tensor
    sketch_rows: Tensor
    pair_weights: Tensor  # of the `sketch_rows`


class _UnitSums(NamedTuple):
    """Sums over cells, weighted by their assignments to each unit."""

    counts: Tensor
    points: Tensor
    inputs: Tensor
    sketch_counts: Tensor
    pair_weights: Tensor


def extend_network(
    network_fit: NetworkFit,
    inputs: Tensor,
    strata: Strata,
    sketch_indices: Tensor,
    is_aligned: Tensor,
    metric: Tensor,
    rng: np.random.Generator,
) -> Network:
    """Add steps 6 and 7 to the network that was fitted on the `sketch_indices` of `inputs`.

    Only the cells that `is_aligned` marks contribute to the means. Units are placed in the
    coordinates `points @ metric`.
    """
    network = network_fit.network
    cells_by_stratum = _split_cells(network_fit, inputs, strata, sketch_indices, is_aligned)
    whitening = compute_whitening_matrix(network_fit.noise_covariance).to(inputs)
    n_units = choose_cluster_count(len(inputs), _CELLS_PER_UNIT)

    blocks = list(network.blocks)
    for block_index in range(_BLOCK_COUNT):
        sketch = torch.cat([cells.points[cells.sketch_rows] for cells in cells_by_stratum]) @ metric
        if block_index == 0:
            unit_codes = fit_kmeans(sketch, n_units, rng, max_iter=1).labels[0]
        layer, unit_codes = fit_soft_clusters(sketch, unit_codes)
        layer = SoftClusterLayer(
            metric @ layer.weight / _TEMPERATURE_FACTOR, layer.bias / _TEMPERATURE_FACTOR
        )
        blocks.append(_fit_block_(layer, cells_by_stratum, strata, network.offsets, whitening))

    points = torch.cat([cells.points for cells in cells_by_stratum])
    codes = torch.repeat_interleave(strata.codes[is_aligned].bincount())
    shrinkage = fit_stage_shrinkage(points @ whitening, codes, strata.conditions[codes])
    return Network(network.offsets, blocks, whitening @ shrinkage @ whitening.inverse())


def _split_cells(
    network_fit: NetworkFit,
    inputs: Tensor,
    strata: Strata,
    sketch_indices: Tensor,
    is_aligned: Tensor,
) -> list[_StratumCells]:
    """Correct the aligned `inputs` by the blocks so far, and group them by stratum."""
    points = network_fit.network.correct_points(inputs, strata.cell_batches)
    pairs = network_fit.pairs_by_round[-1]
    pair_weights = sum_by_group(
        pairs.weights.repeat_interleave(2), sketch_indices[pairs.rows.flatten()], len(inputs)
    )
    is_sketched = torch.zeros_like(is_aligned).index_fill_(0, sketch_indices, True)
    cells_by_stratum = []
    for batch, rows in zip(strata.batches.tolist(), split_rows_by_group(strata.codes), strict=True):
        rows = rows[is_aligned[rows]]
        sketch_rows = is_sketched[rows].nonzero()[:, 0]
        cells_by_stratum.append(
            _StratumCells(
                batch, points[rows], inputs[rows], sketch_rows, pair_weights[rows[sketch_rows]]
            )
        )
    return cells_by_stratum


def _fit_block_(
    layer: SoftClusterLayer,
    cells_by_stratum: list[_StratumCells],
    strata: Strata,
    offsets: Tensor,
    whitening: Tensor,
) -> ResidualBlock:
    """Fit the shifts of the units in `layer`, and apply them to the cells' points."""

    def map_strata[Output](function: Callable[[int], Output]) -> list[Output]:
        return list(map_parallel(function, range(len(cells_by_stratum)), offsets.device))

    def sum_units(stratum: int) -> tuple[_UnitSums, Tensor]:
        cells = cells_by_stratum[stratum]
        weights = assignments[stratum].T.mul_(priors[cells.batch, :, None])
        weights.div_(weights.sum(dim=0))
        sketch_weights = weights.index_select(1, cells.sketch_rows)
        sums = _UnitSums(
            counts=weights.sum(dim=1, keepdim=True),
            points=weights @ cells.points,
            inputs=weights @ cells.inputs,
            sketch_counts=sketch_weights.sum(dim=1, keepdim=True),
            pair_weights=sketch_weights @ cells.pair_weights[:, None],
        )
        return sums, sketch_weights

    def shift_cells(stratum: int) -> None:
        cells = cells_by_stratum[stratum]
        cells.points.addmm_(assignments[stratum], shifts[cells.batch])

    assignments = map_strata(lambda stratum: layer(cells_by_stratum[stratum].points))
    composition = torch.stack(map_strata(lambda stratum: assignments[stratum].sum(dim=0)))
    priors = _compute_diversity_priors(composition, strata)
    stratum_sums, sketch_weights = zip(*map_strata(sum_units), strict=True)
    sums = _UnitSums(*map(torch.stack, zip(*stratum_sums, strict=True)))

    counts = sums.counts
    means = sums.points @ whitening / counts.clamp(min=_EPSILON)
    input_means = sums.inputs @ whitening / counts.clamp(min=_EPSILON)
    weights = _compute_support(sums) * counts / (counts + _PRIOR_CELL_COUNT)
    shifts = -_STEP_SIZE * weights * _center_by_condition(means, weights * counts, strata)
    sketch_assignments = torch.cat(sketch_weights, dim=1).T
    tangents = _compute_tangents(_average_strata(means, counts), sketch_assignments, composition)
    whitened_offsets = (offsets @ whitening)[strata.batches, None]
    shifts -= _estimate_biological_component(
        means - input_means + shifts, whitened_offsets, tangents, counts, strata
    )
    shifts = _average_groups(shifts, counts, strata.batches) @ whitening.inverse()
    map_strata(shift_cells)
    return ResidualBlock(layer, shifts, priors.log())


def _average_groups(values: Tensor, weights: Tensor, codes: Tensor) -> Tensor:
    """Average per-stratum `values` over the strata that have the same entry in `codes`."""
    n_groups = int(codes.max()) + 1
    sums = sum_by_group((weights * values).flatten(1), codes, n_groups)
    totals = sum_by_group(weights.flatten(1), codes, n_groups).clamp(min=_EPSILON)
    return sums.view(n_groups, *values.shape[1:]) / totals[..., None]


def _average_strata(values: Tensor, weights: Tensor) -> Tensor:
    return (weights * values).sum(dim=0) / weights.sum(dim=0).clamp(min=_EPSILON)


def _center_by_condition(values: Tensor, weights: Tensor, strata: Strata) -> Tensor:
    return values - _average_groups(values, weights, strata.conditions)[strata.conditions]


def _compute_diversity_priors(composition: Tensor, strata: Strata) -> Tensor:
    """Return (n_batches, n_units) weights that favor the units where a batch is underrepresented.

    `composition` is the soft cell count per stratum and unit.
    """
    n_batches = int(strata.batches.max()) + 1
    n_conditions = int(strata.conditions.max()) + 1
    condition_counts = sum_by_group(composition, strata.conditions, n_conditions)
    proportions = normalize(condition_counts, p=1)[strata.conditions]
    stratum_sizes = composition.sum(dim=1)[:, None]
    expected = sum_by_group(stratum_sizes * proportions, strata.batches, n_batches)
    observed = sum_by_group(composition, strata.batches, n_batches)
    return ((expected + 1) / (observed + expected + 1)) ** _DIVERSITY_EXPONENT


def _compute_support(sums: _UnitSums) -> Tensor:
    """Return per-stratum weights in [0, 1], which are 0 if no sketched cell has a pair."""
    # The pseudocounts give full support where the sketch has no cell to contradict a match.
    return ((sums.pair_weights + 1e-3) / (sums.sketch_counts + 1e-3) / _FULL_SUPPORT).clamp(max=1)


def _compute_tangents(centroids: Tensor, assignments: Tensor, composition: Tensor) -> Tensor:
    """Return each unit's covariance of the vectors to the units that share cells with it.

    A unit with a different batch composition has a low weight, because the vector to it may be the
    batch effect itself.
    """
    overlap = (assignments.T @ assignments).fill_diagonal_(0)
    min_overlaps = _MIN_OVERLAP * assignments.sum(dim=0) + _EPSILON
    overlap /= (overlap.sum(dim=1) + min_overlaps)[:, None]
    root_proportions = normalize(composition, p=1, dim=0).sqrt()
    bhattacharyya_coefficients = root_proportions.T @ root_proportions
    overlap *= bhattacharyya_coefficients**_COMPOSITION_EXPONENT
    vectors = centroids[None] - centroids[:, None]
    return (vectors * overlap[..., None]).mT @ vectors


def _estimate_biological_component(
    corrections: Tensor, offsets: Tensor, tangents: Tensor, counts: Tensor, strata: Strata
) -> Tensor:
    """Return the posterior mean of the part of `corrections - offsets` that is due to composition.

    The prior is isotropic for a batch effect, and proportional to `tangents` for composition.
    """
    squared_deviations = _center_by_condition(corrections, counts, strata).square()
    technical_variances = _average_strata(squared_deviations, counts).mean(dim=1)
    biological_covariance = _TANGENT_WEIGHT * tangents
    total_covariance = biological_covariance.clone()
    total_covariance.diagonal(dim1=1, dim2=2).add_(technical_variances[:, None] + 1e-4)
    gains = torch.linalg.solve(total_covariance, biological_covariance)
    local_corrections = _center_by_condition(corrections - offsets, counts, strata)
    return (local_corrections.transpose(0, 1) @ gains).transpose(0, 1)
