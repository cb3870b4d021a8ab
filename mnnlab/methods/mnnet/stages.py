"""Step 7: restore batches that are stages of a continuum, as in a time course.

Mutual pairs connect the facing ends of adjacent stages, and so contract the continuum. After the
correction, such batches still have different means along an axis that has no density gap.
"""

import torch
from torch import Tensor

from mnnlab.core.groups import average_by_group
from mnnlab.methods.mnnet.denoising import compute_second_moment
from mnnlab.methods.mnnet.hill import compute_hill_weight

_BATCH_FRACTION_MIDPOINT = 0.43  # fraction of the variance along an axis that batches explain
_GAP_FRACTION_MIDPOINT = 0.22  # widest density gap, as a fraction of the axis's range
_HILL_EXPONENT = 6
_QUANTILE_COUNT = 25


def fit_stage_shrinkage(points: Tensor, strata: Tensor, conditions: Tensor) -> Tensor:
    """Return the matrix that maps a cell's correction to the component to revert.

    `points` are corrected cells, and `strata` and `conditions` have one code per cell.
    """
    n_conditions = int(conditions.max()) + 1
    centered = points - average_by_group(points, conditions, n_conditions)[conditions]
    total = compute_second_moment(centered)
    sizes = torch.bincount(strata).to(points)
    between = compute_second_moment(average_by_group(centered, strata, len(sizes)), sizes)
    degrees_of_freedom = max(int((sizes > 0).sum()) - n_conditions, 1)
    variances, axes = torch.linalg.eigh(between - total * degrees_of_freedom / len(points))
    batch_fractions = variances / (axes * (total @ axes)).sum(dim=0).clamp(min=1e-9)
    batch_fraction, axis_index = batch_fractions.max(dim=0)
    gap_fraction = _measure_widest_gap(centered @ axes[:, axis_index])
    weight = (
        (1 - compute_hill_weight(batch_fraction, _BATCH_FRACTION_MIDPOINT, _HILL_EXPONENT))
        * compute_hill_weight(gap_fraction, _GAP_FRACTION_MIDPOINT, _HILL_EXPONENT)
        * (1 - 1 / degrees_of_freedom)  # any two batch means are collinear
    )
    stage_axes = axes[:, variances > 0]
    return weight * stage_axes @ stage_axes.T


def _measure_widest_gap(positions: Tensor) -> Tensor:
    """Return the largest interval between consecutive quantiles, as a fraction of their range."""
    levels = torch.linspace(0.02, 0.98, _QUANTILE_COUNT, device=positions.device)
    intervals = positions.quantile(levels).diff()
    return intervals.max() / intervals.sum().clamp(min=1e-9)
