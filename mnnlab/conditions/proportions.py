"""Overdispersed logistic regression of cell counts.

A sample's log odds have the variance φ + 1 / (nπ(1 − π)): biological variance plus that of
sampling n cells. The dispersion φ is common to all groups, and only weights the samples. An F test
compares the drop in quasi-deviance with each group's own residual variance. Proportions are
correlated between groups, so moderating the variances across groups gives several times too many
false positives on real samples.
"""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from mnnlab.core.weighted_fit import WeightedFit

_MAX_ITERATIONS = 15
_INITIAL_DISPERSION = 0.1
_N_DISPERSION_UPDATES = 2
_MAX_ABS_LOG_ODDS = 15.0  # the fit diverges for a group that is absent from one condition
_QUADRATURE_NODES, _QUADRATURE_WEIGHTS = np.polynomial.legendre.leggauss(24)


class ProportionTests(NamedTuple):
    """One value per group, or NaN where it cannot be estimated."""

    log_odds_ratios: np.ndarray
    standard_errors: np.ndarray
    p_values: np.ndarray


def compare_proportions(
    counts: np.ndarray, design_matrix: np.ndarray, n_tested: int, is_replicated: bool
) -> ProportionTests:
    """Test the last `n_tested` columns of `design_matrix` on `counts`, which is groups × samples.

    The log odds ratio and its standard error are those of the last column.
    """
    tests = ProportionTests(*np.full((3, len(counts)), np.nan))
    is_present = counts.any(axis=1)
    totals = counts.sum(axis=0)
    counts = counts[is_present]
    residual_df = len(design_matrix) - design_matrix.shape[1]

    dispersion = _INITIAL_DISPERSION
    if is_replicated:
        for _ in range(_N_DISPERSION_UPDATES):
            log_odds = _fit_log_odds(counts, totals, design_matrix, dispersion)
            dispersion = _estimate_dispersion(counts, totals, log_odds, residual_df)

    # Half a cell in an average sample keeps the estimate finite. The test uses no pseudocounts.
    pseudocounts = 0.5 * totals / totals.mean()
    coefficients = _fit_coefficients(
        counts + pseudocounts, totals + 2 * pseudocounts, design_matrix, dispersion
    )
    tests.log_odds_ratios[is_present] = coefficients[:, -1]
    if not is_replicated:
        return tests

    full_log_odds = _fit_log_odds(counts, totals, design_matrix, dispersion)
    reduced_log_odds = _fit_log_odds(counts, totals, design_matrix[:, :-n_tested], dispersion)
    # The residual variance is at least that of sampling cells.
    reduced_variances = _compute_binomial_variances(totals, reduced_log_odds)
    min_scales = (1 / (1 + dispersion * reduced_variances)).mean(axis=1)
    pearson = _compute_pearson_statistics(counts, totals, full_log_odds, dispersion)
    scales = np.maximum(pearson / residual_df, min_scales)

    variances = np.maximum(_compute_binomial_variances(totals, full_log_odds), pseudocounts)
    fit = WeightedFit(design_matrix, variances / (1 + dispersion * variances))
    tests.standard_errors[is_present] = np.sqrt(scales * fit.covariance[:, -1, -1])

    deviances = _integrate_deviance(counts, totals, reduced_log_odds, full_log_odds, dispersion)
    tests.p_values[is_present] = special.fdtrc(n_tested, residual_df, deviances / n_tested / scales)
    return tests


def _integrate_deviance(
    counts: np.ndarray,
    totals: np.ndarray,
    reduced_log_odds: np.ndarray,
    full_log_odds: np.ndarray,
    dispersion: float,
) -> np.ndarray:
    """Integrate the quasi-score from the reduced to the full fit: the drop in quasi-deviance."""
    differences = full_log_odds - reduced_log_odds
    log_odds = reduced_log_odds[..., None] + differences[..., None] * (_QUADRATURE_NODES + 1) / 2
    scores = counts[..., None] - totals[:, None] * special.expit(log_odds)
    scores /= 1 + dispersion * _compute_binomial_variances(totals[:, None], log_odds)
    return (scores @ _QUADRATURE_WEIGHTS * differences).sum(axis=1).clip(min=0)


def _compute_binomial_variances(totals: np.ndarray, log_odds: np.ndarray) -> np.ndarray:
    """Compute the binomial variance of the counts, which is the precision of their log odds."""
    return totals * special.expit(log_odds) * special.expit(-log_odds)


def _fit_log_odds(
    counts: np.ndarray, totals: np.ndarray, design_matrix: np.ndarray, dispersion: float
) -> np.ndarray:
    return _fit_coefficients(counts, totals, design_matrix, dispersion) @ design_matrix.T


def _fit_coefficients(
    counts: np.ndarray, totals: np.ndarray, design_matrix: np.ndarray, dispersion: float
) -> np.ndarray:
    """Fit each group by iteratively reweighted least squares, with steps of at most 2."""
    observed_log_odds = special.logit((counts + 0.5) / (totals + 1))
    coefficients = observed_log_odds @ np.linalg.pinv(design_matrix).T
    for _ in range(_MAX_ITERATIONS):
        log_odds = (coefficients @ design_matrix.T).clip(-_MAX_ABS_LOG_ODDS, _MAX_ABS_LOG_ODDS)
        variances = _compute_binomial_variances(totals, log_odds)
        working_response = log_odds + (counts - totals * special.expit(log_odds)) / variances
        fit = WeightedFit(design_matrix, variances / (1 + dispersion * variances))
        step = fit.solve_coefficients(working_response) - coefficients
        coefficients += step / np.maximum(np.abs(step).max(axis=1, keepdims=True) / 2, 1)
        if np.abs(step).max() < 1e-6:
            break
    return coefficients


def _compute_pearson_statistics(
    counts: np.ndarray, totals: np.ndarray, log_odds: np.ndarray, dispersion: float
) -> np.ndarray:
    variances = _compute_binomial_variances(totals, log_odds).clip(min=1e-9)
    squared_residuals = np.square(counts - totals * special.expit(log_odds))
    return (squared_residuals / (variances * (1 + dispersion * variances))).sum(axis=1)


def _estimate_dispersion(
    counts: np.ndarray, totals: np.ndarray, log_odds: np.ndarray, residual_df: int
) -> float:
    """Find the dispersion at which the groups' mean Pearson statistic equals `residual_df`."""

    def compute_excess(log_dispersion: float) -> float:
        pearson = _compute_pearson_statistics(counts, totals, log_odds, np.exp(log_dispersion))
        return float(pearson.mean() - residual_df)

    lower, upper = np.log([1e-4, 10])
    if compute_excess(lower) * compute_excess(upper) > 0:
        return float(np.exp(lower if compute_excess(lower) < 0 else upper))
    return float(np.exp(optimize.brentq(compute_excess, lower, upper, xtol=1e-3)))
