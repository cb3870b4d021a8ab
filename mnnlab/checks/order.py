"""Test whether an embedding keeps the order of samples along time, dose or another covariate."""

from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
from scipy.spatial.distance import cdist

from mnnlab.checks.columns import find_numeric_columns
from mnnlab.checks.finding import LEVELS, Finding, Level, classify_level
from mnnlab.checks.neighbors import N_NEIGHBORS
from mnnlab.core.device import to_float_tensor, to_numpy
from mnnlab.core.knn import find_knn
from mnnlab.data.groups import Groups

TOPIC = "Sample order"
_MIN_SAMPLE_CELLS = 10
_MAX_COMPARED_SAMPLES = 60
_MIN_VALUES = 3
_MIN_REPLICATES = 2  # extra samples that three values need; one triple is in order too often


def check_order(
    obs: pd.DataFrame,
    uncorrected: np.ndarray,
    corrected: Any,
    batches: Groups,
    rows: np.ndarray,
    device: torch.device,
) -> Finding | None:
    """Test each numeric sample-level column of `obs` on the cells `rows`.

    `corrected` is an embedding or a graph. Return None if there is no such column.
    """
    covariates = find_numeric_columns(obs, batches, _MIN_VALUES)
    if not covariates:
        return None
    gradients = {
        name: covariate
        for name, covariate in covariates.items()
        if _is_gradient(uncorrected[rows], batches.codes[rows], covariate[rows])
    }
    if not gradients:
        names = ", ".join(map(repr, covariates))
        text = f"The uncorrected samples show no order along {names} that correction could lose."
        return Finding(TOPIC, "good", text, {"order kept": {}}, "none to keep")

    edges_before = _find_cross_batch_edges(uncorrected, batches.codes, rows, device)
    edges_after = _find_cross_batch_edges(corrected, batches.codes, rows, device)
    retentions = {}
    levels = []
    texts = []
    for name, covariate in gradients.items():
        before = _score_order(edges_before, covariate, batches.codes, rows)
        after = _score_order(edges_after, covariate, batches.codes, rows)
        # `after` is NaN for a graph without cross-batch edges, which has mixed nothing.
        retentions[name] = max(after / before, 0.0) if before > 0 and after < before else 1.0
        level, text = _evaluate_retention(name, retentions[name], covariate, batches.codes)
        levels.append(level)
        texts.append(text)
    worst_level = max(levels, key=LEVELS.index)
    brief = f"{min(retentions.values()):.0%} kept"
    return Finding(TOPIC, worst_level, " ".join(texts), {"order kept": retentions}, brief)


def _evaluate_retention(
    name: str, retention: float, covariate: np.ndarray, batch_codes: np.ndarray
) -> tuple[Level, str]:
    """Return the level and text for keeping `retention` of the order along the column `name`."""
    level = classify_level(1 - retention, note_above=0.04, warning_above=0.08)
    text = (
        f"The uncorrected samples are ordered along {name!r}, and {retention:.0%} of that order "
        "is kept."
    )
    if level == "good":
        return level, text
    if level == "warning" and len(np.unique(covariate[~np.isnan(covariate)])) == _MIN_VALUES:
        level = "note"
        text += " With only three values, the order may be chance."
    # `integrate` accepts `protect_key` only if some value has two batches.
    has_replicates = pd.Series(batch_codes).groupby(covariate).nunique().max() > 1
    alternative = f"integrate with protect_key={name!r}, or " if has_replicates else ""
    text += (
        f" Cells with different {name!r} were mixed. If it is biological, such as a time or a "
        f"dose, {alternative}use the uncorrected data."
    )
    return level, text


def _is_gradient(points: np.ndarray, batch_codes: np.ndarray, covariate: np.ndarray) -> bool:
    """Test whether, of three samples with increasing `covariate`, the second lies between the rest.

    This holds for a third of the triples by chance, and for about half if the values are
    identifiers that run through technical groups in turn. A sample is one value in one batch.
    """
    samples = pd.DataFrame(points).groupby([covariate, batch_codes])
    sizes = samples.size()
    largest_samples = sizes[sizes >= _MIN_SAMPLE_CELLS].nlargest(_MAX_COMPARED_SAMPLES).index
    centroids = samples.mean().loc[largest_samples].sort_index()
    sample_values = centroids.index.get_level_values(0).to_numpy()
    n_values = len(np.unique(sample_values))
    n_replicates = len(centroids) - n_values
    if n_values < _MIN_VALUES or (n_values == _MIN_VALUES and n_replicates < _MIN_REPLICATES):
        return False
    triples = np.array(list(combinations(range(len(centroids)), 3)))
    is_increasing = (np.diff(sample_values[triples]) > 0).all(axis=1)
    first, second, third = triples[is_increasing].T
    distances = cdist(centroids, centroids)
    inner_distances = np.maximum(distances[first, second], distances[second, third])
    # Few samples, or few values with replicates, reach a high fraction by chance more often.
    threshold = min(0.6 + 1.6 / min(len(centroids), 2 * n_values), 1)
    return bool(np.mean(distances[first, third] > inner_distances) >= threshold)


def _find_cross_batch_edges(
    values: Any, batch_codes: np.ndarray, rows: np.ndarray, device: torch.device
) -> np.ndarray:
    """Link each of `rows` to its other-batch neighbors in `values`, as shape `(2, n_edges)`.

    Same-batch neighbors would count the batch effect itself as order.
    """
    if sp.issparse(values):
        edges = sp.coo_array(values[rows])
        sources = rows[edges.coords[0]]
        targets = edges.coords[1]
    else:
        edges_by_batch = []
        for code in np.unique(batch_codes[rows]):
            is_member = batch_codes[rows] == code
            query_rows = rows[is_member]
            reference_rows = rows[~is_member]
            queries = to_float_tensor(values[query_rows], device)
            references = to_float_tensor(values[reference_rows], device)
            neighbors = reference_rows[to_numpy(find_knn(queries, references, N_NEIGHBORS).indices)]
            edges_by_batch.append([np.repeat(query_rows, neighbors.shape[1]), neighbors.ravel()])
        sources, targets = np.hstack(edges_by_batch)
    return np.array([sources, targets])[:, batch_codes[sources] != batch_codes[targets]]


def _score_order(
    edges: np.ndarray, covariate: np.ndarray, batch_codes: np.ndarray, rows: np.ndarray
) -> float:
    """Return 1 minus the mean squared rank difference along `edges`, relative to random edges."""
    ranks = pd.Series(covariate).rank().to_numpy()
    sources, targets = edges
    random_targets = np.random.default_rng(0).choice(rows, len(sources))
    is_cross_batch = batch_codes[random_targets] != batch_codes[sources]
    observed = np.square(ranks[sources] - ranks[targets])
    expected = np.square(ranks[sources] - ranks[random_targets])[is_cross_batch]
    return float(1 - pd.Series(observed).mean() / pd.Series(expected).mean())
