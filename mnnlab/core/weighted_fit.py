"""Weighted least squares for many responses at once, with separate weights for each."""

from functools import cached_property

import numpy as np

_RIDGE_PENALTY = 1e-6


class WeightedFit:
    """Fit `design`, `(n_samples, n_columns)`, under `weights`, `(n_responses, n_samples)`.

    Leading one-hot columns that partition the samples, such as donors, are absorbed as group means.
    The cost then grows with the number of samples, not with the cube of the number of columns. The
    remaining columns are called covariates.
    """

    def __init__(self, design: np.ndarray, weights: np.ndarray) -> None:
        n_groups = _count_group_columns(design)
        covariates = design[:, n_groups:].T
        self._weights = weights
        self._indicators = design[:, :n_groups]
        self._group_weights = weights @ self._indicators
        covariate_means = self._average_by_group(covariates[:, None] * weights)
        # (n_responses, n_covariates, n_groups)
        self._covariate_means = covariate_means.transpose(1, 0, 2)
        # Both are (n_responses, n_covariates, n_samples).
        self._centered = covariates - self._covariate_means @ self._indicators.T
        self._weighted = self._centered * weights[:, None]

    @cached_property
    def covariance(self) -> np.ndarray:
        """Covariance of the covariates' coefficients, if `weights` are inverse variances."""
        n_covariates = self._centered.shape[1]
        information = self._weighted @ self._centered.mT + _RIDGE_PENALTY * np.eye(n_covariates)
        return 1 / information if n_covariates == 1 else np.linalg.inv(information)

    def solve_coefficients(self, responses: np.ndarray) -> np.ndarray:
        """Regress `responses` on the design. Return shape `(n_responses, n_columns)`."""
        slopes = self.covariance @ (self._weighted @ responses[:, :, None])
        response_means = self._average_by_group(self._weights * responses)
        intercepts = response_means - (slopes * self._covariate_means).sum(axis=1)
        return np.hstack([intercepts, slopes[:, :, 0]])

    def compute_leverages(self) -> np.ndarray:
        """Return the hat matrix diagonals, of shape `(n_responses, n_samples)`."""
        covariate_leverages = (self.covariance @ self._centered * self._weighted).sum(axis=1)
        group_leverages = self._weights * (1 / self._group_weights @ self._indicators.T)
        return covariate_leverages + group_leverages

    def _average_by_group(self, weighted_values: np.ndarray) -> np.ndarray:
        return weighted_values @ self._indicators / self._group_weights


def _count_group_columns(design: np.ndarray) -> int:
    """Count the leading binary columns of `design` that assign each sample to exactly one group."""
    is_binary_prefix = np.logical_and.accumulate(((design == 0) | (design == 1)).all(axis=0))
    is_partition = (design.cumsum(axis=1) == 1).all(axis=0) & is_binary_prefix
    return int(is_partition.argmax()) + 1 if is_partition.any() else 0
