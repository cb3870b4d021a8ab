"""Test statistics, fold changes and detection rates from stratified rank sums."""

import numpy as np
from scipy.special import pdtrc

from mnnlab.core.ranks import RankSums

# The normal approximation is unreliable if a group's expected number of detections is below both.
_MAX_RARE_DETECTIONS = 5
_MAX_RARE_FRACTION = 0.1


def compute_statistics(rank_sums: RankSums, sizes: np.ndarray) -> dict[str, np.ndarray]:
    """Compute the statistics of each group against the rest, as arrays of genes × groups.

    `sizes` counts cells, as strata × groups. Strata are combined with van Elteren's weights,
    1 / (cells + 1). `least_p` is a lower bound on the p-value.
    """
    stratum_sizes = sizes.sum(axis=1, keepdims=True).astype(float)
    rest_sizes = stratum_sizes - sizes
    weights = sizes * rest_sizes / (stratum_sizes + 1)
    tie_corrections = 1 - rank_sums.ties / np.maximum(stratum_sizes**3 - stratum_sizes, 1)[:, 0]
    variances = tie_corrections @ weights / 12
    standard_deviations = np.sqrt(np.where(variances > 1e-12, variances, np.inf))
    z_scores = (rank_sums.centered / (stratum_sizes + 1)).sum(axis=1) / standard_deviations

    def compute_means(
        group_sums: np.ndarray, stratum_weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Average the per-cell means over strata, for each group and for its rest."""
        rest_sums = group_sums.sum(axis=2, keepdims=True) - group_sums
        group_means = (group_sums * (stratum_weights / np.maximum(sizes, 1))).sum(axis=1)
        rest_means = (rest_sums * (stratum_weights / np.maximum(rest_sizes, 1))).sum(axis=1)
        return group_means, rest_means

    def compute_log_fold_changes(stratum_weights: np.ndarray) -> np.ndarray:
        group_means, rest_means = compute_means(rank_sums.linear_sums, stratum_weights)
        return np.log1p(np.maximum(group_means, 0)) - np.log1p(np.maximum(rest_means, 0))

    normalized_weights = weights / np.maximum(weights.sum(axis=0), 1e-12)
    is_best_stratum = np.arange(len(sizes))[:, None] == weights.argmax(axis=0)
    detections = rank_sums.n_detected
    total_detections = detections.sum(axis=2, keepdims=True)
    detection_rates, rest_detection_rates = compute_means(detections, normalized_weights)
    min_p_values = np.maximum(
        _test_rare_detections(detections, total_detections, sizes, rest_sizes),
        _test_rare_detections(total_detections - detections, total_detections, rest_sizes, sizes),
    )
    return {
        "z": z_scores,
        "log_fold_change": compute_log_fold_changes(normalized_weights),
        "least_p": min_p_values,
        "share": detection_rates,
        "share_versus": rest_detection_rates,
        "one_batch_log_fold_change": compute_log_fold_changes(is_best_stratum),
    }


def _test_rare_detections(
    detections: np.ndarray, total_detections: np.ndarray, sizes: np.ndarray, rest_sizes: np.ndarray
) -> np.ndarray:
    """Compute the Poisson tail probability of a rare gene's `detections`, and 0 for other genes.

    The normal approximation fails for those: one detection in four cells can give p = 1e-100.
    """
    sizes = sizes * (rest_sizes > 0)
    observed = (detections * (sizes > 0)).sum(axis=1)
    expected = (total_detections * (sizes / np.maximum(sizes + rest_sizes, 1))).sum(axis=1)
    max_expected = np.minimum(_MAX_RARE_DETECTIONS, _MAX_RARE_FRACTION * sizes.sum(axis=0))
    is_rare = (observed > expected) & (expected < max_expected)
    p_values = np.zeros_like(expected)
    p_values[is_rare] = pdtrc(observed[is_rare] - 1, expected[is_rare])
    return p_values
