"""Linear filters that weight each direction by its ratio of signal to noise."""

from typing import NamedTuple

import torch
from torch import Tensor

_NOISE_FLOOR = 0.1  # fraction of the mean noise variance that is added in every direction
_SEARCH_POWER = 0.75
_MIN_GAIN = 0.03


class _SignalAxes(NamedTuple):
    """The eigendecomposition of a total covariance after whitening by a noise covariance."""

    whitening: Tensor
    axes: Tensor  # eigenvectors in whitened coordinates
    signal_fractions: Tensor  # per axis: 1 − noise variance / total variance


def compute_second_moment(values: Tensor, weights: Tensor | None = None) -> Tensor:
    """Compute the uncentered covariance of the rows of `values`, optionally weighted."""
    if weights is None:
        return values.T @ values / max(len(values), 1)
    return (values * weights[:, None]).T @ values / weights.sum().clamp(min=1e-30)


def compute_whitening_matrix(covariance: Tensor, floor: float | None = None) -> Tensor:
    """Compute the float64 inverse square root, after adding `floor` times the mean variance."""
    if floor is None:
        floor = _NOISE_FLOOR
    variances, axes = torch.linalg.eigh(covariance.double())
    added_variance = (floor + 1e-4) * variances.mean() + 1e-30
    return axes * (variances.clamp(min=0) + added_variance).rsqrt() @ axes.T


def compute_reliability_filter(
    total: Tensor, noise: Tensor, power: float, min_gain: float = 0
) -> Tensor:
    """Compute the matrix that whitens `noise` and scales each axis by `(1 − noise/total)**power`.

    `total` and `noise` are covariances. The gains are rescaled to [`min_gain`, 1]. No gain is
    zero, so the filter is invertible.
    """
    whitening, axes, signal_fractions = _compute_signal_axes(total, noise)
    gains = (min_gain + (1 - min_gain) * signal_fractions**power).clamp(min=_MIN_GAIN)
    return (whitening @ (axes * gains @ axes.T)).to(total)


def compute_search_metric(total: Tensor, noise: Tensor) -> Tensor:
    """Compute a milder reliability filter, for neighbor search and clustering."""
    return compute_reliability_filter(total, noise, _SEARCH_POWER)


def compute_between_group_stretch(total: Tensor, within: Tensor, strength: float) -> Tensor:
    """Compute the matrix that scales only the axes that separate groups, by up to 1 + `strength`.

    `total` and `within` are the total and within-group covariances.
    """
    whitening, axes, between_fractions = _compute_signal_axes(total, within)
    stretch = axes * (1 + strength * between_fractions) @ axes.T
    return (whitening @ stretch @ whitening.inverse()).to(total)


def _compute_signal_axes(total: Tensor, noise: Tensor) -> _SignalAxes:
    # Duplicated cells can make `noise` exactly zero.
    ridge = 1e-6 * total.trace() * torch.eye(len(total), device=total.device)
    whitening = compute_whitening_matrix(noise + ridge)
    variance_ratios, axes = torch.linalg.eigh(whitening @ total.double() @ whitening)
    return _SignalAxes(whitening, axes, 1 - 1 / variance_ratios.clamp(min=1))
