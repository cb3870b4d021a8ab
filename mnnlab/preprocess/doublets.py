"""Doublet scores and calls, from a model of each sample."""

import numpy as np
import scipy.sparse as sp
import torch
from scipy.ndimage import gaussian_filter1d
from scipy.special import expit

from mnnlab.core.parallel import map_with_progress
from mnnlab.data.expression import Expression
from mnnlab.preprocess.doublet_model import DoubletModel

DOUBLET_SCORE_THRESHOLD = 0.5
EXPECTED_DOUBLET_RATE = 0.08
_MIN_SAMPLE_CELLS = 50
# A sample's model is fitted on this many cells and simulated doublets. Many samples get fewer each.
_MIN_FIT_CELLS = 500
_MAX_FIT_CELLS = 2000
_TOTAL_FIT_CELLS = 20_000
# The other simulated doublets are largely homotypic, and overlap the singlets.
_DETECTABLE_FRACTION = 0.6
_PRIOR_CELLS = 10
_SCORE_SLOPE = 3
_MIN_THRESHOLD = 0.5  # in standard deviations of the model's score
_BIN_WIDTH = 0.02
_SMOOTHING_BINS = 10


def compute_doublet_scores(
    expression: Expression, sample_codes: np.ndarray, seed: int, device: torch.device
) -> np.ndarray:
    """Score each cell from 0 to 1, so that doublets lie above `DOUBLET_SCORE_THRESHOLD`.

    The score is NaN where `sample_codes` is -1, and in a sample of too few cells.
    """
    scores = np.full(len(sample_codes), np.nan)
    sample_sizes = np.bincount(sample_codes[sample_codes >= 0])
    scored_codes = np.flatnonzero(sample_sizes >= _MIN_SAMPLE_CELLS).tolist()
    quota = _TOTAL_FIT_CELLS // max(len(scored_codes), 1)
    n_fit_cells = int(np.clip(quota, _MIN_FIT_CELLS, _MAX_FIT_CELLS))

    def score_sample(sample_code: int) -> None:
        rows = np.flatnonzero(sample_codes == sample_code)
        scores[rows] = _score_sample(expression, rows, n_fit_cells, seed, device)

    list(map_with_progress(score_sample, scored_codes, "Finding doublets", device))
    return scores


def _score_sample(
    expression: Expression, rows: np.ndarray, n_fit_cells: int, seed: int, device: torch.device
) -> np.ndarray:
    is_fitted = np.random.default_rng(0).permutation(len(rows)) < n_fit_cells
    chunks = expression.map_chunks(lambda chunk, _: chunk, "Reading", rows[is_fitted])
    counts = sp.vstack(list(chunks), "csr")
    model = DoubletModel(counts, n_fit_cells, np.random.default_rng(seed), device)
    scores = np.empty(len(rows))
    scores[is_fitted] = model.observed_scores
    if not is_fitted.all():
        chunk_scores = expression.map_chunks(
            lambda chunk, _: model.score_cells(chunk), "Scoring doublets", rows[~is_fitted]
        )
        scores[~is_fitted] = np.concatenate(list(chunk_scores))
    # An average cell, at 0, gets the same score in every sample, whatever its threshold.
    return expit(
        _SCORE_SLOPE * (scores / find_doublet_threshold(scores, model.simulated_scores) - 1)
    )


def find_doublet_threshold(observed_scores: np.ndarray, simulated_scores: np.ndarray) -> float:
    """Find the score above which cells are called with the fewest expected errors.

    Of the observed cells above a threshold, the doublet rate times the fraction of simulated
    doublets above it are expected to be doublets, and the others are singlets.
    """
    thresholds = np.arange(_MIN_THRESHOLD, max(simulated_scores.max(), 1), _BIN_WIDTH)

    def compute_fractions_above(scores: np.ndarray) -> np.ndarray:
        fractions = 1 - np.searchsorted(np.sort(scores), thresholds) / len(scores)
        # Smoothing keeps single cells from moving the optimum between seeds.
        return gaussian_filter1d(fractions, _SMOOTHING_BINS, mode="nearest")

    rate = _estimate_doublet_rate(observed_scores, simulated_scores)
    true_positives = rate * compute_fractions_above(simulated_scores)
    false_positives = compute_fractions_above(observed_scores) - true_positives
    return float(thresholds[np.argmax(true_positives - false_positives)])


def _estimate_doublet_rate(observed_scores: np.ndarray, simulated_scores: np.ndarray) -> float:
    """Estimate the rate from the number of cells that score like detectable simulated doublets.

    Singlets can only inflate that estimate, so it is shrunk where it exceeds the expected rate.
    """
    cutoff = np.quantile(simulated_scores, 1 - _DETECTABLE_FRACTION)
    n_detected = (observed_scores > cutoff).sum() + _PRIOR_CELLS * EXPECTED_DOUBLET_RATE
    rate = n_detected / (_DETECTABLE_FRACTION * len(observed_scores) + _PRIOR_CELLS)
    return float(min(rate, np.sqrt(rate * EXPECTED_DOUBLET_RATE)))
