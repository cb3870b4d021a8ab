"""Measure how much within-batch variance an embedding has lost."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mnnlab.checks.finding import Finding, classify_level
from mnnlab.core.device import to_float_tensor
from mnnlab.core.knn import find_knn_excluding_self
from mnnlab.core.sampling import sample_stratified
from mnnlab.data.groups import Groups

TOPIC = "Variance lost"
_TARGET_CELLS = 4000
_MIN_SAMPLED_CELLS_PER_BATCH = 150
_MIN_BATCH_CELLS = 30


def check_variance_lost(
    uncorrected: np.ndarray, corrected: np.ndarray, batches: Groups, device: torch.device
) -> Finding | None:
    """Report the largest loss of any batch. Return None if no batch can be measured."""
    losses = _measure_variance_lost(uncorrected, corrected, batches, device)
    if losses.empty:
        return None
    max_loss = float(losses.max())
    text = f"At most {max_loss:.0%} of a batch's own variance was lost (batch {losses.idxmax()!r})."
    level = classify_level(max_loss, note_above=0.2, warning_above=0.3)
    if level == "warning":
        text += " Compare that batch's clusters before and after, or use another method."
    statistics = {"most": max_loss, "by batch": losses.to_dict()}
    return Finding(TOPIC, level, text, statistics, f"{max_loss:.0%}")


def _measure_variance_lost(
    uncorrected: np.ndarray, corrected: np.ndarray, batches: Groups, device: torch.device
) -> pd.Series:
    """Return, by batch, the fall in the fraction of variance that same-batch neighbors predict.

    Clustering depends on neighbors, so this measures what `corrected` hides from it, and is
    invariant to rotation and scaling.
    """
    sampled_rows = sample_stratified(
        batches.codes, _TARGET_CELLS, _MIN_SAMPLED_CELLS_PER_BATCH, np.random.default_rng(0)
    )
    losses = {}
    for code, rows in pd.Series(sampled_rows).groupby(batches.codes[sampled_rows]):
        if len(rows) < _MIN_BATCH_CELLS:
            continue
        before = to_float_tensor(uncorrected[rows.to_numpy()], device)
        after = to_float_tensor(corrected[rows.to_numpy()], device)
        total_squares = before.var(dim=0).sum() * len(rows)
        if total_squares > 0:
            error_before = _compute_knn_error(before, search_points=before)
            error_after = _compute_knn_error(before, search_points=after)
            loss = (error_after - error_before) / total_squares
            losses[batches.names[code]] = float(loss.clamp(0, 1))
    return pd.Series(losses, dtype=float).sort_values(ascending=False)


def _compute_knn_error(targets: Tensor, search_points: Tensor) -> Tensor:
    """Sum the squared errors of predicting `targets` from neighbors in `search_points`."""
    n_neighbors = min(15, len(targets) // 10)
    neighbors = find_knn_excluding_self(search_points, n_neighbors).indices
    return (targets - targets[neighbors].mean(dim=1)).square().sum()
